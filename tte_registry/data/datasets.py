"""Recognising a data set's layout, and finding its domains."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tte_registry.data.domains import ArrayDomain, Domain, FolderDomain
from tte_registry.data.files import read_text, require_folder
from tte_registry.data.protocols import ALL_CORRUPTIONS, CORRUPTIONS, SEVERITIES
from tte_registry.errors import TTEError

#: Marks a tree that `corrupt` wrote, so that no result mistakes it for ImageNet-C.
GENERATED_MARK = "generated.json"


class Dataset:
    """A folder in ImageNet-C's layout, in CIFAR-C's, or a plain one with a single domain."""

    def __init__(self, root: Path) -> None:
        self.root = require_folder(root)
        self._domains: dict[tuple[str, int], Domain] = {}
        if root.name in ALL_CORRUPTIONS and _severities(root):  # They would pass for classes.
            raise TTEError(
                f"{root} holds severities, not classes: give {root.parent} with "
                f"--corruptions {root.name}, or one severity's folder"
            )
        if (root / "labels.npy").is_file():
            self.layout = "cifar-c"
            names = {path.stem for path in root.glob("[!.]*.npy")} - {"labels"}
        else:
            names = {path.name for path in root.glob("[!.]*") if _severities(path)}
            # A class can have numbered subfolders too, so ask for a corruption's name.
            self.layout = "imagenet-c" if names.intersection(ALL_CORRUPTIONS) else "folder"
        #: The corruptions present; for a plain folder, its own name.
        self.names = [root.resolve().name] if self.layout == "folder" else sorted(names)

    @property
    def generated(self) -> dict[str, Any] | None:
        """How `corrupt` made this tree or the one it lies in, if it did."""
        marks = (folder / GENERATED_MARK for folder in [self.root, *self.root.parents[:2]])
        return next((read_mark(mark) for mark in marks if mark.is_file()), None)

    def select(self, wanted: Sequence[str], order: Sequence[str] = CORRUPTIONS) -> list[str]:
        """The wanted domains, or else those of `order` that are present."""
        if missing := [name for name in wanted if name not in self.names]:
            raise TTEError(
                f"{self.root} has no {', '.join(missing)}; it has: {', '.join(self.names)}"
            )
        if not self.names:
            raise TTEError(f"{self.root} has labels.npy but no corruption's array beside it")
        return list(wanted) or [name for name in order if name in self.names] or self.names

    def domain(self, name: str, severity: int) -> Domain:
        if (name, severity) not in self._domains:
            self._domains[name, severity] = self._list(name, severity)
        return self._domains[name, severity]

    def _list(self, name: str, severity: int) -> Domain:
        if self.layout == "folder":
            return FolderDomain(self.root)
        if self.layout == "cifar-c":
            return ArrayDomain(self.root, name, severity)
        present = _severities(self.root / name)
        if severity not in present:
            raise TTEError(f"{self.root / name} has no severity {severity}; it has {present}")
        return FolderDomain(self.root, f"{name}/{severity}")


def read_mark(path: Path) -> dict[str, Any]:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise TTEError(f"{path} is damaged: {error}") from error


def _severities(folder: Path) -> list[int]:
    return [severity for severity in SEVERITIES if (folder / str(severity)).is_dir()]
