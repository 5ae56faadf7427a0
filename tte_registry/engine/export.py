"""Plain copies of the model that hold what was learnt."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from tte_registry.engine.batch_norm import stored_statistics
from tte_registry.engine.core import Engine
from tte_registry.engine.hooks import Expect


def learning_model(engine: Engine) -> nn.Module:
    model = copy.deepcopy(engine.network.plain)
    _fill(model, engine, engine.weights, engine.statistics)
    return model


def predicting_model(engine: Engine) -> nn.Module:
    model, weights = copy.deepcopy(engine.network.plain), engine.predicting_weights
    if engine.signature is None:  # No method has been set up, and nothing was learnt.
        return model
    own = engine.hooks.first("tte_export", Expect(weights.shape), model=model)
    _fill(model, engine, weights if own is None else own, engine.predicting_statistics)
    if (bias := engine.predicting_bias) is not None:
        assert engine.signature.head is not None
        head: Any = model.get_submodule(engine.signature.head)
        head.bias[engine.network.classes or slice(None)] -= bias
    return model


def _fill(model: nn.Module, engine: Engine, weights: Tensor, statistics: Tensor | None) -> None:
    adapted = engine.network.flat
    for name, value in zip(adapted.names, adapted.views(weights), strict=True):
        model.get_parameter(name).copy_(value)
    if statistics is not None:
        stored = stored_statistics(model)
        torch._foreach_copy_(stored, statistics.split([len(tensor) for tensor in stored]))
