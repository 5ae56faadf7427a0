"""Without the ensemble, each method follows the trajectory recorded from its authors' code."""

import pytest
import torch

import tte_registry as tte
from tests.models import CASES, flat_parameters, golden_file, golden_images, golden_model
from tte_methods.plpd import shuffle_patches

TOLERANCE = CASES["absolute_tolerance"]
OPTIONS = {
    "entropy_threshold_fraction": "entropy_margin",
    "entropy_weight_reference_fraction": "weight_margin",
    "plpd_threshold": "plpd_threshold",
    "recovery_threshold_nats": "recovery_threshold",
}
NAMES = [name for name, case in CASES["cases"].items() if case["method"] in ("tent", "sar", "deyo")]


class Spy(tte.Method):
    """Notes the rows that enter each update."""

    def __init__(self):
        super().__init__()
        self.selected = []

    @tte.hookimpl
    def tte_update(self, step):
        self.selected.append(step.selected)


def occlude(images):
    occluded = images.clone()
    occluded[:, :, 3:11, 5:13] = images.mean((2, 3), keepdim=True)
    return occluded


def expected(name, tensor):
    return golden_file("expected")[f"{name}/{tensor}"]


def golden_adapter(name, spy, execution):
    case = CASES["cases"][name]
    published = case["hyperparameters"]
    options = {ours: published[theirs] for theirs, ours in OPTIONS.items() if theirs in published}
    if published.get("transform") == "occlusion":
        options["transform"] = occlude
    elif published.get("transform") == "patch_shuffle":
        orders = iter(expected(name, "permutation").long())
        options["transform"] = lambda images: shuffle_patches(images, next(orders))
    return tte.adapt(
        golden_model(case["model"]),
        [case["method"], spy],
        ensemble=False,
        lr=published["learning_rate"],
        norm_stats="batch",
        execution=execution,
        **options,
    )


@pytest.mark.parametrize("execution", ["compacted", "masked"])
@pytest.mark.parametrize("name", NAMES)
def test_trajectory(name, execution):
    case, spy = CASES["cases"][name], Spy()
    adapter = golden_adapter(name, spy, execution)
    # The authors' recovery is incomplete, so ours departs from it after the first.
    recoveries = case.get("recovery_steps", [])
    steps = recoveries[0] + 1 if recoveries else CASES["steps"]

    logits = torch.stack([adapter(batch) for batch in golden_images()[:steps]])

    torch.testing.assert_close(
        logits, expected(name, "logits")[:steps], atol=TOLERANCE["logits"], rtol=0
    )
    if "selected" in case["tensors"]:
        assert torch.equal(torch.stack(spy.selected), expected(name, "selected")[:steps].bool())
    final = expected(name, "final")
    if recoveries:
        final = flat_parameters(golden_model(case["model"]), case["adapted_parameters"])
    assert adapter.stats.resets == len(recoveries[:1])
    assert adapter.settings["adapted_values"] == len(final)
    adapted = flat_parameters(adapter.export(), case["adapted_parameters"])
    torch.testing.assert_close(adapted, final, atol=TOLERANCE["final"], rtol=0)
