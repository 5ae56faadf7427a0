"""A domain is one set of images under one shift: a folder, or a slice of a CIFAR-C array."""

import os
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from tte_registry.data.classes import Classes
from tte_registry.data.images import EXTENSIONS, open_rgb
from tte_registry.data.protocols import SEVERITIES
from tte_registry.errors import TTEError

UNLABELLED = -1


class Domain(Protocol):
    """Images sorted by folder and name, or in an array's own order. Listing decodes nothing."""

    #: The names of the classes present, as the data spells them.
    folders: list[str]

    def __len__(self) -> int: ...

    def labels(self, classes: Classes) -> np.ndarray:
        """The model's class for each image, or `UNLABELLED`."""

    def file(self, index: int) -> str:
        """What to call an image in results, relative to the data set's root."""

    def open(self, index: int) -> Image.Image:
        """Decode an image, or raise `UnreadableImage`."""

    def checksum(self) -> int:
        """Changes when images are added, removed or relabelled."""


class FolderDomain:
    """The images under `root / part`. The first folder on an image's path names its class."""

    def __init__(self, root: Path, part: str = "") -> None:
        self._root = root
        self._prefix = f"{part}/" if part else ""
        files = list(list_images(root / part))
        if not files:
            raise TTEError(f"{root / part} holds no images ({', '.join(EXTENSIONS)})")
        # Arrays, unlike lists of strings, stay shared with the loader's forked processes.
        self._files = np.array([os.fsencode(file) for file in files])
        parents = [file.partition("/")[0] if "/" in file else "" for file in files]
        self._parents, self._parent_of = np.unique(parents, return_inverse=True)
        self.folders = [parent for parent in self._parents.tolist() if parent]

    def __len__(self) -> int:
        return len(self._files)

    def labels(self, classes: Classes) -> np.ndarray:
        labels = [classes.label(name) if name else UNLABELLED for name in self._parents.tolist()]
        return np.array(labels)[self._parent_of]

    def file(self, index: int) -> str:
        return self._prefix + os.fsdecode(self._files[index])

    def open(self, index: int) -> Image.Image:
        return open_rgb(self._root / self.file(index))

    def checksum(self) -> int:
        return zlib.crc32(self._files.tobytes())


class ArrayDomain:
    """One severity of one corruption in CIFAR-10-C or CIFAR-100-C."""

    def __init__(self, root: Path, corruption: str, severity: int) -> None:
        self._path = root / f"{corruption}.npy"
        images, labels = _map_array(self._path), _map_array(root / "labels.npy")
        is_rgb = images.dtype == np.uint8 and images.ndim == 4 and images.shape[3] == 3
        size, left_over = divmod(labels.size, len(SEVERITIES))
        if not is_rgb or labels.shape != images.shape[:1] or left_over or not size:
            raise TTEError(
                f"{self._path} is {images.dtype} {images.shape} with labels {labels.shape}, but "
                "CIFAR-C's layout is uint8 (5N, height, width, 3) with labels (5N,)"
            )
        self._start = (severity - 1) * size
        self._labels = labels[self._start : self._start + size].astype(np.int64)
        self._images: np.ndarray | None = None  # Mapped late, or pickling would copy it whole.
        self.folders = [str(label) for label in np.unique(self._labels)]

    def __len__(self) -> int:
        return len(self._labels)

    def labels(self, classes: Classes) -> np.ndarray:
        if self._labels.min() < 0 or self._labels.max() >= classes.count:
            raise TTEError(
                f"{self._path} has labels from {self._labels.min()} to {self._labels.max()}, "
                f"but the model has {classes.count} classes"
            )
        return np.asarray(self._labels)

    def file(self, index: int) -> str:
        return f"{self._path.name}[{self._start + index}]"

    def open(self, index: int) -> Image.Image:
        if self._images is None:
            self._images = _map_array(self._path)
        return Image.fromarray(self._images[self._start + index])

    def checksum(self) -> int:
        return zlib.crc32(self._labels.tobytes())


def _map_array(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise TTEError(f"cannot read {path} as an array: {error}") from error


def list_images(folder: Path | str, _linked: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Relative paths of the images under a folder, sorted, without hidden files and folders."""
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: unicodedata.normalize("NFC", entry.name))
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            linked = _linked
            if entry.is_symlink():
                target = Path(entry).resolve()
                if target in linked or Path(folder).resolve().is_relative_to(target):
                    continue  # a link back up the tree
                linked |= {target}
            yield from (f"{entry.name}/{file}" for file in list_images(entry.path, linked))
        elif entry.name.lower().endswith(EXTENSIONS):
            yield entry.name
