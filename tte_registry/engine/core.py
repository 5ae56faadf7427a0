"""The adaptation step, written once. It runs masked or compacted: see `Context.may_hold`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tte_registry.engine.batch import Batch
from tte_registry.engine.batch_norm import Statistics, automatic_share, stored_statistics
from tte_registry.engine.class_token import prune_last_blocks
from tte_registry.engine.draws import Draws, forked_generators
from tte_registry.engine.ensembling import Ensembling, without_dropout
from tte_registry.engine.flat import flatten
from tte_registry.engine.head import Signature
from tte_registry.engine.hooks import Expect, Hooks
from tte_registry.engine.network import Network
from tte_registry.engine.objective import Objective
from tte_registry.engine.optimizer import Merge, flat_optimizer
from tte_registry.engine.passes import Request
from tte_registry.engine.ranks import Place, Ranks
from tte_registry.engine.recentring import Recentring
from tte_registry.engine.settings import Settings
from tte_registry.engine.setup import Setup, unhooked_on_error
from tte_registry.engine.state import State, only_if, refuse_if_claimed
from tte_registry.engine.stats import Meters
from tte_registry.engine.step import Context, Step
from tte_registry.engine.structure import Layers
from tte_registry.engine.watch import Watch
from tte_registry.ensemble import MANY_CLASSES
from tte_registry.errors import TTEError


class Plan(NamedTuple):
    """All that the host decides about a step. Each plan has its own captured graph."""

    place: Place
    masked: bool = False
    taped: bool = False
    watched: bool = False
    padding: bool = False
    """The batch is one stand-in row, on a rank that has none."""


class Engine:
    def __init__(
        self, network: Network, hooks: Hooks, layers: Layers, ranks: Ranks, settings: Settings
    ) -> None:
        self.network, self.hooks, self.layers = network, hooks, layers
        self.ranks, self.settings = ranks, settings
        self.state = state = State(network.device)
        self.meters = Meters(state, ranks)
        self.weights = state.add("weights", network.source)
        self.lr = torch.zeros((), device=network.device)
        self.signature: Signature | None = None
        self._seed = state.add(
            "seed", torch.tensor(settings.seed, device=state.device), learnt=False
        )
        self._optimizer = flat_optimizer(settings.optimizer, state, self.weights, settings.backend)

        ensemble = settings.ensemble
        self._ensembling: Ensembling | None = None
        self._recentring: Recentring | None = None
        self.watch: Watch | None = None
        if ensemble:
            if ensemble.watch and not settings.episodic:
                self.watch = Watch(state, self.meters, can_fall_back=not ensemble.single_pass)
            self._ensembling = Ensembling(
                ensemble, state, self.meters, network.source, settings.backend
            )

        shares = {"batch": 1.0, "source": 0.0, "auto": hooks.first("tte_statistics")}
        if not (hooks.has_loss or hooks.owns_step or hooks.has("tte_statistics")):
            shares["auto"] = 0.0
        self._fixed_share = shares[settings.norm_stats] if network.has_batch_norm else 0.0
        stored = stored_statistics(network.plain) if self._fixed_share != 0 else []
        self.statistics = state.add("statistics", flatten(stored, state.device)) if stored else None
        """A moving average of BatchNorm's statistics as they were used, for `export`."""

    @property
    def predicting_weights(self) -> Tensor:
        averaged = self._ensembling.weights if self._ensembling else None
        if averaged is None or self.settings.episodic:
            return self.weights
        return self.network.source.lerp(averaged, self.watch.share) if self.watch else averaged

    @property
    def predicting_statistics(self) -> Tensor | None:
        if self.statistics is None or self._statistics_trusted is None:
            return self.statistics
        return self.statistics.where(self._statistics_trusted, self.state.initial["statistics"])

    @property
    def predicting_bias(self) -> Tensor | None:
        """What to subtract from the logits that are returned: [K]."""
        if self._recentring is None:
            return None
        return self._recentring.bias() * (self.watch.trusted if self.watch else 1)

    @property
    def _statistics_trusted(self) -> Tensor | None:
        """Whether predictions may use the batch's statistics; None if no watch decides that."""
        decides = self.watch and self.watch.can_fall_back and self._fixed_share is None
        return self.watch.trusted if self.watch and decides else None

    def set_up(self, signature: Signature) -> None:
        if signature.num_classes < 2 and len(self.weights):
            raise TTEError("the model gives one logit; wrap it to give one for each of two classes")
        self.network.set_up(signature)
        for name, method, _ in self.hooks.methods:
            refuse_if_claimed(name, method)
        with (
            torch.enable_grad(),
            forked_generators(self.settings.seed, self.state.device),
            unhooked_on_error(self.network.model),
        ):
            self.hooks.call("tte_setup", setup=Setup(self.network, self.layers, self._observe))
        prune_last_blocks(self.network.model)  # Only now, as a method may have hooked into them.
        for place, named in enumerate(self.hooks.methods):
            self.state.claim_buffers(f"method.{place}", named.method)
        self.meters.set_up(signature.num_classes)
        if self._ensembling:
            self._ensembling.set_up(signature)
        if self.watch:
            self.watch.set_up(signature.num_classes)
        if self._recentres(signature):
            self._recentring = Recentring(self.state, signature.num_classes)
        self.signature = signature

    def _recentres(self, signature: Signature) -> bool:
        """Not if a method corrects the logits, or `export` has no bias to give the same ones."""
        ensemble = self.settings.ensemble
        return (
            ensemble is not None
            and ensemble.recentre
            and signature.num_classes >= MANY_CLASSES
            and self.network.head_has_bias
            and not (self.settings.episodic or self.hooks.has("tte_predict"))
        )

    def predict(self, batch: Batch) -> Tensor:
        """Logits without learning, on this rank alone. The caller undoes changes to buffers."""
        with self._begin(batch, Plan(Place(0, len(batch)))) as (context, request):
            context.ranks = Ranks()
            return self._answer(Step(context, self._predicting(request, context)))

    def step(self, batch: Batch, plan: Plan) -> Tensor:
        if self.settings.episodic:
            self.state.recover()
        with self._begin(batch, plan) as (context, request):
            if self.hooks.owns_step:
                logits = self._delegate(context, request)
            elif self.hooks.has_loss:
                logits = self._predict_and_learn(context, request, plan)
            else:
                logits = self._answer(Step(context, request))
            self.state.settle_buffers()
            self.meters.count_batch(logits, plan.place.batch_size)
            return logits

    def _predict_and_learn(self, context: Context, request: Request, plan: Plan) -> Tensor:
        # Batch statistics tie rows together: every row's pass then shapes the gradient.
        learning = replace(
            request, grad=True, taped=plan.taped and not request.statistics.ties_rows
        )
        if self._ensembling:
            predicting = self._predicting(request, context)
            student, predictor = self._ensembling.passes(context, learning, predicting)
        else:
            student = predictor = Step(context, learning)
        logits = None if self.settings.episodic else self._answer(predictor)

        teacher = predictor
        if self.watch:
            candidate = without_dropout(student) if self.watch.can_fall_back else predictor
            teacher = self.watch.teacher(candidate, predictor)
        context.objective = objective = Objective(self.hooks, self._ensembling, teacher)
        final = objective.select(student)
        self._learn(objective, student, final)
        if logits is None:
            logits = self._answer(Step(context, request.unrecorded()))

        self.state.settle_buffers()
        resets = list(self.hooks.answers("tte_reset", Expect((), boolean=True), step=final))
        alarms = [self.watch.judge(candidate, predictor, due=plan.watched)] if self.watch else []
        for counter, flags in (("resets", resets), ("rollbacks", alarms)):
            if flags and context.may_hold(flag := torch.stack(flags).any()):
                self.state.recover(flag)
                self.meters[counter].add_(flag)
        return logits

    def _predicting(self, request: Request, context: Context) -> Request:
        statistics = request.statistics
        if (trusted := self._statistics_trusted) is not None and statistics.ties_rows:
            share = statistics.share * trusted
            statistics = replace(statistics, share=share if context.masked else float(share))
        return replace(request, weights=self.predicting_weights, statistics=statistics)

    def _learn(self, objective: Objective, student: Step, final: Step) -> None:
        context, meters = student._context, self.meters
        selected = final.count()
        meters["selected_share"].copy_(selected / final.count(student.valid).clamp_min(1))
        learns = selected > 0
        if context.may_hold(learns):
            loss = objective(final)
            gradient = final.gradient(loss)
            finite = gradient.sum().isfinite()
            meters["overflows"].add_(learns & ~finite)
            learns = learns & finite
        meters["skips"].add_(~learns)
        if not context.may_hold(learns):
            return

        gate = learns if context.masked else None
        merge = Merge()
        if self._ensembling:
            divergence = final.mean(objective.divergence(student).detach())
            merge = self._ensembling.merge(divergence, context.place.batch_size, gate)
            self._ensembling.update_bias(student, gate)
        if self._recentring:
            self._recentring.observe(objective.teacher, learns)
        lr = self.lr * self.watch.pace if self.watch else self.lr
        self._optimizer.step(gradient, lr, gate, merge)
        meters["selected_samples"].add_(selected * learns)
        meters["loss"].copy_(torch.where(learns, loss.detach(), meters["loss"]))

        if self.hooks.has("tte_update"):
            weights = [self.weights] if self.hooks.takes("tte_update", "weights") else []
            with only_if(gate, self.state.method_buffers + weights):
                self.hooks.call("tte_update", step=final, weights=self.weights)
                self.state.settle_buffers()

    def _answer(self, step: Step) -> Tensor:
        """The logits to return, in the model's own layout."""
        logits = step._output.detach()
        if (bias := self.predicting_bias) is not None:
            logits = logits - bias
        if self.hooks.has("tte_predict"):
            rows = self.hooks.first("tte_predict", Expect(step.logits.shape), step=step)
            if rows is not None:
                rows = rows.detach().to(torch.float32, copy=True)  # It may be a method's buffer.
                logits = rows.reshape(logits.movedim(1, -1).shape).movedim(-1, 1)
        return step._keep_rows(logits, step.valid, torch.nan)

    def _delegate(self, context: Context, request: Request) -> Tensor:
        """Hand the finite rows to a method that owns its step."""
        index = request.rows.nonzero().flatten()
        num_classes = self.network.signature.num_classes
        logits = self.lr.new_full((len(request.batch), num_classes), torch.nan)
        if len(index):
            request = replace(request, batch=request.batch.take(index), rows=request.rows[index])
            step, expect = Step(context, request.unrecorded()), Expect((len(index), num_classes))
            logits[index] = self.hooks.first("tte_step", expect, step=step, weights=self.weights)
        return logits.detach()

    def _descend(self, loss: Tensor, gradient: Tensor) -> None:
        if gradient.sum().isfinite():
            self.meters["loss"].copy_(loss)
            self._optimizer.step(gradient, self.lr, None, Merge())
        else:
            self.meters["overflows"].add_(1)
            self.meters["skips"].add_(1)

    @contextmanager
    def _begin(self, batch: Batch, plan: Plan) -> Iterator[tuple[Context, Request]]:
        context = self._context(plan)
        with closing(context), torch.no_grad():
            yield context, self._request(batch, plan)

    def _context(self, plan: Plan) -> Context:
        index = self.meters["steps"]
        draws = Draws(self._seed, index, plan.place.first_row)
        return Context(
            self.network,
            self.hooks,
            self.ranks,
            plan.place,
            draws,
            index,
            plan.masked,
            self._descend,
        )

    def _request(self, batch: Batch, plan: Plan) -> Request:
        batch, rows = batch.cast(self.network.dtype).cleaned()
        if plan.padding:
            rows = torch.zeros_like(rows)
        share: float | Tensor | None = self._fixed_share
        if share is None:
            share = automatic_share(rows, blend=self.watch is not None)
            share = share if plan.masked else float(share)
        as_prior = self._fixed_share is not None or self.watch is not None
        statistics = Statistics(
            share, as_prior, record=self.statistics, unstored=self.network.lacks_statistics
        )
        return Request(batch, self.weights, rows, statistics)

    @contextmanager
    def _observe(self, batch: Batch, grad: bool) -> Iterator[Step]:
        """A pass of the source model over source data, which every rank reads whole."""
        plan = Plan(Place(0, len(batch)))
        with closing(self._context(plan)) as context:
            context.ranks = Ranks()
            yield Step(context, replace(self._request(batch, plan).unrecorded(), grad=grad))
