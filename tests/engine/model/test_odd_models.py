"""Ordinary models with an unusual trait: each either adapts rightly, or is refused by cause."""

import pytest
import torch
from torch import nn

import tte_registry as tte
from tests.support.models import (
    Apply,
    assert_same_state,
    golden_images,
    golden_model,
    mlp,
    randn,
    run,
)

pytestmark = pytest.mark.usefixtures("trusting")


@pytest.mark.parametrize("execution", ["compacted", "masked"])
def test_a_nan_row_harms_no_other_in_a_model_that_standardises_each_sample(execution):
    model = nn.Sequential(Apply(lambda x: x / x.std(1, keepdim=True)), mlp(norm=nn.BatchNorm1d))
    adapter, inputs = tte.adapt(model, "tent", execution=execution), randn(8, 8)
    inputs[0] = torch.nan
    assert adapter(inputs).isnan().any(1).tolist() == [True] + [False] * 7
    assert adapter.stats.selected_samples == 7


def test_a_model_that_squeezes_its_features():
    plain = mlp()
    squeezing = nn.Sequential(*plain[:-1], Apply(torch.squeeze), plain[-1])
    adapters = [tte.adapt(model, "tent", lr=0.1) for model in (plain, squeezing)]
    for size in (1, 4, 1):
        torch.testing.assert_close(*(adapter(randn(size, 8)) for adapter in adapters))


@pytest.mark.parametrize("network", ["vit", "bn"])
def test_gradient_checkpointing_left_on(network):
    plain, checkpointed = golden_model(network), golden_model(network)
    checkpointed.set_grad_checkpointing()
    adapters = [tte.adapt(model, "sar", lr=0.01) for model in (plain, checkpointed)]
    for adapter in adapters:
        run(adapter, golden_images()[:2])
    assert_same_state(*adapters)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_recurrent_layer(device):
    lstm = nn.LSTM(8, 8, num_layers=2, dropout=0.5, batch_first=True)
    model = nn.Sequential(nn.LayerNorm(8), lstm, Apply(lambda out: out[0][:, -1]), nn.Linear(8, 3))
    model, inputs = model.to(device).eval(), randn(4, 5, 8).to(device)
    adapter = tte.adapt(model, "tent", ensemble=False)
    torch.testing.assert_close(adapter(inputs), model(inputs), atol=1e-4, rtol=0)
    assert adapter.state_dict()["optimizer.velocity"].any()


def test_one_layer_without_stored_statistics_leaves_the_others_theirs():
    model = mlp(norm=nn.BatchNorm1d)
    model[1] = nn.BatchNorm1d(16, track_running_stats=False)
    torch.testing.assert_close(tte.adapt(model, "source")(randn(8, 8)), model(randn(8, 8)))


def test_a_methods_hook_on_the_last_block_of_a_vit_fires():
    class Listens(tte.Method):
        @tte.hookimpl
        def tte_setup(self, setup):
            setup.model.blocks[-1].register_forward_hook(lambda m, a, out: seen.append(out.shape))

    seen = []
    tte.adapt(golden_model("vit"), Listens())(golden_images()[0])
    assert seen == [(8, 17, 12)]


class WithoutGradient(nn.Sequential):
    forward = torch.no_grad()(nn.Sequential.forward)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("build", "shape", "message"),
    [
        (lambda: mlp(classes=1), (4, 8), "gives one score"),
        (lambda: WithoutGradient(*mlp()), (4, 8), "no gradient leads from the logits"),
        (lambda: torch.jit.script(mlp()), (4, 8), "TorchScript"),
        (lambda: nn.Sequential(mlp(), nn.LazyLinear(3)), (4, 8), "lazy layers"),
        (lambda: nn.Sequential(mlp(), Apply(lambda z: z.argmax(1))), (4, 8), "float logits"),
    ],
)
def test_a_model_that_cannot_adapt_is_refused(build, shape, message):
    with pytest.raises(tte.TTEError, match=message):
        tte.adapt(build(), "tent")(randn(*shape))
