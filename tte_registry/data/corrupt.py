"""Writing an ImageNet-C-style tree from any folder of images.

The corruptions come from imagecorruptions-imaug. They resemble ImageNet-C's but are not the
same (its elastic transform and motion blur differ most), so the tree is marked as generated.
"""

import hashlib
import importlib.metadata
import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tte_registry.atomic import replacing
from tte_registry.data.datasets import GENERATED_MARK, read_mark
from tte_registry.data.domains import FolderDomain
from tte_registry.data.files import require_folder
from tte_registry.data.images import Preprocessing, UnreadableImage, open_rgb
from tte_registry.data.processes import exit_with_parent
from tte_registry.data.protocols import CORRUPTIONS, SEVERITIES
from tte_registry.errors import TTEError, require_choice

_PACKAGE = "imagecorruptions-imaug"
_JPEG_QUALITY = 85  # as in ImageNet-C
# These draw from generators of their own, which `np.random.seed` does not reach.
_TAKE_A_SEED = ("impulse_noise", "glass_blur")


class Outcome(NamedTuple):
    images: int
    #: The reason for each source image that could not be read.
    skipped: dict[str, str]


def corrupt_folder(
    source: Path,
    destination: Path,
    corruptions: Sequence[str] = CORRUPTIONS,
    severities: Sequence[int] = SEVERITIES,
    *,
    size: int = 224,
    seed: int = 0,
    workers: int = 1,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Outcome:
    """Write `destination/<corruption>/<severity>/<path>.JPEG`, keeping files that exist."""
    for corruption in corruptions:
        require_choice("corruption", corruption, CORRUPTIONS)
    for severity in severities:
        require_choice("severity", severity, SEVERITIES)
    if size < 32:
        raise TTEError(f"corruptions need images of at least 32 pixels a side, not {size}")
    if destination.resolve().is_relative_to(source.resolve()):
        raise TTEError(f"{destination} lies inside {source}: choose a folder beside it")
    images = FolderDomain(require_folder(source))
    _claim(destination, source=str(source.resolve()), size=size, seed=seed)

    job = _Job(source, destination, tuple(corruptions), tuple(severities), size, seed)
    files = [images.file(index) for index in range(len(images))]
    skipped = {}
    with ExitStack() as stack:
        if workers > 1:
            pool = ProcessPoolExecutor(workers, initializer=exit_with_parent)
            stack.callback(pool.shutdown, cancel_futures=True)
            reasons = pool.map(job.corrupt, files, chunksize=max(1, len(files) // 2000))
        else:
            reasons = map(job.corrupt, files)
        for done, (file, reason) in enumerate(zip(files, reasons, strict=True), start=1):
            if reason:
                skipped[file] = reason
            on_progress(done, len(files))
    return Outcome(len(files) - len(skipped), skipped)


def _claim(destination: Path, **settings: object) -> None:
    """Mark the tree as generated, or check that it was begun with the same settings."""
    try:
        version = importlib.metadata.version(_PACKAGE)
    except importlib.metadata.PackageNotFoundError as error:
        raise TTEError(f"corrupting needs {_PACKAGE}: install the 'corrupt' extra") from error
    mark = {"format": 1, "package": f"{_PACKAGE} {version}", **settings}
    path = destination / GENERATED_MARK
    if path.exists():
        old = read_mark(path)
        if changed := [f"{key} {old.get(key)}" for key in mark if old.get(key) != mark[key]]:
            raise TTEError(f"{destination} was begun with {', '.join(changed)}: use a new folder")
    elif any(destination.glob("[!.]*")):
        raise TTEError(f"{destination} holds files that were not generated: use a new folder")
    else:
        with replacing(path) as draft:
            draft.write_text(json.dumps(mark, indent=2))


@dataclass(frozen=True)
class _Job:
    source: Path
    destination: Path
    corruptions: tuple[str, ...]
    severities: tuple[int, ...]
    size: int
    seed: int

    def corrupt(self, file: str) -> str | None:
        """Write the versions of one image that are missing, or say why it cannot be read."""
        # Appending keeps a.png and a.jpg apart; ImageNet's own names stay as they are.
        name = file if file.endswith(".JPEG") else f"{file}.JPEG"
        missing = [
            (corruption, severity, path)
            for corruption in self.corruptions
            for severity in self.severities
            if not (path := self.destination / corruption / str(severity) / name).exists()
        ]
        if not missing:
            return None
        try:
            image = open_rgb(self.source / file)
        except UnreadableImage as error:
            return str(error)
        pixels = Preprocessing((3, self.size, self.size)).crop(image).transpose(1, 2, 0)
        for corruption, severity, path in missing:
            # Seeding each file on its own makes its bytes independent of workers and restarts.
            digest = hashlib.sha256(os.fsencode(f"{self.seed}/{corruption}/{severity}/{file}"))
            seed = int.from_bytes(digest.digest()[:4])
            with replacing(path) as draft:
                _apply(pixels, corruption, severity, seed).save(
                    draft, "JPEG", quality=_JPEG_QUALITY
                )
        return None


def _apply(pixels: np.ndarray, corruption: str, severity: int, seed: int) -> Image.Image:
    import imagecorruptions

    options = {"seed": seed} if corruption in _TAKE_A_SEED else {}
    state = np.random.get_state()
    np.random.seed(seed)
    try:
        return Image.fromarray(imagecorruptions.corrupt(pixels, severity, corruption, **options))
    finally:
        np.random.set_state(state)
