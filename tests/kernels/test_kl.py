import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels import reference
from tests.kernels.reference import DTYPES, LAYOUTS, assert_matches, layouts, shapes, to_rows
from tte_kernels import debias, reverse_kl, update_bias_


def draw(shape, device, dtype=torch.float32):
    """Logits, teacher logits and a bias. Most rows lean towards the bias, so de-biasing acts."""
    bias = torch.randn(shape[1])
    teacher = 2 * torch.randn(shape) + bias.view(-1, *[1] * (len(shape) - 2))
    return (
        (teacher + torch.randn(shape)).to(device, dtype),
        teacher.to(device, dtype),
        bias.to(device),
    )


def check_parity(logits, teacher, bias, backend, **options):
    logits = logits.detach().requires_grad_()
    kl = reverse_kl(logits, teacher, bias, backend=backend, **options)
    assert (kl.shape, kl.dtype) == (logits[:, 0].shape, torch.float32)
    upstream = torch.randn(kl.shape).to(kl.device)
    (gradient,) = torch.autograd.grad(kl, logits, upstream)
    expected_kl, expected_gradient = reference.reverse_kl(
        logits, teacher, bias, upstream, **options
    )
    assert_matches(kl.flatten(), expected_kl)
    assert_matches(to_rows(gradient).to(logits.dtype), expected_gradient)


@pytest.mark.parametrize("low", [-200.0, -math.inf, torch.finfo(torch.float32).min])
def test_known_value_and_gradient(device, backend, low):
    logits = torch.tensor([[0, 0, low]], device=device, requires_grad=True)
    teacher = torch.tensor([[math.log(3), 0, low]], device=device)
    kl = reverse_kl(logits, teacher, torch.zeros(3, device=device), backend=backend)
    kl.sum().backward()
    assert_matches(kl, [0.143841])
    assert_matches(logits.grad, [[-0.274653, 0.274653, 0]])


@given(
    shape=shapes,
    dtype=st.sampled_from(DTYPES),
    arrange=st.tuples(layouts, layouts),
    alpha=st.sampled_from([0, 0.5, 3.0]),
    cap=st.booleans(),
    seed=st.integers(0, 2**16),
)
def test_matches_float64(device, backend, shape, dtype, arrange, alpha, cap, seed):
    torch.manual_seed(seed)
    logits, teacher, bias = draw(shape, device, dtype)
    check_parity(arrange[0](logits), arrange[1](teacher), bias, backend, alpha=alpha, cap=cap)


@pytest.mark.parametrize(
    ("shape", "cap"),
    [
        ((3, 1), True),
        ((70, 10), True),
        ((3, 1000), False),
        ((3, 1025), True),
        ((1, 21843), False),
        ((2, 19, 5, 9), True),
        ((2, 3, 2, 3, 4), False),
    ],
    ids=str,
)
def test_sizes_around_the_tiles(device, backend, shape, cap):
    check_parity(*draw(shape, device), backend, cap=cap)


def test_one_row_per_thread(triton_device, monkeypatch):
    monkeypatch.setattr("tte_kernels.kl_triton.MANY_ROWS", 1)
    logits, teacher, bias = draw((2, 4, 15, 20), triton_device)
    logits[0, 0] = teacher[0, 0] = -math.inf
    check_parity(logits, teacher.round(), bias, "triton", cap=True)


@pytest.mark.parametrize("layout", [*LAYOUTS, "expanded"])
def test_layouts(device, backend, layout):
    arrange = LAYOUTS.get(layout, lambda x: x[:1].expand_as(x))
    logits, teacher, bias = draw((3, 10), device)
    check_parity(arrange(logits), arrange(teacher), LAYOUTS["strided"](bias), backend, cap=True)


@pytest.mark.parametrize(("shape", "axis"), [((3, 3), 0), ((3, 3), 1), ((3, 3, 3), 0)], ids=str)
def test_offsets_past_32_bits(triton_device, shape, axis):
    logits, teacher, bias = draw(shape, triton_device, torch.float16)
    logits, teacher = reference.far_apart(logits, axis), reference.far_apart(teacher, axis)
    check_parity(logits, teacher, bias, "triton")


@pytest.mark.parametrize("cap", [False, True])
def test_ruled_out_classes_fill_a_whole_tile(device, backend, cap):
    logits, teacher, bias = draw((2, 1100), device)
    logits[:, :1030] = teacher[:, :1024] = -math.inf
    check_parity(logits, teacher, bias, backend, cap=cap)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_class_that_only_the_teacher_rules_out_costs_infinity(device, backend):
    logits, teacher, bias = draw((1, 5), device)
    teacher[0, 2] = -math.inf
    assert reverse_kl(logits, teacher, bias, backend=backend).item() == math.inf


def test_large_logits_keep_their_precision(device, backend):
    logits, teacher, bias = draw((3, 10), device)
    check_parity(logits + 1e4, teacher - 1e4, 0 * bias, backend)


@pytest.mark.parametrize("classes", [6, 1030])
def test_cap_takes_the_first_of_tied_classes(device, backend, classes):
    logits, teacher, bias = draw((2, classes), device)
    teacher[:, 1] = teacher[0, -1] = teacher[1, 0] = 20
    bias[0], bias[1], bias[-1] = 1, 5, 9
    check_parity(logits, teacher, bias, backend, cap=True)


def test_cap_stops_exactly_where_the_label_would_flip(device):
    _, teacher, bias = draw((200, 10), device)
    label = teacher.argmax(1, keepdim=True)
    free, capped = debias(teacher, bias), debias(teacher, bias, cap=True)
    flips = free.argmax(1) != label[:, 0]
    assert 20 < flips.sum() < 180
    assert_matches(capped.gather(1, label)[:, 0], capped.amax(1))
    assert_matches(*capped[flips].topk(2).values.T)
    assert torch.equal(capped[~flips], free[~flips])


def test_backward_scales_rows_and_can_be_repeated(device, backend):
    logits, teacher, bias = (x.requires_grad_() for x in draw((3, 10), device))
    before = logits.clone()
    kl = reverse_kl(logits, teacher, bias, backend=backend)
    upstream = torch.tensor([0, 1, 2.5], device=device)
    (scaled,) = torch.autograd.grad(kl, logits, upstream, retain_graph=True)
    kl.sum().backward()  # an upstream gradient of stride 0
    assert_matches(scaled, logits.grad * upstream[:, None])
    assert_matches(
        logits.grad, reference.reverse_kl(logits, teacher, bias.detach(), upstream**0)[1]
    )
    assert torch.equal(logits, before)
    assert teacher.grad is None
    assert bias.grad is None


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("cap", [False, True])
def test_non_finite_rows_stay_apart(device, backend, cap):
    logits, teacher, bias = draw((5, 10), device)
    upstream = torch.tensor([1.0, 0, 0, 0, 0], device=device)
    expected_kl, expected_gradient = reference.reverse_kl(logits, teacher, bias, upstream, cap=cap)
    logits[1, 3], logits[2, 3], teacher[3, 3], teacher[4] = math.nan, math.inf, math.nan, math.nan
    kl = reverse_kl(logits.requires_grad_(), teacher, bias, backend=backend, cap=cap)
    kl.backward(upstream)
    assert_matches(kl[0], expected_kl[0])
    assert kl[1:].isnan().all()
    assert_matches(logits.grad, expected_gradient)
    assert not logits.grad[1:].any()


def test_the_bias_may_move_before_backward(device, backend):
    logits, teacher, bias = draw((3, 10), device)
    _, expected = reference.reverse_kl(logits, teacher, bias, torch.ones(3))
    kl = reverse_kl(logits.requires_grad_(), teacher, bias, backend=backend)
    update_bias_(bias, logits, 0.0, backend)
    kl.sum().backward()
    assert_matches(logits.grad, expected)


def test_gradient_modes_and_autocast_change_nothing(device, backend):
    logits, teacher, bias = draw((3, 10), device)
    expected, _ = reference.reverse_kl(logits, teacher, bias, torch.ones(3))
    with torch.inference_mode():
        teacher = teacher.clone()
        assert_matches(reverse_kl(logits, teacher, bias, backend=backend), expected)
    with torch.autocast(device.type, torch.bfloat16):
        check_parity(logits, teacher, bias, backend)


@pytest.mark.parametrize("shape", [(0, 5), (0, 5, 2, 2), (2, 5, 0, 3)], ids=str)
def test_no_rows(device, backend, shape):
    logits, teacher, bias = draw(shape, device)
    kl = reverse_kl(logits.requires_grad_(), teacher, bias, backend=backend, cap=True)
    kl.sum().backward()
    assert (kl.shape, logits.grad.shape) == (logits[:, 0].shape, shape)


@pytest.mark.parametrize("launcher", ["forward", "backward"])
def test_parity_check_sees_one_planted_nan(triton_device, monkeypatch, launcher):
    from tte_kernels import kl_triton

    launch = getattr(kl_triton, launcher)

    def launch_and_plant(output, *args):
        launch(output, *args)
        output.view(-1)[1] = math.nan

    monkeypatch.setattr(kl_triton, launcher, launch_and_plant)
    with pytest.raises(AssertionError, match="Mismatched elements: 1 /"):
        check_parity(*draw((3, 10), triton_device), "triton")
