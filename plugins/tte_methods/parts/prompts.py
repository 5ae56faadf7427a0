"""FOA's way into a ViT: extra input tokens, and the class token as it leaves each block."""

from typing import Any

import torch
from torch import Tensor, nn

import tte_registry as tte


class PromptedViT:
    def __init__(self, model: nn.Module) -> None:
        vit = _find_vit(model)
        self.width: int = vit.embed_dim
        self._prompts: Tensor | None = None
        self._tokens: list[Tensor] | None = None
        vit.norm_pre.register_forward_hook(self._insert_prompts)
        for norm in [block.norm1 for block in vit.blocks[1:]] + [vit.norm]:
            norm.register_forward_hook(self._note_class_token)

    def run(self, step: tte.Step, prompts: Tensor | None) -> tuple[tte.Step, Tensor]:
        """A pass with flat `prompts`, and each block's normalised class token, side by side."""
        self._prompts, self._tokens = prompts, []
        try:
            return step.forward(), torch.cat(self._tokens, 1).float()
        finally:
            self._prompts = self._tokens = None

    def _insert_prompts(self, layer: nn.Module, args: Any, tokens: Tensor) -> Tensor:
        if self._prompts is None:
            return tokens
        prompts = self._prompts.to(tokens).view(1, -1, self.width).expand(len(tokens), -1, -1)
        return torch.cat([tokens[:, :1], prompts, tokens[:, 1:]], 1)

    def _note_class_token(self, layer: nn.Module, args: Any, tokens: Tensor) -> None:
        if self._tokens is not None:
            self._tokens.append(tokens[:, 0].clone())


def _find_vit(model: nn.Module) -> Any:
    from timm.models import VisionTransformer

    for module in model.modules():
        if type(module) is VisionTransformer and module.global_pool == "token":
            return module
    raise tte.TTEError(
        "foa needs a timm VisionTransformer that classifies by its class token, "
        f"and this {type(model).__name__} holds none"
    )
