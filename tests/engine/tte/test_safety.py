"""The default ensemble's safeguards."""

import math

import pytest
import torch
from torch import nn

import tte_registry as tte
from tests.support.digits import accuracy, digit_network
from tests.support.models import assert_same_state, mlp, randn, run
from tte_registry.data.digits import DigitStream

EXECUTIONS = ["masked", "compacted"]


class Favour(tte.Method):
    """Learns to answer 3, whatever it sees."""

    @tte.hookimpl
    def tte_loss(self, step):
        return -5 * step.log_probs[:, 3]


def sure_mlp():
    model = mlp()
    model[-1].weight.data *= 4
    return model


def test_the_default_survives_a_stream_that_ruins_the_published_form():
    stream = DigitStream("noise", batch_size=32, lr=0.05, run_length=640, samples=3200)
    model, batches = digit_network(), list(stream.batches())
    published, default = (
        tte.adapt(model, "tent", lr=stream.lr, ensemble=make(**stream.ensemble_options))
        for make in (tte.Ensemble.paper, tte.Ensemble)
    )
    source = accuracy(model, batches)
    assert accuracy(published, batches) < source - 10
    assert accuracy(default, batches) > source - 1


def test_the_watch_serves_an_adapter_that_helps():
    stream = DigitStream("contrast", batch_size=32, lr=0.02, run_length=8, samples=2400)
    model, batches = digit_network(), list(stream.batches())
    adapter = tte.adapt(model, "tent", lr=0.02, ensemble=tte.Ensemble(**stream.ensemble_options))
    assert accuracy(adapter, batches) > accuracy(model, batches) + 3


@pytest.mark.parametrize("execution", EXECUTIONS)
def test_with_nothing_to_gain_the_source_answers_while_the_adapter_learns(execution):
    model, batches = sure_mlp(), randn(12, 32, 8)
    adapter = tte.adapt(model, "tent", execution=execution)
    logits, expected = run(adapter, batches), model(batches)

    torch.testing.assert_close(logits, expected)
    assert adapter.stats.source_samples == 12 * 32
    torch.testing.assert_close(adapter.predict(batches[0]), expected[0])
    torch.testing.assert_close(adapter.export().state_dict(), model.state_dict())
    assert not torch.allclose(adapter.export("adapter")(batches[0]), expected[0])


@pytest.mark.parametrize("share", [0.0, 0.5, 1.0])
def test_the_answer_lies_a_share_of_the_way_to_the_ensemble(share):
    adapter, batch = tte.adapt(mlp(), "tent", lr=0.1), randn(32, 8)
    source = adapter.state_dict()["weights"]
    run(adapter, randn(4, 32, 8))
    state = adapter.state_dict()
    adapter.load_state_dict(state | {"watch.trust": torch.tensor(share)})

    exported = adapter.export()
    moved = tte.adapt(exported, "tent").state_dict()["weights"] - source
    assert (state["ensemble.weights"] - source).abs().max() > 0.01
    torch.testing.assert_close(moved, share * (state["ensemble.weights"] - source))
    torch.testing.assert_close(adapter(batch), exported(batch))


@pytest.mark.parametrize("execution", EXECUTIONS)
@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo().min])
@pytest.mark.parametrize("classes", [10, 100])
def test_a_class_that_the_head_masks_harms_no_safeguard(classes, mask, execution):
    model = mlp(classes)
    model[-1].bias.data[2] = mask
    adapter = tte.adapt(model, "tent", execution=execution)
    logits = run(adapter, randn(8, 32, 8))
    assert not logits.softmax(2)[..., 2].any()
    assert not any(tensor.isnan().any() for tensor in adapter.state_dict().values())
    assert (adapter.stats.skips, adapter.stats.invalid_samples) == (0, 0)


@pytest.mark.parametrize(("pace", "trusted"), [(1.0, True), (0.25, False)])
def test_an_adapter_that_has_collapsed_must_prove_more(pace, trusted):
    adapter = tte.adapt(mlp(), "tent", lr=0.0)
    run(adapter, randn(16, 32, 8))
    state = adapter.state_dict()
    state["watch.gain"][0] = 0.035 * state["watch.gain"][1]
    adapter.load_state_dict(state | {"watch.pace": torch.tensor(pace)})
    adapter(randn(8, 8))
    assert (adapter.state_dict()["watch.trust"] > 0) == trusted


@pytest.mark.parametrize(("top_share", "trusted"), [(0.1, True), (0.3, False)])
def test_where_one_class_is_common_doubt_is_no_reason_to_trust(top_share, trusted):
    adapter = tte.adapt(mlp(), lr=0.0)
    run(adapter, randn(32, 32, 8))
    state = adapter.state_dict()
    shares = torch.tensor([top_share, *[(1 - top_share) / 9] * 9])
    state["watch.votes"][0] = shares * state["watch.votes"][1]
    adapter.load_state_dict(state)
    adapter(randn(1, 8))
    assert adapter.stats.shift == 1
    assert (adapter.state_dict()["watch.trust"] > 0) == trusted


def test_a_method_that_collapses_at_once_never_answers():
    model, batches = digit_network(), list(DigitStream("clean", 8, 0, 1, 128).batches())
    source, unwatched = accuracy(model, batches), tte.Ensemble(watch=False)
    assert accuracy(tte.adapt(model, Favour(), lr=1.0, ensemble=unwatched), batches) < source - 30
    assert accuracy(tte.adapt(model, Favour(), lr=1.0), batches) == source


def until_rolled_back(adapter, batch_size):
    for batch in randn(2000 // batch_size, batch_size, 8):
        before = adapter.state_dict()
        adapter(batch)
        if adapter.stats.rollbacks:
            return before
    raise AssertionError("the collapse went unnoticed")


@pytest.mark.parametrize("single_pass", [False, True])
@pytest.mark.parametrize("batch_size", [3, 32])
def test_a_collapse_is_rolled_back_to_the_last_good_state(batch_size, single_pass):
    ensemble = tte.Ensemble(dropout=0.0, single_pass=single_pass)
    adapter = tte.adapt(mlp(), Favour(), lr=0.001 * batch_size, ensemble=ensemble)
    start = adapter.state_dict()
    good = start["weights"] + 0.1
    adapter.load_state_dict(start | {"watch.good": good})
    until_rolled_back(adapter, batch_size)

    state = adapter.state_dict()
    assert state["watch.pace"] == 0.5
    assert not state["optimizer.velocity"].any()
    torch.testing.assert_close(state["weights"], good, atol=0.03, rtol=0)
    torch.testing.assert_close(state["watch.good"], state["weights"].lerp(start["weights"], 0.5))


def test_the_good_state_follows_an_adapter_that_is_trusted():
    stream = DigitStream("contrast", batch_size=32, lr=0.02, run_length=8, samples=1280)
    adapter = tte.adapt(digit_network(), "tent", lr=0.02)
    source = adapter.state_dict()["weights"]
    accuracy(adapter, stream.batches())
    good, learnt = (adapter.state_dict()[name] - source for name in ("watch.good", "weights"))
    assert torch.cosine_similarity(good, learnt, dim=0) > 0.5
    assert 0 < good.norm() < learnt.norm()


def test_no_number_of_roll_backs_switches_learning_off():
    adapter = tte.adapt(mlp(), Favour(), lr=1.0)
    run(adapter, randn(100, 32, 8))
    assert adapter.stats.rollbacks > 4
    assert adapter.state_dict()["watch.pace"] >= 1 / 8


def test_blank_frames_teach_nothing():
    adapter = tte.adapt(digit_network(), "tent", lr=0.1)
    start = adapter.state_dict()["weights"]
    assert run(adapter, torch.zeros(8, 32, 1, 16, 16)).isfinite().all()
    assert torch.equal(adapter.state_dict()["weights"], start)
    assert adapter.state_dict()["watch.pace"] == 1


@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize("execution", EXECUTIONS)
def test_a_wild_sample_is_answered_and_not_learnt_from(execution, scale):
    adapter, batches = tte.adapt(mlp(), "tent", execution=execution), scale * (2 + randn(2, 32, 8))
    batches[1, 0] *= 255
    assert run(adapter, batches).isfinite().all()
    assert adapter.stats.selected_samples == 63


@pytest.mark.parametrize("method", ["auto", "tent"])
def test_a_class_that_really_fills_a_shifted_stream_is_not_unlearnt(method):
    stream = DigitStream("noise", batch_size=32, lr=0, run_length=1600, samples=1600)
    model, batches = digit_network(), list(stream.batches())
    assert 60 < accuracy(model, batches) <= accuracy(tte.adapt(model, method), batches) + 1


def test_the_pace_halves_the_update_and_recovers():
    full, slowed = (tte.adapt(mlp(), "tent", lr=0.1, ensemble=tte.Ensemble(anchor=0)) for _ in "ab")
    start = slowed.state_dict()
    slowed.load_state_dict(start | {"watch.pace": torch.tensor(0.5)})
    moves = []
    for adapter in (full, slowed):
        adapter(randn(32, 8))
        moves.append(adapter.state_dict()["weights"] - start["weights"])
    torch.testing.assert_close(moves[1], moves[0] / 2)
    assert slowed.state_dict()["watch.pace"] == pytest.approx(0.5 * math.exp(32 / 2048), rel=1e-3)


def test_masked_equals_compacted_through_trust_and_roll_backs():
    masked, compacted = (tte.adapt(mlp(), Favour(), lr=0.03, execution=e) for e in EXECUTIONS)
    torch.testing.assert_close(*(run(a, randn(24, 32, 8)) for a in (masked, compacted)))
    assert_same_state(masked, compacted, atol=1e-4)
    assert 0 < masked.stats.source_samples < masked.stats.samples
    assert masked.stats.rollbacks == compacted.stats.rollbacks > 0


def test_a_head_that_is_not_the_last_layer_is_judged_without_dropout_too():
    plain, scaled = mlp(), nn.Sequential(mlp(), nn.LogSoftmax(1))
    ensemble = tte.Ensemble(debias_strength=0, recentre=False)
    adapters = [tte.adapt(model, "tent", lr=0.05, ensemble=ensemble) for model in (plain, scaled)]
    for adapter in adapters:
        run(adapter, randn(8, 32, 8))
    assert_same_state(*adapters, atol=1e-4, without=("header", "signature", "ensemble.bias"))


def test_the_anchor_pulls_the_adapter_toward_the_source_by_samples():
    source = tte.adapt(mlp(), "tent").state_dict()["weights"]
    moves = []
    for anchor in (0.0, 0.5):
        adapter = tte.adapt(mlp(), "tent", lr=0.1, ensemble=tte.Ensemble.paper(anchor=anchor))
        adapter(randn(128, 8))
        moves.append(adapter.state_dict()["weights"] - source)
    assert moves[0].any()
    torch.testing.assert_close(moves[1], moves[0] / 4)


def test_the_cap_keeps_de_biasing_from_unlearning_a_class_that_is_really_there():
    model, inputs = mlp(), randn(2000, 8)
    labels = model(inputs).argmax(1)
    one_class = inputs[labels == labels.mode().values][:64]
    kept = []
    for cap in (False, True):
        ensemble = tte.Ensemble.paper(cap=cap, dropout=0.0, bias_momentum=0.5)
        logits = run(tte.adapt(model, "tent", lr=0.02, ensemble=ensemble), [one_class] * 20)
        kept.append((logits[-1].argmax(1) == labels.mode().values).float().mean())
    assert kept[0] < 0.5 < 0.9 < kept[1]


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize(("batch_size", "momentum"), [(1, 0.99222), (16, 0.8825)])
def test_the_bias_remembers_128_samples(classes, batch_size, momentum):
    model, batch = mlp(classes), randn(batch_size, 8)
    adapter = tte.adapt(model, "tent", ensemble=tte.Ensemble(dropout=0.0))
    adapter(batch)
    expected = (1 - momentum) * model(batch).mean(0)
    torch.testing.assert_close(
        adapter.state_dict()["ensemble.bias"], expected, atol=1e-6, rtol=1e-3
    )


def test_one_huge_batch_is_no_more_evidence_than_the_memory_holds():
    adapter = tte.adapt(mlp(), "tent")
    adapter(randn(8192, 8))
    assert adapter.state_dict()["watch.gain"][1] == pytest.approx(512, rel=1e-3)


def test_the_gauges_tell_a_shift_that_adapting_mends_from_clean_data():
    readings = {}
    for shift in ("clean", "contrast"):
        adapter = tte.adapt(digit_network())
        accuracy(adapter, DigitStream(shift, 32, 0, 1, 1600).batches())
        readings[shift] = adapter.stats
    clean, shifted = readings.values()
    assert (clean.shift, clean.gain, clean.agreement) == (0, 0, 1) and clean.adapted_share < 0.01
    assert min(shifted.shift, shifted.adapted_share) > 0.5
    assert shifted.gain > 2 and shifted.agreement < 0.95
    published = tte.adapt(mlp(), "tent", ensemble="paper")
    published(randn(8, 8))
    assert published.stats.gain is None
