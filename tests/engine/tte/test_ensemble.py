"""TTE as published, against the plain-PyTorch transcription that imports nothing of ours."""

import itertools

import pytest
import torch

import tte_kernels
import tte_registry as tte
from tests.support.baseline import Baseline
from tests.support.models import (
    assert_same_state,
    golden_images,
    golden_model,
    mlp,
    occlude,
    randn,
    run,
)
from tte_registry.engine import shortcuts
from tte_registry.engine.passes.draws import Draws

pytestmark = pytest.mark.usefixtures("trusting")

PAPER = {"temperature": 2.0, "dropout": 0.3, "ramp_samples": 24}
OPTIONS = {
    "tent": {},
    "sar": {"entropy_margin": 0.3},
    "deyo": {"transform": occlude, "plpd_threshold": 0.1},
}


def dropout_mask(step, shape):
    draws = Draws(torch.tensor(0), torch.tensor(step), first_row=0).per_row(shape[0], shape[1:])
    return (draws >= PAPER["dropout"]) / (1 - PAPER["dropout"])


def follow_the_transcription(network, method, execution, **options):
    model, options = golden_model(network), {"lr": 0.005, **OPTIONS[method], **options}
    plain = Baseline(model, method, dropout_mask=dropout_mask, **PAPER, **options)
    ensemble = tte.Ensemble.paper(**PAPER)
    adapter = tte.adapt(
        model, method, ensemble=ensemble, norm_stats="batch", execution=execution, **options
    )
    for images in golden_images():
        torch.testing.assert_close(adapter(images), plain(images), atol=1e-4, rtol=0)
        assert adapter.stats.selected_share == plain.selected.float().mean()
    state = adapter.state_dict()
    torch.testing.assert_close(state["weights"], plain.weights(), atol=2e-5, rtol=0)
    torch.testing.assert_close(
        state["ensemble.weights"], plain.ensemble_weights(), atol=2e-5, rtol=0
    )
    torch.testing.assert_close(state["ensemble.bias"], plain.bias, atol=2e-5, rtol=0)
    return adapter


@pytest.mark.parametrize("execution", ["compacted", "masked"])
@pytest.mark.parametrize("network", ["vit", "gn", "bn"])
@pytest.mark.parametrize("method", OPTIONS)
def test_the_published_step(method, network, execution):
    adapter = follow_the_transcription(network, method, execution)
    assert 0 < adapter.stats.momentum < 1
    assert adapter.stats.selected_samples >= 20


@pytest.mark.parametrize("execution", ["compacted", "masked"])
def test_sar_recovers_completely(execution):
    adapter = follow_the_transcription("vit", "sar", execution, recovery_threshold=0.4)
    assert 0 < adapter.stats.resets < 9


@pytest.mark.parametrize("execution", ["compacted", "masked"])
def test_steps_with_nothing_selected_are_skipped(execution):
    adapter = follow_the_transcription("gn", "deyo", execution, plpd_threshold=0.8)
    assert 0 < adapter.stats.skips < 9


class AdamTent(tte.Method):
    @tte.hookimpl
    def tte_optimizer(self):
        return tte.Adam()

    @tte.hookimpl
    def tte_loss(self, step):
        return step.entropy


@pytest.mark.parametrize("execution", ["compacted", "masked"])
def test_adam_takes_the_ensemble_too(execution):
    model = golden_model("gn")
    plain = Baseline(model, "tent", dropout_mask=dropout_mask, **PAPER)
    plain.optimizer = torch.optim.Adam(plain.parameters, 0.002)
    ensemble = tte.Ensemble.paper(**PAPER)
    adapter = tte.adapt(model, AdamTent(), ensemble=ensemble, lr=0.002, execution=execution)
    torch.testing.assert_close(
        run(adapter, golden_images()), run(plain, golden_images()), atol=1e-4, rtol=0
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off")
@pytest.mark.parametrize("execution", ["compacted", "masked"])
@pytest.mark.parametrize("ensemble", [tte.Ensemble.paper(**PAPER), tte.Ensemble(**PAPER)])
@pytest.mark.parametrize("method", ["sar+deyo", AdamTent])
def test_a_run_through_the_triton_kernels_equals_the_pytorch_one(
    method, ensemble, execution, monkeypatch
):
    pytest.importorskip("triton")
    monkeypatch.setattr(shortcuts, "NAMES", set())  # The fused norms have tests of their own.
    settings = {"ensemble": ensemble, "lr": 0.002, "execution": execution}
    fused, plain = (
        tte.adapt(golden_model("gn"), method, backend=b, **settings) for b in ("triton", "torch")
    )
    images = golden_images()[:5]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        first = fused(images[0])
    logits = torch.cat([first[None], run(fused, images[1:])])

    torch.testing.assert_close(logits, run(plain, images), atol=1e-5, rtol=1e-5)
    assert_same_state(fused, plain, atol=1e-5)
    kernels = {event.name for event in profile.events() if event.name.startswith("tte_kernels::")}
    assert len(kernels) == 4, "the KL's two directions, the merge and the bias"


def trajectory(ensemble, steps=6):
    """The adapter's and the ensemble's weights after each step."""
    adapter = tte.adapt(mlp(), "tent", ensemble=ensemble, lr=0.05)
    states = [adapter.state_dict()]
    for inputs in randn(steps, 4, 8):
        adapter(inputs)
        states.append(adapter.state_dict())
    return (
        torch.stack([state[name] for state in states]) for name in ("weights", "ensemble.weights")
    )


@pytest.mark.parametrize("interval", [1, 3])
def test_swa_is_the_plain_average(interval):
    weights, averaged = trajectory(tte.Ensemble.paper(averaging="swa", swa_interval=interval))
    torch.testing.assert_close(averaged[-1], weights[::interval].mean(0))


def test_constant_momentum():
    settings = tte.Ensemble.paper(averaging="constant", ensemble_momentum=0.7, ramp_samples=0)
    weights, averaged = trajectory(settings)
    torch.testing.assert_close(averaged[1:], 0.7 * averaged[:-1] + 0.3 * weights[1:])


@pytest.mark.parametrize("divergence", ["reverse", "forward", "none"])
def test_the_divergence_in_the_loss(divergence):
    model, (first, second) = mlp(), randn(2, 4, 8)
    settings = tte.Ensemble.paper(divergence=divergence, dropout=0.0, ensemble_momentum=1.0)
    adapter = tte.adapt(model, "tent", ensemble=settings, lr=0.0)
    adapter(first)
    target = tte_kernels.debias(model(second), adapter.state_dict()["ensemble.bias"])
    student, teacher = (torch.distributions.Categorical(logits=z) for z in (model(second), target))
    pairs = {"reverse": (student, teacher), "forward": (teacher, student), "none": (student,) * 2}
    adapter(second)
    expected = student.entropy() + torch.distributions.kl_divergence(*pairs[divergence])
    assert adapter.stats.loss == pytest.approx(expected.mean().item(), abs=1e-6)


def test_single_pass_equals_an_ensemble_without_memory():
    settings = [{"single_pass": True}, {"ensemble_momentum": 0.0}]
    adapters = [
        tte.adapt(golden_model("vit"), "deyo", ensemble=tte.Ensemble.paper(**setting), lr=0.01)
        for setting in settings
    ]
    single, double = (run(adapter, golden_images()) for adapter in adapters)
    torch.testing.assert_close(single, double, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "setting",
    [
        {"dropout": 1.0},
        {"temperature": 0},
        {"ramp_samples": -1},
        {"divergence": "kl"},
        {"cap": "no"},
    ],
)
def test_bad_settings_are_named(setting):
    with pytest.raises(tte.TTEError, match=next(iter(setting))):
        tte.Ensemble(**setting)


def test_draws_are_uniform_and_follow_from_seed_step_and_row():
    def draw(seed=0, step=0, first_row=0, rows=64):
        return Draws(torch.tensor(seed), torch.tensor(step), first_row).per_row(rows, (512,))

    assert torch.equal(draw()[40:], draw(first_row=40, rows=24))
    draws = Draws(torch.tensor(0), torch.tensor(0), 0)
    samples = [draws.per_row(64, (512,)) for _ in range(2)] + [draw(seed=1), draw(step=1)]
    for sample in samples:
        counts = sample.histc(16, 0, 1)
        assert ((counts - 2048).abs() < 5 * 2048**0.5).all()
    shifted = [samples[0].roll(1, axis) for axis in (0, 1)]
    for one, other in itertools.combinations(samples + shifted, 2):
        assert torch.corrcoef(torch.stack([one, other]).flatten(1))[0, 1].abs() < 5 / 2**7.5
