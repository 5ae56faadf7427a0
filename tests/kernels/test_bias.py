import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels import reference
from tests.kernels.reference import DTYPES, LAYOUTS, assert_matches, assert_same_bits, to_rows
from tte_kernels import update_bias_


def check_parity(logits, backend, momentum=0.5, mask=None):
    bias = LAYOUTS["strided"](torch.randn(logits.shape[1]).to(logits.device))
    rows = to_rows(logits) if mask is None else to_rows(logits)[mask.cpu().flatten()]
    expected = bias.cpu().double()
    if len(rows):
        mean = rows.where(rows > -math.inf, 0).mean(0)
        expected = float(momentum) * expected + (1 - float(momentum)) * mean
    assert update_bias_(bias, logits, momentum, backend, mask=mask) is bias
    assert_matches(bias, expected)


def with_nan_rows(shape, device):
    """Logits, and the mask of their rows that are not NaN."""
    mask = (torch.rand(shape[:1] + shape[2:]) < 0.6).to(device)
    return (torch.randn(shape) + 3).to(device).where(mask.unsqueeze(1), math.nan), mask


@pytest.fixture
def small_chunks(monkeypatch):
    """Make a few thousand rows take the route of millions."""
    monkeypatch.setattr("tte_kernels.bias_triton.MAX_SERIAL_TILES", 2)
    monkeypatch.setattr("tte_kernels.bias_triton.MIN_TILES_PER_CHUNK", 2)
    monkeypatch.setattr("tte_kernels.bias_triton.MAX_CHUNKS", 4)


@given(
    shape=reference.shapes,
    dtype=st.sampled_from(DTYPES),
    arrange=reference.layouts,
    momentum=st.floats(0, 1),
    masked=st.booleans(),
    seed=st.integers(0, 2**16),
)
def test_matches_float64(device, backend, shape, dtype, arrange, momentum, masked, seed):
    torch.manual_seed(seed)
    logits, mask = with_nan_rows(shape, device)
    if not masked:
        logits, mask = logits.nan_to_num(1), None
    check_parity(arrange(logits.to(dtype)), backend, momentum, mask)


@pytest.mark.parametrize("shape", [(3, 1), (200, 10), (3, 1000), (3, 1025), (1, 21843)], ids=str)
def test_sizes_around_the_tiles(device, backend, shape):
    check_parity(torch.randn(shape).to(device), backend, torch.tensor(0.25, device=device))


def test_expanded_logits_and_mask(device, backend):
    mask = torch.tensor([True, False, True], device=device).expand(4, 3)
    check_parity(torch.randn(1, 5, 3).to(device).expand(4, 5, 3), backend, mask=mask)


def test_ruled_out_classes_count_as_zero(device, backend):
    logits = torch.tensor([[-math.inf, 2, 4], [-math.inf, -math.inf, 2]], device=device)
    assert_matches(update_bias_(torch.ones(3, device=device), logits, 0.5, backend), [0.5, 1, 2])


@pytest.mark.parametrize("shape", [(2, 40, 9, 17), (300, 20)], ids=str)
def test_many_rows_are_summed_in_chunks(triton_device, small_chunks, shape):
    logits, mask = with_nan_rows(shape, triton_device)
    check_parity(logits, "triton", mask=mask)
    check_parity(logits.nan_to_num(1), "triton")
    bias, closed = logits.new_ones(shape[1]), torch.tensor(False, device=triton_device)
    update_bias_(bias, logits, 0.5, "triton", gate=closed)
    update_bias_(bias, logits, 0.5, "triton", mask=torch.zeros_like(mask))
    assert (bias == 1).all()


@pytest.mark.parametrize(("shape", "axis"), [((3, 3), 0), ((3, 3), 1), ((3, 3, 3), 0)], ids=str)
def test_offsets_past_32_bits(triton_device, shape, axis):
    check_parity(reference.far_apart(torch.randn(shape).half().to(triton_device), axis), "triton")


@pytest.mark.parametrize("reason", ["empty", "mask", "gate", "gate_with_mask"])
def test_nothing_to_learn_changes_no_bit(device, backend, reason):
    bias = torch.tensor([-0.0, 1e-42, 0.1], device=device)
    before, logits = bias.clone(), torch.full((4, 3), math.nan, device=device)
    nothing = torch.zeros(4, dtype=torch.bool, device=device)
    options = {
        "empty": {},
        "mask": {"mask": nothing, "gate": ~nothing[0]},
        "gate": {"gate": nothing[0]},
        "gate_with_mask": {"mask": ~nothing, "gate": nothing[0]},
    }[reason]
    update_bias_(bias, logits[:0] if reason == "empty" else logits, 0.9, backend, **options)
    assert_same_bits(bias, before)


def test_open_gate_updates_once_and_records_no_gradient(device, backend):
    bias, logits = torch.zeros(3, device=device), torch.ones(2, 3, device=device)
    gate = torch.tensor(True, device=device)
    update_bias_(bias, logits.requires_grad_(), 0.9, backend, gate=gate)
    assert_matches(bias, [0.1] * 3)
    assert not bias.requires_grad
