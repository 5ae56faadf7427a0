"""Ways to get the same result sooner. The step is right without any of them.

A shortcut that depends on how the model is written is tried first, and is taken only if the
gradient stays the same. docs/speed.md has the gain of each.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from tte_kernels import resolve_backend
from tte_registry.engine.model.batch import Batch
from tte_registry.engine.model.batch_norm import Statistics
from tte_registry.engine.model.network import Network, Output
from tte_registry.engine.model.precision import Arithmetic
from tte_registry.engine.shortcuts import int8, onednn, plain_attention, shared_pass, widened
from tte_registry.engine.shortcuts.class_token import prune_last_blocks
from tte_registry.engine.shortcuts.fusion import Fusing
from tte_registry.engine.shortcuts.live_rows import LiveRows
from tte_registry.engine.shortcuts.tape import Tape
from tte_registry.engine.shortcuts.trial import Trial

NAMES = {
    "channels_last",
    "class_token",
    "fusion",
    "gelu_epilogue",
    "live_rows",
    "onednn",
    "plain_attention",
    "shared_pass",
    "tape",
    "widened",
}
"""Those that may be taken. Tests and benchmarks lift one off by leaving it out."""

# In a smaller model, a tape or another memory layout costs more than it saves.
SMALLEST_TUNED_MODEL = 1_000_000


class Shortcuts:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._on_gpu_path = resolve_backend(network.backend, network.device) == "triton"
        self._tried: set[str] = set()
        self.taken: set[str] = set()
        if network.precision == "int8":
            int8.quantise_linear_layers(network.model, network.flat.owners)
        on_cpu = network.device.type == "cpu" and not self._on_gpu_path
        if "onednn" in NAMES and on_cpu and not network.arithmetic.low and onednn.is_faster():
            onednn.reroute_products(network.model)
            self.taken.add("onednn")
        self._live_rows = LiveRows()
        plain = on_cpu and not (network.arithmetic.low or network.compiled)
        wanted = "live_rows" in NAMES and plain and network.size >= SMALLEST_TUNED_MODEL
        if wanted and self._live_rows.reroute(network.model, network.flat.owners):
            self.taken.add("live_rows")
        emulated = on_cpu and widened.is_emulated(network.arithmetic.dtype)
        if "widened" in NAMES and emulated and not network.compiled:
            self.taken.add("widened")
        unfused = on_cpu and plain_attention.is_faster(network.arithmetic.dtype)
        if "plain_attention" in NAMES and unfused and not network.compiled:
            self.taken.add("plain_attention")

    def around_calls(self) -> AbstractContextManager[Any]:
        return widened.Widening() if "widened" in self.taken else nullcontext()

    def set_up(self) -> None:
        """After the methods' own set-up, as they may have hooked into what this would skip."""
        if "class_token" in NAMES and prune_last_blocks(self._network.model):
            self.taken.add("class_token")

    def untried(self, batch: Batch, *, selects: bool) -> list[str]:
        """Those that would pay for batches like this one, and might not suit the model."""
        network, gpu = self._network, self._on_gpu_path
        if network.compiled:  # Inductor fuses and lays out for itself.
            return []
        large = network.size >= SMALLEST_TUNED_MODEL
        # A CPU's channels-last GroupNorm is slow in half precision.
        layout_pays = gpu or network.has_batch_norm or not network.arithmetic.low
        rows_are_data = list(batch.tensors) == batch.data_keys
        pays = {
            "fusion": gpu,
            "channels_last": large and layout_pays and batch.main.ndim == 4 and self._convolves,
            "tape": large and selects and rows_are_data and len(batch) > 1,
            "shared_pass": gpu and rows_are_data and len(batch) <= shared_pass.LARGEST_BATCH,
        }
        return [name for name in pays if pays[name] and name in NAMES and name not in self._tried]

    def try_out(self, untried: list[str], batch: Batch) -> None:
        """This leaves the network in the trial's arithmetic, until the next `use`."""
        trial = Trial(self._network, batch)
        for name in untried:
            possible = name != "shared_pass" or "fusion" in self.taken
            if possible and trial.gives_true_gradient(name, getattr(self, f"_try_{name}")):
                self.taken.add(name)
        self._tried.update(untried)
        if "fusion" in self.taken:
            self.taken |= {"gelu_epilogue"} & NAMES

    def use(self, arithmetic: Arithmetic) -> None:
        self._network.use(arithmetic, channels_last="channels_last" in self.taken)

    def run(
        self,
        batch: Batch,
        weights: Tensor,
        statistics: Statistics,
        keep: Tensor | None = None,
        *,
        masked: bool = True,
    ) -> Output:
        """As `Network.run`. Unless `masked`, it may read values on the host."""
        self._live_rows.may_look = not masked or self._network.outputs.wanted  # Never a graph.
        if "channels_last" in self.taken and batch.main.ndim == 4:
            batch = batch.channels_last()
        if "fusion" not in self.taken:
            unfused = "plain_attention" in self.taken and self._network.arithmetic.low
            mode = plain_attention.PlainAttention if unfused else None
            return self._network.run(batch, weights, statistics, keep, mode)
        epilogues = "gelu_epilogue" in self.taken and not torch.is_grad_enabled()
        return self._run_fused(batch, weights, statistics, keep, epilogues)

    def run_shared(self, parts: Sequence[shared_pass.Part]) -> list[Output]:
        """Several passes with BatchNorm's stored statistics, as one."""
        return shared_pass.run(lambda b, w, keep: self.run(b, w, Statistics(), keep), parts)

    def tape(self, batch_size: int) -> Tape:
        return Tape(batch_size, attention=not self._on_gpu_path)

    def shares(self, samples: int) -> bool:
        fits = samples <= shared_pass.LARGEST_BATCH and not self._network.outputs.wanted
        return fits and "shared_pass" in self.taken

    def _run_fused(
        self,
        batch: Batch,
        weights: Tensor,
        statistics: Statistics,
        keep: Tensor | None = None,
        epilogues: bool = False,
    ) -> Output:
        mode = partial(Fusing, epilogues=epilogues)
        return self._network.run(batch, weights, statistics, keep, mode)

    @cached_property
    def _convolves(self) -> bool:
        return sum(isinstance(module, nn.Conv2d) for module in self._network.model.modules()) > 1

    # Each gives the logits of the samples at `index`, as the shortcut would compute them.

    def _try_fusion(self, batch: Batch, index: Tensor, weights: Tensor) -> Tensor:
        return self._run_fused(batch.take(index), weights, Statistics()).logits

    def _try_channels_last(self, batch: Batch, index: Tensor, weights: Tensor) -> Tensor:
        network = self._network
        try:
            network.use(network.arithmetic, channels_last=True)
            return self.run(batch.take(index).channels_last(), weights, Statistics()).logits
        finally:
            network.use(network.arithmetic)

    def _try_tape(self, batch: Batch, index: Tensor, weights: Tensor) -> Tensor:
        tape = self.tape(len(batch))
        with torch.no_grad(), tape.recording():
            self.run(batch.map(torch.clone), weights.detach(), Statistics())
        with tape.replaying(index):
            return self.run(batch.take(index), weights, Statistics()).logits

    def _try_shared_pass(self, batch: Batch, index: Tensor, weights: Tensor) -> Tensor:
        if self._network.is_hooked:
            raise RuntimeError("a forward hook would see the other passes' rows")
        others = shared_pass.Part(batch, 2 * weights.detach(), None)
        return self.run_shared([others, shared_pass.Part(batch.take(index), weights, None)])[
            1
        ].logits
