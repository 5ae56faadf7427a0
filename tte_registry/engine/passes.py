"""One pass through the network, for some rows of a batch, and the way back from it.

Hooks always see every row. A masked pass computes them all; a compacted pass computes the wanted
ones, and fills the rest with zeros. The pass's graph is kept apart from the hooks' graph, so that
the gradient can be confined to the selected rows between the two.
"""

from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tte_registry.engine.batch import Batch
from tte_registry.engine.batch_norm import Statistics
from tte_registry.engine.network import Network, Output
from tte_registry.engine.tape import Tape
from tte_registry.errors import TTEError

# A gradient is scaled to this peak for its way through an fp16 network, lest it underflow.
FP16_GRADIENT_PEAK = 16.0
NO_GRADIENT = (
    "no gradient leads from the logits to the adapted parameters: they are unused, or the model's "
    "forward runs under no_grad, or it was replaced by a function that holds the original model"
)


@dataclass(frozen=True)
class Request:
    batch: Batch
    weights: Tensor
    rows: Tensor
    """Bool [B]: the rows that are wanted, and over which batch statistics are taken."""
    statistics: Statistics
    keep: Tensor | None = None
    grad: bool = False
    taped: bool = False

    def unrecorded(self) -> "Request":
        """For any pass but the one that predicts: its BatchNorm statistics are not kept."""
        return replace(self, statistics=replace(self.statistics, record=None))


class Pass:
    def __init__(self, network: Network, request: Request, *, masked: bool) -> None:
        if not (masked or request.statistics.record is None or request.rows.any()):
            request = request.unrecorded()
        self._network, self._request = network, request
        self._index = None if masked or request.rows.all() else _positions(request.rows)
        self._statistics = replace(request.statistics, rows=request.rows if masked else None)
        self._weights = request.weights.detach().requires_grad_(request.grad)
        self._channels_last = network.prefers_channels_last(request.batch)
        self._tape = Tape(len(request.batch)) if request.taped and self._index is None else None
        with self._tape.recording() if self._tape else nullcontext():
            self._computed = self._run(self._index, grad=request.grad and not self._tape)
        self.output = Output(
            *(self._fill(part).requires_grad_(request.grad) for part in self._computed)
        )

    def pull_back(self, gradients: list[Tensor | None], rows: Tensor) -> Tensor:
        """The gradient of the flat weights, given those of `output`, which are 0 outside `rows`."""
        index, computed = self._index, self._computed
        if self._tape:
            index = _positions(rows)
            with self._tape.replaying(index):
                computed = self._run(index, grad=True)
        pairs = [
            (part, gradient if index is None else gradient.index_select(0, index))
            for part, gradient in zip(computed, gradients, strict=True)
            if gradient is not None and part.requires_grad
        ]
        if not pairs:
            raise TTEError(NO_GRADIENT)
        outputs, upstream = map(list, zip(*pairs, strict=True))
        scale = None
        if self._network.dtype == torch.float16:
            peak = torch.stack([gradient.abs().amax() for gradient in upstream]).amax()
            scale = FP16_GRADIENT_PEAK / peak.clamp_min(1e-20)
            upstream = [gradient * scale for gradient in upstream]
        (flat,) = torch.autograd.grad(outputs, self._weights, upstream, allow_unused=True)
        if flat is None:
            raise TTEError(NO_GRADIENT)
        return flat if scale is None else flat / scale

    def _run(self, index: Tensor | None, *, grad: bool) -> Output:
        batch, keep = self._request.batch, self._request.keep
        if index is None:
            batch = batch.map(torch.clone)
        else:
            batch, keep = batch.take(index), None if keep is None else keep[index]
        batch = batch.channels_last() if self._channels_last else batch
        weights = self._weights if grad else self._weights.detach()
        with torch.set_grad_enabled(grad):
            return self._network.run(batch, weights, self._statistics, keep)

    def _fill(self, part: Tensor) -> Tensor:
        part = part.detach().float()
        if self._index is None:
            return part
        whole = part.new_zeros(len(self._request.batch), *part.shape[1:])
        return whole.index_copy_(0, self._index, part)


def _positions(rows: Tensor) -> Tensor:
    """Row 0 stands in for none: a rank with nothing selected must still take part in the step."""
    index = rows.nonzero().flatten()
    return index if len(index) else index.new_zeros(1)
