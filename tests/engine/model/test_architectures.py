"""Norm layers and the head are found by structure, in any family of models."""

import pytest
import timm
import torch
from timm.layers import BatchNormAct2d, LayerNorm2d, LayerScale, RmsNorm
from torch import nn

import tte_registry as tte
from tests.support.families import FAMILIES, small_model
from tests.support.models import assert_same_state, golden_images, golden_model, mlp, randn, run
from tte_registry.engine.model.structure import find_layers

pytestmark = pytest.mark.usefixtures("trusting")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_adapts_resets_and_resumes_exactly(name, tmp_path):
    model, batches = small_model(name), randn(4, 4, 3, 32, 32)
    settings = {"lr": 0.01, "entropy_margin": 2.0, "plpd_threshold": -1.0}
    adapter, resumed = (tte.adapt(model, "deyo", **settings) for _ in range(2))
    fresh = adapter.state_dict()

    first = run(adapter, batches[:2])
    adapter.save(tmp_path / "state")
    second = run(adapter, batches[2:])
    assert adapter.stats.selected_samples == 16
    assert not torch.equal(adapter.state_dict()["weights"], fresh["weights"])

    resumed.load(tmp_path / "state")
    assert torch.equal(run(resumed, batches[2:]), second)
    adapter.reset()
    assert torch.equal(run(adapter, batches), torch.cat([first, second]))
    assert_same_state(adapter, resumed)


class Standardise(nn.Module):
    """A norm layer that neither its name nor its base class gives away."""

    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.gain * x / x.std(-1, keepdim=True)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.RMSNorm(4), (4,)),
        (RmsNorm(4), (4,)),
        (Standardise(4), (4,)),
        (nn.BatchNorm1d(4), (4,)),
        (nn.BatchNorm1d(4, track_running_stats=False), (4,)),
        (nn.BatchNorm3d(4), (4, 2, 2, 2)),
        (nn.InstanceNorm2d(4, affine=True), (4, 3, 3)),
        (LayerNorm2d(4), (4, 3, 3)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_every_kind_of_norm_layer_adapts(layer, shape):
    inputs = randn(8, *shape)
    model = nn.Sequential(layer, nn.Flatten(), nn.Linear(inputs[0].numel(), 3))
    adapter = tte.adapt(model, "tent", ensemble=False, lr=0.1)
    adapter(inputs)
    changed = [
        name
        for name, value in adapter.export().named_parameters()
        if not torch.equal(value, model.get_parameter(name))
    ]
    assert changed == [f"0.{name}" for name, _ in layer.named_parameters()]


def test_a_model_without_norm_layers_needs_parameters_named():
    model = nn.Sequential(nn.Linear(8, 8), LayerScale(8), nn.PReLU(8), nn.Linear(8, 3))
    with pytest.raises(tte.TTEError, match=r"no norm layer.*parameters="):
        tte.adapt(model, "tent")
    for choice, values in [("*.bias", 11), ("0", 72), (model[2], 8), ([model[3].weight, "1"], 32)]:
        adapter = tte.adapt(model, "tent", parameters=choice)
        adapter(randn(4, 8))
        assert adapter.state_dict()["optimizer.velocity"].shape == (values,)


def test_a_fused_activation_stays():
    layer, inputs = BatchNormAct2d(3), randn(8, 3, 2, 2)
    model = nn.Sequential(layer, nn.Flatten())
    logits = tte.adapt(model, "tent", norm_stats="batch")(inputs)
    torch.testing.assert_close(logits, model.train()(inputs))
    assert logits.min() == 0


@pytest.mark.parametrize(
    "wrap",
    [nn.Sequential, torch.compile, nn.DataParallel, lambda m: nn.Sequential(torch.compile(m))],
)
@pytest.mark.parametrize("network", ["vit", "gn"])
def test_a_wrapper_changes_nothing(network, wrap):
    plain, wrapped = golden_model(network), wrap(golden_model(network)).cpu()
    expected = run(tte.adapt(plain, "sar", lr=0.02), golden_images()[:3])
    assert torch.equal(run(tte.adapt(wrapped, "sar", lr=0.02), golden_images()[:3]), expected)


@pytest.mark.parametrize(
    ("name", "norm", "lower", "transformer"),
    [
        ("vit_base_patch16_224", 38_400, 27_648, True),
        ("resnet50_gn", 53_120, 30_592, False),
        ("resnet152", 151_424, 128_896, False),
    ],
)
def test_the_published_layers_are_chosen(name, norm, lower, transformer):
    with torch.device("meta"):
        model = timm.create_model(name)
    layers = find_layers(model)
    sizes = [
        sum(model.get_parameter(name).numel() for name in group)
        for group in (layers.norm, layers.lower_norm)
    ]
    assert (*sizes, layers.transformer) == (norm, lower, transformer)


@pytest.mark.parametrize(
    ("network", "method", "ensemble", "batch_size", "lr"),
    [
        ("vit", "tent", False, 8, 0.001 / 8),
        ("vit", "tent", False, 1, 0.001 / 64),
        ("vit", "tent", True, 1, 0.001 / 32),
        ("vit", "deyo", False, 1, 0.001 / 32),
        ("gn", "tent", False, 40, 0.00025),
        ("gn", "deyo", True, 1, 0.00025 / 16),
    ],
)
def test_the_default_rate_is_the_published_one(network, method, ensemble, batch_size, lr):
    options = {"entropy_margin": 2.0, "plpd_threshold": -1.0} if method == "deyo" else {}
    adapters = [
        tte.adapt(golden_model(network), method, ensemble=ensemble, lr=rate, **options)
        for rate in (None, lr)
    ]
    for adapter in adapters:
        adapter(golden_images().flatten(0, 1)[:batch_size])
    assert adapters[0].stats.selected_samples == batch_size
    assert_same_state(*adapters)


class HeadFirst(nn.Module):
    """The head is registered first, and another linear layer runs after it."""

    def __init__(self):
        super().__init__()
        self.out = nn.Linear(6, 3)
        self.body = nn.Sequential(nn.Linear(8, 6), nn.LayerNorm(6))
        self.auxiliary = nn.Linear(8, 3)

    def forward(self, x):
        return {"logits": self.out(self.body(x)), "auxiliary": self.auxiliary(x)}


class Features(tte.Method):
    @tte.hookimpl
    def tte_predict(self, step):
        self.features = step.features


def test_the_head_is_the_last_layer_that_the_logits_pass():
    model, inputs = HeadFirst(), randn(4, 8)
    for head, expected in [(None, model.body(inputs)), (model.body[0], inputs)]:
        tte.adapt(model, spy := Features(), head=head)(inputs)
        torch.testing.assert_close(spy.features, expected)
    with pytest.raises(tte.TTEError, match="not a layer through which the logits pass"):
        tte.adapt(model, "tent", head="auxiliary")(inputs)


def test_a_layer_that_is_used_twice_adapts_once():
    model = mlp()
    model[4].weight = model[1].weight
    adapter = tte.adapt(model, "tent", ensemble=False, lr=0.1)
    adapter(randn(4, 8))
    assert adapter.settings["adapted_values"] == 48
    torch.testing.assert_close(adapter.export()(randn(4, 8)), adapter.predict(randn(4, 8)))
