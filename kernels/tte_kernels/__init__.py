"""Norm layers and Test-Time Ensemble's own arithmetic, as Triton kernels and as plain PyTorch.

`NAME.py` holds an operation's interface and its PyTorch form. `NAME_triton.py` holds its
kernels, and is imported by the first call that needs them. `NAME_fused.py`, where there is one,
holds the operators that stand between the two.
"""

from tte_kernels._common import RULED_OUT, ruled_out, zero_ruled_out
from tte_kernels.backend import Backend, resolve_backend
from tte_kernels.bias import update_bias_
from tte_kernels.channel_norm import batch_norm, group_norm, moments
from tte_kernels.channel_norm_fused import branch
from tte_kernels.kl import debias, reverse_kl
from tte_kernels.merge import AdaptiveMomentum, ema_merge_, sgd_merge_
from tte_kernels.row_norm import layer_norm

__all__ = [
    "RULED_OUT",
    "AdaptiveMomentum",
    "Backend",
    "batch_norm",
    "branch",
    "debias",
    "ema_merge_",
    "group_norm",
    "layer_norm",
    "moments",
    "resolve_backend",
    "reverse_kl",
    "ruled_out",
    "sgd_merge_",
    "update_bias_",
    "zero_ruled_out",
]
