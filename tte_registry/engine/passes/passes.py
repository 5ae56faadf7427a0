"""One pass through the network, for some rows of a batch, and the way back from it.

Hooks always see every row. A pass computes the wanted ones, perhaps among others, and gives zeros
for the rest. Its graph is kept apart from the hooks' graph, so that the gradient can be confined
to the selected rows between the two.
"""

from __future__ import annotations

import copy
import math
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tte_registry.engine.model.batch import Batch, is_finite, keep_rows
from tte_registry.engine.model.batch_norm import Statistics
from tte_registry.engine.model.network import Output
from tte_registry.engine.model.taps import Activations
from tte_registry.engine.passes.context import Context
from tte_registry.engine.shortcuts.shared_pass import Part
from tte_registry.engine.shortcuts.tape import Tape
from tte_registry.errors import TTEError

# A gradient is scaled to this peak for its way through an fp16 network, lest it underflow.
FP16_GRADIENT_PEAK = 16.0
NO_GRADIENT = "no gradient leads from the logits to the adapted parameters, which are unused"


@dataclass(frozen=True)
class Request:
    batch: Batch
    weights: Tensor
    samples: Tensor
    """Bool [B]: those that are wanted, and over which batch statistics are taken."""
    statistics: Statistics
    keep: Tensor | None = None
    """Dropout's scaled mask on the head's input."""
    grad: bool = False
    selecting: bool = False
    """Whether selection is still to come, so that the way back may need fewer samples."""
    narrowed: bool = False
    """Whether `samples` are a selection, and so may well be few."""

    def unrecorded(self) -> Request:
        """For any pass but the one that predicts: its BatchNorm statistics are not kept."""
        return replace(self, statistics=replace(self.statistics, record=None))


class Prediction(NamedTuple):
    logits: Tensor
    """[B, K, ...]"""
    valid: Tensor
    """Bool [B, ...]: the real rows of the samples that were wanted, and whose logits are finite."""


class Pass:
    """It runs as it is made, unless its output is already `known` from another."""

    def __init__(self, context: Context, request: Request, known: Output | None = None) -> None:
        self.context, self.request = context, request
        self.weights = request.weights if known else _leaf(request)
        self._narrows_way_back = False
        self._index: Tensor | None = None
        self._tape: Tape | None = None
        self._tapped: Activations = {}
        self._computed = known or self._forward()
        self.model_output = context.network.outputs.latest

        self.output = Output(*(self._fill(part) for part in self._computed))
        """Float32 leaves, from which the hooks' graph starts."""
        self.activations = {layer: self._fill(part) for layer, part in self._tapped.items()}
        """Likewise."""
        logits = self.output.logits
        finite = is_finite(logits.detach().amax(1))
        self.valid = (finite if finite.ndim == 1 else finite.flatten(1).all(1)) & request.samples
        """Bool [B], by sample."""
        self._all_valid = not context.plan.masked and bool(self.valid.all())
        with torch.set_grad_enabled(request.grad):
            self.logits = self.only_valid(logits, 0.0)
        self.pixels = math.prod(logits.shape[2:])
        """How many of the hooks' rows each sample has."""
        self.real = context.network.interface.real(logits.detach(), request.batch)
        """Bool [B, ...]: the rows that are neither padding nor background. None for all."""
        self.valid_rows = self._rows_of_valid(finite.shape)
        """Bool [B, ...]: the real rows of the valid samples."""
        self.selection: Tensor | None = None
        """Bool, by row: those that have passed every `narrow` so far. None before the first."""
        if request.grad:
            context.with_graph.append(self)

    @property
    def prediction(self) -> Prediction:
        return Prediction(self.logits.detach(), self.valid_rows)

    @property
    def selected(self) -> Tensor:
        """Bool, by row."""
        return self.valid_rows.flatten() if self.selection is None else self.selection

    @property
    def selected_samples(self) -> Tensor:
        """Bool [B]: those with a selected row."""
        if self.selection is None:
            return self.request.samples
        return self.selection if self.pixels == 1 else self.selection.view(-1, self.pixels).any(1)

    def narrow(self, rows: Tensor) -> None:
        self.selection = self.selected & rows

    def only_valid(self, logits: Tensor, otherwise: float) -> Tensor:
        """A dense output is large, so it is copied only if some sample may have to go."""
        return logits if self._all_valid else keep_rows(logits, self.valid, otherwise)

    def screened(self) -> Pass:
        """The same output, with the ordinary samples alone as valid."""
        if (ordinary := self.context.ordinary) is None:
            return self
        screened = copy.copy(self)
        screened.valid, screened.selection = self.valid & ordinary, None
        screened._all_valid = self._all_valid and bool(ordinary.all())
        screened.valid_rows = self.context.screened(self.prediction).valid
        screened.logits = screened.only_valid(self.logits.detach(), 0.0)
        return screened

    def without_dropout(self) -> Pass:
        """The same weights' plain logits: from the head alone, if that is one matrix."""
        request, network = self.request, self.context.network
        if request.keep is None:
            return self
        plain = replace(request.unrecorded(), keep=None, grad=False, selecting=False)
        if not network.signature.linear_head:
            return Pass(self.context, plain)
        features = self.output.features.detach()
        logits = network.classify(features, self.context.hooks.own.of_model(plain.weights))
        return Pass(self.context, plain, Output(logits, features))

    @property
    def leaves(self) -> list[Tensor]:
        return [*self.output, *self.activations.values()]

    def pull_back(self, of_logits: Tensor | None, *of_others: Tensor | None) -> Tensor:
        """The gradient of the flat weights, from those of `leaves`, through the selected rows."""
        # A hook's derivative may be NaN in a row that was masked out of its loss.
        if of_logits is not None:
            selected = self.selected.view(len(of_logits), 1, *of_logits.shape[2:])
            of_logits = of_logits.where(selected, 0.0)
        upstream = [
            of_logits,
            *(g if g is None else keep_rows(g, self.selected_samples) for g in of_others),
        ]

        self.context.work.append(self.selected_samples)
        index, computed = self._index, self._computed
        if self._narrows_way_back:
            positions = self._positions(self.selected_samples)  # Untaped too: it notes the demand.
            if self._tape:
                with self._tape.replaying(positions):
                    index, computed = positions, self._run(positions, grad=True)
        pairs = [
            (part, gradient if index is None else gradient.index_select(0, index))
            for part, gradient in zip((*computed, *self._tapped.values()), upstream, strict=True)
            if gradient is not None and part.requires_grad
        ]
        if not pairs and not self.context.network.flat.names:  # Only the method's own learn.
            return torch.zeros_like(self.weights)
        if not pairs:
            raise TTEError(NO_GRADIENT)
        return self._backward(*map(list, zip(*pairs, strict=True)))

    def _forward(self) -> Output:
        request, plan, size = self.request, self.context.plan, len(self.request.batch)
        self.context.work.append(request.samples)
        if request.narrowed or not plan.masked:
            self._index = self._positions(request.samples)
        # Batch statistics tie rows together: every row's pass then shapes the gradient.
        independent = self._index is None and not request.statistics.ties_rows
        self._narrows_way_back = plan.taped and request.selecting and independent
        if self._narrows_way_back and (not plan.masked or self.context.buckets.repay_a_tape(size)):
            self._tape = self.context.shortcuts.tape(size)
        with self._tape.recording() if self._tape else nullcontext():
            return self._run(self._index, grad=request.grad and not self._tape)

    def _positions(self, samples: Tensor) -> Tensor | None:
        """Which samples to compute, to have these among them. None for all."""
        if self.context.plan.masked:
            return self.context.buckets.positions(samples)
        if samples.all():
            return None
        index = samples.nonzero().flatten()
        # Row 0 stands in for none: a rank with nothing selected must still take part in the step.
        return index if len(index) else index.new_zeros(1)

    def _run(self, index: Tensor | None, *, grad: bool) -> Output:
        request = self.request
        batch, keep, statistics = request.batch, request.keep, request.statistics
        if index is not None:
            batch, keep = batch.take(index), None if keep is None else keep[index]
        elif self.context.network.interface.overwrites_input:
            batch = batch.map(torch.clone)
        if masked := self.context.plan.masked:
            rows = request.samples if index is None else request.samples[index]
            statistics = replace(statistics, rows=rows)
        elif statistics.record is not None and not request.samples.any():
            statistics = replace(statistics, record=None)
        weights = self.weights if grad else self.weights.detach()
        own = self.context.hooks.own  # The method's forward hooks may use its parameters.
        taps = self.context.network.taps.recording(len(batch))
        with torch.set_grad_enabled(grad), own.taken_from(weights), taps as self._tapped:
            weights = own.of_model(weights)
            return self.context.shortcuts.run(batch, weights, statistics, keep, masked=masked)

    def _backward(self, outputs: list[Tensor], upstream: list[Tensor]) -> Tensor:
        scale = None
        if self.context.network.arithmetic.dtype == torch.float16:
            peak = torch.stack([gradient.abs().amax() for gradient in upstream]).amax()
            scale = FP16_GRADIENT_PEAK / peak.clamp_min(1e-20)
            upstream = [gradient * scale for gradient in upstream]
        own = self.context.hooks.own  # The method's parameters may have shaped the input.
        leaves = [self.weights, *own.parameters]
        flat, *of_own = torch.autograd.grad(outputs, leaves, upstream, allow_unused=True)
        if any(gradient is not None for gradient in of_own):
            flat = own.flat(of_own) if flat is None else flat + own.flat(of_own)
        if flat is None:
            raise TTEError(NO_GRADIENT)
        return flat if scale is None else flat / scale

    def _rows_of_valid(self, shape: torch.Size) -> Tensor:
        if len(shape) == 1:
            return self.valid
        rows = self.valid.new_ones(shape) if self.real is None else self.real
        return rows if self._all_valid else keep_rows(rows, self.valid, False)

    def _fill(self, part: Tensor) -> Tensor:
        part = part.detach().float()
        if self._index is not None:
            whole = part.new_zeros(len(self.request.batch), *part.shape[1:])
            part = whole.index_copy_(0, self._index, part)
        return part.requires_grad_(self.request.grad)


def run_passes(context: Context, **requests: Request | None) -> dict[str, Pass]:
    """Passes that do not depend on each other, as one if that pays. The last may have dropout."""
    wanted = {name: request for name, request in requests.items() if request}
    shareable = (
        context.shortcuts.shares(len(request.batch)) and not request.statistics.ties_rows
        for request in wanted.values()
    )
    if not (context.plan.masked and len(wanted) > 1 and all(shareable)):
        return {name: Pass(context, request) for name, request in wanted.items()}
    leafed = [replace(request, weights=_leaf(request)) for request in wanted.values()]
    context.work.extend(request.samples for request in leafed)
    with torch.enable_grad():
        parts = [
            Part(one.batch, context.hooks.own.of_model(one.weights), one.keep) for one in leafed
        ]
        outputs = context.shortcuts.run_shared(parts)
    return dict(zip(wanted, map(partial(Pass, context), leafed, outputs), strict=True))


def flat_gradient(context: Context, loss: Tensor) -> Tensor:
    """Of a scalar that hooks have built from the step's passes, over all ranks."""
    passes, own, ranks = context.with_graph, context.hooks.own, context.ranks
    leaves = [*own.parameters, *(leaf for one in passes for leaf in (one.weights, *one.leaves))]
    found = iter(torch.autograd.grad(loss, leaves, allow_unused=True))
    terms = [own.flat([next(found) for _ in own.parameters])] if own else []
    for one in passes:
        of_weights, upstream = next(found), [next(found) for _ in one.leaves]
        if any(gradient is not None for gradient in upstream):
            terms.append(one.pull_back(*upstream))
        if of_weights is not None:
            terms.append(of_weights)
    if not terms:
        raise TTEError(f"the loss of {context.hooks.name} depends on no pass with grad=True")
    total = sum(terms[1:], terms[0])
    return total if ranks.size == 1 else ranks.sum(total) / ranks.size


def as_rows(logits: Tensor) -> Tensor:
    """[B, K, ...] as [rows, K]."""
    return logits if logits.ndim == 2 else logits.movedim(1, -1).flatten(0, -2)


def _leaf(request: Request) -> Tensor:
    return request.weights.detach().requires_grad_(request.grad)
