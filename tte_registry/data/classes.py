"""Which of a model's outputs a folder's name stands for."""

import re
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from timm.data import ImageNetInfo, infer_imagenet_subset

from tte_registry.data.files import read_text
from tte_registry.errors import TTEError

# Each data set's folder as its archive names it, and the CRC-32 of its 200 sorted WordNet ids.
_IMAGENET_SUBSETS = {"imagenet-r": 0xA45F5D87, "imagenet-a": 0x2CAD6FEF}


class Classes:
    """A model's classes, found by name, by WordNet id or by number: never by position."""

    def __init__(self, count: int, names: Sequence[str] | None = None) -> None:
        self.count = count
        subset = infer_imagenet_subset({"num_classes": count})
        if names is None and subset:
            names = ImageNetInfo(subset).label_names()
        self._names = names
        self._labels: dict[str, list[int]] = defaultdict(list)
        for label, name in enumerate(names or ()):
            self._labels[_canonical(name)].append(label)

    @classmethod
    def from_file(cls, path: Path, count: int) -> "Classes":
        """Read one name a line, in the order of the model's outputs."""
        names = [line.strip() for line in read_text(path).splitlines() if line.strip()]
        if len(names) != count:
            raise TTEError(
                f"{path} lists {len(names):,} classes but the model has {count:,}: "
                "give one name a line, in the order of the model's outputs, with no heading"
            )
        return cls(count, names)

    def name(self, label: int) -> str:
        return self._names[label] if self._names else str(label)

    def label(self, folder: str) -> int:
        labels = self._labels.get(_canonical(folder), [])
        if len(labels) > 1:
            raise TTEError(f"folder {folder!r} is ambiguous: classes {labels} all have that name")
        if labels:
            return labels[0]
        # Where the names are numbers, such as 1 to 102, a number is a name and no index.
        if folder.isdecimal() and self._names and all(map(str.isdecimal, self._labels)):
            raise TTEError(f"folder {folder!r} is not among the numbers that name the classes")
        if folder.isdecimal() and int(folder) < self.count:
            return int(folder)
        known = f"by name ({self._names[0]!r}, ...) or " if self._names else ""
        raise TTEError(
            f"folder {folder!r} is none of the model's {self.count:,} classes, which go {known}"
            f"by number (0 to {self.count - 1}): list their names with --classes FILE, "
            "or pass --unlabelled"
        )


def is_imagenet_subset(root: Path, folders: Collection[str]) -> bool:
    """Whether this is ImageNet-R or -A, on which only the classes present compete."""
    checksum = zlib.crc32(" ".join(sorted(folders)).encode(errors="replace"))
    name = re.sub("[_ ]", "-", root.name.lower())
    return name in _IMAGENET_SUBSETS or checksum in _IMAGENET_SUBSETS.values()


def _canonical(name: str) -> str:
    # macOS stores the accents in a folder's name as separate characters.
    name = unicodedata.normalize("NFC", name).strip()
    return (name.lstrip("0") or "0") if name.isdecimal() else name
