"""SUTA against a plain transcription, on a small random wav2vec2."""

import copy

import pytest
import torch

import tte_registry as tte
from tests.support.hugging_face import speech_model
from tests.support.models import randn

LR = 0.003


def plain_suta(model, wave, steps):
    model = copy.deepcopy(model)
    trunk = model.wav2vec2
    norms = [p for name, p in trunk.encoder.named_parameters() if "layer_norm" in name]
    groups = [
        {"params": norms},
        {"params": trunk.feature_projection.parameters(), "lr": 2 * LR},
        {"params": trunk.feature_extractor.parameters(), "lr": 4 * LR},
    ]
    optimizer = torch.optim.AdamW(groups, LR, weight_decay=0)
    for _ in range(steps):
        logits = model(wave[None]).logits[0]
        probs = (logits / 2.5).softmax(1)
        entropy = -(probs * probs.log()).sum(1)
        weights = 1 + torch.exp(-entropy.detach())
        confusion = probs.T @ torch.diag(weights / weights.mean()) @ probs
        confusion = confusion / confusion.sum(1)
        off_diagonal = (confusion.sum() - confusion.trace()) / len(confusion)
        loss = 0.3 * entropy[logits.argmax(1) != model.config.pad_token_id].mean()
        optimizer.zero_grad()
        (loss + 0.7 * off_diagonal).backward()
        optimizer.step()
    return model(wave[None]).logits[0].detach()


def test_each_utterance_starts_from_the_source():
    model, waves = speech_model(), randn(3, 200)
    waves[1, 7] = torch.nan
    adapter = tte.adapt(model, "suta", lr=LR, steps=3)

    logits = adapter(waves)

    assert logits[1].isnan().all()
    for row in (0, 2):
        torch.testing.assert_close(logits[row], plain_suta(model, waves[row], 3), atol=2e-3, rtol=0)
    assert (logits[0] - model(waves[:1]).logits[0]).abs().max() > 0.1
    assert torch.equal(adapter(waves[2:])[0], logits[2])
    assert adapter(waves[1:2]).shape == logits[1:2].shape


def test_padded_frames_are_not_learnt_from():
    model, wave = speech_model(), randn(1, 120)
    adapter = tte.adapt(model, "suta", lr=LR, steps=3)
    expected = adapter(wave)
    mask = (torch.arange(200) < 120).long()[None]

    padded = adapter(torch.nn.functional.pad(wave, (0, 80)), attention_mask=mask)

    torch.testing.assert_close(padded[:, : expected.shape[1]], expected, atol=2e-3, rtol=0)


def test_a_blank_that_is_no_class_is_refused():
    with pytest.raises(tte.TTEError, match="blank must be a number from 0 to 5, not 6"):
        tte.adapt(speech_model(), "suta", blank=6)(randn(1, 120))
