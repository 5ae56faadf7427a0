"""Models of transformers, open_clip and torchvision, with no wrapper."""

import copy
from functools import partial

import pytest
import torch
import torchvision
import transformers as hf
from torch import nn

import tte_registry as tte
from tests.support.hugging_face import clip_model, detector, speech_model, text_model, tokenize
from tests.support.models import assert_same_state, randn
from tests.support.replay import SimulatedRecorder
from tte_registry.engine.execution import graphs

pytestmark = pytest.mark.usefixtures("trusting")

TEXTS = [["ada in london", "nokia"], ["basel", "the rhine flows", "up"], ["paris", "south pole"]]
PROMPTS = tokenize(["a cat\2", "a dog\2", "some horse\2"])
NOT_LEARNT = ("header", "signature")


def tagger():
    return text_model(hf.BertForTokenClassification)


def assert_one_step_of_tent(adapter, model, entropy, prefix=""):
    """At a rate of 0.1, on the norm layers whose names have the prefix."""
    entropy.mean().backward()
    learnt = adapter.export()
    for name, weight in model.named_parameters():
        is_norm = isinstance(model.get_submodule(name.rpartition(".")[0]), nn.LayerNorm)
        change = 0.1 * weight.grad if is_norm and name.startswith(prefix) else 0
        torch.testing.assert_close(learnt.get_parameter(name), weight - change, atol=1e-5, rtol=0)


def entropy_of(logits):
    return torch.distributions.Categorical(logits=logits).entropy()


# Sequences


def test_only_real_tokens_are_learnt_from():
    model, batch = tagger(), tokenize(TEXTS[0])
    adapter = tte.adapt(model, "tent", ensemble=False, lr=0.1)
    logits = model(**batch).logits
    torch.testing.assert_close(adapter(batch), logits)
    assert_one_step_of_tent(adapter, model, entropy_of(logits[batch["attention_mask"].bool()]))


@pytest.mark.parametrize("execution", ["compacted", "masked"])
@pytest.mark.parametrize(
    ("method", "ensemble"), [("tent", None), ("eta", tte.Ensemble.paper()), ("sar", None)]
)
def test_the_state_does_not_depend_on_padding(method, ensemble, execution):
    settings = {"lr": 0.01, "ensemble": ensemble, "execution": execution}
    short, long = (tte.adapt(tagger(), method, **settings) for _ in range(2))
    for texts in TEXTS:
        short(tokenize(texts))
        long(tokenize(texts, max_length=24))
    assert short.stats.selected_samples
    assert_same_state(short, long, atol=1e-4, without=NOT_LEARNT)


class Tagger(nn.Module):
    def __init__(self, padding_idx=None):
        super().__init__()
        self.table, self.norm = nn.Embedding(9, 8, padding_idx), nn.LayerNorm(8)
        self.head = nn.Linear(8, 5)

    def forward(self, ids, lengths=None, src_key_padding_mask=None, attention_mask=None, mask=None):
        return self.head(self.norm(self.table(ids)))


IDS = torch.tensor([[3, 4, 5, 6], [7, 8, 0, 0], [2, 0, 0, 0]])


@pytest.mark.parametrize(
    ("padding_idx", "args", "kwargs"),
    [
        (0, (), {}),
        (None, (torch.tensor([4, 2, 1]),), {}),
        (None, (), {"src_key_padding_mask": IDS == 0}),
        (None, (), {"src_key_padding_mask": (IDS != 0).float().log()}),
        (None, (), {"attention_mask": (IDS != 0).float()}),
        (None, (), {"attention_mask": (IDS != 0).view(3, 1, 1, 4).float().log()}),
    ],
)
def test_each_convention_for_padding(padding_idx, args, kwargs):
    adapter = tte.adapt(Tagger(padding_idx), "tent")
    assert adapter(IDS, *args, **kwargs).shape == (3, 4, 5)
    assert adapter.stats.selected_samples == 7
    assert adapter.capture_refusal(IDS, *args, **kwargs) is None


def test_a_mask_that_could_mean_either_is_refused():
    with pytest.raises(tte.TTEError, match="whether 'mask' marks the padding or the rest"):
        tte.adapt(Tagger(), "tent")(IDS, mask=IDS == 0)


def test_labels_as_many_as_tokens_are_not_taken_for_padded():
    adapter = tte.adapt(text_model(problem_type="multi_label_classification"), "tent")
    assert adapter(tokenize(["basel", "up"])).shape == (2, 5)
    assert adapter.stats.selected_samples == 10


def test_a_declared_regression_is_refused():
    with pytest.raises(tte.TTEError, match=r"tent needs logits.*actmad, norm, source"):
        tte.adapt(text_model(problem_type="regression"), "tent")


def test_text_of_every_length_is_captured_within_a_bound(monkeypatch):
    monkeypatch.setattr(graphs, "recorder_for", lambda device: SimulatedRecorder())
    monkeypatch.setattr(graphs, "MOST_SHAPES", 3)
    model, settings = Tagger(0), {"ensemble": False, "lr": 0.1}
    pair = [tte.adapt(model, "tent", execution=way, **settings) for way in ("auto", "compacted")]
    for length in (*range(1, 7), 2):
        ids = torch.arange(2 * length).view(2, length) % 9
        torch.testing.assert_close(*(adapter(ids) for adapter in pair))
    assert len(pair[0]._runner.graphs.captured) == 3


def test_text_of_every_length_is_compiled_within_a_bound(monkeypatch):
    compiled = []

    def count(graph, inputs):
        compiled.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=count, fullgraph=True))
    adapter = tte.adapt(Tagger(), "tent", ensemble=False, compile=True)

    def compilations(lengths):
        for length in lengths:
            ids = torch.arange(3 * length).view(3, length) % 9
            adapter(ids, attention_mask=ids != 0)
        return len(compiled)

    assert 0 < compilations([4, 5]) == compilations(range(6, 20))


def test_frames_are_real_as_far_as_their_sound():
    mask = (torch.arange(200) < torch.tensor([[200], [120]])).long()
    adapter, model = tte.adapt(speech_model(), "tent"), speech_model()
    adapter(input_values=randn(2, 200), attention_mask=mask)
    frames = [model(randn(1, length)).logits.shape[1] for length in (200, 120)]
    assert adapter.stats.selected_samples == sum(frames)


# Zero-shot


@pytest.mark.parametrize("size", [1, 3, 4])
def test_clip_adapts_its_image_tower_against_fixed_prompts(size):
    model, images = clip_model(), randn(size, 3, 32, 32)
    adapter = tte.adapt(model, "tent", ensemble=False, lr=0.1)
    logits = model(pixel_values=images, **PROMPTS).logits_per_image
    torch.testing.assert_close(adapter(pixel_values=images, **PROMPTS), logits)
    assert_one_step_of_tent(adapter, model, entropy_of(logits), "vision_model")


def test_prompts_are_embedded_once_until_they_change():
    model, images, calls = clip_model(), randn(3, 3, 32, 32), []
    other = tokenize(["a cow\2", "a hen\2", "some sheep\2"])
    expected = model(pixel_values=images, **other).logits_per_image
    model.text_model.register_forward_hook(lambda *_: calls.append(1))
    adapter = tte.adapt(model, "deyo", lr=0)
    for size in (2, 3, 1):
        adapter(pixel_values=images[:size], **copy.deepcopy(PROMPTS))
    assert adapter.capture_refusal(pixel_values=images, **PROMPTS) is None
    assert len(calls) == 1
    torch.testing.assert_close(adapter(pixel_values=images, **other), expected)
    with pytest.raises(tte.TTEError, match="takes images and the classes' prompts; got pixel_v"):
        adapter(pixel_values=images)


@pytest.mark.parametrize("output_dict", [False, True])
def test_open_clip(output_dict):
    open_clip = pytest.importorskip("open_clip")
    torch.manual_seed(0)
    vision = {"layers": 1, "width": 16, "head_width": 8, "patch_size": 8, "image_size": 16}
    text = {"context_length": 4, "vocab_size": 9, "width": 16, "heads": 2, "layers": 1}
    model, images = open_clip.CLIP(8, vision, text, output_dict=output_dict), randn(3, 3, 16, 16)
    adapter = tte.adapt(model.eval(), "tent", ensemble=False, lr=0.1)
    logits = model.get_logits(images, IDS)[0]
    torch.testing.assert_close(adapter(images, IDS), logits)
    assert_one_step_of_tent(adapter, model, entropy_of(logits), "visual")

    expected = adapter.export()(images, IDS)
    torch.testing.assert_close(adapter.as_model()(images, IDS), expected)
    with pytest.raises(tte.TTEError, match="lame gives logits, for which this model's output"):
        tte.adapt(model, "lame").as_model()


# Detection


def test_detr_learns_from_the_queries_that_are_not_background():
    model, images = detector(), randn(2, 3, 32, 32)
    logits = model(images).logits
    margins = logits[..., :-1].amax(2) - logits[..., -1]
    model.class_labels_classifier.bias.data[-1] += margins.quantile(0.5).item()
    adapter = tte.adapt(model, "tent", ensemble=False, lr=0.1, norm_stats="source")
    expected = model(images)

    found = adapter.as_model()(images)

    torch.testing.assert_close(dict(found), dict(expected), atol=1e-4, rtol=0)
    assert adapter.stats.selected_samples == 6
    objects = expected.logits[expected.logits.argmax(2) != 2]
    assert_one_step_of_tent(adapter, model, entropy_of(objects))


def test_a_detector_without_a_background_class_is_refused():
    model = detector()
    model.class_labels_classifier = nn.Linear(16, 2)
    with pytest.raises(tte.TTEError, match=r'no class for the background.*task="multilabel"'):
        tte.adapt(model, "tent")(randn(2, 3, 32, 32))


def test_torchvisions_detector_adapts_its_statistics_and_returns_boxes():
    torch.manual_seed(0)
    trunk = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.BatchNorm2d(8), nn.ReLU())
    trunk.out_channels = 8
    anchors = torchvision.models.detection.rpn.AnchorGenerator(((16,),), ((1.0,),))
    model = torchvision.models.detection.FasterRCNN(
        trunk, 3, min_size=32, max_size=48, rpn_anchor_generator=anchors
    ).eval()
    nn.init.normal_(model.roi_heads.box_predictor.cls_score.weight)  # Or the order is by chance.
    images = [randn(3, 32, 40).sigmoid(), randn(3, 44, 32, seed=1).sigmoid()]
    adapter = tte.adapt(model, "norm", norm_stats="batch")
    with pytest.raises(tte.TTEError, match="tent needs logits"):
        tte.adapt(model, "tent")

    found, unadapted = adapter(images), model(images)

    trunk[1].train()
    for ours, theirs in zip(found, model(images), strict=True):
        # Further down, boxes in the model's own padding tie, and rounding decides which stay.
        best = [{key: value[:4] for key, value in one.items()} for one in (ours, theirs)]
        torch.testing.assert_close(*best, atol=1e-4, rtol=0)
    assert found[0]["scores"][0] != unadapted[0]["scores"][0]
    assert [len(one["boxes"]) > 0 for one in adapter([images[0] / 0, *images])] == [0, 1, 1]
