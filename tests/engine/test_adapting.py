"""The faults that users of other adaptation code have met, each with its right result."""

import copy
import logging
import math
from collections import namedtuple

import pytest
import torch
from torch import nn

import tte_registry as tte
from tests.support.models import assert_same_state, golden_images, golden_model, mlp, randn, run
from tte_methods.deyo import DeYO
from tte_methods.sar import SAR

pytestmark = pytest.mark.usefixtures("trusting")

METHODS = ["tent", "sar", "deyo"]
EXECUTIONS = ["compacted", "masked"]
# Batch-size-dependent terms are off, so that dropping a row from a batch changes nothing else.
PLAIN_TTE = tte.Ensemble.paper(dropout=0.0, ramp_samples=0)


@pytest.mark.parametrize("execution", EXECUTIONS)
@pytest.mark.parametrize("network", ["vit", "bn"])
@pytest.mark.parametrize("method", ["tent", "sar"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_row_is_as_if_absent(method, network, execution, bad, caplog):
    settings = {"ensemble": PLAIN_TTE, "lr": 0.01, "norm_stats": "batch", "execution": execution}
    spoilt, clean = (tte.adapt(golden_model(network), method, **settings) for _ in range(2))
    images = golden_images()[:3].clone()
    images[:, 0, 1, 2, 3] = bad

    with caplog.at_level(logging.WARNING, "tte_registry"):
        logits = run(spoilt, images)

    assert logits[:, 0].isnan().all()
    torch.testing.assert_close(logits[:, 1:], run(clean, images[:, 1:]), atol=1e-4, rtol=0)
    assert_same_state(spoilt, clean, atol=1e-4, without=("stats",))
    assert (spoilt.stats.invalid_samples, spoilt.stats.skips) == (3, 0)
    assert "not finite" in caplog.text


@pytest.mark.parametrize("execution", EXECUTIONS)
@pytest.mark.parametrize("network", ["vit", "bn"])
@pytest.mark.parametrize("value", [math.nan, 1e30])
def test_a_wholly_broken_batch_harms_no_later_one(network, execution, value):
    adapter = tte.adapt(golden_model(network), "deyo", lr=0.01, execution=execution)
    images = golden_images()
    adapter(images[0])
    adapter(torch.full_like(images[0], value))
    assert run(adapter, images[1:3]).isfinite().all()
    assert all(p.isfinite().all() for p in adapter.export().state_dict().values())


class NaNGradient(tte.Method):
    @tte.hookimpl
    def tte_loss(self, step):
        return (step.entropy * 0).sqrt()


@pytest.mark.parametrize("execution", EXECUTIONS)
def test_a_non_finite_gradient_is_skipped_and_logged(execution, caplog):
    adapter = tte.adapt(mlp(), NaNGradient(), lr=0.1, execution=execution)
    images = randn(4, 8)
    before = adapter.predict(images)
    adapter(images)
    assert torch.equal(adapter.predict(images), before)
    assert (adapter.stats.skips, adapter.stats.overflows) == (1, 1)
    assert "gradient was not finite" in caplog.text


@pytest.mark.parametrize("execution", EXECUTIONS)
@pytest.mark.parametrize("method", [SAR, DeYO])
def test_nothing_selected_means_nothing_learns(method, execution):
    instance = method()
    adapter = tte.adapt(golden_model("vit"), instance, lr=0.01, execution=execution)
    run(adapter, golden_images()[:2])
    before = adapter.state_dict()
    assert before["optimizer.velocity"].any()

    instance.entropy_margin = 0.0
    adapter(golden_images()[2])

    assert_same_state(adapter, before, without=("stats", "watch", "screen"))
    assert (adapter.stats.samples, adapter.stats.skips, adapter.stats.selected_share) == (24, 1, 0)


def test_an_empty_batch_gives_no_logits_and_changes_nothing():
    adapter = tte.adapt(golden_model("vit"), "tent", lr=0.01)
    empty = golden_images()[0, :0]
    assert adapter(empty).shape == (0, 20)
    adapter(golden_images()[0])
    before = adapter.state_dict()
    assert adapter(empty).shape == adapter.predict(empty).shape == (0, 20)
    assert_same_state(adapter, before)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_changes_nothing(method, mode):
    usual = tte.adapt(golden_model("gn"), method, lr=0.01)
    expected = run(usual, golden_images()[:3])
    with mode():
        adapter = tte.adapt(golden_model("gn"), method, lr=0.01)
        logits = run(adapter, golden_images()[:3].clone())
    assert torch.equal(logits, expected)
    assert_same_state(adapter, usual)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_updates_accumulate_in_a_low_precision_model(dtype):
    def adapted_scales(dtype):
        adapter = tte.adapt(mlp().to(dtype), "tent", ensemble=False, lr=1e-5)
        run(adapter, randn(5, 16, 8).to(dtype))
        return adapter.state_dict()["weights"][:16]

    scales, exact = adapted_scales(dtype), adapted_scales(torch.float32)
    assert scales.dtype == torch.float32
    assert (scales.to(dtype) == 1).all(), "the model's own precision would have lost them"
    assert (scales - exact).norm() < 0.05 * (exact - 1).norm()


@pytest.mark.parametrize(("classes", "margin"), [(10, 0.9210), (200, 2.1193)])
def test_the_entropy_margin_follows_the_number_of_classes(classes, margin):
    model, inputs = mlp(classes), randn(256, 8)
    model[-1].weight.data *= 0.6
    entropy = torch.distributions.Categorical(logits=model(inputs)).entropy()
    adapter = tte.adapt(model, "sar", ensemble=False, radius=0.0)
    adapter(inputs)
    assert 0 < adapter.stats.selected_samples == (entropy < margin).sum() < 256


def test_a_model_left_in_training_mode_predicts_without_dropout():
    model = nn.Sequential(nn.Dropout(0.5), mlp()).train()
    adapter = tte.adapt(model, "tent", ensemble=False, lr=0.0)
    assert torch.equal(adapter(randn(4, 8)), adapter(randn(4, 8)))
    assert model.training


Wrapped = namedtuple("Wrapped", "loss logits")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda z: {"hidden": -z, "logits": z},
        lambda z: {"aux": -z, "out": z},
        lambda z: {"scores": z},
        lambda z: Wrapped(None, z),
        lambda z: (z, -z),
    ],
)
def test_logits_are_found_in_a_structured_output(wrap):
    model = nn.Sequential(mlp())
    model.register_forward_hook(lambda module, args, output: wrap(output))
    batches = randn(3, 4, 8)
    expected = run(tte.adapt(nn.Sequential(mlp()), "tent", lr=0.1), batches)
    assert torch.equal(run(tte.adapt(model, "tent", lr=0.1), batches), expected)


def test_a_class_masked_with_minus_infinity_does_no_harm():
    model = nn.Sequential(mlp())
    model.register_forward_hook(lambda m, a, z: z + torch.tensor([-math.inf] + [0.0] * 9))
    adapter = tte.adapt(model, "tent", lr=0.1)
    logits = run(adapter, randn(3, 4, 8))
    assert logits[..., 1:].isfinite().all()
    assert (adapter.stats.skips, adapter.stats.invalid_samples) == (0, 0)


@pytest.mark.parametrize("size", [(16, 24), (18, 13), (3, 3)])
def test_deyo_takes_images_of_any_shape(size):
    adapter = tte.adapt(golden_model("gn"), "deyo", entropy_margin=1.0, plpd_threshold=-1.0)
    assert adapter(randn(4, 3, *size)).shape == (4, 20)
    assert adapter.stats.selected_samples == 4


@pytest.mark.parametrize("method", METHODS)
def test_the_callers_model_input_and_generator_are_untouched(method):
    model = golden_model("bn").train()
    model.register_forward_pre_hook(lambda module, args: args[0].mul_(1.01))
    original = copy.deepcopy(model.state_dict())
    images, generator = golden_images().clone(), torch.get_rng_state()
    options = {"transform": lambda x: x.add_(torch.randn_like(x))} if method == "deyo" else {}

    adapter = tte.adapt(model, method, lr=0.05, norm_stats="batch", **options)
    run(adapter, images)

    assert adapter.stats.selected_samples
    torch.testing.assert_close(model.state_dict(), original, atol=0, rtol=0)
    assert all(module.training for module in model.modules())
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert torch.equal(images, golden_images())
    assert torch.equal(torch.get_rng_state(), generator)


def test_the_weights_are_shared_with_the_callers_model():
    model = mlp()
    adapter = tte.adapt(model, "source")
    model[-1].bias.data += 1
    assert torch.equal(adapter(randn(2, 8)), model(randn(2, 8)))


@pytest.mark.parametrize("ensemble", [False, tte.Ensemble(dropout=0.0)])
def test_episodic_predicts_with_its_update_and_then_forgets_it(ensemble):
    model, (first, second) = golden_model("vit"), golden_images()[:2]
    online = tte.adapt(model, "tent", ensemble=ensemble, lr=0.05)
    online(second)
    episodic = tte.adapt(model, "tent", ensemble=ensemble, lr=0.05, episodic=True)
    episodic(first)

    logits = episodic(second)

    torch.testing.assert_close(logits, online.export("adapter")(second), atol=1e-5, rtol=0)
    assert (logits - model(second)).abs().max() > 0.01


def test_predict_learns_nothing():
    adapter, images = tte.adapt(golden_model("bn"), "sar", lr=0.05), golden_images()
    adapter(images[0])
    before = adapter.state_dict()
    logits = adapter.predict(images[1])
    assert_same_state(adapter, before)
    torch.testing.assert_close(adapter(images[1]), logits)


def test_concentration_shows_a_collapse():
    adapter = tte.adapt(mlp(), "source")
    adapter(randn(256, 8))
    assert adapter.stats.concentration < 0.5
    run(adapter, randn(1, 1, 8).expand(4, 256, 8))
    assert adapter.stats.concentration > 0.95


def test_classes_restricts_the_competition():
    model, inputs = mlp(), randn(4, 8)
    logits = tte.adapt(model, "tent", classes=[7, 2, 3])(inputs)
    torch.testing.assert_close(logits, model(inputs)[:, [7, 2, 3]])


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("tnet", {}, "unknown method 'tnet'; choose from .*deyo.*tent"),
        ("sar", {"margin": 1}, "unknown option 'margin' for sar; choose from entropy_margin"),
        ("source", {"ensemble": True}, "TTE cannot join source: it has no loss"),
        ("tent", {"ensemble": "yes"}, "True, False or a tte.Ensemble"),
        ("tent", {"precision": "half"}, "choose from fp32, bf16, fp16, int8"),
        ("tent", {"backend": "cuda"}, "choose from auto, triton, torch"),
        ("tent", {"norm_stats": "test"}, "choose from auto, batch, source"),
        ("tent", {"lr": -1}, "lr should be greater than or equal to 0, not -1"),
        ("tent", {"lr": math.nan}, "lr should be a finite number, not nan"),
        ("tent", {"parameters": "norm*"}, "'norm\\*' matches no parameter"),
        ("tent", {"parameters": []}, "names no parameter"),
        ("tent", {"head": "fc"}, "head='fc' is not a layer"),
        ("tent", {"classes": [1, 1]}, "none negative or repeated"),
        ("tent", {"classes": [1, 10]}, "classes= holds 10; the model has 10"),
        ("tent", {"distributed": True}, "init_process_group"),
        ("deyo", {"entropy_margin": 0.0}, "deyo needs images"),
    ],
)
def test_bad_settings_are_named(method, settings, message):
    with pytest.raises(tte.TTEError, match=message):
        tte.adapt(mlp(), method, **settings)(randn(4, 8))


def test_bad_inputs_are_named():
    adapter = tte.adapt(mlp(), "tent")
    with pytest.raises(tte.TTEError, match=r"a batch of tensors.*got ndarray"):
        adapter(randn(4, 8).numpy())
    with pytest.raises(tte.TTEError, match="input is on meta, and the model on cpu"):
        adapter(randn(4, 8).to("meta"))
