"""What a model returns becomes rows of logits, or is refused with the choices."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tte_registry as tte
from tests.support.models import Apply, assert_same_state, mlp, randn, run

pytestmark = pytest.mark.usefixtures("trusting")

BATCHES = randn(4, 16, 8)
NOT_LEARNT = ("header", "signature")


def then(model, function):
    return nn.Sequential(model, Apply(function))


@pytest.mark.parametrize("method", ["tent", "eta", "tent+come", "t3a"])
@pytest.mark.parametrize("classes", [None, [7, 1, 4]])
@pytest.mark.parametrize(
    "last", [lambda z: z.softmax(1), lambda z: z.log_softmax(1), lambda z: z.log_softmax(1).exp()]
)
def test_probabilities_learn_as_their_logits_do(last, classes, method):
    settings = {"lr": 0.05, "classes": classes}
    scaled, plain = (tte.adapt(model, method, **settings) for model in (then(mlp(), last), mlp()))
    torch.testing.assert_close(*(run(one, BATCHES).softmax(2) for one in (scaled, plain)))
    assert_same_state(scaled, plain, atol=1e-6, without=NOT_LEARNT)


def test_probabilities_that_do_not_come_straight_from_the_head():
    models = then(mlp(), lambda z: (z / 2).softmax(1)), then(mlp(), lambda z: z / 2)
    scaled, plain = (tte.adapt(model, "eta", lr=0.05, ensemble=False) for model in models)
    torch.testing.assert_close(run(scaled, BATCHES), run(plain, BATCHES).log_softmax(2))
    assert plain.stats.selected_samples
    assert_same_state(scaled, plain, atol=1e-5, without=NOT_LEARNT)


def test_log_probabilities_come_back_as_they_are():
    model = then(mlp(), partial(F.log_softmax, dim=1))
    torch.testing.assert_close(tte.adapt(model, "tent")(BATCHES[0]), model(BATCHES[0]))


def with_a_logit_for_no(model):
    twin = mlp(2)
    for name, value in model[-1].named_parameters():
        twin[-1].get_parameter(name).data = torch.cat([torch.zeros_like(value), value.data])
    return nn.Sequential(*model[:-1], twin[-1])


@pytest.mark.parametrize("method", ["tent", "sar", "lame", "t3a"])
@pytest.mark.parametrize(
    ("last", "task"),
    [(nn.Identity(), "binary"), (lambda z: z.squeeze(), "binary"), (torch.sigmoid, None)],
)
def test_one_logit_equals_its_two_logit_twin(last, task, method):
    model = then(mlp(1), last)
    one = tte.adapt(model, method, lr=0.05, task=task)
    two = tte.adapt(with_a_logit_for_no(mlp(1)), method, lr=0.05)
    for batch in (*BATCHES, BATCHES[0, :1]):
        logits = one(batch)
        assert logits.ndim == model(BATCHES[0]).ndim
        torch.testing.assert_close(logits.flatten(), two(batch).diff().flatten(), atol=1e-4, rtol=0)
    assert_same_state(one, two, atol=1e-5, without=NOT_LEARNT)
    if method in ("tent", "sar"):
        exported = one.export()[0](BATCHES[0]), two.export()(BATCHES[0]).diff()
        torch.testing.assert_close(*exported, atol=1e-4, rtol=0)


@pytest.mark.parametrize("execution", ["compacted", "masked"])
@pytest.mark.parametrize("pixels", [(), (3, 2)])
def test_each_label_has_its_own_entropy(pixels, execution):
    model = nn.Sequential(mlp(4), Apply(lambda z: z.movedim(-1, 1)))
    x = randn(5, *pixels, 8)
    settings = {"task": "multilabel", "ensemble": False, "lr": 0.1, "execution": execution}
    adapter = tte.adapt(model, "tent", **settings)
    torch.testing.assert_close(adapter(x), model(x))

    torch.distributions.Bernoulli(logits=model(x)).entropy().mean().backward()
    norm = model[0][1].weight
    torch.testing.assert_close(adapter.export()[0][1].weight, norm - 0.1 * norm.grad)


def test_labels_take_the_default_ensemble_and_a_graph():
    adapter = tte.adapt(mlp(4), "eta", task="multilabel", classes=[3, 0])
    torch.testing.assert_close(adapter(BATCHES[0]), mlp(4)(BATCHES[0])[:, [3, 0]])
    assert adapter.stats.selected_samples
    assert adapter.capture_refusal(BATCHES[0]) is None


@pytest.mark.parametrize(("outputs", "task"), [(3, "regression"), (1, "regression"), (1, None)])
def test_regression_takes_a_method_that_needs_no_logits(outputs, task):
    model = mlp(outputs, nn.BatchNorm1d)
    adapter = tte.adapt(model, "norm", task=task, batch_share=1.0)
    torch.testing.assert_close(adapter(BATCHES[0]), model.train()(BATCHES[0]))


@pytest.mark.parametrize(
    ("model", "method", "settings", "message"),
    [
        (mlp(3), "tent", {"task": "regression"}, "tent needs logits.*choose from .*norm, source"),
        (mlp(1), "lame", {}, 'task="binary" if it is a logit, or task="regression"'),
        (mlp(1), "t3a", {"task": "classification"}, 'say task="binary"'),
        (then(mlp(), F.normalize), "tent", {}, "unit length, as an embedding has"),
        (then(mlp(), lambda z: {"image_embeds": z}), "tent", {}, "dict with image_embeds"),
        (then(mlp(), lambda z: {"logits": z, "pred_boxes": z}), "tent", {}, 'task="detection"'),
        (mlp(), "tent", {"task": "poses"}, "unknown task 'poses'; choose from classification, "),
    ],
)
def test_what_is_in_doubt_is_refused_with_the_choices(model, method, settings, message):
    with pytest.raises(tte.TTEError, match=message):
        tte.adapt(model, method, **settings)(BATCHES[0])


class Flattening(nn.Sequential):
    def forward(self, x):
        return super().forward(x.flatten(0, 1)).unflatten(0, x.shape[:2])


@pytest.mark.parametrize("length", [3, 10])
@pytest.mark.parametrize(
    ("model", "axis"),
    [(mlp(), 2), (Flattening(*mlp()), 2), (then(mlp(), lambda z: z.transpose(1, 2)), 1)],
)
def test_the_classes_axis_is_the_last_layers(model, axis, length):
    adapter, x = tte.adapt(model, "tent", ensemble=False), randn(2, length, 8)
    torch.testing.assert_close(adapter(x), model(x))
    entropy = torch.distributions.Categorical(logits=model(x).movedim(axis, -1)).entropy()
    assert adapter.stats.loss == pytest.approx(entropy.mean().item(), rel=1e-4)


def test_two_axes_that_could_hold_the_classes_are_refused():
    with pytest.raises(tte.TTEError, match=r'either axis of \[10, 10\].*task="tokens"'):
        tte.adapt(then(mlp(), lambda z: z / 2), "tent")(randn(2, 10, 8))


@pytest.mark.parametrize(("last", "shape"), [(torch.sigmoid, (8,)), (nn.Softmax(-1), (3, 8))])
def test_a_state_loads_before_the_output_has_been_seen(last, shape):
    first, second = (tte.adapt(then(mlp(), last), "tent", lr=0.05) for _ in range(2))
    first(randn(4, *shape))
    second.load_state_dict(first.state_dict())
    assert torch.equal(first(randn(4, *shape, seed=1)), second(randn(4, *shape, seed=1)))
    assert_same_state(first, second)
