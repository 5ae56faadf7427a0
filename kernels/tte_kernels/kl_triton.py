# mypy: allow-untyped-defs, allow-incomplete-defs
"""The kernels of `reverse_kl`. The formulas are in `kl.py`."""

import triton
import triton.language as tl
from torch import Tensor

from tte_kernels import kl
from tte_kernels._common_triton import (
    THREADS,
    TILE,
    as_planes,
    launch,
    locate_classes,
    locate_rows,
    per_row,
    tile_shape,
    zero_ruled_out,
)

INF = tl.constexpr(float("inf"))
MIN_NORM = tl.constexpr(kl.MIN_NORM)

# A dense batch with this many rows fills a GPU at one row per thread.
MANY_ROWS = 2**16
FEW_CLASSES = 64


def forward(
    divergence: Tensor,
    slope: Tensor | None,
    logits: Tensor,
    teacher: Tensor,
    bias: Tensor,
    alpha: float,
    cap: bool,
) -> None:
    logits, teacher = as_planes(logits), as_planes(teacher)
    planes, classes, rows = logits.shape
    tile = _tile_for(logits)
    if _rows_adjacent(logits) and classes <= FEW_CLASSES and planes * rows >= MANY_ROWS:
        # Each thread walks along its own row, and no sum has to cross threads.
        tile = {"BLOCK_ROWS": THREADS, "BLOCK_CLASSES": 1}
    launch(
        _kl_forward_kernel,
        (planes * triton.cdiv(rows, tile["BLOCK_ROWS"]),),
        divergence,
        *(_with_strides(as_planes(slope)) if slope is not None else (None, 0, 0, 0)),
        *_with_strides(logits),
        *_with_strides(teacher),
        *_with_strides(bias),
        alpha,
        rows,
        CLASSES=classes,
        CAP=cap,
        **tile,
    )


def backward(gradient: Tensor, slope: Tensor, upstream: Tensor) -> None:
    slope = as_planes(slope)
    planes, classes, rows = slope.shape
    tile = _tile_for(slope)
    launch(
        _kl_backward_kernel,
        (planes * triton.cdiv(rows, tile["BLOCK_ROWS"]),),
        *_with_strides(as_planes(gradient)),
        *_with_strides(slope),
        *_with_strides(per_row(upstream)),
        rows,
        CLASSES=classes,
        **tile,
    )


def _with_strides(tensor: Tensor) -> tuple[Tensor | int, ...]:
    return tensor, *tensor.stride()


def _rows_adjacent(planes: Tensor) -> bool:
    """True of NCHW; false of channels-last and of [B, K]."""
    return planes.stride(2) < planes.stride(1)


def _tile_for(planes: Tensor) -> dict[str, int]:
    """A tile takes 32 or more adjacent rows, so that a warp's loads coalesce."""
    return tile_shape(planes.shape[1], TILE // 32 if _rows_adjacent(planes) else TILE)


@triton.jit
def _load_logits(starts, class_stride, classes, row_ok, CLASSES: tl.constexpr):
    """A [rows, classes] tile. Classes past the end have probability 0; such rows are uniform."""
    class_ok = (classes < CLASSES)[None, :]
    pointers = starts[:, None] + classes[None, :] * class_stride
    values = tl.load(pointers, mask=row_ok[:, None] & class_ok, other=0.0).to(tl.float32)
    return tl.where(class_ok, values, -INF)


@triton.jit
def _load_bias(bias, stride, classes, CLASSES: tl.constexpr):
    """A [1, classes] tile."""
    classes = classes[None, :]
    return tl.load(bias + classes * stride, mask=classes < CLASSES, other=0.0).to(tl.float32)


@triton.jit
def _debias_weight(
    teacher, teacher_class, bias, bias_class, alpha, row_ok,
    CLASSES: tl.constexpr, CAP: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_CLASSES: tl.constexpr,
):  # fmt: skip
    """max(0, α·cos(c, e)) for each row, capped if asked."""
    dot = tl.zeros((BLOCK_ROWS,), tl.float32)
    teacher_square = tl.zeros((BLOCK_ROWS,), tl.float32)
    bias_square = tl.zeros((), tl.float32)
    top_logit = tl.full((BLOCK_ROWS,), -INF, tl.float32)
    top_class = tl.zeros((BLOCK_ROWS,), tl.int32)
    for first in range(0, CLASSES, BLOCK_CLASSES):
        classes = locate_classes(first, BLOCK_CLASSES)
        e = _load_logits(teacher, teacher_class, classes, row_ok, CLASSES)
        c = _load_bias(bias, bias_class, classes, CLASSES)
        present = zero_ruled_out(e)
        dot += tl.sum(present * c, 1)
        teacher_square += tl.sum(present * present, 1)
        bias_square += tl.sum(c * c)
        if CAP:  # of tied classes the first is the top one, as in `torch.max`
            best = tl.max(e, 1)
            candidates = tl.where(e == best[:, None], classes.to(tl.int32)[None, :], CLASSES)
            top_class = tl.where(best > top_logit, tl.min(candidates, 1), top_class)
            top_logit = tl.maximum(top_logit, best)
    weight = alpha * dot / tl.maximum(tl.sqrt(teacher_square * bias_square), MIN_NORM)
    weight = tl.maximum(weight, 0.0)

    if CAP:
        top_pointers = bias + top_class.to(tl.int64) * bias_class
        top_bias = tl.load(top_pointers, mask=top_class < CLASSES, other=0.0).to(tl.float32)
        for first in range(0, CLASSES, BLOCK_CLASSES):
            classes = locate_classes(first, BLOCK_CLASSES)
            e = _load_logits(teacher, teacher_class, classes, row_ok, CLASSES)
            lead = top_logit[:, None] - e
            closing = top_bias[:, None] - _load_bias(bias, bias_class, classes, CLASSES)
            overtakes_at = tl.where(closing > 0, lead / tl.where(closing > 0, closing, 1.0), INF)
            weight = tl.minimum(weight, tl.min(overtakes_at, 1))
    return weight


@triton.jit
def _load_pair(
    logits, logits_class, teacher, teacher_class, bias, bias_class, weight, classes, row_ok,
    CLASSES: tl.constexpr,
):  # fmt: skip
    """Tiles of the logits z and of the target t."""
    z = _load_logits(logits, logits_class, classes, row_ok, CLASSES)
    e = _load_logits(teacher, teacher_class, classes, row_ok, CLASSES)
    return z, e - weight[:, None] * _load_bias(bias, bias_class, classes, CLASSES)


@triton.jit
def _mass_and_gap(z, t):
    """exp(z) and z − t. Where the mass is 0 so is the gap, as 0·log 0 is 0."""
    mass = tl.exp(z)
    return mass, tl.where(mass == 0, 0.0, z) - tl.where(mass == 0, 0.0, t)


@triton.jit
def _kl_forward_kernel(
    divergence,  # [planes, rows], contiguous
    slope, slope_plane, slope_class, slope_row,  # each pointer is followed by its strides
    logits, logits_plane, logits_class, logits_row,
    teacher, teacher_plane, teacher_class, teacher_row,
    bias, bias_class,
    alpha, row_count,
    CLASSES: tl.constexpr, CAP: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_CLASSES: tl.constexpr,
):  # fmt: skip
    """Each pass walks along the classes. When one tile holds them all, the loops fold away."""
    plane, rows = locate_rows(tl.program_id(0), row_count, BLOCK_ROWS)
    row_ok = rows < row_count
    logits_rows = logits + plane * logits_plane + rows * logits_row
    teacher_rows = teacher + plane * teacher_plane + rows * teacher_row
    weight = _debias_weight(
        teacher_rows, teacher_class, bias, bias_class, alpha, row_ok,
        CLASSES, CAP, BLOCK_ROWS, BLOCK_CLASSES,
    )  # fmt: skip

    # The maxima get a pass of their own, so that z − t is small however large the logits are.
    z_max = tl.full((BLOCK_ROWS,), -INF, tl.float32)
    t_max = tl.full((BLOCK_ROWS,), -INF, tl.float32)
    for first in range(0, CLASSES, BLOCK_CLASSES):
        z, t = _load_pair(
            logits_rows, logits_class, teacher_rows, teacher_class, bias, bias_class,
            weight, locate_classes(first, BLOCK_CLASSES), row_ok, CLASSES,
        )  # fmt: skip
        z_max = tl.maximum(z_max, tl.max(z, 1))
        t_max = tl.maximum(t_max, tl.max(t, 1))

    z_mass = tl.zeros((BLOCK_ROWS,), tl.float32)
    t_mass = tl.zeros((BLOCK_ROWS,), tl.float32)
    total_gap = tl.zeros((BLOCK_ROWS,), tl.float32)
    for first in range(0, CLASSES, BLOCK_CLASSES):
        z, t = _load_pair(
            logits_rows, logits_class, teacher_rows, teacher_class, bias, bias_class,
            weight, locate_classes(first, BLOCK_CLASSES), row_ok, CLASSES,
        )  # fmt: skip
        mass, gap = _mass_and_gap(z - z_max[:, None], t - t_max[:, None])
        z_mass += tl.sum(mass, 1)
        t_mass += tl.sum(tl.exp(t - t_max[:, None]), 1)
        total_gap += tl.sum(mass * gap, 1)
    mean_gap = total_gap / z_mass
    result = mean_gap + tl.log(t_mass / z_mass)
    tl.store(divergence + plane * row_count + rows, result, mask=row_ok)

    if slope is not None:
        slope_rows = slope + plane * slope_plane + rows * slope_row
        for first in range(0, CLASSES, BLOCK_CLASSES):
            classes = locate_classes(first, BLOCK_CLASSES)
            z, t = _load_pair(
                logits_rows, logits_class, teacher_rows, teacher_class, bias, bias_class,
                weight, classes, row_ok, CLASSES,
            )  # fmt: skip
            mass, gap = _mass_and_gap(z - z_max[:, None], t - t_max[:, None])
            tl.store(
                slope_rows[:, None] + classes[None, :] * slope_class,
                mass / z_mass[:, None] * (gap - mean_gap[:, None]),  # the normalisers cancel
                mask=row_ok[:, None] & (classes < CLASSES)[None, :],
            )


@triton.jit
def _kl_backward_kernel(
    gradient, gradient_plane, gradient_class, gradient_row,
    slope, slope_plane, slope_class, slope_row,
    upstream, upstream_plane, upstream_row,
    row_count,
    CLASSES: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_CLASSES: tl.constexpr,
):  # fmt: skip
    plane, rows = locate_rows(tl.program_id(0), row_count, BLOCK_ROWS)
    rows = rows[:, None]
    row_ok = rows < row_count
    scale = tl.load(upstream + plane * upstream_plane + rows * upstream_row, mask=row_ok, other=0.0)
    slope_rows = slope + plane * slope_plane + rows * slope_row
    gradient_rows = gradient + plane * gradient_plane + rows * gradient_row
    for first in range(0, CLASSES, BLOCK_CLASSES):
        classes = locate_classes(first, BLOCK_CLASSES)[None, :]
        inside = row_ok & (classes < CLASSES)
        values = tl.load(slope_rows + classes * slope_class, mask=inside, other=0.0)
        scaled = (tl.where(scale == 0, 0.0, values) * scale).to(gradient.dtype.element_ty)
        tl.store(gradient_rows + classes * gradient_class, scaled, mask=inside)
