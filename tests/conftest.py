import os

import pytest
import torch
from hypothesis import settings

# Triton reads this when it is first imported, and importing timm imports it.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Workers that each took every core would only get in each other's way, as would their children.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture
def trusting(monkeypatch):
    """The watch needs no proof, so that a short stream's answers show what was learnt."""
    from tte_registry.engine.tte import constants

    monkeypatch.setattr(constants, "TRUST", constants.TRUST._replace(start=-1.0))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
