"""Work that is skipped or done another way leaves the result as it was."""

import shutil

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import tte_registry as tte
from tests.support.baseline import Baseline
from tests.support.models import assert_same_state, golden_images, golden_model, randn, run
from tte_registry.engine import shortcuts
from tte_registry.engine.model.batch_norm import Statistics
from tte_registry.engine.shortcuts import int8, onednn, plain_attention, widened

pytestmark = pytest.mark.usefixtures("trusting")


@pytest.fixture(autouse=True)
def shortcuts_for_small_models(monkeypatch, tuned_small_models):
    monkeypatch.setattr(onednn, "SMALLEST_PRODUCT", 0)
    monkeypatch.setattr(int8, "SMALLEST_LAYER", 0)
    monkeypatch.setattr(onednn, "is_faster", torch.backends.mkldnn.is_available)


class TwoRows(tte.Method):
    @tte.hookimpl
    def tte_select(self, step):
        return torch.arange(len(step.inputs)) % 4 == 1


class TokensFirst(nn.Module):
    """Interleaves the samples' rows, which a tape would mix up."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU())
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        tokens = self.body(x.flatten(1, 2).transpose(0, 1).flatten(0, 1))
        return self.head(tokens.unflatten(0, (-1, len(x))).mean(0))


def in_place_activations():
    layers = [nn.GroupNorm(1, 3), nn.Conv2d(3, 8, 3), nn.SiLU(inplace=True), nn.Conv2d(8, 4, 14)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 5))


def flops(adapter, images):
    with FlopCounterMode(display=False) as counter:
        adapter(images)
    return counter.get_flop_counts()["Global"]


def swin():
    return timm.models.SwinTransformerV2(
        img_size=16, patch_size=2, embed_dim=8, depths=(2, 2), num_heads=(2, 2), window_size=4
    )


@pytest.mark.parametrize(
    ("build", "taped"),
    [
        (lambda: golden_model("vit"), True),
        (lambda: golden_model("gn"), True),
        (lambda: golden_model("bn"), True),
        (lambda: golden_model("gn").to(memory_format=torch.channels_last), True),
        (in_place_activations, True),
        (swin, True),
        (TokensFirst, False),
    ],
)
def test_a_tape_is_used_only_where_it_gives_the_true_gradient(build, taped):
    torch.manual_seed(0)
    model = build()
    compacted, masked = (
        tte.adapt(model, ["tent", TwoRows()], lr=0.01, execution=execution)
        for execution in ("compacted", "masked")
    )
    images = golden_images()[:3]
    torch.testing.assert_close(run(compacted, images), run(masked, images), atol=1e-5, rtol=1e-5)
    assert_same_state(compacted, masked, atol=1e-5)
    assert ("tape" in compacted.settings["shortcuts"]) == taped


def test_a_tape_serves_a_batch_in_which_every_row_is_selected():
    torch.manual_seed(0)
    model, images = swin(), golden_images()[0]
    adapters = [
        tte.adapt(model, "sar", entropy_margin=2.0, execution=e) for e in ("compacted", "masked")
    ]
    for adapter in adapters:
        adapter(images)
    assert_same_state(*adapters, atol=1e-5)


def test_the_backward_pass_costs_only_the_selected_rows():
    model, images = golden_model("gn"), golden_images()[0]

    def operations(method):
        adapter = tte.adapt(model, method, ensemble=False)
        adapter(images)
        return flops(adapter, images)

    every, two = operations("tent"), operations(["tent", TwoRows()])
    assert two[torch.ops.aten.convolution] == every[torch.ops.aten.convolution]
    assert (
        two[torch.ops.aten.convolution_backward] == every[torch.ops.aten.convolution_backward] / 4
    )


@pytest.mark.parametrize("batch_size", [1, 3])
def test_pointwise_convolutions_are_linear_layers(batch_size):
    torch.manual_seed(0)
    model = timm.models.ResNet(
        timm.models.resnet.Bottleneck,
        (1, 1, 1, 1),
        5,
        channels=(4,) * 4,
        norm_layer="groupnorm1",
        zero_init_last=False,
    )
    adapter, baseline = (
        tte.adapt(model, "tent", ensemble=False, lr=0.1),
        Baseline(model, ensemble=False, lr=0.1),
    )
    images = randn(3, batch_size, 3, 40, 72)
    torch.testing.assert_close(run(adapter, images), run(baseline, images), atol=1e-5, rtol=0)
    torch.testing.assert_close(
        adapter.state_dict()["weights"], baseline.weights(), atol=1e-5, rtol=0
    )
    ours, plain = (flops(one, images[0])[torch.ops.aten.convolution] for one in (adapter, baseline))
    assert ours < plain


def test_a_product_over_tokens_may_be_changed_in_place():
    torch.manual_seed(0)
    layers = [nn.LayerNorm(8), nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Flatten()]
    model, tokens = nn.Sequential(*layers, nn.Linear(24, 5)), randn(4, 3, 8)
    adapter = tte.adapt(model, "tent", ensemble=False, lr=0.1)
    torch.testing.assert_close(adapter(tokens), model(tokens))
    assert adapter.stats.selected_samples == len(tokens)


class Views(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


class ViewsItsKernel(nn.Conv2d):
    def forward(self, x):
        mean = self.weight.view(self.out_channels, -1).mean(1)
        return F.conv2d(x, self.weight - mean.view(-1, 1, 1, 1))


@pytest.mark.parametrize(
    ("convolution", "flatten", "channels_last"),
    [(nn.Conv2d, nn.Flatten, True), (nn.Conv2d, Views, False), (ViewsItsKernel, nn.Flatten, False)],
)
def test_channels_last_is_used_only_if_the_model_takes_it(convolution, flatten, channels_last):
    layers = [convolution(3, 4, 3), nn.GroupNorm(2, 4), nn.Conv2d(4, 4, 13), flatten()]
    model, images = nn.Sequential(*layers, nn.Linear(16, 5)), golden_images()[0]
    adapter = tte.adapt(model, "tent", ensemble=False)
    torch.testing.assert_close(adapter(images), model(images))
    assert ("channels_last" in adapter.settings["shortcuts"]) == channels_last
    assert all(p.is_contiguous() for p in (*model.parameters(), *adapter.export().parameters()))


def vit(**settings):
    torch.manual_seed(0)
    model = timm.models.VisionTransformer(16, 4, embed_dim=32, depth=2, num_heads=2, **settings)
    nn.init.normal_(model.head.weight, std=0.5)
    return model.eval()


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({}, 1),
        ({"qk_norm": True, "init_values": 0.5, "reg_tokens": 2, "qkv_bias": False}, 1),
        ({"global_pool": "avg"}, 17),
    ],
)
def test_the_last_block_of_a_vit_updates_only_what_is_pooled(settings, tokens):
    model, images = vit(**settings), golden_images()[:3]
    adapter = tte.adapt(model, "tent", ensemble=False, lr=0.01)
    seen = set()
    adapter.predict(images[0])
    last_mlp = adapter._engine.network.model.blocks[-1].mlp
    last_mlp.register_forward_pre_hook(lambda module, args: seen.add(args[0].shape[1]))
    expected = run(Baseline(model, ensemble=False, lr=0.01), images)
    torch.testing.assert_close(run(adapter, images), expected, atol=1e-4, rtol=0)
    assert seen == {tokens}


@pytest.mark.parametrize(
    ("name", "network"),
    [("channels_last", "gn"), ("class_token", "vit"), ("onednn", "vit"), ("tape", "vit")],
)
def test_lifting_a_shortcut_off_changes_nothing(name, network, monkeypatch):
    logits, adapters = [], []
    for names in ({name}, set()):
        monkeypatch.setattr(shortcuts, "NAMES", names)
        adapters.append(tte.adapt(golden_model(network), "deyo", ensemble=tte.Ensemble.paper()))
        logits.append(run(adapters[-1], golden_images()[:3]))
        assert adapters[-1].settings["shortcuts"] == list(names)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
    assert_same_state(*adapters, atol=1e-4)
    assert adapters[0].stats.selected_samples


@pytest.mark.parametrize("precision", ["bf16", "fp16", "int8"])
def test_a_lower_precision_follows_the_same_gradient(precision):
    model, images = vit(), golden_images()[0]
    low, full = (tte.adapt(model, ["tent", TwoRows()], precision=p) for p in (precision, "fp32"))
    logits, expected = low(images), full(images)
    assert logits.dtype == torch.float32
    assert 0 < (logits - expected).norm() < 0.03 * expected.norm()
    gradients = [adapter.state_dict()["optimizer.velocity"] for adapter in (low, full)]
    assert (gradients[0] - gradients[1]).norm() < 0.1 * gradients[1].norm()
    assert all(parameter.dtype == torch.float32 for parameter in low.export().parameters())


@pytest.mark.parametrize(
    ("name", "network"), [("widened", "vit"), ("widened", "gn"), ("plain_attention", "vit")]
)
def test_another_way_to_bf16_is_about_as_exact_as_pytorch_s(name, network, monkeypatch):
    monkeypatch.setattr(widened, "is_emulated", lambda dtype: dtype == torch.bfloat16)
    monkeypatch.setattr(plain_attention, "is_faster", lambda dtype: dtype == torch.bfloat16)
    outcomes = []
    for precision, names in (("fp32", set()), ("bf16", set()), ("bf16", {name})):
        monkeypatch.setattr(shortcuts, "NAMES", names)
        adapter = tte.adapt(golden_model(network), "tent", ensemble=False, precision=precision)
        outcomes.append((adapter(golden_images()[0]), adapter.state_dict()["optimizer.velocity"]))
        assert adapter.settings["shortcuts"] == list(names)
    for exact, native, ours in zip(*outcomes, strict=True):
        assert 0 < (ours - exact).norm() < 2 * (native - exact).norm()


@pytest.mark.parametrize(
    "options", [{}, {"scale": 0.7}, {"is_causal": True}, {"attn_mask": randn(5, 7) > -1}]
)
def test_plain_attention_equals_the_fused_one_or_leaves_it_alone(options):
    inputs = randn(2, 3, 5, 4), randn(2, 3, 7, 4, seed=1), randn(2, 3, 7, 4, seed=2)
    expected = F.scaled_dot_product_attention(*inputs, **options)
    with plain_attention.PlainAttention(Statistics(), [], "torch"):
        found = F.scaled_dot_product_attention(*inputs, **options)
    torch.testing.assert_close(found, expected)
    assert torch.equal(found, expected) == (not options.keys() <= {"scale"})


class Faint(tte.Method):
    @tte.hookimpl
    def tte_loss(self, step):
        return 1e-9 * step.entropy


def test_an_fp16_gradient_does_not_underflow():
    gradients = []
    for precision in ("fp16", "fp32"):
        adapter = tte.adapt(vit(), Faint(), ensemble=False, precision=precision)
        adapter(golden_images()[0])
        gradients.append(adapter.state_dict()["optimizer.velocity"])
    assert (gradients[0] - gradients[1]).norm() < 0.01 * gradients[1].norm()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["vit", "bn"])
def test_compiled_passes_equal_eager_ones(name, device, monkeypatch):
    graphs, compile_with = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("inductor" if device == "cuda" else "eager")(
            graph, inputs
        )

    torch.compiler.reset()
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(
        torch, "compile", lambda f: compile_with(f, backend=backend, fullgraph=True)
    )
    model = (vit() if name == "vit" else golden_model(name)).to(device)
    settings = {
        "ensemble": tte.Ensemble.paper(),
        "norm_stats": "batch",
        "lr": 0.002,
        "precision": "fp32",
    }
    compiled, eager = (tte.adapt(model, "tent", compile=c, **settings) for c in (True, False))
    images = golden_images()[:4].to(device)
    torch.testing.assert_close(run(compiled, images), run(eager, images), atol=1e-4, rtol=0)
    assert len(graphs) == 2, "one for the adapter's pass, one for the ensemble's, and no more"


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_inductor_compiles_the_frozen_products(precision):
    torch.manual_seed(0)
    layers = [nn.GroupNorm(1, 3), nn.Conv2d(3, 4, 1, bias=False), nn.Flatten(), nn.Linear(1024, 8)]
    model, images = nn.Sequential(*layers, nn.Linear(8, 5)), golden_images()[:2, :1]
    settings = {"ensemble": False, "lr": 0.1, "precision": precision}
    compiled, eager = (tte.adapt(model, "tent", compile=c, **settings) for c in (True, False))
    torch.testing.assert_close(run(compiled, images), run(eager, images), atol=1e-4, rtol=0)
    assert_same_state(compiled, eager, atol=1e-4)
