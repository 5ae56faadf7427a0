"""Frozen layers on a CPU do less work, or the same work another way, for the same update."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import tte_registry as tte
from tests.support.hugging_face import text_model, tokenize
from tests.support.models import assert_same_state, randn
from tte_registry.engine import shortcuts
from tte_registry.engine.shortcuts import live_rows

aten = torch.ops.aten
TEXTS = tokenize(["the rhine flows", "up", "basel"])


@pytest.fixture
def with_and_without(monkeypatch, tuned_small_models):
    """Checks that a shortcut changes no result, and gives a step's operations either way."""
    monkeypatch.setattr(live_rows, "SMALLEST_PRODUCT", 0)

    def compare(name, model, batch, **settings):
        adapters, logits, operations = [], [], []
        for names in ({name}, set()):
            monkeypatch.setattr(shortcuts, "NAMES", names)
            adapters.append(tte.adapt(model, "tent", ensemble=False, lr=0.01, **settings))
            adapters[-1](batch)
            with FlopCounterMode(display=False) as counter:
                logits.append(adapters[-1](batch))
            operations.append(counter.get_flop_counts()["Global"])
            assert adapters[-1].capture_refusal(batch) is None
        torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
        assert_same_state(*adapters, atol=1e-4)
        assert adapters[0].state_dict()["optimizer.velocity"].abs().max() > 0.01
        return operations

    return compare


@pytest.mark.parametrize("kind", [hf.BertForTokenClassification, hf.BertForSequenceClassification])
def test_the_way_back_skips_padding(with_and_without, kind):
    ours, plain = with_and_without("live_rows", text_model(kind), TEXTS)
    assert ours[aten.mm] / plain[aten.mm] < TEXTS.attention_mask.float().mean() + 0.01


def test_a_row_whose_gradient_only_starts_with_zeros_is_live(with_and_without):
    torch.manual_seed(0)
    layers = [nn.LayerNorm(8), nn.Linear(8, 32), nn.ReLU(inplace=True), nn.Linear(32, 5)]
    layers[1].bias.data[: live_rows.GLANCED_COLUMNS] = -100
    layers[3].weight.data *= 10
    ours, plain = with_and_without("live_rows", nn.Sequential(*layers), randn(2, 6, 8))
    assert ours[aten.mm] == plain[aten.mm]


def test_a_layer_that_learns_keeps_its_own_product(with_and_without):
    ours, plain = with_and_without("live_rows", text_model(), TEXTS, parameters="*")
    assert ours[aten.mm] == plain[aten.mm]
