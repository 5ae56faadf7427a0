"""The step that predicts and learns. It is written once, for every method and every device."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from tte_registry.engine import answers
from tte_registry.engine.model.batch_norm import Statistics
from tte_registry.engine.objective import Objective
from tte_registry.engine.passes.context import Context
from tte_registry.engine.passes.passes import Pass, Prediction, Request, run_passes
from tte_registry.engine.tte import constants

if TYPE_CHECKING:
    from tte_registry.engine.core import Engine


def predict_and_learn(engine: Engine, context: Context, request: Request) -> Tensor:
    """One step of Test-Time Ensemble (Kim et al., ICLR 2025), with the paper's equation numbers.

    Without TTE the `ensemble` does nothing, and as published the `guard` does nothing.
    """
    ensemble, guard, learner = engine.ensemble, engine.guard, engine.learner
    answers_first = context.plan.answers and not engine.settings.episodic

    student, answer, adapter, opinions = _passes(engine, context, request)
    logits = answers.give(engine, answer) if answers_first else answer.logits.detach()
    teacher = context.screened(answer.prediction)

    target = guard.target(adapter, teacher) if context.plan.answers else guard.own_target(teacher)
    divergence = cache(partial(ensemble.divergence, target=target.logits))  # Equation 4.
    objective = Objective(engine.hooks, divergence if ensemble.distils else None)  # Equation 5.
    final = objective.select(student, among=target.valid)

    if update := learner.differentiate(objective, student, final):
        average = ensemble.average(final, divergence(student), update.gate)  # Equation 2.
        learner.apply(update, pace=guard.pace(), then=average)
        ensemble.update_bias(student, update.gate)  # Equation 3.
        if context.plan.answers:
            guard.recentre(teacher, update.gate)

    if engine.settings.episodic:
        logits = answers.give(engine, Pass(context, request.unrecorded()))
    alarm = guard.judge(*opinions) if opinions else None
    learner.recover(final, alarm)
    if alarm is not None and context.may_hold(alarm):
        guard.roll_back(alarm, engine.learnt_weights)
    return logits


class _Passes(NamedTuple):
    student: Pass
    """The adapter's, under dropout and with gradient."""
    answer: Pass
    """The ensemble's. Gathered samples have had their answers, and the adapter's stands in."""
    adapter: Prediction
    """The student's without dropout, if the safeguards want that."""
    opinions: tuple[Prediction, Prediction] | None
    """The adapter's and the source model's, of the samples that the safeguards watch."""


def _passes(engine: Engine, context: Context, request: Request) -> _Passes:
    averaged = context.plan.answers and engine.ensemble.weights is not None
    keep = engine.ensemble.dropout(context, len(request.batch))
    learning = request if context.plan.answers and not averaged else request.unrecorded()
    probed, probe = _probe(engine, context, request)
    passes = run_passes(
        context,
        answer=engine.answering(request) if averaged else None,
        source=probe,
        student=replace(learning, keep=keep, grad=True, selecting=True),
    )
    student = passes["student"]
    answer = passes["answer"] if averaged else student.without_dropout()
    adapter = (
        student.without_dropout() if averaged and engine.guard.watches else answer
    ).prediction
    if probed is None:
        return _Passes(student, answer, adapter, None)
    ours = Prediction(*(part[probed] for part in adapter))
    return _Passes(student, answer, adapter, (ours, passes["source"].prediction))


def _probe(
    engine: Engine, context: Context, request: Request
) -> tuple[slice | None, Request | None]:
    """The samples that the safeguards want the source model to see too, and that pass."""
    plan = context.plan
    if not plan.watched:
        return None, None
    every = constants.WATCH_EVERY if plan.answers else constants.WATCH_GATHERED_EVERY
    probed = slice(-plan.first_row % every, None, every)
    samples = (request.samples if context.ordinary is None else context.ordinary)[probed]
    if not len(samples):  # Another rank has them.
        probed, samples = slice(1), torch.zeros_like(request.samples[:1])
    batch = request.batch.map(lambda tensor: tensor[probed])
    return probed, Request(batch, engine.source, samples, Statistics())
