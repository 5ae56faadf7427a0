import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import tte_kernels as k
from tests.kernels import norm_reference
from tests.kernels.norm_reference import EVERYTHING, assert_close, parameters
from tests.kernels.reference import DTYPES, LAYOUTS

ROWS = torch.tensor([False, True])
NORMS = {
    "two groups": {"groups": 2},
    "frozen": {},
    "nothing stored": {"stored": None},
    "blend": {"share": torch.tensor(0.3), "rows": ROWS},
    "prior": {"share": 0.6, "as_prior": True, "rows": ROWS},
}
every_norm = pytest.mark.parametrize("norm", NORMS)
both_layouts = pytest.mark.parametrize("layout", ["contiguous", "classes_last"])


def read_by(readers, norm):
    """A norm whose result is the sum of what each reader makes of it."""

    def read(**arguments):
        y = tree_leaves(norm(**arguments))[0]
        return (sum(reader(y).roll(place, 1) for place, reader in enumerate(readers)),)

    return read if readers else norm


@pytest.fixture
def check(device, backend):
    def run(
        norm, shape, dtype=torch.float32, samples=0, layout="contiguous", learning=EVERYTHING, **own
    ):
        x, residual = (LAYOUTS[layout](t) for t in (torch.randn(2, *shape) + 1).to(device, dtype))
        arguments = {"x": x, "residual": residual, "relu": True, "eps": 1e-2}
        arguments |= parameters(shape[1], samples, device) | NORMS[norm] | own
        readers = arguments.pop("readers", None)
        name = "group_norm" if "groups" in arguments else "batch_norm"
        if name == "batch_norm":
            arguments.setdefault("stored", tuple(torch.rand(2, shape[1]).to(device) + 0.5))
        return norm_reference.check(
            read_by(readers, partial(getattr(k, name), backend=backend)),
            read_by(readers, getattr(norm_reference, name)),
            {key: v.to(device) if torch.is_tensor(v) else v for key, v in arguments.items()},
            learning,
            LAYOUTS[layout],
        )

    return run


@every_norm
@pytest.mark.parametrize("shape", [(6, 10), (4, 6, 5), (2, 6, 2, 3, 3)], ids=str)
def test_shapes(check, norm, shape):
    check(norm, shape)


@every_norm
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_low_precision(check, norm, dtype):
    check(norm, (4, 6, 3, 3), dtype, residual=None)


@every_norm
def test_float64(check, gpu_tiles, norm):
    own = {"share": 0.25} if "share" in NORMS[norm] else {}  # A launch rounds it to fp32.
    own["weight"], own["bias"] = torch.randn(2, 34, dtype=torch.float64)
    check(norm, (2, 34, 13, 11), torch.float64, layout="classes_last", **own)


@every_norm
@both_layouts
def test_many_tiles_and_the_layout_is_kept(check, gpu_tiles, monkeypatch, norm, layout):
    monkeypatch.setattr("tte_kernels.channel_norm_fused.PROGRAMS", 2)
    shape = (4, 2, 50, 45) if layout == "contiguous" else (2, 34, 13, 11)
    y = check(norm, shape, layout=layout)[0]
    assert y.stride() == LAYOUTS[layout](torch.empty(shape)).stride()


@pytest.mark.parametrize("layout", ["transposed", "strided"])
def test_other_layouts(check, layout):
    check("blend", (2, 4, 3, 5), layout=layout)


@both_layouts
@pytest.mark.parametrize(("channels", "groups"), [(4, 4), (36, 12), (80, 2), (1026, 1)])
def test_group_sizes(check, gpu_tiles, channels, groups, layout):
    check("two groups", (1, channels, 2, 3), layout=layout, groups=groups)


@every_norm
def test_a_set_of_parameters_for_each_sample(check, norm):
    check(norm, (4, 6, 3), samples=2)


@pytest.mark.parametrize("norm", ["two groups", "frozen"])
def test_sets_of_parameters_over_many_tiles(check, gpu_tiles, norm):
    check(norm, (4, 18, 12, 11), samples=2, layout="classes_last")


@pytest.mark.parametrize("norm", ["two groups", "frozen", "blend"])
@pytest.mark.parametrize("learning", [["x"], ["residual"], ["weight", "bias"]], ids=str)
@pytest.mark.parametrize("options", [{}, {"relu": False}, {"residual": None}], ids=str)
def test_some_gradients_alone(check, norm, learning, options):
    check(norm, (2, 4, 5), learning=learning, **options)


@pytest.mark.parametrize("norm", ["two groups", "frozen", "blend"])
@pytest.mark.parametrize("options", [{}, {"relu": False}, {"residual": None}], ids=str)
@pytest.mark.parametrize("readers", [[k.branch], [k.branch, torch.clone, k.branch]], ids=len)
def test_the_gradients_of_several_readers_add_up(check, norm, options, readers):
    check(norm, (2, 4, 3, 3), layout="classes_last", readers=readers, **options)


@every_norm
def test_a_first_layer_in_channels_last(check, norm):
    check(norm, (2, 4, 3, 3), layout="classes_last", learning=["weight", "bias"])


@pytest.mark.parametrize("norm", ["two groups", "frozen", "nothing stored"])
@pytest.mark.parametrize("absent", [["weight"], ["weight", "bias"]], ids=str)
def test_absent_parameters(check, norm, absent):
    check(norm, (2, 4, 5), **dict.fromkeys(absent))


@pytest.mark.parametrize(
    "options",
    [
        {"share": 1.0, "as_prior": True},
        {"share": torch.tensor(1.0), "as_prior": True, "rows": None},
        {"share": torch.tensor(0.0)},
        {"rows": torch.tensor([False, False])},
        {"stored": None},
    ],
    ids=str,
)
def test_extreme_blends(check, options):
    check("blend", (4, 3, 5), **options)


@pytest.mark.parametrize("norm", ["nothing stored", "prior"])
def test_one_value_for_each_channel(check, norm):
    check(norm, (1, 3), rows=None)


def test_the_relu_keeps_nan(device, backend):
    x, stored = torch.tensor([[math.nan], [-1.0]]).to(device), tuple(torch.ones(2, 1).to(device))
    y = k.batch_norm(x, None, None, 1e-5, backend, stored=stored, relu=True)[0]
    assert y[0].isnan() and y[1] == 0


@both_layouts
@pytest.mark.parametrize("shape", [(6, 3, 2, 2), (6, 3, 40, 41)], ids=str)
def test_moments_of_a_large_mean_beside_rows_of_nan(device, backend, gpu_tiles, shape, layout):
    """The mean of squares less the square of the mean would be wrong by about 0.1."""
    x, rows = torch.randn(shape) + 1000, torch.tensor([False, True, True])
    x[:2] = math.nan
    expected_mean, expected_variance = norm_reference.moments(x.double(), rows)
    x = LAYOUTS[layout](x).to(device).requires_grad_()
    mean, variance = k.moments(x, backend, rows=rows.to(device))
    assert not mean.requires_grad
    assert_close(mean, expected_mean)
    torch.testing.assert_close(variance.cpu(), expected_variance.float(), rtol=2e-4, atol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_moments_of_all_rows_and_of_none(device, backend, dtype):
    x = torch.randn(5, 40).to(device, dtype)
    for rows in (None, torch.zeros(5, dtype=torch.bool, device=device)):
        expected = norm_reference.moments(x.double(), rows)
        for actual, value in zip(k.moments(x, backend, rows=rows), expected, strict=True):
            assert actual.dtype == torch.float32
            assert_close(actual, value)


def test_the_pytorch_forms_are_the_functional_calls(device):
    x, (weight, bias, mean, var) = torch.randn(3, 4, 5).to(device), torch.rand(4, 4).to(device)
    actual = k.group_norm(x, 2, weight, bias, 1e-5, "torch")
    assert torch.equal(actual, F.group_norm(x, 2, weight, bias))
    for share in (0, 1):
        actual = k.batch_norm(x, weight, bias, 1e-5, "torch", stored=(mean, var), share=share)[0]
        assert torch.equal(actual, F.batch_norm(x, mean, var, weight, bias, training=share == 1))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_offsets_past_32_bits(layout):
    if torch.cuda.mem_get_info()[0] < 2**34:
        pytest.skip("needs 16 GiB of GPU memory")
    shape, rows = (33, 64, 1024, 1024), torch.arange(33, device="cuda") == 32
    x = torch.empty(shape, dtype=torch.bfloat16, device="cuda", memory_format=layout).zero_()
    x[-1].normal_()
    y = k.batch_norm(x, None, None, 1e-5, "triton", stored=None, rows=rows)[0]
    assert_close(y[-1:], norm_reference.batch_norm(x[-1:].double(), None, None, 1e-5, None)[0])
