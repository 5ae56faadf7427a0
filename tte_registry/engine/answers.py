"""From the pass that answers, or from a method that owns its step, to the logits returned."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tte_registry.engine.hooks import Expect
from tte_registry.engine.passes.context import Context
from tte_registry.engine.passes.passes import Pass, Request
from tte_registry.engine.passes.step import Step, StepOnDemand

if TYPE_CHECKING:
    from tte_registry.engine.core import Engine


def give(engine: Engine, answer: Pass) -> Tensor:
    """A step's logits. Once they are given, the method and the safeguards take note."""
    logits, context = logits_of(engine, answer), answer.context
    shares = [one for one in (engine.guard.share, engine.statistics.correction) if one is not None]
    if shares and (engine.guard.share is not None or not len(engine.weights)):
        engine.meters.count_answers(from_source=sum(shares[1:], shares[0]) == 0)
    if engine.hooks.has("tte_observe"):
        engine.hooks.call("tte_observe", step=Step(answer.screened()))
    if context.plan.job == "answer":
        engine.guard.observe(context.screened(answer.prediction))
    return logits


def logits_of(engine: Engine, answer: Pass) -> Tensor:
    """The logits to return: [B, K, ...]."""
    engine.network.outputs.answering = answer.model_output
    logits = answer.logits.detach()
    if (bias := engine.guard.bias()) is not None:
        logits = logits - bias
    if engine.hooks.has("tte_predict"):
        step = Step(answer)
        with engine.hooks.own.taken_from(answer.request.weights):
            rows = engine.hooks.first("tte_predict", Expect(step.logits.shape), step=step)
        if rows is not None:
            rows = step.logits.where(step.ruled_out, rows).detach().float()
            logits = rows.reshape(logits.movedim(1, -1).shape).movedim(-1, 1)
    return answer.only_valid(logits, torch.nan)


def delegate(engine: Engine, context: Context, request: Request) -> Tensor:
    """Hand the finite samples to a method that owns its step."""
    index, signature = request.samples.nonzero().flatten(), engine.network.signature
    if not len(index):  # Only a pass tells how a dense output is laid out.
        layout = Pass(context, request.unrecorded()).logits.shape[2:] if signature.dense else ()
        return engine.weights.new_full(
            (len(request.batch), signature.num_classes, *layout), torch.nan
        )
    batch, samples = request.batch.take(index), request.samples[index]
    if context.ordinary is not None:
        context = replace(context, ordinary=context.ordinary[index])
    step = StepOnDemand(context, replace(request.unrecorded(), batch=batch, samples=samples))
    expect = Expect((-1 if signature.dense else len(index), signature.num_classes))
    weights = engine.hooks.own.of_model(engine.weights)
    rows = engine.hooks.first("tte_step", expect, step=step, weights=weights).detach()
    if signature.dense:
        layout = (context.with_graph or [step.origin])[0].logits.shape[2:]
        rows = rows.unflatten(0, (len(index), *layout)).movedim(-1, 1)
    logits = engine.weights.new_full((len(request.batch), *rows.shape[1:]), torch.nan)
    return logits.index_copy_(0, index, rows.float())
