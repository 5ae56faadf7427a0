"""Times each task beside the same method in plain PyTorch, in fp32, on a small and a large input.

    python -m benchmarks.speed.tasks [TASK ...]

The models are random, and a few layers deep. The text tasks also run at BERT-base's size.
The two sides take turns.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from torch import Tensor, nn

import tte_registry as tte
from benchmarks.device import in_turns
from benchmarks.rows import DEFAULT_FILE, describe, store
from tte_registry.engine import shortcuts

WIDTHS = {
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "intermediate_size": 1024,
}
WARM_UP = 2
LR = 1e-4

Inputs = dict[str, Any]


class Case(NamedTuple):
    model: nn.Module
    inputs: Inputs
    plain: Callable[[], object]
    method: str = "tent"
    task: str | None = None


def entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


def plain_tent(model: nn.Module, loss: Callable[[Any], Tensor]) -> Callable[[], None]:
    model = copy.deepcopy(model).eval().requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, nn.LayerNorm | nn.GroupNorm):
            layer.requires_grad_()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], LR, 0.9)

    def step() -> None:
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()

    return step


def plain_norm(model: nn.Module, inputs: Inputs) -> Callable[[], object]:
    model = copy.deepcopy(model).eval()
    for layer in model.modules():
        layer.training = isinstance(layer, nn.BatchNorm2d)
    return torch.no_grad()(lambda: model(**inputs))


def text(large: bool) -> Inputs:
    size, length = (16, 64) if large else (1, 16)
    lengths = torch.linspace(length, length // 2, size)[:, None]
    mask = (torch.arange(length) < lengths).long()
    return {"input_ids": torch.randint(1, 1000, (size, length)) * mask, "attention_mask": mask}


def images(large: bool, side: int = 96) -> Tensor:
    return torch.rand(16 if large else 1, 3, side, side)


def probabilities(large: bool) -> Case:
    trunk = torchvision.models.resnet18(norm_layer=lambda width: nn.GroupNorm(8, width))
    model, x = nn.Sequential(trunk, nn.Softmax(1)), images(large)
    plain = plain_tent(model, lambda m: torch.special.entr(m(x)).sum(1).mean())
    return Case(model, {"input": x}, plain)


def multilabel(large: bool, widths: dict[str, int] = WIDTHS) -> Case:
    config = hf.BertConfig(vocab_size=1000, num_labels=28, **widths)
    model, inputs = hf.BertForSequenceClassification(config), text(large)

    def loss(model: nn.Module) -> Tensor:
        logits = model(**inputs).logits
        return F.binary_cross_entropy_with_logits(logits, logits.sigmoid())

    return Case(model, inputs, plain_tent(model, loss), task="multilabel")


def tokens(large: bool, widths: dict[str, int] = WIDTHS) -> Case:
    config = hf.BertConfig(vocab_size=1000, num_labels=9, **widths)
    model, inputs = hf.BertForTokenClassification(config), text(large)
    real = inputs["attention_mask"].bool()
    return Case(
        model, inputs, plain_tent(model, lambda m: entropy(m(**inputs).logits[real]).mean())
    )


def ctc(large: bool) -> Case:
    model = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(conv_dim=(64,) * 7, **WIDTHS)).eval()
    wave, learner = torch.randn(1, 64_000 if large else 16_000), copy.deepcopy(model)
    parts = ("layer_norm", "feature_extractor", "feature_projection")
    for name, parameter in learner.named_parameters():
        parameter.requires_grad_(any(part in name for part in parts))
    learning = [p for p in learner.parameters() if p.requires_grad]
    source = [p.detach().clone() for p in learning]

    def suta() -> None:
        optimizer = torch.optim.Adam(learning, 2e-5)
        for _ in range(10):
            logits = learner(wave).logits[0] / 2.5
            probs, entropies = logits.softmax(1), entropy(logits)
            together = (probs * (1 + (-entropies.detach()).exp())[:, None]).T @ probs
            shares = together / together.sum(1)
            confusion = (shares.sum() - shares.trace()) / len(shares)
            optimizer.zero_grad()
            (0.3 * entropies[logits.argmax(1) != 0].mean() + 0.7 * confusion).backward()
            optimizer.step()
        with torch.no_grad():
            learner(wave)
            torch._foreach_copy_(learning, source)

    return Case(model, {"input_values": wave}, suta, "suta")


def detection(large: bool) -> Case:
    trunk = hf.ResNetConfig(layer_type="basic", hidden_sizes=[64, 128, 256, 512], depths=[1] * 4)
    config = hf.DetrConfig(backbone_config=trunk, encoder_layers=2, decoder_layers=2, num_labels=91)
    model, x = hf.DetrForObjectDetection(config), images(large, 192)[:4]

    def loss(model: nn.Module) -> Tensor:
        logits = model(x).logits
        return entropy(logits[logits.argmax(2) != 91]).mean()

    return Case(model, {"pixel_values": x}, plain_tent(model, loss))


def zero_shot(large: bool) -> Case:
    """The plain side embeds its prompts once too."""
    vision = {"image_size": 96, "patch_size": 16, **WIDTHS}
    model = hf.CLIPModel(hf.CLIPConfig(text_config=WIDTHS, vision_config=vision)).eval()
    inputs = {"pixel_values": images(large), "input_ids": torch.randint(1000, (100, 8))}
    with torch.no_grad():
        classes = model.logit_scale.exp() * model(**inputs).text_embeds

    def loss(model: Any) -> Tensor:
        features = model.visual_projection(model.vision_model(inputs["pixel_values"]).pooler_output)
        return entropy(F.normalize(features) @ classes.T).mean()

    return Case(model, inputs, plain_tent(model, loss))


def regression(large: bool) -> Case:
    model, inputs = torchvision.models.resnet18(num_classes=4), {"x": images(large)}
    return Case(model, inputs, plain_norm(model, inputs), "norm", "regression")


def boxes(large: bool) -> Case:
    detector = torchvision.models.detection.ssdlite320_mobilenet_v3_large
    model = detector(weights_backbone=None, num_classes=4)
    inputs = {"images": list(torch.rand(8 if large else 2, 3, 320, 320))}
    return Case(model, inputs, plain_norm(model, inputs), "norm")


TASKS = (probabilities, multilabel, tokens, ctc, detection, zero_shot, regression, boxes)
CASES: dict[str, Callable[[bool], Case]] = {
    **{task.__name__: task for task in TASKS},
    **{f"{task.__name__}_base": partial(task, widths={}) for task in (multilabel, tokens)},
}


def compare(case: Case, rounds: int) -> dict[str, dict[str, Any]]:
    statistics = "batch" if case.method == "norm" else "source"
    settings: dict[str, Any] = {"ensemble": False, "norm_stats": statistics, "task": case.task}
    adapting = tte.adapt(case.model, case.method, lr=LR, **settings).as_model()
    sides = {"plain PyTorch": case.plain, "as_model": lambda: adapting(**case.inputs)}
    in_turns(sides, WARM_UP)
    return in_turns(sides, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--out", type=Path, default=DEFAULT_FILE)
    parser.add_argument("--without", nargs="+", default=[], choices=sorted(shortcuts.NAMES))
    args = parser.parse_args()
    shortcuts.NAMES.difference_update(args.without)
    for name in args.tasks:
        for large in (False, True):
            torch.manual_seed(0)
            case = CASES[name](large)
            title = f"{name}, {case.method}, {'large' if large else 'small'}"
            row = {"case": title, "without": args.without, "variants": compare(case, args.rounds)}
            store(args.out, row)
            print(describe(row), flush=True)


if __name__ == "__main__":
    main()
