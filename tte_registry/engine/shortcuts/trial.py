"""Tries a shortcut on a few samples of noise, beside the plain network."""

import logging
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from tte_kernels import zero_ruled_out
from tte_registry.engine.model.batch import Batch
from tte_registry.engine.model.batch_norm import Statistics
from tte_registry.engine.model.network import Network
from tte_registry.engine.model.precision import Arithmetic
from tte_registry.hookspecs import PROJECT

logger = logging.getLogger(PROJECT)

# As shares of the true values' norm. Rounding alone moves a low-precision gradient by a tenth.
TOLERANCE = 0.01
TF32_TOLERANCE = 0.05  # cuDNN's fp32 convolutions round so, which moves ResNet-50's by 2%.
LOW_PRECISION_TOLERANCE = 0.2

Run = Callable[[Batch, Tensor, Tensor], Tensor]


class Trial:
    def __init__(self, network: Network, like: Batch) -> None:
        if network.arithmetic.low:  # A small fault could hide in the rounding.
            network.use(Arithmetic(network.own_dtype))
        self._network, self._batch = network, like.cast(network.input_dtype).noise(3)
        self._index = torch.tensor([2, 0], device=network.device)
        rounds = network.arithmetic.low or network.precision == "int8"
        full = TF32_TOLERANCE if network.device.type == "cuda" else TOLERANCE
        self._tolerance = LOW_PRECISION_TOLERANCE if rounds else full

    def gives_true_gradient(self, name: str, run: Run) -> bool:
        """`run(batch, index, weights)` gives the logits of the samples at `index`."""
        try:
            pairs = zip(self._outcome(run), self._true_outcome, strict=True)
            if all((a - b).norm() <= self._tolerance * b.norm() for a, b in pairs):
                return True
            reason = "its results differ"
        except Exception as error:  # A model may refuse a shortcut in any way.
            reason = repr(error)
        logger.info("the shortcut %r does not suit this model: %s", name, reason)
        return False

    @cached_property
    def _true_outcome(self) -> list[Tensor]:
        def run(batch: Batch, index: Tensor, weights: Tensor) -> Tensor:
            return self._network.run(batch.take(index), weights, Statistics()).logits

        return self._outcome(run)

    def _outcome(self, run: Run) -> list[Tensor]:
        """The logits, and a gradient if anything is adapted."""
        weights = self._network.source.clone().requires_grad_()
        with torch.enable_grad():
            logits = zero_ruled_out(run(self._batch, self._index, weights))
            if not logits.requires_grad:
                return [logits]
            return [logits.detach(), *torch.autograd.grad(logits.square().mean(), weights)]
