"""A stream on which the safeguards trust the adapter, cease to, and then have to roll it back."""

import torch

import tte_registry as tte
from tests.support.models import mlp, randn
from tte_registry.engine.tte.constants import WATCH_EVERY

BATCH_SIZE, UNSURE_STEPS, SURE_STEPS, RUINOUS_STEPS = 64, 4, 20, 8


class TurnsBad(tte.Method):
    """Learns a little at first, and in the end to answer 3 whatever it sees."""

    gentle = True

    @tte.hookimpl
    def tte_select(self, step):
        return step.inputs[:, 0] > 0

    @tte.hookimpl
    def tte_loss(self, step):
        ruinous = step.index >= UNSURE_STEPS + SURE_STEPS
        return torch.where(ruinous, -20 * step.log_probs[:, 3], 0.1 * step.entropy)


def course_adapter(device="cpu", **settings):
    ensemble = tte.Ensemble(dropout=0.1)
    return tte.adapt(mlp().to(device), TurnsBad(), lr=0.003, ensemble=ensemble, **settings)


@torch.no_grad()
def course_batches():
    """First inputs of which the source is unsure, and then ones of which it is sure."""
    pool = randn(8000, 8)
    by_doubt = pool[mlp()(pool).softmax(1).amax(1).argsort()]
    # Doubt earns no trust where one class is common, so they take turns in the watched rows.
    votes = torch.nn.functional.one_hot(mlp()(by_doubt).argmax(1))
    unsure = by_doubt[(votes.cumsum(0) * votes).sum(1).argsort(stable=True)]
    unsure = torch.stack(unsure[: BATCH_SIZE * UNSURE_STEPS].chunk(WATCH_EVERY), 1).flatten(0, 1)
    sure = by_doubt[-BATCH_SIZE * (SURE_STEPS + RUINOUS_STEPS) :]
    return torch.cat([unsure, sure[randn(len(sure)).argsort()]]).split(BATCH_SIZE)


def follow_course(adapter, batches):
    """The logits and the last state. It fails unless the safeguards took each of the turns."""
    logits, trust, rollbacks = [], [], []
    for batch in batches:
        logits.append(adapter(batch))
        trust.append(float(adapter.state_dict()["watch.trust"]))
        rollbacks.append(adapter.stats.rollbacks)
    turn = UNSURE_STEPS + SURE_STEPS - 1
    assert (trust[UNSURE_STEPS - 1], trust[turn]) == (1, 0), trust
    assert rollbacks[turn] == 0 < rollbacks[-1], rollbacks
    return logits, adapter.state_dict()
