"""Which of a model's outputs a name stands for, be it a folder's or a table's."""

import re
import textwrap
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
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
        self._imagenet = ImageNetInfo(subset) if subset else None
        self._names = names or (self._imagenet.label_names() if self._imagenet else [])
        self._by_name = _index([canonical(name)] for name in self._names)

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

    @classmethod
    def in_sorted_order(cls, names: Collection[str], count: int, *, in_table: bool) -> "Classes":
        """As torchvision's ImageFolder and scikit-learn's LabelEncoder number them."""
        names, cure = sorted(names), "list the model's with --classes FILE"
        if len(names) != count:
            found = textwrap.shorten(", ".join(map(repr, names)), 200)
            raise TTEError(
                f"the data has {len(names):,} classes ({found}) but the model has {count:,}, so "
                f"sorting cannot number them: {cure}"
            )
        # A folder's name is always text, but training may have read a table's cells as numbers.
        numbers = [canonical(name) for name in names]
        if in_table and all(map(str.isdecimal, numbers)) and numbers != sorted(numbers, key=float):
            raise TTEError(f"the classes sort one way as numbers and another as text: {cure}")
        return cls(count, names)

    def name(self, label: int) -> str:
        return self._names[label] if self._names else str(label)

    def __contains__(self, name: str) -> bool:
        return bool(self._candidates(name))

    def label(self, name: str) -> int:
        labels = self._candidates(name)
        if len(labels) > 1:
            raise TTEError(f"{name!r} is ambiguous: classes {labels} all have that name")
        if labels:
            return labels[0]
        if name.isdecimal() and self._names_are_numbers:
            raise TTEError(f"{name!r} is not among the numbers that name the classes")
        known = f"by name ({self._names[0]!r}, ...) or " if self._names else ""
        raise TTEError(
            f"{name!r} is none of the model's {self.count:,} classes, which go {known}by number "
            f"(0 to {self.count - 1}): list their names with --classes FILE, pass --classes "
            "sorted if training numbered them alphabetically, or pass --unlabelled"
        )

    def _candidates(self, name: str) -> list[int]:
        name = canonical(name)
        if name in self._by_name:
            return self._by_name[name]
        if not name.isdecimal():
            return self._by_alias.get(_loose(name), [])
        # Where the names are numbers, such as 1 to 102, a number is a name and no index.
        is_index = len(name) < 10 and int(name) < self.count and not self._names_are_numbers
        return [int(name)] if is_index else []

    @property
    def _names_are_numbers(self) -> bool:
        return bool(self._names) and all(map(str.isdecimal, self._by_name))

    @cached_property
    def _by_alias(self) -> dict[str, list[int]]:
        """Names in any case, their synonyms and, for ImageNet's classes, both ids and words."""
        aliases = [_synonyms(name) for name in self._names]
        if info := self._imagenet:
            theirs = [
                {wnid} | _synonyms(info.label_name_to_description(wnid))
                for wnid in info.label_names()
            ]
            pairs = list(zip(aliases, theirs, strict=True))
            # Libraries spell a few of ImageNet's classes in ways of their own.
            if sum(not ours.isdisjoint(known) for ours, known in pairs) > 0.9 * self.count:
                aliases = [ours | known for ours, known in pairs]
        return _index(aliases)


def is_imagenet_subset(root: Path, folders: Collection[str]) -> bool:
    """Whether this is ImageNet-R or -A, on which only the classes present compete."""
    checksum = zlib.crc32(" ".join(sorted(folders)).encode(errors="replace"))
    name = re.sub("[_ ]", "-", root.name.lower())
    return name in _IMAGENET_SUBSETS or checksum in _IMAGENET_SUBSETS.values()


def canonical(name: str) -> str:
    """macOS stores accents as separate characters, and spreadsheets turn 007 into 7 or 7.0."""
    name = unicodedata.normalize("NFC", name).strip()
    number = re.fullmatch(r"(\d+)([.,]0{1,2})?", name)
    return (number[1].lstrip("0") or "0") if number else name


def _loose(name: str) -> str:
    return " ".join(canonical(name).casefold().replace("_", " ").split())


def _synonyms(name: str) -> set[str]:
    return {_loose(each) for each in [name, *name.split(",")]}


def _index(names_by_label: Iterable[Iterable[str]]) -> dict[str, list[int]]:
    labels = defaultdict(list)
    for label, names in enumerate(names_by_label):
        for name in names:
            labels[name].append(label)
    return dict(labels)
