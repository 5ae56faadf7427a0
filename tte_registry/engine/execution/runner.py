"""The host's side of a step: plan it, run it eagerly or from a graph, and undo it on an error."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tte_registry.engine.core import Engine
from tte_registry.engine.execution import graphs
from tte_registry.engine.execution.budget import gatherers
from tte_registry.engine.execution.precision import PrecisionChooser
from tte_registry.engine.execution.turns import Turns
from tte_registry.engine.execution.waiting import Queue
from tte_registry.engine.model.batch import Batch
from tte_registry.engine.model.escapes import refuse_partial_gradient
from tte_registry.engine.passes.buckets import HIGHEST_TAPED_SHARE
from tte_registry.engine.passes.context import Job, Plan
from tte_registry.engine.passes.ranks import Place
from tte_registry.errors import TTEError

# Reading the counters stalls a GPU, so there the log is written only now and then.
GPU_REPORT_STEPS = 100
LEARNING = ("step", "learn")


class Runner:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._device = engine.network.device
        self._steps = 0
        self._examined = False
        self.turns = Turns(self._device, engine.shortcuts.around_calls)
        self._precision = PrecisionChooser(engine)
        self.graphs = graphs.Graphs(engine)
        self._gatherers = gatherers(engine)
        self._job: Job = "step" if engine.settings.budget is None else "answer"
        self._busy = False
        if engine.hooks.owns_step and engine.ranks.size > 1:
            raise TTEError(f"{engine.hooks.name} owns its whole step, and cannot span processes")

    def call(self, batch: Batch, *, learn: bool, whole: bool) -> Any:
        """The answer as the caller gets it: logits, or the model's `whole` output."""
        network, run = self.engine.network, self.step if learn else self.predict
        if whole or not network.interface.task.scored:
            return network.outputs.of(batch, run, self.predict)
        return network.interface.answer(run(batch), batch)

    def step(self, batch: Batch) -> Tensor:
        engine = self.engine
        with self._alone():
            self._admit(batch)
            place = engine.ranks.place(len(batch), self._device)
            if not place.batch_size:
                return self._predict(batch)
            run = self._prepare(batch, place, self._job)
            with self._transaction():
                logits = run()
                for gatherer in self._gatherers:
                    for gathered in gatherer.offer(batch, logits, place):
                        self._run_gathered(gathered, gatherer.job)
                        gatherer.refresh()
                reads_are_free = self._device.type == "cpu" and not self.graphs.captured
                if reads_are_free or (self._steps + 1) % GPU_REPORT_STEPS == 0:
                    engine.meters.report()
            self._steps += 1
            return logits

    def predict(self, batch: Batch) -> Tensor:
        with self._alone():
            self._admit(batch)
            return self._predict(batch)

    def capture_refusal(self, batch: Batch) -> str | None:
        with self._alone():
            self._admit(batch)
            self.engine.rates.set(len(batch))
            for job in (self._job, *(gatherer.job for gatherer in self._gatherers)):
                plan = Plan(masked=True, watched=self._watched(job, 0, len(batch)), job=job)
                if reason := graphs.refusal(self.engine, batch, plan):
                    return reason
            return None

    def state_dict(self) -> dict[str, Tensor]:
        if self._busy:
            raise TTEError("a hook or a signal handler cannot save its adapter in mid-step")
        state = {name: t.to("cpu", copy=True) for name, t in self.engine.state.tensors.items()}
        for gatherer in self._gatherers:
            state |= gatherer.state_dict()
        return state

    def load(self, state: Mapping[str, Tensor]) -> None:
        """An entry that is refused leaves everything as it was."""
        queues = [gatherer.queue_in(state) for gatherer in self._gatherers]
        self.engine.state.load({k: v for k, v in state.items() if not k.startswith("waiting.")})
        self._continue_with(queues)
        self._steps = int(self.engine.meters["steps"])
        self.engine.meters.report(log=False)

    def reset(self) -> None:
        self.load(self.engine.state.initial)

    def _predict(self, batch: Batch) -> Tensor:
        engine, plan, replay = self.engine, Plan(masked=True, job="predict"), None
        sample = batch.or_stand_in()
        if engine.settings.execution == "auto" and not engine.network.outputs.wanted:
            replay = self.graphs.prepare(sample, plan)
        eager = plan._replace(masked=engine.network.outputs.wanted)  # Those need every sample.
        with engine.state.transaction(commit=False):
            logits = replay(sample) if replay else engine.step(sample, None, eager)
        return logits[: len(batch)]

    def _prepare(self, batch: Batch, place: Place, job: Job) -> Callable[[], Tensor]:
        """A job, as a replay if that is possible. It must run at the start of a transaction."""
        engine = self.engine
        engine.rates.set(place.batch_size)
        keeps_outputs = engine.network.outputs.wanted and job == self._job
        execution = "masked" if keeps_outputs else engine.settings.execution
        if execution == "auto" and len(batch):
            plan = self._plan(batch, place, job, masked=True)
            if replay := self.graphs.prepare(batch, plan):
                return partial(replay, batch)
        masked = execution == "masked" and not engine.hooks.owns_step
        return partial(self._run_eagerly, batch, self._plan(batch, place, job, masked=masked))

    def _run_eagerly(self, batch: Batch, plan: Plan) -> Tensor:
        engine = self.engine
        if len(batch):
            logits = engine.step(batch, None, plan)
        else:  # The other ranks need this one to take part.
            absent = torch.zeros(1, dtype=torch.bool, device=self._device)
            logits = engine.step(batch.or_stand_in(), absent, plan)[:0]
        if engine.ranks.size > 1:
            self._keep_ranks_in_step(plan)
        return logits

    def _run_gathered(self, batch: Batch, job: Job) -> None:
        """Every rank holds all of the batch. Each learns from its part, and measures the whole."""
        part = self.engine.ranks.part_of(len(batch)) if job == "learn" else slice(0, None)
        own, place = batch.map(lambda tensor: tensor[part]), Place(part.start, len(batch))
        self._admit(own, is_call=False)
        run = self._prepare(own, place, job)
        with self.engine.state.transaction():
            run()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        queues = [gatherer.queue for gatherer in self._gatherers]
        try:
            with self.engine.state.transaction():
                yield
        except BaseException:
            self._continue_with(queues)
            raise

    def _continue_with(self, queues: list[Queue]) -> None:
        for gatherer, queue in zip(self._gatherers, queues, strict=True):
            gatherer.queue = queue
            gatherer.refresh()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        if self._busy:
            raise TTEError("a hook cannot call its own adapter; use step.forward for another pass")
        try:
            self._busy = True
            yield
        finally:
            self._busy = False

    def _admit(self, batch: Batch, *, is_call: bool = True) -> None:
        engine, sample = self.engine, batch.or_stand_in()
        if not self._examined:
            self._examine(sample)
        selects = engine.hooks.has("tte_select") and not engine.network.signature.dense
        if untried := engine.shortcuts.untried(sample, selects=selects):
            with engine.state.transaction(commit=False):  # A method may have hooked into layers.
                engine.shortcuts.try_out(untried, sample)
        engine.shortcuts.use(
            self._precision.fastest(self.turns.autocast, batch if is_call else None)
        )

    def _examine(self, sample: Batch) -> None:
        """On the first batch, even if a loaded state has already told what it would."""
        engine, network = self.engine, self.engine.network
        engine.shortcuts.use(self._precision.safest(self.turns.autocast))
        with engine.state.transaction(commit=False):  # A method may have hooked into the layers.
            network.set_up(engine.signature or network.interface.signature)
            refuse_partial_gradient(network, sample)
        if engine.signature is None:
            engine.set_up(network.signature)
        self._examined = True

    def _plan(self, batch: Batch, place: Place, job: Job, *, masked: bool) -> Plan:
        engine = self.engine
        # A masked step's buckets tell it whether few enough samples are selected.
        taped = "tape" in engine.shortcuts.taken and (
            masked or (len(batch) > 1 and engine.meters["selected_share"] <= HIGHEST_TAPED_SHARE)
        )
        watched = self._watched(job, self._steps, place.batch_size)
        return Plan(place.first_row, masked, job in LEARNING and bool(taped), watched, job)

    def _watched(self, job: Job, steps: int, batch_size: int) -> bool:
        return job in LEARNING and self.engine.guard.is_due(steps * (job == "step"), batch_size)

    def _keep_ranks_in_step(self, plan: Plan) -> None:
        engine, ranks = self.engine, self.engine.ranks
        if plan.job == "measure" or engine.statistics.form == "batch":
            for tensor in engine.statistics.tensors:
                tensor.copy_(ranks.sum(tensor) / ranks.size)
        buffers = [*engine.state.method_buffers, *engine.hooks.own.parameters]
        if buffers and not ranks.agree(torch.stack([b.sum(dtype=torch.float64) for b in buffers])):
            raise TTEError(
                f"{engine.hooks.name} cannot span processes: its state came to differ between "
                "them; make parameters in tte_setup, and mind that only what comes from step.mean, "
                "count, min and max is equal on all ranks"
            )
