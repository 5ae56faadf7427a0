"""The parts of an adapter, put together, and their jobs. The main one is tte/step.py."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from tte_registry.engine import answers
from tte_registry.engine.hooks import Hooks
from tte_registry.engine.learner import Learner
from tte_registry.engine.meters import Meters
from tte_registry.engine.model.batch import Batch
from tte_registry.engine.model.batch_norm import Statistics
from tte_registry.engine.model.head import Signature
from tte_registry.engine.model.network import Network
from tte_registry.engine.model.structure import Layers
from tte_registry.engine.optimizer import flat_optimizer
from tte_registry.engine.passes.buckets import Buckets
from tte_registry.engine.passes.context import Context, Plan
from tte_registry.engine.passes.draws import Draws, forked_generators
from tte_registry.engine.passes.passes import Pass, Prediction, Request
from tte_registry.engine.passes.ranks import Ranks
from tte_registry.engine.passes.setup import Setup, unhooked_on_error
from tte_registry.engine.passes.step import Step, StepOnDemand
from tte_registry.engine.rates import Rates
from tte_registry.engine.settings import Settings
from tte_registry.engine.shortcuts import Shortcuts
from tte_registry.engine.state import State, refuse_if_claimed
from tte_registry.engine.statistics import RememberedStatistics, choose_statistics
from tte_registry.engine.tte.ensembling import Ensembling, NoEnsemble
from tte_registry.engine.tte.safeguards import Safeguards, Unguarded
from tte_registry.engine.tte.screen import Screen
from tte_registry.engine.tte.step import predict_and_learn
from tte_registry.errors import TTEError


class Engine:
    def __init__(
        self, network: Network, hooks: Hooks, layers: Layers, ranks: Ranks, settings: Settings
    ) -> None:
        self.network, self.hooks, self.layers = network, hooks, layers
        self.ranks, self.settings = ranks, settings
        self.shortcuts = Shortcuts(network)
        self.state = state = State(network.device)
        self.rates = Rates(network.device)
        self.meters = Meters(state, ranks, self.rates)
        self.lr: float | None = None
        self.signature: Signature | None = None
        seed = torch.tensor(settings.seed, device=state.device)
        self._seed = state.add("seed", seed, learnt=False)
        self._lessons = state.zeros("lessons", dtype=torch.int64, learnt=False)
        """How many gathered batches have been learnt from."""
        self.statistics = choose_statistics(network, state, hooks, settings)
        keeps_notes = hooks.has_loss or any(
            map(hooks.has, ("tte_step", "tte_observe", "tte_predict"))
        )
        screens = settings.guarded and (keeps_notes or self.statistics.form == "remembered")
        self._screen = Screen(state, self.rates) if screens else None
        self._assemble(network.source)

    def _assemble(self, source: Tensor) -> None:
        """Make all that depends on the flat weights, which start as `source`."""
        hooks, ranks, settings = self.hooks, self.ranks, self.settings
        state, rates, meters = self.state, self.rates, self.meters
        self.source, self.weights = source, state.add("weights", source)
        optimizer = flat_optimizer(
            settings.optimizer, state, self.weights, hooks.own.groups, settings.backend
        )
        lr = rates.follow(self.lr_for)
        self.learner = Learner(hooks, state, meters, self.weights, optimizer, lr)

        self.ensemble, self.guard = NoEnsemble(), Unguarded()
        if tte := settings.ensemble:
            self.ensemble = Ensembling(tte, state, meters, rates, source, settings.backend)
            if not settings.episodic:
                learnt = self.learnt_weights[-1]
                gentle = all(named.method.gentle for named in hooks.methods)
                doubt = self.statistics.correction
                self.guard = Safeguards(
                    tte, state, rates, ranks, source, learnt, gentle=gentle, doubt=doubt
                )

    def set_up(self, signature: Signature) -> None:
        self.network.set_up(signature)
        for name, method, _ in self.hooks.methods:
            refuse_if_claimed(name, method)
        with (
            torch.enable_grad(),
            forked_generators(self.settings.seed, self.state.device),
            unhooked_on_error(self.network.model),
        ):
            self.hooks.call("tte_setup", setup=Setup(self.network, self.layers, self._observe))
        self._take_in_own_parameters()
        self.shortcuts.set_up()
        for place, named in enumerate(self.hooks.methods):
            self.state.claim(f"method.{place}", named.method)
        self.meters.set_up(signature.num_classes)
        self.ensemble.set_up(signature.num_classes)
        # Not if a method corrects the logits, or `export` has no bias to give the same ones.
        can_shift_logits = self.network.head_has_bias and not self.hooks.has("tte_predict")
        self.guard.set_up(signature.num_classes, can_shift_logits=can_shift_logits)
        self.signature = signature

    def _take_in_own_parameters(self) -> None:
        hooks = self.hooks
        learning = hooks.methods if hooks.has_loss or hooks.owns_step else []
        source = hooks.own.append_to(self.network.source, [named.method for named in learning])
        if hooks.has_loss and not len(source):
            raise TTEError(f"{hooks.name} has no parameters to adapt, of the model or of its own")
        if hooks.own:
            self._assemble(source)
            hooks.own.live_in(self.weights)

    def lr_for(self, batch_size: int) -> float:
        if self.lr is not None:
            return self.lr
        return self.settings.optimizer.rate(batch_size, transformer=self.layers.transformer)

    @property
    def learnt_weights(self) -> list[Tensor]:
        """The adapter's, and the ensemble's if there is one."""
        return [vector for vector in (self.weights, self.ensemble.weights) if vector is not None]

    @property
    def answering_weights(self) -> Tensor:
        if self.ensemble.weights is None or self.settings.episodic:
            return self.weights
        return self.guard.answering(self.ensemble.weights)

    def answering(self, request: Request) -> Request:
        return replace(request, weights=self.answering_weights)

    def step(
        self, batch: Batch, present: Tensor | None, plan: Plan, buckets: Buckets | None = None
    ) -> Tensor:
        """Do the plan's job. Where the bool vector `present` is false, `batch` is padding."""
        if plan.job == "predict":  # On this rank alone. The caller undoes changes to buffers.
            with self._begin(batch, present, plan, Ranks()) as (context, request):
                return answers.logits_of(self, Pass(context, self.answering(request)))
        if self.settings.episodic:
            self.state.recover()
        ranks = Ranks() if plan.job == "measure" else self.ranks  # Each measures the whole batch.
        with self._begin(batch, present, plan, ranks, buckets) as (context, request):
            if plan.job == "measure":
                logits = self._measure(context, request)
            elif self.hooks.owns_step:
                logits = answers.delegate(self, context, request)
            elif self.hooks.has_loss and plan.job != "answer":
                logits = predict_and_learn(self, context, request)
            else:
                logits = answers.give(self, Pass(context, self.answering(request)))
            self.state.settle_buffers()
            self.meters.count_work(context.work, ranks)
            if plan.answers:
                self.meters.count_batch(logits, self.network.interface.real(logits, request.batch))
            elif plan.job == "learn":
                self._lessons += 1
            return logits

    def _measure(self, context: Context, request: Request) -> Tensor:
        """Update BatchNorm's remembered statistics. The result is which samples counted."""

        def run(samples: Tensor, statistics: Statistics) -> Prediction:
            made = Pass(context, Request(request.batch, self.source, samples, statistics))
            return made.prediction

        assert isinstance(self.statistics, RememberedStatistics) and context.ordinary is not None
        self.statistics.measure(run, context.ordinary, context.may_hold)
        return context.ordinary

    @contextmanager
    def _observe(self, batch: Batch, grad: bool) -> Iterator[Step]:
        """A pass of the source model over source data, which every rank reads whole."""
        with (
            self._begin(batch, None, Plan(job="predict"), Ranks()) as (context, request),
            torch.enable_grad(),
        ):
            request = replace(request.unrecorded(), grad=grad)
            yield Step(Pass(context, request)) if grad else StepOnDemand(context, request)

    @contextmanager
    def _begin(
        self,
        batch: Batch,
        present: Tensor | None,
        plan: Plan,
        ranks: Ranks,
        buckets: Buckets | None = None,
    ) -> Iterator[tuple[Context, Request]]:
        with torch.no_grad():
            batch, samples = batch.cast(self.network.input_dtype).cleaned(present)
            ordinary = None
            if self._screen and plan.job != "predict":
                ordinary = self._screen.ordinary(batch.main, samples, ranks, note=plan.answers)
            index = self._lessons if plan.job == "learn" else self.meters["steps"]
            context = Context(
                plan,
                self.network,
                self.shortcuts,
                self.hooks,
                ranks,
                Draws(self._seed, index, plan.first_row),
                buckets or Buckets(),
                index,
                self.learner.descend,
                self.state.recover,
                self.state.backups,
                ordinary,
            )
            statistics = self.statistics.of(samples, masked=plan.masked)
            with closing(context):
                yield context, Request(batch, self.weights, samples, statistics)
