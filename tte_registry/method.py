"""What a method is made of, apart from its hooks: its base class and its optimizer's settings."""

import inspect
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import nn

from tte_registry.validation import Fraction, ValidatedFields

Decay = Annotated[float, Field(ge=0, lt=1)]


class Method(nn.Module):
    """A test-time adaptation method: a few hooks, marked with `hookimpl`.

    The constructor's keywords are the method's options. State belongs in buffers, so that
    reset, save and graph replay need no code of the method's own. Its parameters learn with the
    model's.
    """

    citation: ClassVar[str] = ""
    ensemble_refusal: ClassVar[str | None] = None
    """Why TTE cannot join this method, although it has a loss."""
    composition_refusal: ClassVar[str | None] = None
    """Why this method cannot be combined with another."""
    needs_logits: ClassVar[bool] = True
    """False if no hook reads the prediction, so that the method serves regression too."""
    host: ClassVar["type[Method] | None"] = None
    """For a method that modifies others: the one that it modifies when no other gives a loss."""
    default_budget: ClassVar[float | None] = None
    """In inferences a sample, unless the user gives one. A published method has none."""
    ensemble_dropout: ClassVar[float | None] = None
    """TTE's dropout, unless the user gives one. By default it follows the architecture."""
    gentle: ClassVar[bool] = False
    """Whether its steps are known to do little harm, so that the watch may trust it unproven."""
    choosy: ClassVar[bool] = False
    """Whether a budget should go to the samples whose answers are surest, and not to any."""
    lr_factor: float = 1.0
    """The learning rate of the method's own parameters, as a multiple of the model's."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        method = super().__new__(cls)
        vars(method)["_arguments"] = args, kwargs
        return method


def given_arguments(method: Method) -> dict[str, Any]:
    """What the method's constructor was given, by name."""
    args, kwargs = vars(method)["_arguments"]
    _self, *names = inspect.signature(type(method).__init__).parameters
    return dict(zip(names, args, strict=False)) | kwargs


@dataclass(frozen=True, kw_only=True)
class Optimizer(ValidatedFields):
    lr: NonNegativeFloat | None = None
    """The published rate. None takes the rule for the architecture that SAR introduced."""
    batch_size: PositiveInt = 64
    """The batch size that `lr` was published for. Smaller batches scale it down."""
    double_at_batch_one: bool = False

    def rate(self, batch_size: int, *, transformer: bool) -> float:
        if self.lr is not None:
            rate = self.lr * min(1, batch_size / self.batch_size)
        elif transformer:
            rate = 0.001 * min(1, batch_size / 64)
        else:
            rate = 0.00025 * min(1, batch_size / 32)
        return 2 * rate if self.double_at_batch_one and batch_size == 1 else rate


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    momentum: Fraction = 0.9
    nesterov: bool = False


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    eps: NonNegativeFloat = 1e-8
