"""Test-Time Ensemble's part in a step: dropout, the de-biased KL, the merge and the bias."""

import copy
import math
from dataclasses import replace

import torch
from torch import Tensor

import tte_kernels
from tte_kernels import AdaptiveMomentum, Backend
from tte_registry.engine.head import Signature
from tte_registry.engine.network import Output
from tte_registry.engine.optimizer import Merge
from tte_registry.engine.passes import Request
from tte_registry.engine.state import State
from tte_registry.engine.stats import Meters
from tte_registry.engine.step import Context, Step
from tte_registry.ensemble import MANY_CLASSES, PUBLISHED_BIAS_MOMENTUM, Ensemble

ANCHOR_SAMPLES = 64
BIAS_SAMPLES = 128
BIAS_STEPS = 8
PUBLISHED_BATCH_SIZE = 64


def automatic_bias_momentum(batch_size: int, num_classes: int) -> float:
    """A short memory lets the bias keep up with a collapse.

    With few classes, though, recent logits mostly show which classes are really there. The
    memory is then as long, in samples, as the paper's is at its usual batch size.
    """
    if num_classes < MANY_CLASSES:
        return PUBLISHED_BIAS_MOMENTUM ** (batch_size / PUBLISHED_BATCH_SIZE)
    return math.exp(-min(batch_size / BIAS_SAMPLES, 1 / BIAS_STEPS))


def without_dropout(student: Step) -> Step:
    """The adapter's logits without dropout: from its head alone, if that is one matrix."""
    context, request = student._context, student._request
    plain = Step(context, replace(request.unrecorded(), keep=None, grad=False, taped=False))
    if request.keep is not None and not context.network.signature.linear_head:
        return plain._evaluated()
    logits, features = (part.detach() for part in student._pass.output)
    if request.keep is not None:
        logits = context.network.classify(features, plain.weights)
    plain._pass = copy.copy(student._pass)
    plain._pass.output = Output(logits, features)
    return plain


class Ensembling:
    def __init__(
        self, settings: Ensemble, state: State, meters: Meters, source: Tensor, backend: Backend
    ) -> None:
        self.settings = settings
        self._state, self._meters, self._source, self._backend = state, meters, source, backend
        self.weights = None if settings.single_pass else state.add("ensemble.weights", source)
        if settings.averaging == "swa":
            self._updates = state.zeros("ensemble.updates", dtype=torch.int64)

    def set_up(self, signature: Signature) -> None:
        self._bias = self._state.zeros("ensemble.bias", signature.num_classes)

    def passes(self, context: Context, learning: Request, predicting: Request) -> tuple[Step, Step]:
        """The adapter's pass, under dropout, and the one that predicts."""
        dropout, signature = self.settings.dropout, context.network.signature
        keep = None
        if dropout and signature.head is not None:
            draws = context.draws.per_row(len(learning.batch), signature.feature_shape)
            keep = (draws >= dropout) / (1 - dropout)
        if self.weights is None:
            student = Step(context, replace(learning, keep=keep))
            return student, without_dropout(student)
        student = Step(context, replace(learning.unrecorded(), keep=keep))
        return student, Step(context, predicting)._evaluated()

    def divergence(self, student: Step, teacher: Step) -> Tensor:
        """Per row: KL(student ‖ de-biased teacher), or the variant that an ablation asks for."""
        settings = self.settings
        target = teacher._output, self._bias, settings.debias_strength
        if settings.divergence == "forward":
            log_target = tte_kernels.debias(*target, cap=settings.cap).log_softmax(1)
            gaps = (log_target - student._output.log_softmax(1)).nan_to_num(0.0)
            return (log_target.exp() * gaps).sum(1).flatten()
        kl = tte_kernels.reverse_kl(student._output, *target, self._backend, cap=settings.cap)
        return kl.flatten()

    def merge(self, divergence: Tensor, batch_size: int, gate: Tensor | None) -> Merge:
        """`divergence` is the mean over the rows that enter the update."""
        anchor = 1 - (1 - self.settings.anchor) ** (batch_size / ANCHOR_SAMPLES)
        momentum = None if self.weights is None else self._momentum(divergence, gate)
        return Merge(self._source if anchor else None, anchor, self.weights, momentum)

    def update_bias(self, student: Step, gate: Tensor | None) -> None:
        logits = student._output.detach()
        mask: Tensor | None = student._as_output(student.valid).squeeze(1)
        if student._context.ranks.size > 1:
            rows = student.logits.detach().nan_to_num(neginf=0.0)
            logits, mask = student.mean(rows, student.valid).unsqueeze(0), None
        momentum = self.settings.bias_momentum
        if momentum is None:
            momentum = automatic_bias_momentum(student._context.place.batch_size, len(self._bias))
        tte_kernels.update_bias_(self._bias, logits, momentum, self._backend, mask=mask, gate=gate)

    def _momentum(self, divergence: Tensor, gate: Tensor | None) -> Tensor | AdaptiveMomentum:
        settings, gauge = self.settings, self._meters["momentum"]
        if settings.averaging == "swa":
            self._updates += 1 if gate is None else gate
            members = self._updates // settings.swa_interval
            joins = self._updates % settings.swa_interval == 0
            return gauge.copy_(torch.where(joins, members / (members + 1), 1.0))
        assert settings.temperature is not None
        temperature = settings.temperature if settings.averaging == "adaptive" else torch.inf
        seen, peak = self._meters["samples"], settings.ensemble_momentum
        return AdaptiveMomentum(divergence, seen, peak, settings.ramp_samples, temperature, gauge)
