"""Every tensor that a step may change, so that reset, save and undo are each written once."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from weakref import WeakSet

import torch
from torch import Tensor, nn

from tte_registry.engine.backups import Backups
from tte_registry.errors import TTEError

_claimed_methods: WeakSet[nn.Module] = WeakSet()


class State:
    """The tensors are only ever changed in place: a captured graph holds their addresses."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tensors: dict[str, Tensor] = {}
        self.method_buffers: list[Tensor] = []
        self.initial: dict[str, Tensor] = {}
        self._learnt: set[str] = set()
        self._owners: list[tuple[nn.Module, str, Tensor]] = []
        # For a call, and for a gathered batch within it.
        self._backups = Backups(), Backups()
        self._depth = 0

    @property
    def backups(self) -> Backups:
        """Those of the innermost transaction."""
        return self._backups[max(0, self._depth - 1)]

    def add(self, name: str, initial: Tensor, *, learnt: bool = True) -> Tensor:
        """A new entry that starts as `initial`. Only what is `learnt` is undone by a recovery."""
        self.initial[name] = initial
        self.tensors[name] = initial.clone(memory_format=torch.contiguous_format)
        for backups in self._backups:
            backups.add(name, self.tensors[name])
        if learnt:
            self._learnt.add(name)
        return self.tensors[name]

    def zeros(
        self, name: str, *shape: int, dtype: torch.dtype = torch.float32, learnt: bool = True
    ) -> Tensor:
        zero = torch.zeros((), dtype=dtype, device=self.device)
        return self.add(name, zero.expand(shape), learnt=learnt)

    def claim(self, prefix: str, method: nn.Module) -> None:
        """Take in a method's buffers. With those or with parameters, it serves no other adapter."""
        for path, owner in method.named_modules(prefix=prefix):
            for name, buffer in list(owner.named_buffers(recurse=False, remove_duplicate=False)):
                live = self.add(f"{path}.{name}", buffer.detach().to(self.device))
                self.method_buffers.append(live)
                self._owners.append((owner, name, live))
                setattr(owner, name, live)
        if [*method.buffers(), *(p for p in method.parameters() if p.requires_grad)]:
            _claimed_methods.add(method)

    def settle_buffers(self) -> None:
        """Take in the value of a buffer that a hook assigned to, instead of changing in place."""
        for owner, name, live in self._owners:
            assigned = getattr(owner, name)
            if assigned is not live:
                setattr(owner, name, live)
                live.copy_(assigned.detach())

    def recover(self, when: Tensor | None = None) -> None:
        """Restore all that was learnt, if the bool scalar `when` holds. Counters keep counting."""
        for name in self._learnt:
            tensor, initial = self.tensors[name], self.initial[name]
            tensor.copy_(initial if when is None else torch.where(when, initial, tensor))

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        if differing := sorted(tensors.keys() ^ self.tensors.keys()):
            raise TTEError(f"the state and this adapter differ in their entries: {differing}")
        for name, tensor in self.tensors.items():
            found = tensors[name]
            if (found.shape, found.dtype) != (tensor.shape, tensor.dtype):
                raise TTEError(
                    f"the state's {name!r} is {found.dtype} {list(found.shape)}, "
                    f"and this adapter's is {tensor.dtype} {list(tensor.shape)}"
                )
            # A method may use inf to mean "no value yet", and a gauge harms nothing.
            if not (name.startswith(("method.", "stats.")) or found.isfinite().all()):
                raise TTEError(f"the state is damaged: its {name!r} is not finite")
        with self.transaction():
            for name, tensor in self.tensors.items():
                tensor.copy_(tensors[name].detach())

    @contextmanager
    def transaction(self, *, commit: bool = True) -> Iterator[None]:
        """Undo every change on an exception, Ctrl-C included; always, unless `commit`."""
        depth = self._depth
        if depth:  # Neither level knows what a graph has changed under the other.
            for backups in self._backups:
                backups.suspect()
        self._backups[depth].save()
        done = False
        try:
            self._depth = depth + 1
            yield
            self.settle_buffers()
            done = commit
        finally:
            try:
                if not done and self._depth > depth:  # After an interrupt, it may end late.
                    self.undo()
            finally:
                if self._depth > depth:  # Not `min`: Ctrl-C can strike as any call returns.
                    self._depth = depth

    def undo(self) -> None:
        """Go back to the start of the innermost transaction."""
        for owner, name, buffer in self._owners:
            setattr(owner, name, buffer)
        self.backups.restore()


def refuse_if_claimed(name: str, method: nn.Module) -> None:
    if method in _claimed_methods:
        raise TTEError(f"this {name} holds the state of another adapter; make a new instance")


@contextmanager
def only_if(gate: Tensor | None, tensors: Iterable[Tensor]) -> Iterator[None]:
    """Keep the changes made to `tensors` only if `gate` holds, without asking the host."""
    if gate is None:
        yield
        return
    before = [(tensor, tensor.clone()) for tensor in tensors]
    yield
    for tensor, old in before:
        torch.where(gate, tensor, old, out=tensor)
