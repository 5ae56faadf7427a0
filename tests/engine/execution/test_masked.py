"""The masked step equals the compacted one, and never needs the host."""

import pytest
import torch

import tte_registry as tte
from tests.support.models import assert_same_state, golden_images, golden_model, mlp, randn, run
from tte_registry.engine.execution.capture_check import trace
from tte_registry.engine.passes.context import Plan

pytestmark = pytest.mark.usefixtures("trusting")

METHODS = ["tent", "sar", "deyo"]
NETWORKS = ["vit", "gn", "bn"]


@pytest.mark.parametrize("norm_stats", ["auto", "batch"])
@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("method", METHODS)
def test_masked_equals_compacted(method, network, norm_stats):
    if network != "bn" and norm_stats == "batch":
        settings = {"ensemble": False}
    else:
        settings = {
            "ensemble": tte.Ensemble(ramp_samples=24, dropout=0.3),
            "norm_stats": norm_stats,
        }
    masked, compacted = (
        tte.adapt(golden_model(network), method, lr=0.002, execution=execution, **settings)
        for execution in ("masked", "compacted")
    )
    batches = [
        images[:size] for images, size in zip(golden_images(), [8, 8, 1, 8, 5, 8], strict=False)
    ]
    for images in batches:
        torch.testing.assert_close(masked(images), compacted(images), atol=1e-5, rtol=1e-5)
    # With batch statistics, a masked step cannot skip the second pass when nothing is selected.
    without = ("stats.work",) if (network, norm_stats) == ("bn", "batch") else ()
    assert_same_state(masked, compacted, atol=1e-5, without=without)
    assert masked.stats.selected_samples


@pytest.mark.parametrize(("network", "ensemble"), [("vit", True), ("bn", True), ("gn", False)])
@pytest.mark.parametrize("method", METHODS)
def test_the_masked_step_runs_on_tensors_without_values(method, network, ensemble):
    """A meta tensor has no values, so any wait for one raises."""
    model = golden_model(network).to("meta")
    if network == "vit":
        model.blocks = model.blocks[:2]  # Meta operators are slow.
    adapter = tte.adapt(model, method, ensemble=ensemble)
    images = golden_images()[0].to("meta")
    engine, batch = adapter._engine, adapter._interface.batch([images], {})
    engine.set_up(engine.network.interface.signature)

    plan = Plan(masked=True, watched=ensemble)
    first, second = (trace(lambda: engine.step(batch, None, plan), images.device) for _ in range(2))

    assert first == second
    assert any("backward" in str(operator) for operator, _ in first)


def method_that(selects):
    class Probe(tte.Method):
        calls = 0

        @tte.hookimpl
        def tte_select(self, step):
            return selects(self, step)

        @tte.hookimpl
        def tte_loss(self, step):
            return step.entropy

    return Probe()


def counts_in_python(method, step):
    method.calls += 1
    return step.valid


def writes_through_a_mask(method, step):
    rows = step.valid.clone()
    rows[step.entropy > 1] = False
    return rows


def draws_globally(method, step):
    with step.seeded():
        return torch.rand_like(step.entropy) < 0.5


THRESHOLDS = iter(range(1, 100))


@pytest.mark.parametrize(
    ("selects", "reason"),
    [
        (lambda m, step: step.entropy < step.entropy.mean().item(), "reads a tensor's value"),
        (lambda m, step: step.entropy < step.entropy[step.valid].mean(), "boolean mask"),
        (writes_through_a_mask, "boolean mask"),
        (lambda m, step: step.entropy < max(step.entropy.tolist()), "host and device (tolist)"),
        (lambda m, step: step.entropy < step.entropy.new_tensor(1.0), "host and device"),
        (lambda m, step: step.probs[:, [2, 1]].sum(1) > 0, "from a Python list"),
        (lambda m, step: step.entropy < next(THRESHOLDS), "operators change"),
        (lambda m, step: torch.linalg.inv(step.probs[:, :4]).sum(1) > 0, "reads a tensor's value"),
        (lambda m, step: step.probs.prod(1) > 0, "reads a tensor's value"),
        (counts_in_python, "attribute 'calls'"),
        (draws_globally, "reads a tensor's value"),
    ],
)
def test_what_a_graph_would_get_wrong_is_found(selects, reason):
    method = method_that(selects)
    adapter = tte.adapt(mlp(), method)
    run(adapter, randn(2, 4, 8))
    before, calls = adapter.state_dict(), method.calls
    assert reason in adapter.capture_refusal(randn(4, 8))
    assert_same_state(adapter, before)
    assert method.calls == calls
