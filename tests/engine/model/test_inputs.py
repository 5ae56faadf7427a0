"""Which arguments have a row for each sample is found by trying the model."""

import pytest
import torch
from torch import nn

import tte_registry as tte
from tests.support.models import assert_same_state, mlp, randn
from tests.support.replay import SimulatedRecorder
from tte_registry.engine.execution import graphs

pytestmark = pytest.mark.usefixtures("trusting")

SETTINGS = {"lr": 0.05, "entropy_margin": 0.8}


class Called(nn.Module):
    """A model whose `forward` is a function of it."""

    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner or mlp()

    def forward(self, *args, **kwargs):
        return self.function(self.inner, *args, **kwargs)


def assert_twins(model, call, plain, batches):
    """Called in its own way, `model` learns what `plain` learns from the bare batches."""
    odd, ordinary = (tte.adapt(one, "eta", **SETTINGS) for one in (model, plain))
    for batch in batches:
        torch.testing.assert_close(call(odd, batch), ordinary(batch), atol=1e-4, rtol=1e-4)
    assert ordinary.stats.selected_samples
    # The screen remembers the size of the input's values, which are laid out otherwise.
    assert_same_state(odd, ordinary, atol=1e-4, without=("header", "signature", "screen"))


def batches(*sizes, shape=(8,)):
    return [randn(size, *shape, seed=seed) for seed, size in enumerate(sizes)]


@pytest.mark.parametrize("sizes", [(10, 16), (16, 10, 9), (1, 10)])
@pytest.mark.parametrize(
    "use",
    [
        lambda logits, table: logits @ table.T,
        lambda logits, table: logits + (logits @ table.T).softmax(1) @ table,
    ],
    ids=["as classes", "as a memory that leaves no trace in the shape"],
)
def test_a_side_input_stays_whole_at_every_batch_size(use, sizes):
    table = randn(10, 10, seed=9) / 3
    model = Called(lambda inner, table, x: use(inner(x), table))
    plain = Called(lambda inner, x: use(inner(x), table))
    assert_twins(model, lambda adapter, x: adapter(table, x), plain, batches(*sizes))


def test_a_replayed_step_reads_each_calls_side_input(monkeypatch):
    monkeypatch.setattr(graphs, "recorder_for", lambda device: SimulatedRecorder())
    model = Called(lambda inner, x, table: inner(x) @ table.T)
    pair = [tte.adapt(model, "tent", lr=0.01, execution=way) for way in ("auto", "compacted")]
    for seed, x in enumerate(batches(6, 6, 4)):
        logits = [adapter(x, table=randn(6, 10, seed=seed)) for adapter in pair]
        torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
    assert len(pair[0]._runner.graphs.captured) == 1


def test_a_layer_that_only_the_prompts_pass_is_not_the_head():
    towers = nn.ModuleList([mlp(), nn.Linear(4, 10)])
    adapter = tte.adapt(Called(lambda m, x, text: m[0](x) @ m[1](text).T, towers), "tent")
    assert adapter(randn(5, 8), randn(2, 4)).shape == (5, 2)
    assert adapter._engine.signature.head == "inner.0.5"


def test_other_classes_than_before_are_refused():
    adapter = tte.adapt(Called(lambda inner, x, table: inner(x) @ table.T), "tent")
    adapter(randn(4, 8), randn(6, 10))
    with pytest.raises(
        tte.TTEError, match="now gives 7 classes, and the adapter has learnt with 6"
    ):
        adapter(randn(4, 8), randn(7, 10))


@pytest.mark.parametrize(
    ("forward", "call"),
    [
        (lambda m, xs: m(torch.stack(xs)), lambda a, x: a(list(x))),
        (lambda m, xs: m(torch.cat(xs, 1)), lambda a, x: a([x[:, :4], x[:, 4:]])),
        (lambda m, xs: m(torch.cat(xs, 1)), lambda a, x: a((x[:, :3], x[:, 3:]))),
        (lambda m, d: m(d["x"][0] * d["by"]), lambda a, x: a({"x": [x / 2], "by": 2})),
        (lambda m, x: m(x.T), lambda a, x: a(x.T)),
    ],
    ids=["a list of samples", "a list of views", "a tuple", "a dict", "samples in columns"],
)
def test_containers_and_layouts(forward, call):
    plain = Called(lambda inner, x: inner(x))
    assert_twins(Called(forward), call, plain, batches(8, 2, 5, 1))


def test_a_list_of_samples_of_different_sizes():
    model = Called(lambda inner, clips: inner(torch.stack([clip.mean(0) for clip in clips])))

    def call(adapter, x):
        return adapter([row.expand(1 + place, -1) for place, row in enumerate(x)])

    assert_twins(model, call, Called(lambda inner, x: inner(x)), batches(4, 7))


class Recurrent(nn.Module):
    def __init__(self, batch_first, each_moment):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.head = nn.LayerNorm(6), nn.Linear(8, 4)
        self.lstm, self.each_moment = nn.LSTM(6, 8, batch_first=batch_first), each_moment
        self.head.weight.data *= 20

    def forward(self, x):
        moments, (last, _) = self.lstm(self.norm(x))
        return self.head(moments if self.each_moment else last[-1])


@pytest.mark.parametrize("length", [2, 4, 8])
@pytest.mark.parametrize("each_moment", [False, True])
def test_time_may_come_first(each_moment, length):
    settings = {"ensemble": False, **SETTINGS}
    first, second = (tte.adapt(Recurrent(b, each_moment), "eta", **settings) for b in (False, True))
    for x in batches(8, 3, shape=(length, 6)):
        x[1, 1, 0] = torch.nan
        logits = first(x.transpose(0, 1))
        logits = logits.transpose(0, 1) if each_moment else logits
        torch.testing.assert_close(logits, second(x), atol=1e-5, rtol=0, equal_nan=True)
    assert first.stats.selected_samples
    assert_same_state(first, second, atol=1e-5, without=("header", "signature"))


def pooled(inner, x, bias):
    return inner(((x[..., 0] + bias).softmax(1)[..., None] * x).sum(1))


@pytest.mark.parametrize("low", [-torch.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("execution", ["compacted", "masked"])
def test_an_additive_mask_needs_no_telling_name(execution, low):
    model, x, bias = Called(pooled), randn(4, 5, 8), torch.zeros(4, 5)
    bias[1:, 3:] = low
    adapter = tte.adapt(model, "tent", execution=execution, ensemble=False)
    torch.testing.assert_close(adapter(bias=bias, x=x), model(x, bias))
    assert adapter.stats.selected_samples == 4

    x[0, 0, 0], bias[1, 0] = -torch.inf, torch.nan
    assert adapter(bias=bias, x=x).isnan().any(1).tolist() == [True, True, False, False]
    assert (adapter.stats.selected_samples, adapter.stats.overflows) == (6, 0)


def test_a_model_without_a_row_for_each_sample_is_refused():
    adapter = tte.adapt(Called(lambda inner, x: inner(x).mean(0, keepdim=True)), "tent")
    with pytest.raises(tte.TTEError, match="cannot tell which arguments have a row"):
        adapter(randn(4, 8))


def test_a_wrong_first_call_gets_the_models_error_and_spoils_nothing():
    adapter = tte.adapt(mlp(), "tent")
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        adapter(randn(4, 7))
    torch.testing.assert_close(adapter(randn(4, 8)), mlp()(randn(4, 8)))
