"""Adapts pretrained models on photos twice, by a fast path and by the eager step.

    python -m benchmarks.speed.agreement defaults PHOTOS
    python -m benchmarks.speed.agreement simulated PHOTOS
    python -m benchmarks.speed.agreement simulated64 PHOTOS
    python -m benchmarks.speed.agreement bf16 TINY_IMAGENET --widen

defaults     whatever `tte.adapt` chooses on this device.
simulated    a GPU's path on a CPU, in fp32: the kernels in Triton's interpreter, and a stand-in
             for graph replay. It fails unless the two runs are equal up to rounding.
simulated64  the same in float64, under tighter limits, and with each eager step starting from the
             fast run's state. Otherwise the last bit of a weight flips a few of a ResNet's ReLUs,
             and that moves its gradient by more than a fault might.
bf16         SAR with TTE as published, among the folder's own classes. It fails if top-1 moves by
             more than half a point.
"""

import copy
import os
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from timm.data import ImageNetInfo
from torch import Tensor, nn

import tte_registry as tte
from benchmarks.device import ON_GPU
from benchmarks.jobs import Jobs, parser_for
from benchmarks.rows import Row
from benchmarks.speed.cases import METHODS, Case, cases, figures_of
from benchmarks.speed.photos import Batches, noisy_photos, top_1
from benchmarks.speed.setting import Setting
from tests.support.replay import SimulatedRecorder
from tte_registry.engine.execution import graphs

EAGER = {"backend": "torch", "execution": "compacted"}
SHORT_STREAM, ITS_BUDGET = 200, 4  # Under its own budget, `auto` would hardly start to learn.


@dataclass(frozen=True)
class Check:
    fast: dict[str, Any]
    """The arguments of `tte.adapt` on the fast path."""
    both: dict[str, Any] = field(default_factory=dict)
    limits: dict[str, float] = field(default_factory=dict)
    simulated: bool = False
    float64: bool = False
    own_classes: bool = False
    models: tuple[str, ...] = ("tiny", "resnet18")
    methods: tuple[str, ...] = ("auto", *METHODS)
    samples: int = 1000
    batch_size: int = 64
    image_size: int = 224
    noise: float = 0.15


SIMULATED = Check(
    {"backend": "triton"}, simulated=True, samples=92, batch_size=16, image_size=128, noise=0.26
)
CHECKS = {
    "defaults": Check({}),
    "simulated": replace(
        SIMULATED, limits={"logit_gap": 1e-3, "update_gap": 1e-2}, models=("tiny",)
    ),
    "simulated64": replace(SIMULATED, limits={"logit_gap": 1e-4, "update_gap": 1e-4}, float64=True),
    "bf16": Check(
        {"precision": "bf16"},
        both={"ensemble": tte.Ensemble.paper()},
        limits={"top_1_gap": 0.005},
        own_classes=True,
        models=("tiny",),
        methods=("sar",),
        samples=5000,
        image_size=112,
        noise=0.0,
    ),
}


class Run(NamedTuple):
    figures: dict[str, Any]
    logits: Tensor
    updates: Tensor
    """Of each step. The logits would hide a wrong gradient for as long as the source answers."""
    states: list[dict[str, Tensor]]
    """Before each step."""


def agreement(folder: Path, case: Case, check: Check, widen: bool = False) -> Row:
    setting = Setting(image_size=check.image_size, widen=widen)
    model = setting.model(case.model, pretrained=True)
    size = {"samples": check.samples, "batch_size": case.batch_size}
    batches, both = noisy_photos(folder, model, check.noise, **size), dict(check.both)
    if check.own_classes:
        names = ImageNetInfo().label_names()
        both["classes"] = [label for label, wnid in enumerate(names) if (folder / wnid).is_dir()]
        columns = batches[0][1].new_tensor(both["classes"])
        batches = [(images, torch.searchsorted(columns, labels)) for images, labels in batches]
    if check.float64:
        model = copy.deepcopy(model).double()
    if case.method == "auto" and check.samples < SHORT_STREAM:
        both["budget"] = ITS_BUDGET
    exact = {"precision": None if check.float64 else "fp32", **EAGER}

    with setting.products(), ExitStack() as stack:
        if check.simulated:
            stack.enter_context(patch.object(graphs, "recorder_for", lambda _: SimulatedRecorder()))
        fast, logits, change, states = _adapt(model, case.method, batches, both | check.fast)
    guide = states if check.float64 else None
    eager, expected, true_change, _ = _adapt(model, case.method, batches, both | exact, guide)
    fast |= {
        "top_1_gap": abs(fast["top_1"] - eager["top_1"]),
        "same_class": (logits.argmax(1) == expected.argmax(1)).float().mean().item(),
        "logit_gap": (logits - expected).abs().max().item(),
        "update_gap": ((change - true_change).norm() / true_change.norm()).item(),
    }
    row = {"variants": {"eager": eager, "fast": fast}, "setting": asdict(setting), **size}
    if not true_change.any():
        row["error"] = "the eager run learnt nothing, so there is nothing to compare"
    elif (check.simulated or ON_GPU) and (fast["refusal"] or not fast["captured"]):
        row["error"] = "the fast run was not replayed from graphs"
    elif beyond := [name for name, limit in check.limits.items() if not fast[name] <= limit]:
        row["error"] = ", ".join(f"{name} is above {check.limits[name]}" for name in beyond)
    return {**row, "noise": check.noise}


def _adapt(
    model: nn.Module,
    method: str,
    batches: Batches,
    arguments: dict[str, Any],
    guide: list[dict[str, Tensor]] | None = None,
) -> Run:
    adapter = tte.adapt(model, method, **arguments)
    answers, updates, states = [], [], []
    for step, (images, _) in enumerate(batches):
        if guide:
            adapter.load_state_dict(guide[step])
        states.append(adapter.state_dict())
        answers.append(adapter(images))
        updates.append(adapter.state_dict()["weights"] - states[-1]["weights"])
    stats = adapter.stats
    figures = figures_of(adapter) | {
        "top_1": top_1(answers, batches),
        "from_source": stats.source_samples / stats.samples,
        "rollbacks": stats.rollbacks,
    }
    return Run(figures, torch.cat(answers), torch.stack(updates), states)


def run_check(jobs: Jobs, folder: Path, name: str, check: Check, widen: bool = False) -> None:
    for case in cases(check.models, [check.batch_size], check.methods, shares=()):
        title = f"{case}, {check.samples:,} photos at {check.image_size} px: {name} beside eager"
        jobs.run(title, partial(agreement, folder, case, check, widen))


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("check", choices=CHECKS)
    parser.add_argument("photos", type=Path)
    changes = {"models": str, "methods": str, "samples": int, "batch_size": int, "image_size": int}
    for name, kind in {**changes, "noise": float}.items():
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, type=kind, nargs="+" if kind is str else None)
    Setting().add_options(parser, "widen")
    args = parser.parse_args()
    given = {name: getattr(args, name) for name in (*changes, "noise")}
    check = replace(CHECKS[args.check], **{k: v for k, v in given.items() if v is not None})
    if check.simulated:  # For the process that runs the jobs.
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    with Jobs(args.out) as jobs:
        run_check(jobs, args.photos, args.check, check, args.widen)


if __name__ == "__main__":
    main()
