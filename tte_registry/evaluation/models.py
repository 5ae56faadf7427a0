"""Loading a model from a timm name, a safetensors checkpoint or a factory."""

import difflib
import importlib
import re
import sys
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from tte_registry.data.images import Preprocessing
from tte_registry.errors import TTEError, require_choice
from tte_registry.evaluation.settings import Settings
from tte_registry.registry import describe

_FACTORY = re.compile(r"([\w.]+):(\w+)")
_TIMM_SOURCES = ("hf-hub:", "hf_hub:", "local-dir:")


def load_model(name: str, weights: Path | None = None) -> nn.Module:
    """The model in evaluation mode, on the CPU. `weights` replaces its own."""
    if name.endswith(".safetensors"):
        name, weights = _architecture_beside(Path(name)), Path(name)
    state = _read_weights(weights) if weights else None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # Any weights left random are the same each run.
        model = _call_factory(name) if _is_factory(name) else _create_with_timm(name, state)
    if state is not None:
        try:
            model.load_state_dict(state)
        except RuntimeError as error:
            detail = textwrap.shorten(str(error).partition("\n")[2], 200)
            raise TTEError(f"{weights} does not fit {name}: {detail}") from error
    return model.eval()


def model_files(settings: Settings) -> list[Path]:
    """The local files that define the model: if one changes, so may the result."""
    files = [settings.weights] if settings.weights else []
    if settings.model.endswith(".safetensors"):
        files += [Path(settings.model), Path(settings.model).with_name("config.json")]
    elif settings.model.startswith("local-dir:"):
        files += sorted(Path(settings.model.removeprefix("local-dir:")).glob("*.*"))
    elif _is_factory(settings.model):
        files.append(Path(_import_factory(settings.model)[0]))
    return [file for file in files if file.is_file()]


def preprocessing_for(model: nn.Module, settings: Settings) -> Preprocessing:
    """What the weights were trained with, or the paper's; then the settings' overrides."""
    preprocessing = Preprocessing()
    if settings.preprocessing == "model" and hasattr(model, "pretrained_cfg"):
        preprocessing = Preprocessing(**timm.data.resolve_model_data_config(model))
    mean, std = settings.mean or preprocessing.mean, settings.std or preprocessing.std
    if len(mean) != len(std) or len(mean) not in (1, 3):
        raise TTEError(f"mean {mean} and std {std} need three values each, or one each for grey")
    size = (settings.image_size,) * 2 if settings.image_size else preprocessing.input_size[1:]
    return replace(preprocessing, input_size=(len(mean), *size), mean=tuple(mean), std=tuple(std))


def describe_weights(model: nn.Module, settings: Settings) -> str:
    """The file, or the full timm tag that an untagged name resolved to."""
    config = getattr(model, "pretrained_cfg", {})
    if settings.weights or not timm.is_model(settings.model) or not config.get("tag"):
        return str(settings.weights or settings.model)
    return f"{config['architecture']}.{config['tag']}"


def _is_factory(name: str) -> bool:
    return bool(_FACTORY.fullmatch(name)) and not name.startswith(_TIMM_SOURCES)


def _import_factory(name: str) -> tuple[str, Any]:
    module_name, _, attribute = name.partition(":")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # `python -m` looks here, and a console script would not.
    try:
        module = importlib.import_module(module_name)
        return module.__file__ or "", getattr(module, attribute)
    except (Exception, SystemExit) as error:  # A script may parse arguments as it is imported.
        raise TTEError(f"cannot load the model factory {name}: {describe(error)}") from error


def _call_factory(name: str) -> nn.Module:
    factory = _import_factory(name)[1]
    if isinstance(factory, nn.Module) or not callable(factory):
        raise TTEError(f"{name} is a {type(factory).__name__}: name a function that makes a model")
    model = factory()
    if not isinstance(model, nn.Module):
        raise TTEError(f"{name} returned {type(model).__name__}, not a torch.nn.Module")
    return model


def _create_with_timm(name: str, state: dict[str, Tensor] | None) -> nn.Module:
    options: dict[str, Any] = {}
    if not name.startswith(_TIMM_SOURCES):
        config = _timm_config(name)
        if state is not None and (head := state.get(f"{config.classifier}.weight")) is not None:
            options["num_classes"] = len(head)
    try:
        return timm.create_model(name, pretrained=state is None, **options)
    except Exception as error:  # The hub's client has many, with no common base.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise TTEError(f"cannot get weights for {name}; --weights takes a file. {cause}") from error


def _timm_config(name: str) -> timm.models.PretrainedCfg:
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        nearest = ", ".join(difflib.get_close_matches(architecture, timm.list_models(), cutoff=0))
        raise TTEError(
            f"unknown model {name!r}: give a timm name (nearest: {nearest}), "
            "a .safetensors file or package.module:factory"
        )
    if tag:
        require_choice("model", name, timm.models.get_arch_pretrained_cfgs(architecture))
    return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()


def _architecture_beside(checkpoint: Path) -> str:
    if checkpoint.is_file() and not checkpoint.with_name("config.json").is_file():
        raise TTEError(
            f"{checkpoint} has no timm config.json beside it: "
            "name the architecture with --model and the file with --weights"
        )
    return f"local-dir:{checkpoint.parent}"


def _read_weights(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise TTEError(f"cannot read {path} as safetensors: {error}") from error
