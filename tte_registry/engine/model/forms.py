"""Finds which of a call's arguments have a row for each sample, by trying the model.

A guess is right if the model, given three such rows and then the last two of them, answers with
three rows and then with the same last two. A length proves nothing: ten prompts meet ten images.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from itertools import combinations, islice, product
from typing import Any

import torch
from torch import Tensor

from tte_kernels import zero_ruled_out
from tte_registry.engine.model.batch import Batch, Form, Key, leaves
from tte_registry.errors import TTEError

MOST_GUESSES = 64
# As shares of the output's norm. A pass rounds otherwise at another batch size.
TOLERANCE = 1e-3
TF32_TOLERANCE = 0.01  # cuDNN's fp32 convolutions round so.
LOW_PRECISION_TOLERANCE = 0.05

Arguments = Mapping[int | str, Any]
Run = Callable[[Batch], Tensor]


def kind_of_call(arguments: Arguments, lists: frozenset[Key]) -> Hashable:
    """Calls of one kind have one form. Lengths that were equal by chance tell two kinds apart."""
    tensors = _tensors(arguments, lists)
    lengths = [shape[0] for shape in tensors.values()]
    return tuple((key, len(shape), lengths.index(shape[0])) for key, shape in tensors.items())


def find_form(arguments: Arguments, run: Run) -> Form:
    """`run` gives the model's scores in its own layout, and leaves its batch as it was."""
    passed: list[tuple[bool, int, Form]] = []
    for guess in islice(_guesses(arguments), MOST_GUESSES):
        if outcome := _try(Batch.of(arguments, guess), run):
            passed.append((*outcome, guess))
            if outcome == (False, 0):
                break
    if not passed:
        run(Batch.of(arguments, Form({})))  # If the call itself is wrong, the model says why.
        raise TTEError(
            "cannot tell which arguments have a row for each sample: along the first two axes of "
            "none does the output's length follow the input's"
        )
    # Rows may depend on each other along every axis, as in a model that draws random numbers.
    ties_rows, output_axis, form = min(passed, key=lambda outcome: outcome[:2])
    masks = _masks(Batch.of(arguments, form).noise(2), run)
    return replace(form, masks=masks, output_axis=output_axis, ties_rows=ties_rows)


def _guesses(arguments: Arguments) -> Iterator[Form]:
    """The likeliest first: the batch's axis leads, and all that has its length has rows."""
    for lists in dict.fromkeys([frozenset(_lists_of_tensors(arguments)), frozenset()]):
        shapes = _tensors(arguments, lists)
        for axes in ((0,), (0, 1)):
            for length in dict.fromkeys(n for s in shapes.values() for n in s[: len(axes)]):
                found = {
                    k: [a for a in axes if s[a : a + 1] == (length,)] for k, s in shapes.items()
                }
                for guess in _subsets({key: axis for key, axis in found.items() if axis}):
                    is_new = max(guess.values()) == max(axes)
                    if is_new and all(guess.get(key) == 0 for key in lists):
                        yield Form(guess, lists)


def _subsets(axes: Mapping[Key, list[int]]) -> Iterator[dict[Key, int]]:
    """From the largest down, and of many tensors only those that leave out a few."""
    for size in range(len(axes), max(0, len(axes) - 4), -1):
        for keys in combinations(axes, size):
            for choice in islice(product(*(axes[key] for key in keys)), MOST_GUESSES):
                yield dict(zip(keys, choice, strict=True))


def _try(batch: Batch, run: Run) -> tuple[bool, int] | None:
    """Whether the rows depend on each other, and the output's batch axis; None if it has none."""
    sample = batch.noise(3)
    try:
        three, two = run(sample), run(sample.map(lambda tensor: tensor[1:]))
    except (torch.OutOfMemoryError, TTEError):
        raise
    except Exception:  # A model may refuse a wrong guess in any way.
        return None
    for axis in (0, 1) if min(three.ndim, two.ndim) > 2 else (0,):
        expected, found = (torch.atleast_1d(t).movedim(axis, 0) for t in (three, two))
        # Padded sequences come back as long as the longest of them.
        if (len(expected), len(found)) == (3, 2) and expected.shape[1:2] >= found.shape[1:2]:
            same_layout = expected.shape[1:] == found.shape[1:]
            if same_layout or expected.ndim > 2:
                return not (same_layout and _agree(expected[1:], found)), axis
    return None


def _agree(expected: Tensor, found: Tensor) -> bool:
    if expected.is_meta:
        return True
    full = TF32_TOLERANCE if expected.is_cuda else TOLERANCE
    tolerance = LOW_PRECISION_TOLERANCE if expected.dtype.itemsize < 4 else full
    expected, found = (zero_ruled_out(t).nan_to_num(0, 0, 0) for t in (expected, found))
    return bool((expected - found).norm() <= tolerance * expected.norm())


def _masks(sample: Batch, run: Run) -> frozenset[Key]:
    """The float arguments, beside others, in which -inf leaves the output a number."""

    def is_mask(key: Key) -> bool:
        values = torch.ones_like(sample.tensors[key], memory_format=torch.contiguous_format)
        values.view(-1)[1::2] = -torch.inf
        try:
            return bool(run(sample.replacing({key: values})).amax().isfinite())
        except (RuntimeError, ValueError):
            return False

    return frozenset(filter(is_mask, sample.data_keys) if len(sample.form.axes) > 1 else ())


def _tensors(arguments: Arguments, lists: frozenset[Key]) -> dict[Key, tuple[int, ...]]:
    """The shape of each that has an axis. That of a list is its length."""
    return {
        key: (len(value),) if key in lists else tuple(value.shape)
        for key, value in leaves(arguments, lists)
        if key in lists or (isinstance(value, Tensor) and value.ndim)
    }


def _lists_of_tensors(arguments: Arguments) -> Iterator[Key]:
    """Those that could hold a sample in each item."""
    for key, value in arguments.items():
        items = value if isinstance(value, list | tuple) else ()
        kinds = {(item.ndim, item.dtype) if isinstance(item, Tensor) else None for item in items}
        if len(kinds) == 1 and None not in kinds:
            yield (key,)
