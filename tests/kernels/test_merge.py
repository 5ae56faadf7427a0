import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.reference import DTYPES, LAYOUTS, assert_matches, assert_same_bits
from tte_kernels import AdaptiveMomentum, ema_merge_, sgd_merge_


def adaptive(device, divergence=0.5, seen=100, peak=1.0, ramp_samples=100, temperature=2.0):
    state = (torch.tensor(value, device=device) for value in (divergence, seen, -1.0))
    divergence, seen, out = state
    return AdaptiveMomentum(divergence, seen, peak, ramp_samples, temperature, out)


def test_first_call_merges_once(device, backend):
    ensemble = torch.zeros(1300, device=device)
    assert ema_merge_(ensemble, torch.ones_like(ensemble), 0.9, backend) is ensemble
    assert_matches(ensemble, [0.1] * 1300)


@given(
    count=st.sampled_from([0, 1, 7, 1024, 1025, 3000]),
    dtype=st.sampled_from(DTYPES),
    momentum=st.floats(0, 1),
    on_device=st.booleans(),
)
def test_merge_matches_float64(device, backend, count, dtype, momentum, on_device):
    padded = torch.randn(count + 2).to(device)
    adapter, expected = torch.randn(count).to(device, dtype), padded.double()
    expected[1:-1] = momentum * expected[1:-1] + (1 - momentum) * adapter.double()
    given_momentum = torch.tensor(momentum, device=device) if on_device else momentum
    ema_merge_(padded[1:-1], adapter, given_momentum, backend)
    assert_matches(padded, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_merge_of_any_layout(device, backend, layout):
    ensemble, adapter = torch.randn(2, 3, 4, 5).to(device)
    expected = 0.75 * ensemble.double() + 0.25 * adapter[0].double()
    ensemble = LAYOUTS[layout](ensemble)
    ema_merge_(ensemble, adapter[0].expand_as(ensemble), 0.75, backend)
    assert_matches(ensemble, expected)


def test_momentum_one_keeps_and_zero_copies_exactly(device, backend):
    ensemble, adapter = torch.randn(2, 100).to(device)
    before = ensemble.clone()
    assert_same_bits(ema_merge_(ensemble, adapter, 1, backend), before)
    assert_same_bits(ema_merge_(ensemble, adapter, 0, backend), adapter)


def test_momentum_near_one_keeps_its_precision(device, backend):
    ensemble = torch.zeros(1, device=device)
    assert_matches(ema_merge_(ensemble, ensemble + 1e7, 1 - 1e-7, backend), [1.0])


def test_small_steps_from_a_bf16_adapter_accumulate(device, backend):
    ensemble = torch.ones(4, device=device)
    adapter = torch.full_like(ensemble, 2, dtype=torch.bfloat16)
    for _ in range(1000):
        ema_merge_(ensemble, adapter, 0.999, backend)
    assert_matches(ensemble, [1.632305] * 4)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"seen": 0}, 0),
        ({"seen": 25, "peak": 0.8}, 0.2),
        ({"seen": 99}, 0.99),
        ({"seen": 100}, math.exp(-0.25)),
        ({"seen": 2**40, "peak": 0.5}, 0.5 * math.exp(-0.25)),
        ({"seen": 2**32, "ramp_samples": 2**34}, 0.25),
        ({"seen": 0, "ramp_samples": 0}, math.exp(-0.25)),
        ({"seen": 0, "ramp_samples": 1}, 0),
        ({"temperature": math.inf, "peak": 0.999}, 0.999),
        ({"divergence": -0.1}, 1),
        ({"divergence": math.inf}, 0),
    ],
    ids=str,
)
def test_adaptive_momentum(device, backend, settings, expected):
    momentum, ensemble = adaptive(device, **settings), torch.ones(1100, device=device)
    ema_merge_(ensemble, torch.zeros_like(ensemble), momentum, backend)
    assert_matches(momentum.out, expected)
    assert_matches(ensemble, [expected] * 1100)


@given(
    count=st.sampled_from([1, 7, 1025]),
    momentum=st.sampled_from([0, 0.9]),
    nesterov=st.booleans(),
    anchored=st.booleans(),
    merged=st.booleans(),
    on_device=st.booleans(),
)
def test_steps_match_torch_sgd(
    device, backend, count, momentum, nesterov, anchored, merged, on_device
):
    weights, source, ensemble, *gradients = torch.randn(6, count).to(device)
    velocity = torch.zeros_like(weights)
    expected, expected_ensemble = weights.double(), ensemble.double()
    optimizer = torch.optim.SGD([expected], 0.1, momentum, nesterov=nesterov and momentum > 0)
    scalar = (lambda value: torch.tensor(value, device=device)) if on_device else (lambda x: x)
    options = {"momentum": momentum, "nesterov": nesterov, "anchor": scalar(0.25)}
    options |= {"gate": scalar(True)} if on_device else {}
    options |= {"source": source} if anchored else {}
    options |= {"ensemble": ensemble, "ensemble_momentum": scalar(0.7)} if merged else {}
    for gradient in gradients:
        sgd_merge_(weights, velocity, gradient, scalar(0.1), backend, **options)
        expected.grad = gradient.double()
        optimizer.step()
        if anchored:
            expected += 0.25 * (source - expected)
        if merged:
            expected_ensemble = 0.7 * expected_ensemble + 0.3 * expected
    assert_matches(weights, expected)
    assert_matches(ensemble, expected_ensemble)


def test_step_merges_the_updated_weights_at_the_adaptive_momentum(device, backend):
    weights, velocity, ensemble = torch.zeros(3, 5, device=device)
    momentum, gate = adaptive(device, seen=25), torch.tensor(True, device=device)
    merge = {"ensemble": ensemble, "ensemble_momentum": momentum}
    sgd_merge_(weights, velocity, weights - 1, 2, backend, gate=gate, **merge)
    assert_matches(ensemble, [1.5] * 5)
    assert_matches(momentum.out, 0.25)


def test_closed_gate_changes_no_bit(device, backend):
    state = torch.tensor([-0.0, 1e-42, 0.1], device=device).repeat(3, 400)
    before, (weights, velocity, ensemble) = state.clone(), state
    poison, gate = torch.full_like(weights, math.nan), torch.tensor(False, device=device)
    momentum = adaptive(device, divergence=math.nan)
    options = {"source": poison, "anchor": 0.1, "ensemble": ensemble, "ensemble_momentum": momentum}
    sgd_merge_(weights, velocity, poison, 0.1, backend, gate=gate, **options)
    ema_merge_(ensemble, poison, momentum, backend, gate=gate)
    assert_same_bits(state, before)
    assert momentum.out == -1


def test_autograd_learns_of_the_update(device, backend):
    weights = torch.ones(3, device=device, requires_grad=True)
    loss = weights.square().sum()
    sgd_merge_(weights, torch.zeros_like(weights), torch.ones_like(weights), 0.1, backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
