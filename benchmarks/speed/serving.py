"""What `background=True` costs a server, beside the plain model.

    python -m benchmarks.speed.serving PHOTOS

Single noisy photos arrive back to back, from Python and then over HTTP on the loopback address.
The sides take turns, so that a machine's drift affects them alike.
Then eight clients saturate examples/server.py. Answers get one thread, to leave a core to spare.
"""

import io
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.transforms.functional import to_pil_image

import tte_registry as tte
from benchmarks.jobs import Jobs, parser_for
from benchmarks.rows import Row
from benchmarks.speed.cases import MODELS
from benchmarks.speed.photos import NOISE, noisy_photos, top_1
from benchmarks.speed.setting import Setting

SERVER = Path(__file__).parents[2] / "examples" / "server.py"
CLIENTS, WARM_UP = 8, 5
TURN = 64  # Requests.

Answer = Callable[[Any], Any]


def in_turns(
    sides: dict[str, Answer], requests: Sequence[Any], pause: Callable[[], None]
) -> Iterator[tuple[str, list[Any], Row]]:
    """Each side's answers and latencies. In a `pause`, the last side's learning ends."""
    answers: dict[str, list[Any]] = {name: [] for name in sides}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for start in range(0, len(requests), TURN):
        for name, answer in sides.items():
            for request in requests[start : start + TURN]:
                started = time.perf_counter()
                answers[name].append(answer(request))
                seconds[name].append(time.perf_counter() - started)
        pause()
    for name in sides:
        median, high = 1e3 * np.percentile(seconds[name][WARM_UP:], [50, 99])
        yield name, answers[name], {"median_ms": median, "p99_ms": high}


def from_python(folder: Path, name: str, samples: int) -> Row:
    torch.set_num_threads(1)
    model = Setting().model(name, pretrained=True)
    batches = noisy_photos(folder, model, samples=samples, batch_size=1)
    adapter = tte.adapt(model, background=True)
    plain = torch.no_grad()(model.__call__)
    sides = {"plain": plain, "foreground": tte.adapt(model), "background": adapter}
    timed = in_turns(sides, [image for image, _ in batches], adapter.flush)
    variants = {side: row | {"top_1": top_1(answers, batches)} for side, answers, row in timed}
    variants["background"]["dropped"] = adapter.stats.dropped_samples
    return {"variants": variants, "samples": samples, "noise": NOISE}


def over_http(folder: Path, name: str, samples: int) -> Row:
    model = Setting().model(name, pretrained=True)
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    uploads = []
    for image, _ in noisy_photos(folder, model, samples=samples, batch_size=1):
        pixels = (image[0].cpu() * std + mean).clamp(0, 1)
        to_pil_image(pixels).save(file := io.BytesIO(), "jpeg", quality=95)
        uploads.append(file.getvalue())

    variants, pause = {}, partial(time.sleep, 2)
    with _server(name, "--no-adapt") as plain, _server(name, "--adapt") as adapting:
        sides = {"plain": plain, "background": adapting}
        for side, statuses, row in in_turns(sides, uploads, pause):
            with ThreadPoolExecutor(CLIENTS) as clients:
                started = time.perf_counter()
                statuses += clients.map(sides[side], uploads)
                rate = len(uploads) / (time.perf_counter() - started)
            failed = sum(status != 200 for status in statuses)
            variants[side] = row | {"per_second": rate, "failed": failed}
    return {"variants": variants, "samples": samples, "noise": NOISE}


@contextmanager
def _server(name: str, flag: str) -> Iterator[Callable[[bytes], int]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def post(body: bytes) -> int:
        with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            connection.request("POST", "/classify", body)
            return connection.getresponse().status

    with tempfile.TemporaryDirectory() as folder:
        options = ["--model", name, "--state", f"{folder}/state", "--port", str(port), flag]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        with subprocess.Popen([sys.executable, SERVER, *options], env=environment) as process:
            try:
                while process.poll() is None and not _listens(port):
                    time.sleep(0.2)
                yield post
            finally:
                process.kill()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--models", nargs="+", default=["tiny", "resnet18"], choices=MODELS)
    parser.add_argument(
        "--samples", type=int, nargs=2, default=[600, 300], metavar=("PYTHON", "HTTP")
    )
    args = parser.parse_args()
    with Jobs(args.out) as jobs:
        for name in map(MODELS.get, args.models):
            for way, samples in zip((from_python, over_http), args.samples, strict=True):
                if samples:
                    case = f"{name}, {samples} single photos, {way.__name__.replace('_', ' ')}"
                    jobs.run(case, partial(way, args.photos, name, samples))


if __name__ == "__main__":
    main()
