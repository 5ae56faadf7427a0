"""Speed on noisy photos, where pretrained models select their own rows.

    python -m benchmarks.speed.photos PHOTOS
    python -m benchmarks.speed.photos PHOTOS --precision fp32 --compile

PHOTOS holds one folder of images for each ImageNet class, named by WordNet id. Without options, it
takes ViT-tiny and ViT-small at batch 16, with bf16 on both sides.
"""

from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.accuracy.photo_stream import gaussian_noise, photo_stream
from benchmarks.device import DEVICE, ON_GPU
from benchmarks.jobs import Jobs, parser_for
from benchmarks.rows import Row, summarise
from benchmarks.speed.cases import Case, add_case_options, cases
from benchmarks.speed.setting import Setting, repeat
from tte_methods.parts.plpd import GRID, shuffle_patches
from tte_registry.engine.passes.draws import Draws
from tte_registry.engine.shortcuts.widened import is_emulated

NOISE = 0.26

Batches = list[tuple[Tensor, Tensor]]


def noisy_photos(folder: Path, model: nn.Module, noise: float = NOISE, **stream: Any) -> Batches:
    batches = photo_stream(folder, model, gaussian_noise(noise), **stream)
    return [(images.to(DEVICE), labels.to(DEVICE)) for images, labels in batches]


def top_1(answers: Iterable[Tensor], batches: Batches) -> float:
    labels = torch.cat([labels for _, labels in batches])
    return (torch.cat(list(answers)).argmax(1) == labels).float().mean().item()


class SameDraws:
    """The adapter's dropout masks and patch orders, so that the baseline selects the same rows."""

    def __init__(self, dropout: float) -> None:
        self._dropout = dropout

    def dropout_mask(self, step: int, shape: tuple[int, ...]) -> Tensor:
        self._draws = Draws(torch.tensor(0), torch.tensor(step), first_row=0)
        return (self._draws.per_row(shape[0], shape[1:]) >= self._dropout) / (1 - self._dropout)

    def transform(self, images: Tensor) -> Tensor:
        return shuffle_patches(images, self._draws.per_row(len(images), (GRID**2,)).argsort(1))


def time_on_photos(folder: Path, case: Case, setting: Setting, noise: float = NOISE) -> Row:
    torch.compiler.reset()
    model = setting.model(case.model, pretrained=True)
    samples = case.batch_size * (setting.warm_up + setting.rounds * setting.steps)
    batches = noisy_photos(folder, model, noise, samples=samples, batch_size=case.batch_size)

    paper = setting.contenders(case, model)["paper"]().adapter
    same = {key: paper.settings["ensemble"][key] for key in ("temperature", "dropout")}
    if not ON_GPU:  # There, these draws would slow the baseline, and streams are long enough.
        draws = SameDraws(same["dropout"])
        same |= {"dropout_mask": draws.dropout_mask, "transform": draws.transform}
    builders = setting.contenders(case, model, lr=paper.lr_for(case.batch_size), **same)
    contenders = {name: build() for name, build in builders.items()}
    answers: dict[str, list[Tensor]] = {name: [] for name in contenders}

    def next_batch(name: str) -> None:
        images, _ = batches[len(answers[name])]
        answers[name].append(contenders[name](images))

    steps: dict[str, Callable[[], object]] = {name: partial(next_batch, name) for name in answers}
    emulated = not ON_GPU and setting.autocast and is_emulated(torch.bfloat16)
    with replace(setting, widen=setting.widen or emulated).products():  # Spares only untimed steps.
        for step in steps.values():
            repeat(step, setting.warm_up)
    with setting.products():
        variants = setting.time(steps)
    for name, contender in contenders.items():
        variants[name] |= {**contender.figures(), "top_1": top_1(answers[name], batches)}
    shares = contenders["plain"].shares()
    return {"variants": variants, "setting": asdict(setting), "noise": noise, "shares": shares}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--noise", type=float, default=NOISE, help="standard deviation on [0, 1]")
    add_case_options(parser)
    Setting(precision="bf16").add_options(parser)
    parser.set_defaults(models=["tiny", "small"], batch_sizes=[16])
    args = parser.parse_args()
    with Jobs(args.out) as jobs:
        for case in cases(args.models, args.batch_sizes, args.methods, shares=()):
            job = partial(time_on_photos, args.photos, case, Setting.chosen(args), args.noise)
            jobs.run(f"{case}, on photos", job)
        print(summarise(jobs.rows))


if __name__ == "__main__":
    main()
