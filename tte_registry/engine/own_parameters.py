"""The methods' own parameters. They follow the model's in every flat vector of weights.

So whatever steps, averages, saves or resets such a vector covers them too. Hooks never see that
tail: they use the parameters as any module does.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tte_registry.engine.model.flat import flatten
from tte_registry.method import Method


class Group(NamedTuple):
    """A stretch of the flat weights that learns at one rate."""

    part: slice
    lr_factor: float


class OwnParameters:
    """Empty, and without effect, until `append_to` has found some."""

    def __init__(self) -> None:
        self.parameters: list[nn.Parameter] = []
        self.groups = _groups([])
        self._of_model: list[tuple[int, float]] = []
        self._start = 0
        self._slots: list[tuple[nn.Module, str, int]] = []

    def __bool__(self) -> bool:
        return bool(self.parameters)

    def follow(self, sizes_and_factors: Sequence[tuple[int, float]]) -> None:
        """The model's adapted parameters, which come first, each with its multiple of the rate."""
        self._of_model = list(sizes_and_factors)
        self.groups = _groups(self._of_model)

    def append_to(self, source: Tensor, methods: Sequence[Method]) -> Tensor:
        """The model's `source` weights, and after them the parameters that require a gradient."""
        factors = {
            parameter: method.lr_factor
            for method in methods
            for parameter in method.parameters()
            if isinstance(parameter, nn.Parameter) and parameter.requires_grad
        }
        if not factors:
            return source
        self.parameters, self._start = list(factors), len(source)
        places = {parameter: place for place, parameter in enumerate(factors)}
        self._slots = [
            (module, name, places[parameter])
            for module in nn.ModuleList(methods).modules()
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
            if parameter in places
        ]
        self.groups = _groups([*self._of_model, *((p.numel(), f) for p, f in factors.items())])
        return flatten([source, *(p.to(source.device) for p in factors)], source.device)

    def live_in(self, weights: Tensor) -> None:
        """From now on the parameters are views of the adapter's `weights`."""
        self.parameters = [nn.Parameter(view) for view in self._views(weights)]
        for module, name, place in self._slots:
            setattr(module, name, self.parameters[place])

    @contextmanager
    def taken_from(self, weights: Tensor) -> Iterator[None]:
        """Meanwhile, the methods compute with the values in `weights`, such as the ensemble's."""
        views = self._views(weights)
        before = [module._parameters[name] for module, name, _ in self._slots]
        try:
            for module, name, place in self._slots:
                module._parameters[name] = views[place]  # type: ignore[assignment]
            yield
        finally:
            for (module, name, _), parameter in zip(self._slots, before, strict=True):
                module._parameters[name] = parameter

    def of_model(self, vector: Tensor) -> Tensor:
        """The part of a flat vector that hooks see."""
        return vector[: self._start] if self else vector

    def joined(self, of_model: Tensor, whole: Tensor) -> Tensor:
        """`whole`, with other values for the model."""
        return torch.cat([of_model, whole[self._start :]]) if self else of_model

    def flat(self, gradients: Sequence[Tensor | None]) -> Tensor:
        """One gradient for each of `parameters`, as a whole flat vector."""
        parts = [
            torch.zeros_like(parameter) if gradient is None else gradient
            for parameter, gradient in zip(self.parameters, gradients, strict=True)
        ]
        return F.pad(flatten(parts, parts[0].device), (self._start, 0))

    def completed(
        self, stored: Mapping[str, Tensor], initial: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """A state from before the parameters were known lacks them. They start as new."""
        whole = (self._start + sum(parameter.numel() for parameter in self.parameters),)
        return dict(stored) | {
            name: self.joined(stored[name].to(new.device), new)
            for name, new in initial.items()
            if name in stored and (stored[name].shape, new.shape) == ((self._start,), whole)
        }

    def _views(self, weights: Tensor) -> list[Tensor]:
        if not self:
            return []
        parts = weights[self._start :].split([parameter.numel() for parameter in self.parameters])
        return [part.view(p.shape) for part, p in zip(parts, self.parameters, strict=True)]


def _groups(sizes_and_factors: Sequence[tuple[int, float]]) -> list[Group]:
    groups, end = [], 0
    for factor, run in groupby(filter(itemgetter(0), sizes_and_factors), key=itemgetter(1)):
        start, end = end, end + sum(size for size, _ in run)
        groups.append(Group(slice(start, end), factor))
    return groups or [Group(slice(None), 1.0)]
