"""Takes a CPU's bf16 attention as two products and a softmax, where that is faster.

The scores are then rounded to bf16, as they are in any model that writes its attention out.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tte_registry.engine.model.norms import UseKernels

# Scores of one head. With more, they outgrow the other activations, and fusing pays again.
MOST_SCORES = 600**2


def is_faster(dtype: torch.dtype) -> bool:
    """Without AMX, PyTorch's fused kernel runs at the rate of fp32, and a product at twice that."""
    has = torch.cpu.get_capabilities().get
    return dtype == torch.bfloat16 and bool(has("avx512_bf16")) and not has("amx_bf16")


class PlainAttention(UseKernels):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.rules[F.scaled_dot_product_attention] = _attend


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    special = attn_mask is not None or dropout_p or is_causal or enable_gqa
    if special or query.shape[-2] * key.shape[-2] > MOST_SCORES:
        return None
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return (query * scale @ key.mT).softmax(-1) @ value
