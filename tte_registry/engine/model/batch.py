"""The arguments of one call of the model, with row-wise operations over all of their tensors."""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

Key = tuple[Any, ...]
"""The way to a value: its place or keyword, and then its key in each container."""
PLAIN = (bool, int, float, str, type(None))
CONTAINERS = (Mapping, list, tuple)
SIZES = "sizes"


@dataclass(frozen=True)
class Form:
    """Where the samples are, in calls of one kind. `find_form` tries the model to tell."""

    axes: Mapping[Key, int]
    """The arguments that have a row for each sample, and along which axis."""
    lists: frozenset[Key] = frozenset()
    """Those of them that are lists, with a tensor for each sample."""
    masks: frozenset[Key] = frozenset()
    """Those of them that rightly hold -inf, as an additive attention mask does."""
    output_axis: int = 0
    ties_rows: bool = False
    """Whether a sample's output depends on the others in its batch."""


@dataclass(frozen=True, eq=False)
class Batch:
    arguments: Mapping[int | str, Any]
    """By place or keyword, and without their tensors."""
    form: Form
    tensors: Mapping[Key, Tensor]
    """Those with a row for each sample, which is always their first axis here."""
    shared: Mapping[Key, Tensor]
    """The others, such as prompts."""

    @classmethod
    def of(cls, arguments: Mapping[int | str, Any], form: Form) -> "Batch":
        tensors, shared = {}, {}
        for key, value in leaves(arguments, form.lists):
            if key in form.lists:
                tensors[key], sizes = stacked(value)
                tensors |= {} if sizes is None else {(*key, SIZES): sizes}
            elif key in form.axes:
                tensors[key] = value.movedim(1, 0) if form.axes[key] else value
            elif isinstance(value, Tensor):
                # A tensor made in inference mode cannot be saved for a backward pass.
                shared[key] = value.clone() if value.is_inference() else value
        return cls(filled(arguments, dict.fromkeys([*tensors, *shared])), form, tensors, shared)

    @staticmethod
    def joined(batches: Sequence["Batch"]) -> "Batch":
        """One after another. They differ only in their tensors' rows."""
        first = batches[0]
        return first.replacing(
            {key: torch.cat([batch.tensors[key] for batch in batches]) for key in first.tensors}
        )

    @property
    def data_keys(self) -> list[Key]:
        floats = (key for key, tensor in self.tensors.items() if tensor.is_floating_point())
        return [key for key in floats if key not in self.form.masks]

    @property
    def main_key(self) -> Key:
        others = [key for key in self.tensors if key not in self.form.masks]
        return (self.data_keys or others or list(self.tensors))[0]

    @property
    def main(self) -> Tensor:
        return self.tensors[self.main_key]

    @property
    def plain_arguments(self) -> list[tuple[Key, Any]]:
        return [item for item in leaves(self.arguments) if isinstance(item[1], PLAIN)]

    def __len__(self) -> int:
        return next(iter(self.tensors.values())).shape[0]

    def call(self, model: Callable[..., Any]) -> Any:
        values: dict[Key, Any] = dict(self.shared)
        for key, axis in self.form.axes.items():
            tensor = self.tensors[key]
            if key in self.form.lists:
                values[key] = unstacked(tensor, self.tensors.get((*key, SIZES)))
            else:
                values[key] = tensor.movedim(0, 1).contiguous() if axis else tensor
        return call_with(model, filled(self.arguments, values))

    def replacing(self, tensors: Mapping[Key, Tensor]) -> "Batch":
        return Batch(self.arguments, self.form, {**self.tensors, **tensors}, self.shared)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """Apply `function` to each argument that has one row per sample."""
        return self.replacing({key: function(tensor) for key, tensor in self.tensors.items()})

    def take(self, index: Tensor) -> "Batch":
        # Lengths stay on the host, wherever the model is.
        return self.map(lambda tensor: tensor.index_select(0, index.to(tensor.device)))

    def with_main(self, main: Tensor) -> "Batch":
        return self.replacing({self.main_key: main})

    def channels_last(self) -> "Batch":
        return self.with_main(self.main.contiguous(memory_format=torch.channels_last))

    def cast(self, dtype: torch.dtype) -> "Batch":
        return self.map(lambda t: t.detach().to(dtype) if t.is_floating_point() else t)

    def clone(self) -> "Batch":
        shared = {key: tensor.detach().clone() for key, tensor in self.shared.items()}
        return replace(self.map(lambda tensor: tensor.detach().clone()), shared=shared)

    def copy_(self, other: "Batch") -> None:
        """Overwrite the first rows, and all that is shared."""
        for key, tensor in other.tensors.items():
            self.tensors[key][: len(other)].copy_(tensor.detach())
        for key, tensor in other.shared.items():
            self.shared[key].copy_(tensor.detach())

    def or_stand_in(self) -> "Batch":
        """Many models cannot take an empty batch, so that one gets a row of ones."""
        return self if len(self) else self.map(lambda t: t.new_ones(1, *t.shape[1:]))

    def noise(self, rows: int) -> "Batch":
        """Rows like these, for trying a model out: real ones might be equal, or not finite."""
        batch = self.or_stand_in()
        like = batch.take(torch.arange(rows, device=self.main.device).clamp_max(len(batch) - 1))
        data = {key: like.tensors[key] for key in self.data_keys}
        return like.replacing({key: seeded_noise(t.shape).to(t) for key, t in data.items()})

    def cleaned(self, present: Tensor | None) -> tuple["Batch", Tensor]:
        """This batch with a real, finite row in place of each other one, and which rows were so.

        Masking such a row's loss is not enough: NaN × 0 would still reach the gradient. Nor are
        zeros, which a model that standardises each sample would turn back into NaN.
        """
        floats = {key: t for key, t in self.tensors.items() if t.is_floating_point()}
        finite = self.main.new_ones(len(self), dtype=torch.bool) if present is None else present
        for key, tensor in floats.items():
            # A sum is finite only if its terms are, and needs no copy of the input.
            totals = tensor.unsqueeze(-1).flatten(1).sum(1, dtype=torch.float32)
            finite = finite & (totals < torch.inf if key in self.form.masks else is_finite(totals))
        if not floats:
            return self, finite
        first = finite.int().argmax(0, keepdim=True)
        mended = {
            key: keep_rows(tensor, finite, tensor.index_select(0, first).nan_to_num(0, 0, 0))
            for key, tensor in floats.items()
        }
        return self.replacing(mended), finite

    def can_join(self, other: "Batch") -> bool:
        """Whether the two differ in nothing but their samples."""
        ours, theirs = (dict(leaves(one.arguments)) | dict(one.shared) for one in (self, other))
        rows = [
            [(k, t.shape[1:], t.dtype) for k, t in one.tensors.items()] for one in (self, other)
        ]
        if rows[0] != rows[1] or ours.keys() != theirs.keys():
            return False
        return all(_equal(value, theirs[key]) for key, value in ours.items())

    def layout(self) -> Hashable | None:
        """What two batches of any sizes share if one graph serves both; None if none can."""
        plain = tuple(leaves(self.arguments))
        if not all(isinstance(value, PLAIN) for _, value in plain):
            return None
        rows = tuple((key, t.shape[1:], t.dtype) for key, t in self.tensors.items())
        return plain, rows, tuple((key, t.shape, t.dtype) for key, t in self.shared.items())


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.device == other.device and one.equal(other)
    return one is other or (isinstance(one, PLAIN) and isinstance(other, PLAIN) and one == other)


def leaves(
    tree: Any, whole: frozenset[Key] = frozenset(), key: Key = ()
) -> Iterator[tuple[Key, Any]]:
    """What any mappings, lists and tuples hold. Those at the keys in `whole` are not opened."""
    if key in whole or not isinstance(tree, CONTAINERS):
        yield key, tree
        return
    for part, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        yield from leaves(value, whole, (*key, part))


def filled(tree: Any, values: Mapping[Key, Any], key: Key = ()) -> Any:
    """A copy of the containers, each of its own type, with other values at some keys."""
    if key in values:
        return values[key]
    if isinstance(tree, list | tuple):
        items = [filled(item, values, (*key, place)) for place, item in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if not isinstance(tree, Mapping):
        return tree
    plain = type(tree) is dict or not hasattr(tree, "__setitem__")
    result: Any = {} if plain else copy.copy(tree)
    for part, value in tree.items():
        result[part] = filled(value, values, (*key, part))
    return result


def call_with(model: Callable[..., Any], arguments: Mapping[int | str, Any]) -> Any:
    args = [value for key, value in arguments.items() if isinstance(key, int)]
    return model(*args, **{key: value for key, value in arguments.items() if isinstance(key, str)})


def stacked(samples: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
    """One tensor, padded with zeros; and each sample's own shape, if those differ."""
    if len({sample.shape for sample in samples}) == 1:
        return torch.stack(list(samples)), None
    sizes = torch.tensor([sample.shape for sample in samples], device="cpu")
    padded = samples[0].new_zeros(len(samples), *sizes.amax(0).tolist())
    for place, sample in zip(unstacked(padded, sizes), samples, strict=True):
        place.copy_(sample.detach())
    return padded, sizes


def unstacked(padded: Tensor, sizes: Tensor | None) -> list[Tensor]:
    if sizes is None:
        return [padded[row] for row in range(len(padded))]
    return [padded[row][tuple(slice(n) for n in size)] for row, size in enumerate(sizes.tolist())]


def seeded_noise(shape: Sequence[int]) -> Tensor:
    """Uniform on [0, 1), on the CPU whatever the default device."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu")


def is_finite(values: Tensor) -> Tensor:
    """In two operators, where torch's own takes four."""
    return values.abs() < torch.inf


def keep_rows(values: Tensor, rows: Tensor, otherwise: float | Tensor = 0.0) -> Tensor:
    """`values` where the bool vector `rows` holds along the first dimension."""
    if values.ndim > 1:
        rows = rows.view(-1, *(1,) * (values.ndim - 1))
    return torch.where(rows, values, otherwise)
