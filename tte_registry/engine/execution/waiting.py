"""Samples that were picked from the stream, and wait until there are enough for a pass."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from tte_registry import storage
from tte_registry.engine.core import Engine
from tte_registry.engine.model.batch import Batch
from tte_registry.engine.passes.context import Job
from tte_registry.engine.passes.ranks import Place
from tte_registry.errors import TTEError

Piece = tuple[Tensor, ...]
"""Some rows of each of a batch's tensors."""
Notes = Mapping[str, Any]


class Queue(NamedTuple):
    """It is replaced and never changed, so that to keep an old one is to undo a step."""

    notes: Notes
    """What the owner needs, to continue exactly."""
    skip: int = 0
    """How many samples of the stream pass before the next is picked."""
    names: str = ""
    """Of the arguments."""
    pieces: tuple[Piece, ...] = ()
    call: Batch | None = None
    """The other arguments that came with the pieces. They are not saved: `names` describes them."""


class Waiting(ABC):
    """A subclass says which samples it wants, and when it can use them."""

    job: Job
    """What the engine does with a gathered batch."""
    first_notes: ClassVar[Notes] = {}

    def __init__(self, engine: Engine) -> None:
        self._engine, self._ranks = engine, engine.ranks
        self.queue = Queue(self.first_notes)

    @property
    @abstractmethod
    def size(self) -> int:
        """Of a gathered batch."""

    @abstractmethod
    def stride(self) -> int:
        """One sample in so many is wanted now."""

    def choose(self, rows: range, most: int, logits: Tensor) -> tuple[Sequence[int], int]:
        """Up to `most` of a call's remaining `rows`, and the row from which to look on."""
        stride = self.stride()
        chosen = rows[::stride][:most]
        return chosen, chosen[-1] + stride

    def is_ready(self, samples: int) -> bool:
        """Whether a pass over so many may run now."""
        return True

    def refresh(self) -> None:  # noqa: B027
        """After a gathered batch has run, or the state was replaced."""

    def note(self, **notes: Any) -> None:
        self.queue = self.queue._replace(notes={**self.queue.notes, **notes})

    def offer(self, batch: Batch, logits: Tensor, place: Place) -> Iterator[Batch]:
        """Pick from an answered batch, and yield each that is gathered, the same on all ranks."""
        at = self.queue.skip
        if self.queue.call is None:  # The pieces were loaded.
            pieces = self.queue.pieces if self.queue.names == _names(batch) else ()
            self.queue = self.queue._replace(pieces=pieces, call=_call(batch, pieces))
        while True:
            pieces = self.queue.pieces
            # Samples of another shape, or with other arguments, send those that wait on their way.
            odd = at < place.batch_size and pieces and self._differs(batch)
            if odd or _count(pieces) >= self.size:
                if not self.is_ready(_count(pieces)):
                    break
                self.queue = self.queue._replace(pieces=())
                yield _like(self.queue.call, pieces)
            elif at < place.batch_size:
                if not pieces:
                    self.queue = self.queue._replace(names=_names(batch), call=_call(batch, ()))
                rest = range(at, place.batch_size)
                chosen, at = self.choose(rest, self.size - _count(pieces), logits)
                self.queue = self.queue._replace(pieces=pieces + self._pick(batch, place, chosen))
            else:
                break
        self.queue = self.queue._replace(skip=max(0, at - place.batch_size))

    def state_dict(self) -> dict[str, Tensor]:
        queue = self.queue
        tensors = enumerate(torch.cat([t.cpu() for t in same]) for same in _alike(queue.pieces))
        fields = {"skip": queue.skip, "names": queue.names, "notes": queue.notes}
        return {
            f"waiting.{self.job}": storage.encode(fields),
            **{f"waiting.{self.job}.{place}": tensor for place, tensor in tensors},
        }

    def queue_in(self, state: Mapping[str, Tensor]) -> Queue:
        """The queue that a state holds, or an empty one."""
        if (key := f"waiting.{self.job}") not in state:
            return Queue(self.first_notes)
        count = sum(name.startswith(f"{key}.") for name in state)
        try:
            fields = storage.decode(state[key])
            piece = tuple(state[f"{key}.{place}"].clone() for place in range(count))
            notes = {
                name: type(old)(fields["notes"][name]) for name, old in self.first_notes.items()
            }
            return Queue(notes, int(fields["skip"]), fields["names"], (piece,) if piece else ())
        except (KeyError, TypeError, ValueError) as error:
            raise TTEError(f"the state is damaged: its {key!r} cannot be read") from error

    def _differs(self, batch: Batch) -> bool:
        assert self.queue.call is not None
        return any(self._ranks.gather(not self.queue.call.can_join(batch)))

    def _pick(self, batch: Batch, place: Place, chosen: Sequence[int]) -> tuple[Piece, ...]:
        rows = [row - place.first_row for row in chosen if 0 <= row - place.first_row < len(batch)]
        pieces = [[tensor.detach()[rows] for tensor in batch.tensors.values()]]
        if self._ranks.size > 1:
            pieces = self._ranks.gather([tensor.cpu() for tensor in pieces[0]])
        return tuple(tuple(one) for one in pieces if len(one[0]))


def _names(batch: Batch) -> str:
    shared = {key: tensor.shape for key, tensor in batch.shared.items()}
    return repr((list(batch.tensors), batch.plain_arguments, shared))


def _call(batch: Batch, pieces: tuple[Piece, ...]) -> Batch:
    """A copy without samples, in which those of `pieces` would fit."""
    shapes = iter(pieces[0] if pieces else batch.tensors.values())
    return batch.map(lambda tensor: next(shapes)[:0].to(tensor.device)).clone()


def _count(pieces: tuple[Piece, ...]) -> int:
    return sum(len(piece[0]) for piece in pieces)


def _alike(pieces: tuple[Piece, ...]) -> Iterator[Piece]:
    """Each tensor's parts. Ranks may differ in their samples' shape, and then the first decides."""
    shapes = [[tensor.shape[1:] for tensor in piece] for piece in pieces]
    return zip(
        *(p for p, shape in zip(pieces, shapes, strict=True) if shape == shapes[0]), strict=True
    )


def _like(batch: Any, pieces: tuple[Piece, ...]) -> Batch:
    """The waiting samples, with their call's other arguments."""
    parts = _alike(pieces)
    return batch.map(lambda like: torch.cat([part.to(like.device) for part in next(parts)]))
