from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import tte_registry as tte
from tte_methods.parts.logits import log_probs
from tte_methods.parts.options import Count, Fraction, Positive

# Multiples of the rate. The authors' code hands its optimizer a parameter once for each of the
# front end's nested modules that holds it, so their results come from that many times the rate.
FRONT_END = {"feature_extractor.": 4, "feature_projection.": 2}


class SUTA(tte.Method):
    """For each utterance alone: steps that make its frames sure and its classes distinct."""

    citation = "Lin, Li and Lee, Interspeech 2022"

    @tte.validated
    def __init__(
        self,
        steps: Count = 10,
        temperature: Positive = 2.5,
        entropy_share: Fraction = 0.3,
        blank: Annotated[int, Field(ge=0)] | None = None,
    ) -> None:
        """By default `blank` is the model's padding token, as in transformers, or else class 0."""
        super().__init__()
        self.steps = steps
        self.temperature = temperature
        self.entropy_share = entropy_share
        self.blank = blank

    @tte.hookimpl
    def tte_parameters(self, layers: tte.Layers) -> dict[str, float]:
        front = {n: times for part, times in FRONT_END.items() for n in layers.all if part in n}
        return dict.fromkeys(layers.norm, 1.0) | front

    @tte.hookimpl
    def tte_optimizer(self) -> tte.Adam:
        return tte.Adam(lr=2e-5, batch_size=1)

    @tte.hookimpl
    def tte_setup(self, setup: tte.Setup) -> None:
        declared = getattr(getattr(setup.model, "config", None), "pad_token_id", None)
        self._blank = (declared or 0) if self.blank is None else self.blank
        tte.require_between("suta's blank", self._blank, 0, setup.num_classes - 1)

    @tte.hookimpl
    def tte_step(self, step: tte.Step) -> Tensor:
        answers = []
        for utterance in step.episodes():
            for _ in range(self.steps):
                with torch.enable_grad():
                    utterance.descend(self._loss(utterance.forward(grad=True)))
            heard = utterance.forward()
            answers.append(heard.logits.where(heard.valid.any(), torch.nan))
        return torch.cat(answers)

    def _loss(self, frames: tte.Step) -> Tensor:
        softened = log_probs(frames.logits / self.temperature)
        probs = softened.exp()
        entropy = -(probs * softened).sum(1)
        spoken = frames.valid & (frames.logits.argmax(1) != self._blank)

        # The weights' scale, and with it the number of frames, cancels in the class totals.
        weights = (1 + torch.exp(-entropy.detach())) * frames.valid
        together = (probs * weights.unsqueeze(1)).T @ probs
        shares = together / together.sum(1).clamp_min(torch.finfo(torch.float32).tiny)
        confusion = (shares.sum() - shares.trace()) / frames.num_classes
        return torch.lerp(confusion, frames.mean(entropy, spoken), self.entropy_share)
