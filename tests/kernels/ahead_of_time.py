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
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch.utils._pytree import tree_leaves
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


def both_ways(norm, x, channels, *, with_residual):
    x.requires_grad_()
    weight, bias = (torch.empty(channels, requires_grad=True) for _ in range(2))
    results = norm(x, weight=weight, bias=bias, residual=x if with_residual else None)
    outputs = [y for y in tree_leaves(results) if y.requires_grad]
    outputs.append(k.branch(outputs[0]))
    torch.autograd.grad(outputs, [x, weight, bias], [torch.empty_like(y) for y in outputs])


def call_norms(batch):
    """Layers of ViT-B/16 and ResNet-50, and the widest row and group that the kernels take."""
    layer, group, channel = (
        partial(norm, eps=1e-5, backend="triton")
        for norm in (k.layer_norm, k.group_norm, k.batch_norm)
    )
    tokens = torch.empty(batch, 197, 768, dtype=torch.bfloat16)
    both_ways(layer, tokens, 768, with_residual=True)
    both_ways(partial(layer, centred=False), torch.empty(batch, 4096), 4096, with_residual=True)

    planes = torch.empty(batch, 256, 14, 14, dtype=torch.bfloat16)
    pixels = planes.contiguous(memory_format=torch.channels_last)
    frozen = partial(channel, stored=(torch.empty(256), torch.empty(256)), relu=True)
    rows = torch.empty(batch, dtype=torch.bool)
    blended = partial(frozen, share=scalar(), rows=rows)
    for norm, x in [
        (frozen, pixels),
        (blended, pixels),
        (blended, planes),
        (partial(channel, stored=None), torch.empty(batch, 256, 56, 56, dtype=torch.bfloat16)),
        (partial(group, groups=32, relu=True), pixels),
    ]:
        both_ways(norm, x, 256, with_residual=True)
    both_ways(partial(group, groups=1), torch.empty(batch, 1024, 4, 4), 1024, with_residual=False)
    k.moments(pixels, "triton", rows=rows)


def call_everything():
    call_norms(batch=64)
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
        usage = build.asm["amdgcn"]
        registers, spills = r"\.vgpr_count:\s+(\d+)", r"\.vgpr_spill_count:\s+(\d+)"
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(build.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
            usage = subprocess.check_output(command, text=True)
        registers, spills = r"REG:(\d+)", r"STACK:(\d+)"
    return {
        "kernel": build.name,
        "registers": int(re.search(registers, usage)[1]),
        "spills": int(re.search(spills, usage)[1]),
    }


def compile_for(name, calls):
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
        mock.patch("tte_kernels._norm_fused.INTERPRETED_TILE", None),
    ):
        calls()
    return {build.hash: build for build in builds}


def report(name):
    """Each build's resources, and the builds that smaller batches would add to them."""
    builds = compile_for(name, call_everything)
    smaller = compile_for(name, lambda: [call_norms(batch) for batch in (17, 1)])
    return {
        "builds": [resources(build) for build in builds.values()],
        "added_by_smaller_batches": [smaller[key].name for key in smaller.keys() - builds.keys()],
    }


if __name__ == "__main__":
    print(json.dumps({name: report(name) for name in sys.argv[1:]}))
