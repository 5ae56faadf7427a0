"""The formulas in float64, a row at a time, and the inputs that the kernel tests share."""

import math

import torch
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DTYPES = [torch.float32, torch.float16, torch.bfloat16]

# Each keeps a tensor's values and changes where they lie in memory.
LAYOUTS = {
    "contiguous": lambda x: x.contiguous(),
    "classes_last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "transposed": lambda x: x.transpose(-1, -2).contiguous().transpose(-1, -2),
    "strided": lambda x: torch.stack([torch.full_like(x, math.nan), x], -1)[..., 1],
}
layouts = st.sampled_from(list(LAYOUTS.values()))
shapes = st.one_of(
    st.tuples(st.integers(1, 9), st.integers(1, 300)),
    st.tuples(st.integers(1, 2), st.integers(1, 40), st.integers(1, 6), st.integers(1, 6)),
)


def to_rows(tensor):
    return tensor.detach().cpu().double().movedim(1, -1).flatten(0, -2)


def target(teacher_row, bias, alpha, cap):
    present = teacher_row.where(teacher_row > -5000, 0)
    norms = present.norm() * bias.norm()
    weight = max(0, alpha * present.dot(bias) / norms) if norms > 0 else 0
    if cap:
        top = teacher_row.argmax()
        rivals = bias < bias[top]
        crossings = (teacher_row[top] - teacher_row[rivals]) / (bias[top] - bias[rivals])
        weight = min([weight, *crossings.tolist()])
    return teacher_row - weight * bias


def reverse_kl(logits, teacher, bias, upstream, alpha=3.0, cap=False):
    """The values [rows] and, by autograd, the gradient [rows, K]."""
    rows, values = to_rows(logits).requires_grad_(), []
    for row, teacher_row in zip(rows, to_rows(teacher), strict=True):
        possible = row > -5000
        log_probs = row[possible].log_softmax(0)
        log_target = target(teacher_row, bias.cpu().double(), alpha, cap).log_softmax(0)
        values.append(log_probs.exp().dot(log_probs - log_target[possible]))
    kl = torch.stack(values)
    return kl.detach(), torch.autograd.grad(kl, rows, upstream.cpu().double().flatten())[0]


def assert_matches(actual, expected):
    """The arithmetic, then one unit in the last place of the result's type. NaN never passes."""
    atol = 1e-12 if actual.dtype == torch.float64 else 1e-5
    rtol = max(atol, torch.finfo(actual.dtype).eps)
    expected = torch.as_tensor(expected).cpu().double()
    torch.testing.assert_close(actual.detach().cpu().double(), expected, rtol=rtol, atol=atol)


def assert_same_bits(actual, expected):
    assert torch.equal(actual.detach().view(torch.int32), expected.detach().view(torch.int32))


def far_apart(values, axis):
    """A copy of fp16 `values` whose last slice along `axis` starts 2³¹ elements in.

    The stride itself fits in 32 bits. On a CPU the 4 GiB in between are never touched.
    """
    assert values.shape[axis] == 3
    strides = list(values.stride())
    strides[axis] = 2**30
    spread = torch.empty_strided(values.shape, strides, dtype=values.dtype, device=values.device)
    return spread.copy_(values)


class Operators(TorchDispatchMode):
    """Names the operators that are not views, and refuses host tensors."""

    def __init__(self):
        super().__init__()
        self.names = []
        self.sizes = []  # of all that they read and write

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert all(x.is_meta for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)), op
        results = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.names.append(op.name())
            self.sizes += [x.numel() for x in tree_leaves((args, results)) if torch.is_tensor(x)]
        return results
