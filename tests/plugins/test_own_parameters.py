"""A method's own parameters learn with the model's, and its buffers may follow every batch."""

import pytest
import torch
from torch import nn

import tte_registry as tte
from tests.support.models import assert_same_state, mlp, randn, run
from tte_methods.tent import Tent
from tte_registry.testing import check_method

pytestmark = pytest.mark.usefixtures("trusting")

BATCHES = randn(4, 6, 8)


class Offset(tte.Method):
    """Learns a vector that is added to the logits, in the answer too."""

    lr_factor = 5.0

    def __init__(self, optimizer=None):
        super().__init__()
        self.optimizer = optimizer

    @tte.hookimpl
    def tte_optimizer(self):
        return self.optimizer

    @tte.hookimpl
    def tte_setup(self, setup):
        self.offset = nn.Parameter(torch.zeros(setup.num_classes))
        self.frozen = nn.Parameter(torch.ones(()), requires_grad=False)

    @tte.hookimpl
    def tte_predict(self, step):
        return step.logits + self.offset

    @tte.hookimpl
    def tte_loss(self, step):
        return -(step.logits + self.frozen * self.offset).log_softmax(1)[:, 0]


class Prompt(Tent):
    """Learns a shift of the input, inside the model's forward pass, and nothing else."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(8))

    @tte.hookimpl
    def tte_parameters(self):
        return []

    @tte.hookimpl
    def tte_setup(self, setup):
        setup.model[0].register_forward_pre_hook(lambda _, args: args[0] + self.shift)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (tte.SGD(), lambda groups: torch.optim.SGD(groups, momentum=0.9)),
        (tte.Adam(), torch.optim.Adam),
    ],
)
def test_they_learn_at_their_own_rate(ours, theirs):
    model, offset = mlp(), torch.zeros(10, requires_grad=True)
    norms = [*model[1].parameters(), *model[4].parameters()]
    optimizer = theirs([{"params": norms, "lr": 0.01}, {"params": [offset], "lr": 0.05}])
    method = Offset(ours)
    adapter = tte.adapt(mlp(), method, ensemble=False, lr=0.01)
    for batch in BATCHES:
        logits = model(batch) + offset
        optimizer.zero_grad()
        (-logits.log_softmax(1)[:, 0].mean()).backward()
        optimizer.step()

        torch.testing.assert_close(adapter(batch), logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(method.offset, offset)
    assert method.frozen == 1
    torch.testing.assert_close(adapter.export("adapter")(batch), model(batch), atol=1e-4, rtol=0)


def test_they_learn_inside_the_forward_pass_and_alone():
    model, shift = mlp(), torch.zeros(8, requires_grad=True)
    optimizer = torch.optim.SGD([shift], lr=0.1, momentum=0.9)
    adapter = tte.adapt(mlp(), Prompt, ensemble=False, lr=0.1)
    for batch in BATCHES:
        logits = model(batch + shift)
        optimizer.zero_grad()
        torch.special.entr(logits.softmax(1)).sum(1).mean().backward()
        optimizer.step()

        torch.testing.assert_close(adapter(batch), logits, atol=1e-4, rtol=0)
    assert shift.abs().max() > 0.01


def test_they_learn_alone_outside_the_forward_pass():
    class Alone(Offset):
        tte_parameters = Prompt.tte_parameters

    adapter = tte.adapt(mlp(), method := Alone(), lr=0.01)
    run(adapter, BATCHES)

    assert method.offset[0] > 0.1
    assert adapter.settings["adapted_values"] == 10


def test_a_loss_with_nothing_to_train_is_refused():
    class Idle(Tent):
        tte_parameters = Prompt.tte_parameters

    with pytest.raises(tte.TTEError, match="Idle has no parameters to adapt"):
        tte.adapt(mlp(), Idle)(BATCHES[0])


def test_the_answer_has_their_average():
    class LeftOutOfTheExport(Offset):
        @tte.hookimpl
        def tte_export(self):
            return None

    halves = tte.Ensemble.paper(averaging="constant", ensemble_momentum=0.5, ramp_samples=0)
    adapter = tte.adapt(mlp(), method := LeftOutOfTheExport(), ensemble=halves, lr=0.01)
    average = torch.zeros(10)
    for batch in BATCHES:
        adapter(batch)
        average = (average + method.offset.detach()) / 2

    added = adapter.predict(batch) - adapter.export()(batch)

    torch.testing.assert_close(added, average.expand(6, 10), atol=1e-5, rtol=0)
    assert not torch.allclose(average, method.offset, atol=0.01)


@pytest.mark.parametrize("method", [Offset, [Offset, "sar"], [Offset, "eata"]])
def test_they_are_saved_reset_and_captured_whatever_else_uses_the_flat_weights(method):
    assert check_method(method).outcomes[-1].detail == "can be captured"


def test_a_state_from_before_the_first_batch_starts_them_anew():
    used, new = (tte.adapt(mlp(), Offset) for _ in range(2))
    run(used, BATCHES)

    used.load_state_dict(new.state_dict())

    assert torch.equal(run(used, BATCHES), run(new, BATCHES))
    assert_same_state(used, new)


def test_an_instance_with_parameters_serves_one_adapter():
    tte.adapt(mlp(), method := Prompt())(BATCHES[0])

    with pytest.raises(tte.TTEError, match="holds the state of another adapter"):
        tte.adapt(mlp(), method)


def test_two_buffers_that_start_from_one_tensor_are_two():
    class Twice(tte.Method):
        @tte.hookimpl
        def tte_setup(self, setup):
            self.register_buffer("first", zero := torch.zeros(()))
            self.register_buffer("second", zero)

    adapter = tte.adapt(mlp(), Twice)
    adapter(BATCHES[0])

    assert {"method.0.first", "method.0.second"} <= adapter.state_dict().keys()


class Counter(tte.Method):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.tensor(0))

    @tte.hookimpl
    def tte_observe(self, step):
        self.rows += step.count()


@pytest.mark.parametrize("execution", ["masked", "compacted"])
@pytest.mark.parametrize(
    ("others", "settings"),
    [
        ([], {}),
        (["pl"], {"confidence_threshold": 1.0}),
        (["pl"], {"confidence_threshold": 1.0, "ensemble": False}),
    ],
)
def test_every_valid_row_is_observed_though_none_is_learnt_from(others, settings, execution):
    adapter = tte.adapt(mlp(), [*others, counter := Counter()], execution=execution, **settings)
    batches = BATCHES.clone()
    batches[1, 2] = torch.nan

    run(adapter, batches)
    adapter.predict(batches[0])

    assert (counter.rows, adapter.stats.selected_samples) == (23, 0)
