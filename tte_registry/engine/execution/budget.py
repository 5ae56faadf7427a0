"""Which samples are learnt from, and which are measured. Counts and state decide, never timing."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import ClassVar

import torch
from torch import Tensor

from tte_registry.engine.core import Engine
from tte_registry.engine.execution.waiting import Notes, Waiting
from tte_registry.engine.model.batch import Batch
from tte_registry.engine.passes.ranks import Place
from tte_registry.engine.statistics import RememberedStatistics
from tte_registry.engine.tte.constants import WATCH_GATHERED_EVERY

LESSON = 8  # Samples in a step. The number of steps matters more than their size.
CHOICE = 8  # Samples. A choosy method takes the surest of so many, at most.
NO_ANSWER = 1e9  # Nats. The entropy of a sample that is not finite.
FIRST_PRICE = 2.0  # Inferences to learn from a sample, until that is known: there and back.
TRICKLE = 0.05  # Inferences a sample where nothing has shifted, to notice a shift that hides.
SAVINGS = 1024.0  # Inferences. What quiet times put by for the next shift, at most.
SPENDING_SAMPLES = 256  # Savings are spent over about so many samples.

FIRST_MEASUREMENTS = 2  # Batches that are measured at once after a shift.
# One sample in so many is measured. Primes do not fall in step with sources that take turns.
SHIFTED_STRIDE, QUIET_STRIDE = 7, 17


class Budget(Waiting):
    """Each answer earns a little work to learn with. It is spent as far as learning promises."""

    job = "learn"
    first_notes: ClassVar[Notes] = {
        "price": FIRST_PRICE + 1 / WATCH_GATHERED_EVERY,  # Of a sample in the last lesson.
        "lapsed": 0.0,  # Work that was earned beyond what may be saved.
        "seen": [],  # The entropies of the last samples that were looked at.
    }

    def __init__(self, engine: Engine, budget: float) -> None:
        super().__init__(engine)
        self._budget = budget
        self._choosy = all(named.method.choosy for named in engine.hooks.methods)

    @property
    def size(self) -> int:
        return self._engine.network.signature.gathered(LESSON)

    def offer(self, batch: Batch, logits: Tensor, place: Place) -> Iterator[Batch]:
        for gathered in super().offer(batch, logits, place):
            before = int(self._engine.meters.work)
            yield gathered
            price = (int(self._engine.meters.work) - before) / len(gathered)
            self.note(price=max(price, FIRST_PRICE))

    def stride(self) -> int:
        (balance, need), spare, price = self._read(), self._budget - 1, self.queue.notes["price"]
        savings = balance - price * self.size  # What the next batch will cost is no saving.
        rate = max(need * (spare + max(0, savings) / SPENDING_SAMPLES), min(spare, TRICKLE), 1e-3)
        return math.ceil(price / rate - 0.5) or 1

    def choose(self, rows: range, most: int, logits: Tensor) -> tuple[Sequence[int], int]:
        """The surest of the last n samples comes once in n, so no sample waits for later ones.

        Those that the watch will see are taken as they come, or it would see only the sure ones.
        """
        if not (self._choosy and logits.ndim == 2):
            return super().choose(rows, most, logits)
        stride, row, seen = self.stride(), rows.start, self.queue.notes["seen"]
        own = torch.special.entr(logits.softmax(1)).sum(1).nan_to_num(NO_ANSWER).tolist()
        entropies, among = list(chain(*self._ranks.gather(own))), min(stride, CHOICE)
        chosen: list[int] = []
        while row < rows.stop and len(chosen) < most:
            if (len(chosen) - most) % WATCH_GATHERED_EVERY == 0:
                chosen.append(row)
                row += stride
                continue
            seen = [*seen, entropies[row]][-among:]
            if seen[-1] == min(seen):
                chosen.append(row)
                row += stride - among
            row += 1
        self.note(seen=seen)
        return chosen, row

    def is_ready(self, samples: int) -> bool:
        return self._read()[0] >= self.queue.notes["price"] * samples

    def _read(self) -> tuple[float, float]:
        """The work that may still be spent, and the need for it."""
        meters, need = self._engine.meters, self._engine.guard.need
        samples, work = torch.stack([meters["samples"], meters.work]).tolist()
        earned = self._budget * samples - work
        lapsed = max(self.queue.notes["lapsed"], earned - SAVINGS)
        self.note(lapsed=lapsed)
        return earned - lapsed, 1.0 if need is None else float(need)


class Measuring(Waiting):
    """Gathers for BatchNorm's remembered statistics."""

    job = "measure"

    def __init__(self, engine: Engine, statistics: RememberedStatistics) -> None:
        super().__init__(engine)
        self._statistics = statistics
        self._stride: int | None = None

    @property
    def size(self) -> int:
        return self._statistics.drift.batch_size

    def stride(self) -> int:
        if self._stride is None:  # It changes only with a measurement, and to read it stalls a GPU.
            drift, shifted = self._statistics.drift, bool(self._statistics.shift > 0)
            hurried = drift.count < (FIRST_MEASUREMENTS if shifted else 1) * drift.enough
            self._stride = 1 if hurried else SHIFTED_STRIDE if shifted else QUIET_STRIDE
        return self._stride

    def refresh(self) -> None:
        self._stride = None


def gatherers(engine: Engine) -> list[Waiting]:
    """In the order in which they run: statistics first, as the others' passes use them."""
    statistics, budget = engine.statistics, engine.settings.budget
    found: list[Waiting] = []
    if isinstance(statistics, RememberedStatistics):
        found.append(Measuring(engine, statistics))
    if budget is not None:
        found.append(Budget(engine, budget))
    return found
