"""Compile the kernels for GPUs that are absent, and print each build's resources as JSON.

Run it without TRITON_INTERPRET. The public functions are called as usual, against a stand-in
driver, so that tile sizes and argument specialisations are those of a real launch. No kernel
runs, and so no input is ever touched.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import tte_kernels as k

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def scalar(dtype=torch.float32):
    return torch.empty((), dtype=dtype)


def call_kl(shape, dtype, cap):
    logits = torch.empty(shape, dtype=dtype, requires_grad=True)
    kl = k.reverse_kl(logits, logits, torch.empty(shape[1]), backend="triton", cap=cap)
    torch.autograd.grad(kl, logits, torch.empty_like(kl))


def call_bias(shape, dtype, masked):
    mask = torch.empty(shape[:1] + shape[2:], dtype=torch.bool) if masked else None
    momentum, gate = (scalar(), scalar(torch.bool)) if masked else (0.99, None)
    logits = torch.empty(shape, dtype=dtype)
    k.update_bias_(torch.empty(shape[1]), logits, momentum, "triton", mask=mask, gate=gate)


def call_everything():
    for shape, dtype, option in [
        ((1, 1), torch.float32, False),
        ((1, 10), torch.float16, True),
        ((64, 1000), torch.bfloat16, True),
        ((16, 21843), torch.float32, False),
        ((1, 19, 1024, 2048), torch.float32, True),
        ((2, 150, 128, 128), torch.bfloat16, False),
    ]:
        call_kl(shape, dtype, option)
        call_bias(shape, dtype, option)
    k.ema_merge_(torch.empty(4096), torch.empty(4096, dtype=torch.bfloat16), 0.999, "triton")
    k.ema_merge_(torch.empty(1), torch.empty(1), scalar(), "triton")
    weights, velocity, gradient, source, ensemble = torch.empty(5, 38400)
    k.sgd_merge_(weights, velocity, gradient, 0.1, "triton", source=source, anchor=0.02)
    k.sgd_merge_(
        *(weights, velocity, gradient, scalar(), "triton"),
        nesterov=True,
        gate=scalar(torch.bool),
        source=source,
        anchor=scalar(),
        ensemble=ensemble,
        ensemble_momentum=k.AdaptiveMomentum(scalar(), scalar(torch.int64), 1, 1, 10, scalar()),
    )


def resources(build):
    if "amdgcn" in build.asm:
        report = build.asm["amdgcn"]
        registers, spills = r"\.vgpr_count:\s+(\d+)", r"\.vgpr_spill_count:\s+(\d+)"
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(build.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
            report = subprocess.check_output(command, text=True)
        registers, spills = r"REG:(\d+)", r"STACK:(\d+)"
    return {
        "kernel": build.name,
        "registers": int(re.search(registers, report)[1]),
        "spills": int(re.search(spills, report)[1]),
    }


def compile_for(name, calls=call_everything):
    builds, run = [], triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **options):
        builds.append(run(kernel, *args, warmup=True, **options))

    driver = SimpleNamespace(
        get_current_target=lambda: TARGETS[name],
        get_current_device=lambda: name,  # Triton keeps one cache of builds for each device
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch("tte_kernels.backend._triton_obstacle", return_value=None),
    ):
        calls()
    return [resources(build) for build in builds]


if __name__ == "__main__":
    print(json.dumps({name: compile_for(name) for name in sys.argv[1:]}))
