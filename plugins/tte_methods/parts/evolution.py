"""CMA-ES from the package `cma`, with its state in buffers.

The optimiser is built anew from them for each generation. So a reset, an undo or a load needs no
code here, and a saved state holds no pickle.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# What one generation hands to the next, and where a CMAEvolutionStrategy keeps it.
STATE = {
    "mean": "mean",
    "step_size": "sigma",
    "generations": "countiter",
    "covariance_path": "pc",
    "step_size_path": "adapt_sigma.ps",
    "covariance": "sm.C",
    "axes": "sm.B",
    "axis_lengths": "sm.D",
    "updates": "sm.count_tell",
    "last_decomposition": "sm.last_update",
}


class Evolution(nn.Module):
    def __init__(self, size: int, population: int, step_size: float) -> None:
        super().__init__()
        self.size, self.population, self.initial_step_size = size, population, step_size
        strategy = self._new_strategy(seed=0)
        for name, path in STATE.items():
            self.register_buffer(name, torch.from_numpy(np.array(attrgetter(path)(strategy))))

    def generation(self, fitness: Callable[[Tensor], float], elite: Tensor, seed: int) -> None:
        """Score new candidates and then `elite`, and move toward those that score lowest."""
        strategy = self._new_strategy(seed)
        for name, path in STATE.items():
            owner, _, attribute = path.rpartition(".")
            value = self.get_buffer(name).cpu()
            target = getattr(strategy, owner) if owner else strategy
            setattr(target, attribute, value.numpy().copy() if value.ndim else value.item())

        candidates = [*strategy.ask(), elite.double().cpu().numpy().copy()]
        strategy.tell(candidates, [fitness(torch.from_numpy(x).to(elite)) for x in candidates])
        for name, path in STATE.items():
            self.get_buffer(name).copy_(torch.from_numpy(np.asarray(attrgetter(path)(strategy))))

    def _new_strategy(self, seed: int) -> Any:
        import cma  # It takes a second to import.

        generator = np.random.default_rng(seed)
        settings = {
            "popsize": self.population,
            "AdaptSigma": cma.sigma_adaptation.CMAAdaptSigmaCSA,
            "randn": lambda *shape: generator.standard_normal(shape),
            "seed": np.nan,  # Leaves NumPy's global generator alone.
            "verbose": -9,
        }
        strategy = cma.CMAEvolutionStrategy(np.zeros(self.size), self.initial_step_size, settings)
        # `cma` would make these in the first generation only.
        strategy.adapt_sigma.initialize(strategy)
        strategy.timer = cma.utilities.utils.ElapsedWCTime()
        strategy.mean_old = strategy.mean
        return strategy
