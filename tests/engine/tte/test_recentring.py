"""The default ensemble takes each class's bias out of the logits that it returns."""

import math

import pytest
import torch
from torch import nn

import tte_registry as tte
from tests.support.models import assert_same_state, mlp, randn, run
from tte_registry.engine.passes.passes import Prediction

UNWATCHED = tte.Ensemble(watch=False)
BATCHES = randn(12, 64, 32)


def even_model(classes=100, bias=True):
    """On normal inputs, no class is favoured and the logits' standard deviation is 3."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, classes, bias=bias))
    nn.init.normal_(model[1].weight, std=3 / 32**0.5)
    return model.eval()


def with_temperature(model):
    model[1].register_forward_hook(lambda head, args, logits: logits / 2)
    return model


def head_used_twice():
    model = even_model()
    return nn.Sequential(model, nn.Linear(100, 32), model)


def frozen(model, method="tent", ensemble=UNWATCHED, **settings):
    return tte.adapt(model, method, lr=0.0, ensemble=ensemble, **settings)


def test_the_formula():
    model, batches = even_model(), BATCHES[:2] + 0.4 * randn(32)
    first, second = model(batches).detach()
    centred = first - first.mean(1, keepdim=True)
    others = first.argmax(1, keepdim=True) != torch.arange(100)
    portion = (1 - math.exp(-64 / 512)) * 512 / 64
    bias = portion * (centred * others).sum(0) / (portion * others.sum(0) + 64)

    assert bias.min() < -1 < 1 < bias.max()
    expected = torch.stack([first, second - bias.clamp_min(-1)])
    torch.testing.assert_close(run(frozen(model), batches), expected)


def test_it_wins_back_labels_that_a_shift_took():
    model, shifted = even_model(), BATCHES + 0.3 * randn(32, seed=1)
    labels = model(BATCHES).argmax(2)

    def errors(predictor):
        return (run(predictor, shifted).argmax(2) != labels)[4:].sum()

    assert errors(frozen(model)) < 0.7 * errors(model)


@pytest.mark.parametrize("classes", [10, 100])
def test_a_class_that_is_really_common_stays_so(classes):
    model, batches = even_model(classes), BATCHES.clone()
    batches[:, ::3] += 1.8 * model[1].weight[7].detach()
    before, after = (
        (run(one, batches)[4:].argmax(2) == 7).float().mean() for one in (model, frozen(model))
    )
    assert before > 0.3 and after > 0.95 * before


def test_under_a_budget_the_target_evens_out_a_class_that_swings_too_wide():
    model = even_model(20)
    model[1].weight.data[7] *= 2
    adapter = frozen(model, budget=2)
    run(adapter, BATCHES)
    logits = model(BATCHES.flatten(0, 1)).detach()
    logits[:, 0] = -torch.inf
    target = adapter._runner.engine.guard.own_target(Prediction(logits, None)).logits
    assert target[:, 7].std() < 0.85 * logits[:, 7].std()
    assert 0.9 < target[:, 8:].std() / logits[:, 8:].std() < 1.1
    assert target[:, 0].isneginf().all()


def test_one_wild_row_does_not_spoil_later_answers():
    model, batches = even_model(), BATCHES.clone()
    model[0] = nn.BatchNorm1d(32).eval()
    batches[5, 0] *= 255
    calm, shaken = (run(frozen(model, norm_stats="source"), b)[6:] for b in (BATCHES, batches))
    assert (calm.argmax(2) == shaken.argmax(2)).float().mean() > 0.95


def test_a_class_that_the_head_holds_down_is_lifted_by_one_nat_at_most():
    model = even_model(1000)
    model[1].bias.data[0] = -15
    lift = (run(frozen(model), BATCHES) - model(BATCHES))[..., 0]
    assert 0 < lift.max() < 1.001


def test_the_source_s_answers_are_left_alone():
    model = even_model()
    model[1].weight.data *= 4  # It is sure of itself.
    torch.testing.assert_close(run(frozen(model, ensemble=True), BATCHES), model(BATCHES))


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (even_model(bias=False), {}),
        (nn.Sequential(even_model(), nn.Softshrink()), {}),
        (with_temperature(even_model()), {}),
        (head_used_twice(), {}),
        (even_model(), {"episodic": True}),
        (even_model(), {"method": "tent+lame"}),
        (even_model(), {"ensemble": tte.Ensemble(watch=False, recentre=False)}),
        (even_model(), {"ensemble": tte.Ensemble.paper()}),
    ],
)
def test_where_it_does_not_apply(model, settings):
    adapter = frozen(model, **settings)
    run(adapter, BATCHES[:2])
    assert "recentring.bias" not in adapter.state_dict()


@pytest.mark.parametrize("classes", [None, range(119, 9, -1)])
def test_export_and_a_loaded_state_predict_alike(classes):
    model = even_model(120)
    adapter, loaded = (frozen(model, classes=classes) for _ in range(2))
    run(adapter, BATCHES[:3])
    loaded.load_state_dict(adapter.state_dict())
    logits, columns = adapter.predict(BATCHES[3]), list(classes or range(120))

    assert not torch.allclose(logits, model(BATCHES[3])[:, columns], atol=0.1)
    torch.testing.assert_close(adapter.export()(BATCHES[3])[:, columns], logits)
    assert torch.equal(loaded.predict(BATCHES[3]), logits)
    torch.testing.assert_close(model.state_dict(), even_model(120).state_dict())


@pytest.mark.parametrize("watch", [False, True])
def test_masked_equals_compacted_with_bad_rows_and_empty_selections(watch):
    batches = randn(5, 16, 8)
    batches[1, 3] = batches[2] = torch.nan
    masked, compacted = (
        tte.adapt(mlp(100), "eta", ensemble=tte.Ensemble(watch=watch), execution=execution)
        for execution in ("masked", "compacted")
    )
    assert masked.capture_refusal(batches[0]) is None
    torch.testing.assert_close(run(masked, batches), run(compacted, batches), equal_nan=True)
    assert_same_state(masked, compacted, atol=1e-5)
    assert masked.state_dict()["recentring.bias"].any()
