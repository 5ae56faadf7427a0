"""Models that go wrong, or stop a sweep at a known point so that a test can kill it there."""

import os
import time
from pathlib import Path

from torch import nn

from tests.data.trees import colour_model


def stalling_model():
    """If STALL names a file, the second run that loads this model creates it midway and hangs."""
    model = colour_model()
    if "STALL" not in os.environ:
        return model
    signal = Path(os.environ["STALL"])
    if not (first_run := signal.with_suffix(".first")).exists():
        first_run.touch()
        return model

    def stall(module, inputs):
        if any(signal.parent.glob("killed/runs/*/.unfinished-*/adapter-1-*")):
            signal.write_text(str(os.getpid()))
            time.sleep(600)

    model[0].register_forward_pre_hook(stall)
    return model


def crashing_model():
    os._exit(9)


def overflowing_model():
    model = colour_model()
    model[3].weight.data.fill_(float("inf"))
    return model


def segmenter():
    return nn.Sequential(nn.Conv2d(3, 3, 8, stride=8), nn.GroupNorm(1, 3))


def _refusing(error):
    def refuse(module, inputs):
        raise error

    model = colour_model()
    model.register_forward_pre_hook(refuse)
    return model


def asserts_its_size():
    return _refusing(AssertionError())


def checks_its_size():
    return _refusing(ValueError("expected 8 by 8"))
