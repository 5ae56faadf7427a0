"""All of a model that should adapt does so, or the model is refused with the layers named."""

import copy
import threading

import pytest
import torch
from timm.layers import FrozenBatchNormAct2d
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models import DenseNet
from torchvision.ops import FrozenBatchNorm2d

import tte_registry as tte
from tests.support.models import assert_same_state, randn, run

pytestmark = pytest.mark.usefixtures("trusting")

IMAGES = randn(3, 16, 3, 16, 16) + 1


def net(norm=nn.BatchNorm2d, kind=nn.Sequential):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv2d(c, 8, 3, 2), norm(8), nn.ReLU()) for c in (3, 8)]
    model = kind(*blocks, nn.Flatten(), nn.Linear(72, 10))
    model[-1].weight.data *= 20
    return model.eval()


def assert_adapts_like(model, twin, method="sar", **settings):
    adapters = [tte.adapt(one, method, **settings) for one in (model, twin)]
    before = adapters[0].state_dict()["weights"]
    torch.testing.assert_close(*(run(adapter, IMAGES) for adapter in adapters))
    assert_same_state(*adapters, atol=1e-6, without=("header",))
    assert method == "norm" or not torch.equal(adapters[0].state_dict()["weights"], before)
    return adapters[0]


@pytest.mark.parametrize("norm_stats", ["auto", "batch"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_update(reentrant, norm_stats):
    class Saving(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = checkpoint(layer, x, use_reentrant=reentrant)
            return x

    assert_adapts_like(net(kind=Saving), net(), norm_stats=norm_stats)


@pytest.mark.parametrize("norm_stats", ["auto", "batch"])
@pytest.mark.parametrize("ensemble", [False, True])
def test_a_memory_efficient_densenet(ensemble, norm_stats):
    def dense(checkpointed):
        torch.manual_seed(0)
        return DenseNet(4, (2, 2), 8, 2, num_classes=10, memory_efficient=checkpointed).eval()

    assert_adapts_like(dense(True), dense(False), "tent", ensemble=ensemble, norm_stats=norm_stats)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_outside_the_adapter_still_recomputes(reentrant):
    tte.adapt(net(), "tent")(IMAGES[0])
    calls, x = [], torch.ones(2, requires_grad=True)
    checkpoint(lambda x: calls.append(1) or x.sin(), x, use_reentrant=reentrant).sum().backward()
    assert len(calls) == 2
    assert torch.equal(x.grad, x.cos())


def compile_forward(model):
    model[0].forward = torch.compile(model[0].forward, backend="eager")


def compile_module(model):
    model[0].compile(backend="eager")


@pytest.mark.parametrize("change", [compile_forward, compile_module])
def test_a_compiled_block_learns_and_the_users_statistics_stay(change):
    model = net().train()
    change(model)
    assert_adapts_like(model, net())
    torch.testing.assert_close(model.state_dict(), net().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_a_closure_over_a_norm_layer_is_refused_before_it_runs(training, resumed):
    model, sound = net().train(training), tte.adapt(net(), "tent")
    original = model[0][1].forward
    model[0][1].forward = lambda x: original(x)
    adapter = tte.adapt(model, "tent")
    if resumed:
        sound(IMAGES[0])
        adapter.load_state_dict(sound.state_dict())
    with pytest.raises(tte.TTEError, match=r"the layer '0\.1' cannot adapt"):
        adapter(IMAGES[0])
    torch.testing.assert_close(model.state_dict(), net().state_dict(), atol=0, rtol=0)


def test_a_closure_over_a_frozen_layer_does_no_harm():
    model = net()
    original = model[1][0].forward
    model[1][0].forward = lambda x: original(x)
    assert_adapts_like(model, net())


class Detaches(nn.Sequential):
    def forward(self, x):
        return self[3](self[2](self[1](self[0](x).detach())))


def test_a_layer_that_gets_no_gradient_is_named_and_can_be_left_out():
    with pytest.raises(tte.TTEError, match=r"no gradient leads .* such as '0\.1':"):
        tte.adapt(net(kind=Detaches), "tent")(IMAGES[0])
    assert_adapts_like(net(kind=Detaches), net(), parameters="1.1")


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_trunk_is_refused():
    layers = [nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8)]
    trunk = torch.ao.quantization.quantize_dynamic(nn.Sequential(*layers), {nn.Linear})
    with pytest.raises(tte.TTEError, match=r"such as '0\.0', '0\.2':"):
        tte.adapt(nn.Sequential(trunk, nn.Linear(8, 5)), "tent")(randn(4, 8))


def test_an_unused_layer_is_no_reason_to_refuse():
    model = net()
    model[0][2].auxiliary = nn.LayerNorm(4)
    assert tte.adapt(model, "tent")(IMAGES[0]).isfinite().all()


@pytest.mark.parametrize("method", ["norm", "tent"])
@pytest.mark.parametrize("frozen", [FrozenBatchNorm2d, FrozenBatchNormAct2d])
def test_frozen_batch_norm_adapts_like_the_real_one(frozen, method):
    model = net(frozen)
    exported = assert_adapts_like(model, net(), method, norm_stats="batch").export()
    assert type(exported[0][1]) is type(model[0][1]) is frozen
    assert exported[0][1].running_mean.any()
    copy.deepcopy(model).load_state_dict(exported.state_dict())


@pytest.mark.parametrize("method", ["auto", "tent"])
@pytest.mark.parametrize("before", [nn.Identity(), nn.GroupNorm(1, 3)])
def test_frozen_statistics_stay_although_they_fit_no_input(before, method):
    model = nn.Sequential(before, net(FrozenBatchNorm2d))
    adapter = tte.adapt(model, method, lr=0, ensemble=tte.Ensemble(recentre=False))
    run(adapter, IMAGES)
    torch.testing.assert_close(adapter.predict(IMAGES[0]), model(IMAGES[0]))


def test_norm_thaws_a_classifier(caplog):
    model, images = net(FrozenBatchNorm2d), IMAGES + 2
    thawed, real = (run(tte.adapt(one, "norm"), images) for one in (model, net()))
    torch.testing.assert_close(thawed, real)
    assert caplog.text.count("norm thaws") == 1
    assert not torch.allclose(thawed[-1], model(images[-1]), atol=0.01)


def test_norm_thaws_only_the_first_layer_of_a_model_that_measures(caplog):
    model = net(FrozenBatchNorm2d)
    adapter = tte.adapt(model, "norm", task="regression")
    run(adapter, IMAGES + 2)
    assert "norm thaws the first layer" in caplog.text
    exported = adapter.export()
    assert type(exported[0][1]) is FrozenBatchNorm2d and exported[0][1].running_mean.any()
    torch.testing.assert_close(exported[1].state_dict(), model[1].state_dict())
    torch.testing.assert_close(adapter.predict(IMAGES[0]), exported(IMAGES[0]))


def test_a_layer_that_only_looks_like_frozen_batch_norm_is_left_alone():
    class Doubles(FrozenBatchNorm2d):
        def forward(self, x):
            return 2 * super().forward(x)

    model = net(Doubles)
    torch.testing.assert_close(
        tte.adapt(model, "source", norm_stats="batch")(IMAGES[0]), model(IMAGES[0])
    )


@pytest.mark.parametrize("method", ["norm", "norm+lame"])
def test_a_method_with_nothing_to_act_on_is_refused(method):
    with pytest.raises(tte.TTEError, match=r"norm only changes .* has no BatchNorm layer"):
        tte.adapt(net(lambda channels: nn.GroupNorm(2, channels)), method)


@pytest.mark.parametrize(
    "holding",
    [
        lambda model: threading.Lock(),
        lambda model: {"losses": [model(IMAGES[0]).mean()]},
        lambda model: threading.Condition(),
        lambda model: tte.adapt(model, "tent"),
    ],
)
def test_a_model_may_hold_what_cannot_be_copied(holding):
    model = net()
    model.held = holding(model)
    exported = assert_adapts_like(model, net()).export()
    assert exported(IMAGES[0]).isfinite().all()
