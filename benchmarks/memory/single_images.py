"""Whether memory grows while the default answers single images, and learns from them.

python -m benchmarks.memory.single_images
"""

from functools import partial

import torch
from torch import nn

import tte_registry as tte
from benchmarks.device import resident_bytes
from benchmarks.jobs import Jobs, parser_for
from benchmarks.rows import Row


def growth(requests: int, *, background: bool) -> Row:
    """From the end of the first tenth of the requests to the end of the last."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(1568, 10)]
    adapter, held = tte.adapt(nn.Sequential(*layers), background=background), []
    for stretch in (requests // 10, requests - requests // 10):
        for _ in range(stretch):
            adapter(torch.randn(1, 3, 16, 16) + 1)
        adapter.flush()
        held.append(resident_bytes())
    figures = {"growth_mb": (held[1] - held[0]) / 1e6, "dropped": adapter.stats.dropped_samples}
    return {"variants": {"background" if background else "foreground": figures}}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    args = parser.parse_args()
    with Jobs(args.out) as jobs:
        case = f"A small BatchNorm network, {args.requests:,} single images"
        for background in (False, True):
            jobs.run(case, partial(growth, args.requests, background=background))


if __name__ == "__main__":
    main()
