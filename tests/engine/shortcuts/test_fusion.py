"""A GPU's shortcuts, with the Triton kernels: they leave the plain step's result as it was."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import tte_registry as tte
from tests.support.families import small_model
from tests.support.models import assert_same_state, golden_images, golden_model, mlp, randn, run
from tte_registry.engine import shortcuts

pytestmark = pytest.mark.usefixtures("tuned_small_models")


def beside_plain(model, batches, device, method="tent", **settings):
    """Checks the GPU's path against the eager PyTorch step, and returns the shortcuts it took."""
    settings = {"lr": 0.002, "ensemble": tte.Ensemble.paper(dropout=0.3), **settings}
    model, batches = model.to(device), batches.to(device)
    fused, plain = (
        tte.adapt(model, method, precision="fp32", backend=backend, execution=execution, **settings)
        for backend, execution in (("triton", "auto"), ("torch", "compacted"))
    )
    torch.testing.assert_close(run(fused, batches), run(plain, batches), atol=1e-4, rtol=1e-4)
    assert_same_state(fused, plain, atol=1e-4)
    assert fused.stats.selected_samples
    assert fused._runner.graphs.refusal is None
    return fused.settings["shortcuts"]


def hf_vit():
    config = hf.ViTConfig(
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=16,
        image_size=32,
        patch_size=8,
    )
    return hf.ViTForImageClassification(config).eval()


@pytest.mark.parametrize(
    "name", ["test_vit", "test_resnet", "test_convnext", "test_efficientnet", "hf_vit"]
)
def test_a_family_is_fused(graph_device, name):
    torch.manual_seed(0)
    model = hf_vit() if name == "hf_vit" else small_model(name)
    taken = beside_plain(model, randn(2, 2, 3, 32, 32), graph_device, norm_stats="source")
    assert "fusion" in taken


@pytest.mark.parametrize("name", ["gn", "bn"])
def test_single_samples_share_one_pass(graph_device, name):
    model, images = golden_model(name), golden_images()[:3, :1]
    assert "shared_pass" in beside_plain(model, images, graph_device, norm_stats="source")


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.on_activations = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if args and torch.is_tensor(args[0]) and args[0].ndim > 2 and not op.is_view:
            self.on_activations.append(op._schema.name.partition("::")[2])
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("name", "alone", "at_most"),
    [("test_resnet", ("relu_", "add_"), 0), ("test_vit", ("add", "gelu"), 3)],
)
def test_the_operators_beside_a_norm_run_inside_it(name, alone, at_most):
    """A ViT's adds that no norm follows: its positions, and two in its class-token block."""
    adapter = tte.adapt(small_model(name), "tent", backend="triton", precision="bf16")
    images = randn(2, 3, 32, 32)
    for _ in range(3):
        adapter.predict(images)
    with Operators() as operators:
        adapter.predict(images)
    assert sum(operator in alone for operator in operators.on_activations) <= at_most


def test_a_residual_blocks_two_gradients_are_added_inside_the_norm_before_it():
    """All but the first block's, which follows the pooling."""
    settings = {"ensemble": False, "backend": "triton", "norm_stats": "source"}
    adapter, images = tte.adapt(small_model("test_resnet"), "tent", **settings), randn(2, 3, 32, 32)
    adapter(images)
    with Operators() as operators:
        adapter(images)
    assert operators.on_activations.count("channel_norm_backward") > 4
    assert sum(operator in ("add", "add_") for operator in operators.on_activations) == 1


class Between(nn.Module):
    """Does something to the input or the result of an add that a LayerNorm follows."""

    def __init__(self, twist):
        super().__init__()
        self.twist, self.body = twist, mlp()
        self.first, self.second = nn.LayerNorm(8), nn.LayerNorm(8)

    def forward(self, x):
        branch = self.first(x) * 2
        return self.body(self.second(self.twist(x + branch, branch)))


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def overwrites_a_term(total, branch):
    branch.mul_(3)
    return total


@pytest.mark.parametrize(
    ("twist", "fused"),
    [
        (lambda total, branch: total, True),
        (lambda total, branch: total.mul_(2).add_(branch), True),
        (lambda total, branch: torch.stack([total, branch]).sum(0), True),
        (lambda total, branch: F.relu(total + total, inplace=True), True),
        (overwrites_a_term, False),
        (lambda total, branch: Doubles.apply(total) + branch, False),
    ],
)
def test_fusion_is_taken_only_where_it_gives_the_true_gradient(graph_device, twist, fused):
    assert ("fusion" in beside_plain(Between(twist), randn(2, 4, 8), graph_device)) == fused


def test_passes_that_a_forward_hook_watches_are_kept_apart(graph_device):
    model = mlp()
    model[2].register_forward_hook(lambda module, args, output: None)
    assert "shared_pass" not in beside_plain(model, randn(2, 1, 8), graph_device)


class ProjectsFirst(nn.Module):
    """Uses its products in another order than it calls them."""

    def __init__(self):
        super().__init__()
        self.norm, self.body = nn.LayerNorm(8), mlp()
        self.one, self.other, self.wide = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        x = self.norm(x)
        one, other = self.one(x), self.other(x)
        return self.body(F.gelu(self.wide(other.sin() * (3 * one).exp())))


class FirstHalf(tte.Method):
    @tte.hookimpl
    def tte_select(self, step):
        return torch.arange(len(step.inputs)) < 4


def test_a_product_with_its_gelu_keeps_the_tape_in_order(monkeypatch):
    outcomes = []
    for names in (shortcuts.NAMES, set()):
        monkeypatch.setattr(shortcuts, "NAMES", names)
        torch.manual_seed(0)
        settings = {"ensemble": False, "backend": "triton", "precision": "bf16"}
        adapter = tte.adapt(ProjectsFirst(), ["tent", FirstHalf()], **settings)
        outcomes.append((adapter(randn(8, 8)), adapter.state_dict()["optimizer.velocity"]))
        assert {"tape", "gelu_epilogue"} & names <= set(adapter.settings["shortcuts"])
    for found, expected in zip(*outcomes, strict=True):
        assert (found - expected).norm() < 0.05 * expected.norm()


def test_the_two_forms_of_gelu_differ_by_less_than_rounding_to_bf16():
    x = torch.linspace(-8, 8, 100_001)
    exact, rounded = F.gelu(x), F.gelu(x.bfloat16()).float()
    assert (F.gelu(x, approximate="tanh") - exact).norm() < 0.1 * (rounded - exact).norm()
