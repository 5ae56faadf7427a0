"""Test-Time Ensemble's own arithmetic, as fused Triton kernels and as plain PyTorch.

`NAME.py` holds an operation's interface and its PyTorch form. `NAME_triton.py` holds its
kernels, and is imported by the first call that needs them.
"""

from tte_kernels.backend import Backend, resolve_backend
from tte_kernels.bias import update_bias_
from tte_kernels.kl import debias, reverse_kl
from tte_kernels.merge import AdaptiveMomentum, ema_merge_, sgd_merge_

__all__ = [
    "AdaptiveMomentum",
    "Backend",
    "debias",
    "ema_merge_",
    "resolve_backend",
    "reverse_kl",
    "sgd_merge_",
    "update_bias_",
]
