"""The default precision of a GPU with tensor cores, for which a CPU can stand in."""

import pytest
import torch
from torch import nn

import tte_registry as tte
from tests.support.models import golden_images, golden_model, mlp, randn, run
from tte_registry.engine import shortcuts
from tte_registry.engine.execution import precision

pytestmark = pytest.mark.usefixtures("trusting")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(precision, "TENSOR_CORE_DEVICE", request.param)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    only_on_a_cpu = {"widened", "plain_attention"}
    monkeypatch.setattr(shortcuts, "NAMES", shortcuts.NAMES - only_on_a_cpu)
    return request.param


def used(adapter, batch):
    adapter(batch)
    return adapter.settings["precision"]


def test_a_cpu_keeps_the_models_precision_even_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert used(tte.adapt(mlp(), "tent"), randn(4, 8)) == "float32"


@pytest.mark.parametrize("name", ["vit", "gn", "bn"])
def test_the_default_is_bf16(device, name):
    model, images = golden_model(name).to(device), golden_images()[:4].to(device)
    default, explicit = (tte.adapt(model, "tent", precision=p) for p in (None, "bf16"))
    torch.testing.assert_close(run(default, images), run(explicit, images))
    assert default.settings["precision"] == "bfloat16"
    assert all(parameter.dtype == torch.float32 for parameter in model.parameters())


def test_bf16_is_not_chosen_where_it_is_emulated(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    assert used(tte.adapt(mlp().to(device), "tent"), randn(4, 8).to(device)) == "float32"


def test_each_call_follows_the_callers_autocast_unless_told_otherwise(device):
    model, batch = mlp().to(device), randn(4, 8).to(device)
    default, explicit = (tte.adapt(model, "tent", precision=p) for p in (None, "fp32"))
    with torch.autocast(device, torch.float16):
        assert (used(default, batch), used(explicit, batch)) == ("float16", "fp32")
    assert used(default, batch) == "bfloat16"


def differences():
    """Reads small differences of large inputs, which bf16 rounds away."""
    model = mlp()
    model[0].weight.data -= model[0].weight.mean(1, keepdim=True)
    return model


@pytest.mark.parametrize("method", ["source", "auto"])
def test_a_model_that_disagrees_in_bf16_keeps_its_own_precision(device, caplog, method):
    model, batch = differences().to(device), randn(8, 8).to(device) + 1000
    adapter = tte.adapt(model, method, lr=0.0)
    for dummy in (*[torch.zeros_like(batch)] * 4, randn(64, 8).to(device)):
        assert used(adapter, dummy) == "bfloat16", "a dummy call shows nothing"
    assert torch.equal(adapter(batch).argmax(1), model(batch).argmax(1))
    assert adapter.settings["precision"] == "float32"
    assert caplog.text.count("keeps its own precision: in bf16 its answers differ") == 1


class InFullPrecision(nn.Sequential):
    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


@pytest.mark.parametrize("asked", [None, "bf16"])
def test_a_layer_that_leaves_autocast_keeps_its_weights(device, asked):
    model = nn.Sequential(mlp(), InFullPrecision(nn.Linear(10, 10))).to(device)
    adapter, batch = tte.adapt(model, "tent", precision=asked), randn(8, 8).to(device)
    expected = model(batch)
    assert 0 < (adapter(batch) - expected).norm() < 0.03 * expected.norm()
    assert adapter.stats.selected_samples == 8


def test_hooks_see_the_input_unrounded(device):
    class Looks(tte.Method):
        @tte.hookimpl
        def tte_predict(self, step):
            return step.inputs[:, :1].expand_as(step.logits)

    batch = randn(4, 8).to(device)
    assert torch.equal(tte.adapt(mlp().to(device), Looks())(batch)[:, 0], batch[:, 0])


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("name", ["vit", "gn", "bn"])
def test_a_small_ascent_reaches_the_norm_layers_unrounded(device, name, backend):
    """SAR moves each scale by far less than bf16's spacing near 1, which is 2⁻⁷."""
    model, seen = golden_model(name).to(device), []
    first = next(n for n, m in model.named_modules() if "Norm" in type(m).__name__)

    class Ascends(tte.Method):
        @tte.hookimpl
        def tte_setup(self, setup):
            layer = setup.model.get_submodule(first)
            layer.register_forward_hook(lambda module, args, output: seen.append(output.float()))

        @tte.hookimpl
        def tte_select(self, step):
            seen.clear()
            for factor in (1, 1 + 2**-10):
                step.forward(weights=step.weights * factor)

    settings = {"norm_stats": "source", "execution": "compacted", "backend": backend}
    tte.adapt(model, ["tent", Ascends()], **settings)(golden_images()[0].to(device))
    before, after = seen[:2]
    assert ((after - before) * before).sum() / before.square().sum() == pytest.approx(2**-10, 0.2)
