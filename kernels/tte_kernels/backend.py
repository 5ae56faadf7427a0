"""The choice between an operation's Triton form and its PyTorch form."""

import functools
import warnings
from typing import Literal, get_args

import torch

Backend = Literal["auto", "triton", "torch"]


def resolve_backend(backend: Backend, device: torch.device | str) -> Literal["triton", "torch"]:
    """Name the form that serves tensors on `device`.

    "auto" is Triton on a GPU where Triton works, and PyTorch elsewhere. Forcing "triton" where
    it cannot run is a RuntimeError that says why.
    """
    if backend not in get_args(Backend):
        raise ValueError(f"Unknown backend {backend!r}. Choose 'auto', 'triton' or 'torch'.")
    device_type = torch.device(device).type
    if backend == "torch" or (backend == "auto" and device_type != "cuda"):
        return "torch"
    # Meta tensors and tracing launch nothing, so there is nothing to probe.
    if device_type == "meta" or torch.compiler.is_compiling():
        return "triton"
    obstacle = _triton_obstacle(device_type)
    if obstacle is None:
        return "triton"
    if backend == "triton":
        raise RuntimeError(f"backend='triton' cannot run: {obstacle}. Use backend='auto'.")
    warnings.warn(f"Using PyTorch in place of the fused kernels: {obstacle}.", stacklevel=1)
    return "torch"


def _triton_obstacle(device_type: str) -> str | None:
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    # Triton's own library functions are interpreted only if the variable preceded its import.
    if triton.knobs.runtime.interpret and not isinstance(triton.language.sum, triton.JITFunction):
        return None
    if device_type != "cuda":
        return (
            f"tensors on '{device_type}' need Triton's interpreter, "
            "which TRITON_INTERPRET=1 turns on if it is set before Triton is imported"
        )
    return _driver_obstacle()


@functools.cache
def _driver_obstacle() -> str | None:
    import triton

    try:
        triton.runtime.driver.active.get_current_target()  # builds a C extension on first use
    except Exception as error:
        return f"Triton needs a GPU, a C compiler and Python's headers ({error})"
    return None
