"""`adapter.as_model()` adapts as the adapter does, and stands where the model stood."""

from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from PIL import Image
from torch import nn

import tte_registry as tte
from tests.support.hugging_face import VISION, built, clip_model, detector, text_model, tokenize
from tests.support.models import Apply, assert_same_state, mlp, randn
from tests.support.replay import SimulatedRecorder
from tte_registry.engine.execution import graphs

pytestmark = pytest.mark.usefixtures("trusting")

BATCHES = randn(3, 6, 8)


@pytest.mark.parametrize("method", ["tent", "tent+lame", "memo"])
@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda z: z, lambda z: z),
        (lambda z: z.softmax(1), torch.log),
        (lambda z: {"logits": z, "note": "x"}, lambda output: output["logits"]),
        (lambda z: (z, 2 * z), lambda output: output[0]),
        (lambda z: SimpleNamespace(logits=z), lambda output: output.logits),
    ],
)
def test_the_output_is_the_models_own_with_the_adapters_logits(wrap, unwrap, method):
    model = nn.Sequential(mlp(), Apply(wrap))
    options = {"views": 2, "transform": torch.sin} if method == "memo" else {}
    first, second = (tte.adapt(model, method, lr=0.01, **options) for _ in range(2))
    adapting = first.as_model()
    for batch in BATCHES:
        output = adapting(batch)
        assert type(output) is type(model(batch))
        torch.testing.assert_close(unwrap(output).softmax(1), second(batch).softmax(1))
    assert_same_state(first, second, atol=1e-5)


@pytest.mark.parametrize("ensemble", [False, tte.Ensemble.paper()])
def test_the_rest_comes_from_the_pass_that_answers(ensemble, monkeypatch):
    monkeypatch.setattr(graphs, "recorder_for", lambda device: SimulatedRecorder())
    model = nn.Sequential(mlp(), Apply(lambda z: {"logits": z, "double": 2 * z}))
    adapting = tte.adapt(model, "tent", lr=0.1, ensemble=ensemble).as_model()
    for batch in BATCHES.clone():
        batch[1] = torch.nan
        output = adapting(batch)
        assert output["logits"][1].isnan().all() and not output["double"].requires_grad
        torch.testing.assert_close(output["double"][2:], 2 * output["logits"][2:])


def test_a_model_that_returns_only_logits_is_replayed(monkeypatch):
    monkeypatch.setattr(graphs, "recorder_for", lambda device: SimulatedRecorder())
    adapter = tte.adapt(nn.Sequential(mlp(), Apply(lambda z: {"logits": z})), "tent")
    outputs = [adapter.as_model()(batch) for batch in BATCHES]
    assert adapter._runner.graphs.captured
    assert not torch.equal(outputs[1]["logits"], outputs[2]["logits"])


def test_classes_keep_their_numbers():
    logits = tte.adapt(mlp(), "tent", classes=[7, 2]).as_model()(BATCHES[0])
    expected = torch.full((6, 10), -torch.inf)
    expected[:, [2, 7]] = mlp()(BATCHES[0])[:, [2, 7]]
    torch.testing.assert_close(logits, expected)


def test_each_call_gets_what_it_asks_for():
    model, batch = text_model(), tokenize(["basel", "up"])
    adapting = tte.adapt(model, "tent", lr=0, ensemble=False).as_model()
    for more in ({}, {}, {"output_hidden_states": True}, {"labels": torch.tensor([1, 0])}, {}):
        found, expected = adapting(**batch, **more), model(**batch, **more)
        torch.testing.assert_close(dict(found), dict(expected))
        assert found.logits is found["logits"]


def test_attributes_pass_but_nothing_that_would_run_the_source():
    model = text_model()
    adapting = tte.adapt(model, "tent").as_model().train().half()
    assert (adapting.config, adapting.dtype) == (model.config, torch.float32)
    assert next(adapting.parameters()).device == model.device
    for name in ("save_pretrained", "bert"):
        with pytest.raises(AttributeError, match=r"adapter\.export\(\)"):
            getattr(adapting, name)


def image_classifier():
    return built(hf.ViTForImageClassification, hf.ViTConfig(num_labels=3, **VISION))


@pytest.mark.parametrize(
    ("task", "build", "processor", "options"),
    [
        ("image-classification", image_classifier, hf.ViTImageProcessor, {}),
        ("object-detection", detector, hf.DetrImageProcessor, {"threshold": 0}),
    ],
)
def test_in_a_pipeline(task, build, processor, options):
    greys = (128 + 64 * randn(3, 32, 32)).clamp(0, 255).byte().numpy()
    photos = [Image.fromarray(grey).convert("RGB") for grey in greys]
    parts = {"image_processor": processor(size={"height": 32, "width": 32}), "device": "cpu"}
    adapter = tte.adapt(build(), "tent", ensemble=False, lr=0.1, norm_stats="source")

    found = hf.pipeline(task, model=adapter.as_model(), **parts)(photos, **options)

    expected = hf.pipeline(task, model=build(), **parts)(photos, **options)
    scores = [[[one["score"] for one in image] for image in run] for run in (found, expected)]
    assert scores[0][0] == pytest.approx(scores[1][0], abs=1e-5)
    assert scores[0][2] != pytest.approx(scores[1][2], abs=1e-5)
    assert adapter.stats.samples == 3


def test_clips_output_has_its_logits_both_ways():
    model, call = clip_model(), {"pixel_values": randn(2, 3, 32, 32), **tokenize(["a\2", "bc\2"])}
    found, expected = tte.adapt(model, "tent").as_model()(**call), model(**call)
    assert type(found) is type(expected) and len(found) == 4
    torch.testing.assert_close(dict(found), {key: expected[key] for key in found})


@pytest.mark.filterwarnings("ignore")
def test_in_a_lightning_test_loop():
    lightning = pytest.importorskip("pytorch_lightning")
    adapter, twin = (tte.adapt(mlp(), "tent", lr=0.1) for _ in range(2))

    class Tested(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = adapter.as_model()

        def test_step(self, batch):
            torch.testing.assert_close(self.model(batch), twin(batch))

    quiet = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
    lightning.Trainer(**quiet).test(Tested(), torch.utils.data.DataLoader(BATCHES, None))
    assert adapter.stats.selected_samples == 18
