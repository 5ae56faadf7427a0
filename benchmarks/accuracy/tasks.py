"""Checks the tasks other than classification with pretrained weights.

    python -m benchmarks.accuracy.tasks tokens
    python -m benchmarks.accuracy.tasks speech --data LIBRISPEECH
    python -m benchmarks.accuracy.tasks detection --data COCO --methods source auto norm actmad
    python -m benchmarks.accuracy.tasks zero_shot --data PACS/sketch --samples 280

LIBRISPEECH holds clips at 16 kHz, and `transcripts.tsv` with a path and a text on each line. COCO
holds `images/`, `boxes/` in YOLO's format, and `classes.txt`. PACS has a folder for each class.
Speech needs soundfile and jiwer, detection torchmetrics and pycocotools, and zero_shot open_clip.
"""

import argparse
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import default_collate
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import pil_to_tensor

import tte_registry as tte
from benchmarks.accuracy.shifts import SHIFTS
from benchmarks.rows import Row, store

NER = "dslim/bert-base-NER"
WAV2VEC2 = "facebook/wav2vec2-base-960h"
DETR = "facebook/detr-resnet-50"
CLIP = "timm/vit_base_patch32_clip_224.openai"
SPEECH_NOISE = 0.01
IMAGE_SHIFTS = ["none", "noise", "impulses", "contrast", "fog", "darkness", "blur"]
IMAGE_SIZE = {"height": 360, "width": 480}
SENTENCES = [
    ["ada lovelace met charles babbage in london", "nokia is finnish"],
    ["the rhine flows through basel", "marie curie left warsaw for paris to study at the sorbonne"],
    ["unesco sits in paris", "amundsen reached the south pole before scott did"],
]


def tokens(args: argparse.Namespace) -> Iterator[Row]:
    """How far the update moves when every batch is padded to 32 tokens, and not to its longest."""
    model = hf.AutoModelForTokenClassification.from_pretrained(NER)
    tokenizer = hf.AutoTokenizer.from_pretrained(NER)

    def update(task: type[tte.Task] | None, **padding: object) -> Tensor:
        adapter = tte.adapt(model, "tent", lr=0.01, task=task)
        source = adapter.state_dict()["weights"]
        for batch in SENTENCES:
            adapter(tokenizer(batch, return_tensors="pt", **padding))
        return adapter.state_dict()["weights"] - source

    class PaddingCounts(tte.Task):
        class_axis = -1

    variants = {}
    for name, task in {"real tokens": None, "padding too": PaddingCounts}.items():
        short, long = update(task, padding=True), update(task, padding="max_length", max_length=32)
        variants[name] = {"update_gap": float((long - short).norm() / short.norm())}
    yield {"case": f"{NER}, tent with TTE, more padding", "variants": variants}


def speech(args: argparse.Namespace) -> Iterator[Row]:
    import jiwer
    import soundfile

    model = hf.AutoModelForCTC.from_pretrained(WAV2VEC2)
    processor = hf.AutoProcessor.from_pretrained(WAV2VEC2)
    lines = (args.data / "transcripts.tsv").read_text("utf-8").splitlines()
    clips = [
        (torch.from_numpy(soundfile.read(args.data / path, dtype="float32")[0]), text)
        for path, text in (line.split("\t") for line in lines)
    ]
    clips = sorted(clips, key=lambda clip: len(clip[0]))[: args.samples]
    texts, variants = [text for _, text in clips], {}
    for method in ("source", "suta"):
        adapter, heard = tte.adapt(model, method), []
        for seed, (wave, _) in enumerate(clips):
            noisy = (wave + SPEECH_NOISE * _normal(wave, seed)).numpy()
            logits = adapter(processor(noisy, sampling_rate=16_000, return_tensors="pt"))
            heard += processor.batch_decode(logits.argmax(-1))
        errors = [
            jiwer.wer(text, one) * len(text.split()) for text, one in zip(texts, heard, strict=True)
        ]
        variants[method] = {
            "word_error_rate": jiwer.wer(texts, heard),
            "errors_by_clip": list(map(round, errors)),
        }
    words = sum(len(text.split()) for text in texts)
    case = f"{WAV2VEC2}, the {len(clips)} shortest clips, {words} words, noise {SPEECH_NOISE}"
    yield {"case": case, "variants": variants}


def detection(args: argparse.Namespace) -> Iterator[Row]:
    """The second half of the images is scored. The first is clean data, and was tried on."""
    from torchmetrics.detection import MeanAveragePrecision

    model = hf.AutoModelForObjectDetection.from_pretrained(DETR)
    processor = hf.AutoImageProcessor.from_pretrained(DETR, size=IMAGE_SIZE)
    names = (args.data / "classes.txt").read_text("utf-8").splitlines()
    labels = torch.tensor([model.config.label2id[name] for name in names])
    every = sorted((args.data / "images").iterdir())
    half = len(every) // 2
    paths = every[half:][: args.samples]
    truths = [_boxes(args.data / "boxes" / f"{path.stem}.txt", labels) for path in paths]
    clean, others = (
        [pil_to_tensor(Image.open(path).convert("RGB")) / 255 for path in some]
        for some in (paths, every[:half])
    )

    def batches(images: list[Tensor]) -> Iterator[Any]:
        for start in range(0, len(images), args.batch_size):
            batch = images[start : start + args.batch_size]
            yield processor(batch, do_rescale=False, return_tensors="pt")

    for shift in args.shifts:
        generator = torch.Generator().manual_seed(0)
        images = [SHIFTS[shift](x[None], generator)[0].clamp(0, 1) for x in clean]
        variants = {}
        for method in args.methods:
            options: dict[str, Any] = {}
            if "source" in tte.method_options(method):  # It runs as published.
                options = {"source": list(map(dict, batches(others))), "ensemble": False}
            adapting, found = tte.adapt(model, method, **options).as_model(), []
            for batch in batches(images):
                output = adapting(**batch)
                sizes = [(1000, 1000)] * len(output.logits)
                found += processor.post_process_object_detection(output, 0.0, sizes)
            score = MeanAveragePrecision()(found, truths)
            variants[method] = {"ap": float(score["map"]), "ap_50": float(score["map_50"])}
        case = f"{DETR}, {len(paths)} images, batch {args.batch_size}, shift {shift}"
        yield {"case": case, "variants": variants}


def zero_shot(args: argparse.Namespace) -> Iterator[Row]:
    import open_clip

    model, transform = open_clip.create_model_from_pretrained(f"hf-hub:{CLIP}")
    folder = ImageFolder(args.data, transform)
    prompts = open_clip.tokenize([f"a photo of a {name}" for name in folder.classes])
    order = random.Random(0).sample(range(len(folder)), args.samples or len(folder))
    images, labels = default_collate([folder[index] for index in order])

    sizes = (1, len(prompts) - 1, len(prompts), len(prompts) + 1)
    gaps = {
        f"batch {size}": _gaps_to_plain_tent(model.eval(), images[:size], prompts) for size in sizes
    }
    yield {"case": f"{CLIP}, {len(prompts)} prompts, one step of tent", "variants": gaps}

    variants = {}
    for method in args.methods:
        adapter = tte.adapt(model, method)
        logits = torch.cat([adapter(batch, prompts) for batch in images.split(args.batch_size)])
        variants[method] = {"top_1": float((logits.argmax(1) == labels).float().mean())}
    case = f"{CLIP}, {len(images)} images of {args.data.name}, batch {args.batch_size}"
    yield {"case": case, "variants": variants}


def _gaps_to_plain_tent(model: Any, images: Tensor, prompts: Tensor) -> dict[str, float]:
    adapter = tte.adapt(model, "tent", ensemble=False, lr=1.0)
    source = adapter.state_dict()["weights"]
    logits = adapter(images, prompts)
    update = adapter.state_dict()["weights"] - source

    norms = [layer for layer in model.visual.modules() if isinstance(layer, nn.LayerNorm)]
    expected = model.get_logits(images, prompts)[0]
    entropy = torch.distributions.Categorical(logits=expected).entropy().mean()
    gradient = parameters_to_vector(
        torch.autograd.grad(entropy, [*nn.ModuleList(norms).parameters()])
    )
    return {
        "logit_gap": float((logits - expected.detach()).abs().max()),
        "update_gap": float((update + gradient).norm() / gradient.norm()),
    }


def _boxes(path: Path, labels: Tensor) -> dict[str, Tensor]:
    """Corners, in thousandths of the image."""
    values = list(map(float, path.read_text().split())) if path.exists() else []
    classes, centres, sizes = torch.tensor(values).view(-1, 5).split([1, 2, 2], 1)
    corners = torch.cat([centres - sizes / 2, centres + sizes / 2], 1)
    return {"boxes": 1000 * corners, "labels": labels[classes.flatten().long()]}


def _normal(like: Tensor, seed: int) -> Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed))


def main() -> None:
    checks = {check.__name__: check for check in (tokens, speech, detection, zero_shot)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("check", choices=checks)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--samples", type=int, help="by default, all")
    parser.add_argument("--methods", nargs="+", default=["source", "auto"])
    parser.add_argument("--shifts", nargs="+", choices=SHIFTS, default=IMAGE_SHIFTS)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--out", type=Path, default=Path("results/tasks.jsonl"))
    args = parser.parse_args()
    if args.check != "tokens" and args.data is None:
        parser.error(f"{args.check} needs --data")
    for row in checks[args.check](args):
        store(args.out, row)
        print(
            row["case"], *(f"  {k:12}{v}" for k, v in row["variants"].items()), sep="\n", flush=True
        )


if __name__ == "__main__":
    main()
