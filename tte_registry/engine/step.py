"""What a hook sees of the current batch."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tte_registry.engine.batch import keep_rows
from tte_registry.engine.draws import Draws
from tte_registry.engine.hooks import Expect, Hooks
from tte_registry.engine.network import Network
from tte_registry.engine.passes import Pass, Request
from tte_registry.engine.ranks import Place, Ranks
from tte_registry.errors import TTEError

LOWEST_LOG_PROBABILITY = -1e30


@dataclass
class Context:
    """What all the passes of one step share."""

    network: Network
    hooks: Hooks
    ranks: Ranks
    place: Place
    draws: Draws
    index: Tensor
    masked: bool
    descend: Callable[[Tensor, Tensor], None]
    objective: Callable[[Step], Tensor] | None = None
    with_graph: list[Step] = field(default_factory=list)
    notes: dict[str, Any] = field(default_factory=dict)

    def may_hold(self, flag: Tensor) -> bool:
        """Whether to run code that matters only if `flag` holds. A masked step may not look."""
        return self.masked or bool(flag)

    def close(self) -> None:
        """Break the cycles through the steps, which would keep their activations alive."""
        self.objective = None
        self.with_graph.clear()
        self.notes.clear()


class Step:
    """One pass of the network over the batch: the step's own, or an extra one from `forward`.

    Tensors are float32. Rows are samples; for a dense output they are its B·H·W pixels.
    """

    def __init__(self, context: Context, request: Request) -> None:
        self._context, self._request = context, request
        self._selected: Tensor | None = None

    # The batch

    @property
    def inputs(self) -> Tensor:
        """The model's main input, with a finite sample in place of each that is not."""
        return self._request.batch.main

    @property
    def images(self) -> Tensor:
        """`inputs`, for a method that needs them to be images [B, C, H, W]."""
        if self.inputs.ndim != 4 or not self.inputs.is_floating_point():
            raise TTEError(
                f"{self._context.hooks.name} needs images, float [B, C, H, W], "
                f"and the input is {self.inputs.dtype} {list(self.inputs.shape)}"
            )
        return self.inputs

    @property
    def num_classes(self) -> int:
        return self._context.network.signature.num_classes

    @property
    def max_entropy(self) -> float:
        """ln K, of which entropy margins are fractions."""
        return math.log(self.num_classes)

    @property
    def index(self) -> Tensor:
        """How many steps came before this one: an int64 scalar."""
        return self._context.index

    @property
    def notes(self) -> dict[str, Any]:
        """For one hook to leave values to a later one. It lasts for this step."""
        return self._context.notes

    # The prediction

    @cached_property
    def logits(self) -> Tensor:
        """[B, K]; 0 in rows that are not valid."""
        with self._tracking():
            return as_rows(self._output)

    @cached_property
    def log_probs(self) -> Tensor:
        """[B, K]. Finite even for a class that is masked with -inf, so that p·log p is 0 there."""
        with self._tracking():
            return self.logits.log_softmax(1).clamp_min(LOWEST_LOG_PROBABILITY)

    @cached_property
    def probs(self) -> Tensor:
        """[B, K]"""
        with self._tracking():
            return self.log_probs.exp()

    @cached_property
    def entropy(self) -> Tensor:
        """[B], in nats, unless a method replaces it through `tte_entropy`."""
        with self._tracking():
            expect = Expect(self.valid.shape, gradient=self._request.grad)
            replaced = self._context.hooks.first("tte_entropy", expect, step=self)
            return -(self.probs * self.log_probs).sum(1) if replaced is None else replaced

    @cached_property
    def features(self) -> Tensor:
        """[B, d]: the head's input, without dropout."""
        signature = self._context.network.signature
        if signature.head is None or signature.dense:
            lack = "a dense output has none" if signature.dense else "name the layer with head="
            raise TTEError(f"{self._context.hooks.name} needs one feature vector a sample; {lack}")
        with self._tracking():
            return keep_rows(self._pass.output.features.flatten(1), self.valid)

    @cached_property
    def weights(self) -> Tensor:
        """The flat vector of adapted parameters that this pass ran with."""
        return self._request.weights.detach().requires_grad_(self._request.grad)

    @property
    def source_weights(self) -> Tensor:
        """That vector before any adaptation. Do not change it."""
        return self._context.network.source

    # Rows

    @cached_property
    def valid(self) -> Tensor:
        """Bool [B]: the rows whose input and logits are finite."""
        logits = self._pass.output.logits.detach()
        finite = logits.amax(1).isfinite().unsqueeze(-1).flatten(1).all(1) & self._request.rows
        pixels = math.prod(logits.shape[2:])
        return finite if pixels == 1 else finite.repeat_interleave(pixels)

    @property
    def selected(self) -> Tensor:
        """Bool [B]: the rows that have passed every `tte_select` so far."""
        return self.valid if self._selected is None else self._selected

    def count(self, rows: Tensor | None = None) -> Tensor:
        """How many rows are selected, or how many of the bool `rows` hold, over all ranks."""
        return self._context.ranks.sum((self.selected if rows is None else rows).sum())

    def mean(self, values: Tensor, rows: Tensor | None = None) -> Tensor:
        """[B, ...] to [...], over the selected rows or the given ones, on all ranks; 0 for none."""
        return self._context.ranks.mean(values, self.selected if rows is None else rows)

    def max(self, values: Tensor, rows: Tensor | None = None) -> Tensor:
        """As `mean`, but without gradient; -inf for no rows."""
        rows = self.selected if rows is None else rows
        return self._context.ranks.max(keep_rows(values.detach(), rows, -math.inf).amax(0))

    def min(self, values: Tensor, rows: Tensor | None = None) -> Tensor:
        """As `mean`, but without gradient; inf for no rows."""
        return -self.max(-values, rows)

    # Randomness

    def rand(self, *shape: int) -> Tensor:
        """Uniform on [0, 1): [len(inputs), *shape]. A sample's values depend on no other's."""
        return self._context.draws.per_row(len(self.inputs), shape)

    def rand_shared(self, *shape: int) -> Tensor:
        """Uniform on [0, 1): one draw of `shape` for the whole batch, equal on all ranks."""
        return self._context.draws.shared(shape)

    def seeded(self) -> AbstractContextManager[None]:
        """A context for code that uses torch's global generator. Such a step is not captured."""
        return self._context.draws.seeded()

    # More passes

    def forward(
        self,
        inputs: Tensor | None = None,
        *,
        weights: Tensor | None = None,
        grad: bool = False,
        new_rows: bool = False,
    ) -> Step:
        """Another pass, on another view of the same samples or with other flat `weights`.

        Only the selected rows are computed, each under its dropout mask. BatchNorm takes its
        statistics from those rows of `inputs`, or from the whole batch if that is run again.
        With `new_rows`, `inputs` are any other samples, and all of them are computed.
        """
        request = self._request.unrecorded()
        request = replace(
            request,
            batch=request.batch
            if inputs is None
            else request.batch.with_main(inputs.to(self.inputs.dtype)),
            weights=request.weights if weights is None else weights,
            grad=grad,
            taped=False,
        )
        if new_rows:
            rows = request.rows.new_ones(len(request.batch))
            return Step(self._context, replace(request, rows=rows, keep=None))._evaluated()
        if len(request.batch) != len(self.inputs):
            raise TTEError(
                f"{self._context.hooks.name} gave step.forward {len(request.batch)} rows for a "
                f"batch of {len(self.inputs)}; pass them all, or say new_rows=True"
            )
        if inputs is not None or not request.statistics.ties_rows:
            request = replace(request, rows=self._selected_samples())
        step = Step(self._context, request)._evaluated()
        if self._selected is not None:
            step._narrow(self._selected)
        return step

    def gradient(self, loss: Tensor | None = None) -> Tensor:
        """The gradient of a scalar, by default of the whole objective, as a flat vector.

        Each pass can be differentiated once, and only through its selected rows.
        """
        context = self._context
        if loss is None:
            if context.objective is None:
                raise TTEError("step.gradient() has no objective here; give it a loss")
            with torch.enable_grad():
                loss = context.objective(self)
        steps = context.with_graph
        leaves = [leaf for step in steps for leaf in (*step._pass.output, step.weights)]
        found = torch.autograd.grad(loss, leaves, allow_unused=True)
        terms = []
        for place, step in enumerate(steps):
            of_logits, of_features, of_weights = found[3 * place : 3 * place + 3]
            if of_logits is not None or of_features is not None:
                terms.append(step._pull_back(of_logits, of_features))
            if of_weights is not None:
                # Every rank holds this whole term, and the ranks' gradients are added up.
                terms.append(of_weights / context.ranks.size)
        if not terms:
            raise TTEError(f"the loss of {context.hooks.name} depends on no pass with grad=True")
        return context.ranks.sum(sum(terms[1:], terms[0]))

    def descend(self, loss: Tensor) -> None:
        """For `tte_step`: one optimizer step down a scalar loss."""
        self._context.descend(loss.detach(), self.gradient(loss))

    # For the engine

    @cached_property
    def _pass(self) -> Pass:
        made = Pass(self._context.network, self._request, masked=self._context.masked)
        if self._request.grad:
            self._context.with_graph.append(self)
        return made

    def _evaluated(self) -> Step:
        """Run the pass now, before anyone changes its weights in place."""
        _ = self._pass
        return self

    @cached_property
    def _output(self) -> Tensor:
        """The logits in the model's own layout, [B, K, ...]."""
        with self._tracking():
            return self._keep_rows(self._pass.output.logits, self.valid)

    def _narrow(self, rows: Tensor) -> None:
        self._selected = self.selected & rows

    def _pull_back(self, of_logits: Tensor | None, of_features: Tensor | None) -> Tensor:
        # A hook's derivative may be NaN in a row that was masked out of its loss.
        samples = self._selected_samples()
        if of_logits is not None:
            of_logits = self._keep_rows(of_logits, self.selected)
        if of_features is not None:
            of_features = keep_rows(of_features, samples)
        return self._pass.pull_back([of_logits, of_features], samples)

    def _selected_samples(self) -> Tensor:
        if self._selected is None:
            return self._request.rows
        return self._selected.view(len(self.inputs), -1).any(1)

    def _keep_rows(self, output: Tensor, rows: Tensor, otherwise: float = 0.0) -> Tensor:
        """A dense output is large, so it is copied only if some row may have to go."""
        if self._context.masked or not rows.all():
            return torch.where(self._as_output(rows), output, otherwise)
        return output

    def _as_output(self, rows: Tensor) -> Tensor:
        """A vector over rows, shaped to broadcast against the model's output."""
        samples, _, *space = self._pass.output.logits.shape
        return rows.view(samples, 1, *space)

    def _tracking(self) -> AbstractContextManager[Any]:
        """Cached values keep their gradient, even if a hook without one asks for them first."""
        return torch.set_grad_enabled(self._request.grad)


def as_rows(logits: Tensor) -> Tensor:
    """[B, K, ...] as [rows, K]."""
    return logits if logits.ndim == 2 else logits.movedim(1, -1).flatten(0, -2)
