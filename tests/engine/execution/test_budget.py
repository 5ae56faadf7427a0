"""`budget=`, and `auto`, which has one."""

import pytest
import torch

import tte_registry as tte
from tests.support.digits import accuracy, digit_network
from tests.support.models import assert_same_state, golden_images, golden_model, mlp, randn, run
from tte_registry.data.digits import DigitStream


def digits(shift, batch_size=32, samples=1280):
    return list(DigitStream(shift, batch_size, 0, 1, samples).batches())


@pytest.mark.parametrize("budget", [1, 1.2, 2, 3])
def test_the_cost_is_the_work_done_and_keeps_to_the_budget(budget):
    model, passed = mlp(), []
    model[0].register_forward_hook(lambda _, inputs, output: passed.append(len(output)))
    adapter = tte.adapt(model, "tent", budget=budget, ensemble="paper")
    adapter.predict(randn(2, 8))
    passed.clear()
    for batch in randn(40, 16, 8):
        adapter(batch)
        assert adapter.stats.cost <= budget
    stats = adapter.stats
    assert stats.cost == pytest.approx((sum(passed) + stats.selected_samples) / 640)
    assert stats.cost > budget - 0.15


def test_a_named_method_has_no_budget_unless_it_is_given_one():
    adapter = tte.adapt(mlp(), "tent", ensemble="paper")
    adapter(randn(16, 8))
    assert (adapter.settings["budget"], adapter.stats.cost) == (None, 3)
    assert tte.adapt(mlp()).settings["budget"] == 1.5
    assert tte.adapt(mlp(), budget=None).settings["budget"] is None


@pytest.mark.parametrize("batch_size", [1, 64])
def test_auto_learns_from_single_images_as_from_batches(batch_size):
    model, batches = digit_network(), digits("contrast", batch_size, 960)
    assert accuracy(tte.adapt(model), batches) > accuracy(model, batches) + 3


class Records(tte.Method):
    def __init__(self, choosy):
        super().__init__()
        self.choosy, self.lessons = choosy, []

    @tte.hookimpl
    def tte_loss(self, step):
        self.lessons.append(step.entropy.detach())
        return step.entropy


def entropies_learnt_from(batch_size, *, choosy):
    method, ensemble = Records(choosy), tte.Ensemble.paper(dropout=0.0)
    adapter = tte.adapt(mlp(), method, budget=1.5, lr=0.0, ensemble=ensemble)
    run(adapter, randn(1920, 8).split(batch_size))
    assert 1.45 < adapter.stats.cost <= 1.5
    return torch.stack(method.lessons)


@pytest.mark.parametrize("batch_size", [1, 64])
def test_a_choosy_method_learns_from_sure_samples_and_the_watch_sees_any(batch_size):
    any_, chosen = (entropies_learnt_from(batch_size, choosy=c) for c in (False, True))
    usual, spread = any_.mean(), any_.std()
    assert chosen[:, [1, 2, 3, 5, 6, 7]].mean() < usual - 0.7 * spread
    assert abs(chosen[:, ::4].mean() - usual) < 0.3 * spread


def test_identical_or_broken_samples_keep_a_choosy_method_to_its_budget():
    adapter, frames = tte.adapt(mlp()), randn(1, 8).repeat(64, 1)
    frames[::3] = torch.nan
    run(adapter, [frames] * 8)
    assert adapter.stats.selected_samples and adapter.stats.cost <= 1.5


def test_next_to_nothing_is_spent_before_a_shift_and_the_savings_after_it():
    adapter = tte.adapt(digit_network())
    accuracy(adapter, digits("clean"))
    before = adapter.stats.cost
    accuracy(adapter, digits("noise"))
    assert before < 1.1
    assert 2 * adapter.stats.cost - before > 1.8
    assert adapter.stats.cost <= 1.5


@pytest.mark.parametrize("network", ["vit", "bn"])
@pytest.mark.parametrize("method", ["tent", "auto"])
def test_a_saved_state_continues_exactly_with_the_samples_that_wait(method, network, tmp_path):
    settings = {"budget": 3, "ensemble": tte.Ensemble(watch=False)}
    first, second, fresh = (tte.adapt(golden_model(network), method, **settings) for _ in "abc")
    batches = golden_images()[:, :5]
    run(first, batches[:5])
    assert any(name.startswith("waiting.") and name[-1] == "0" for name in first.state_dict())
    first.save(tmp_path / "state")
    second.load(tmp_path / "state")
    assert torch.equal(run(first, batches[5:]), run(second, batches[5:]))
    assert_same_state(first, second)
    assert first.stats.selected_samples

    first.reset()
    assert torch.equal(run(first, batches), run(fresh, batches))


def test_a_failure_while_learning_undoes_the_whole_call():
    class Failing(tte.Method):
        steps_left = 3

        @tte.hookimpl
        def tte_loss(self, step):
            self.steps_left -= 1
            return step.entropy * (1 / max(0, self.steps_left))

    adapter = tte.adapt(mlp(), Failing(), budget=3, ensemble="paper")
    adapter(randn(12, 8))
    before = adapter.state_dict()
    with pytest.raises(ZeroDivisionError):
        adapter(randn(64, 8))
    assert_same_state(adapter, before)


def test_samples_whose_shapes_keep_changing_are_learnt_from():
    adapter = tte.adapt(digit_network(), "tent", budget=3, ensemble="paper")
    for step in range(12):
        adapter(randn(2, 1, 16, 12 + step))
    assert adapter.stats.selected_samples >= 12


def test_replay_equals_eager_through_every_job(graph_device):
    replayed, eager = (
        tte.adapt(
            golden_model("bn").to(graph_device), "tent", budget=4, execution=e, precision="fp32"
        )
        for e in ("auto", "compacted")
    )
    batches = golden_images().to(graph_device)
    torch.testing.assert_close(run(replayed, batches), run(eager, batches), atol=1e-4, rtol=0)
    assert_same_state(replayed, eager, atol=1e-4)
    assert {kind[1].job for kind, _ in replayed._runner.graphs.captured} == {
        "answer",
        "learn",
        "measure",
    }


@pytest.mark.parametrize(
    ("method", "settings", "cause"),
    [
        ("tent", {"budget": 0.5}, "budget"),
        ("rotta", {"budget": 2}, "owns its whole step"),
        ("tent", {"budget": 2, "episodic": True}, "episodic"),
    ],
)
def test_a_budget_that_cannot_hold_is_refused(method, settings, cause):
    with pytest.raises(tte.TTEError, match=cause):
        tte.adapt(golden_model("bn"), method, **settings)
