"""BatchNorm's statistics: remembered by default, and the batch's where that is asked for."""

from unittest.mock import patch

import pytest
import torch
from torch import nn

import tte_registry as tte
from tests.support.digits import accuracy, batch_norm_network, digit_batches
from tests.support.models import assert_same_state, golden_images, golden_model, randn, run
from tte_registry.engine import statistics

EXECUTIONS = ["masked", "compacted"]
SHIFT = 0.25


def faint():
    return golden_images() / 8


def warm(method):
    adapter = tte.adapt(golden_model("bn"), method)
    run(adapter, faint()[:5])
    assert adapter.stats.shift == 1
    return adapter


@pytest.mark.parametrize("method", ["auto", "tent", "norm"])
@pytest.mark.parametrize("batch_size", [1, 64])
def test_a_shift_is_corrected_whatever_the_batch_size(method, batch_size):
    model, batches = batch_norm_network(), digit_batches(batch_size, shift=SHIFT)[:200]
    assert accuracy(tte.adapt(model, method), batches) > accuracy(model, batches) + 5


SLIGHT, PLAIN = 0.33, 0.7  # Of a deviation: distances of 0.014 and 0.06.


@pytest.mark.parametrize(
    ("offset", "changed", "surer", "shift", "corrected"),
    [
        (SLIGHT, 0.5, 0.0, 1, True),
        (SLIGHT, 0.5, -0.06, 0, False),
        (PLAIN, 0.5, -0.06, 1, True),
        (PLAIN, 0.5, -0.2, 1, False),
        (PLAIN, 0.15, -0.03, 1, False),
    ],
)
def test_a_correction_must_change_labels_and_keep_them_sure(
    offset, changed, surer, shift, corrected
):
    model, clean = golden_model("bn"), golden_images("source_images")
    torch.optim.swa_utils.update_bn([clean], model)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean += offset * layer.running_var.sqrt()
            layer.bias.data += offset * layer.weight.data
    adapter = tte.adapt(model, "norm")
    with patch.object(statistics, "_effect", return_value=torch.tensor([changed, surer])):
        run(adapter, [clean] * 40)
    assert adapter.stats.shift == shift
    assert torch.allclose(adapter.predict(clean), model(clean), atol=1e-5) != corrected


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_a_correction_needs_no_changed_labels_where_they_say_little(task):
    model, images = golden_model("bn"), golden_images("source_images") + 2
    adapter = tte.adapt(model, "norm", task=task)
    with patch.object(statistics, "_effect", return_value=torch.zeros(2)):
        run(adapter, [images] * 4)
    assert not torch.allclose(adapter.predict(images), model(images), atol=0.01)
    assert adapter.stats.shift == 1
    assert (adapter.stats.gain is None) == (task == "regression")


@pytest.mark.parametrize("method", ["tent", "norm"])
def test_clean_data_in_class_order_takes_no_harm(method):
    model, ordered = batch_norm_network(), digit_batches(64, ordered=True)
    source = accuracy(model, ordered)
    assert accuracy(tte.adapt(model, method, ensemble=False), ordered) < source - 30
    assert accuracy(tte.adapt(model, method), ordered) >= source - 1


@pytest.mark.parametrize("method", ["auto", "tent", "norm"])
def test_an_answer_depends_on_no_batch_mate_and_equals_the_export_s(method):
    adapter, images = warm(method), faint()[7]
    alone = torch.cat([adapter.predict(image) for image in images.split(1)])
    assert not torch.allclose(alone, golden_model("bn")(images), atol=0.1)
    torch.testing.assert_close(adapter.export()(images), alone, atol=1e-4, rtol=1e-4)
    images[0] *= 255
    torch.testing.assert_close(adapter(images)[1:], alone[1:], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("method", ["auto", "tent", "norm", "rotta"])
def test_however_large_a_sample_is_later_answers_are_the_same(method):
    answers, batches = [], golden_images() / 4
    for scale in (255, 1e30):
        adapter = tte.adapt(golden_model("bn"), method)
        run(adapter, [torch.cat([batches[0, :1] * scale, batches[0, 1:]]), *batches[1:]])
        answers.append(adapter.predict(batches[1]))
    assert not torch.allclose(answers[0], golden_model("bn")(batches[1]))
    torch.testing.assert_close(*answers, atol=1e-3, rtol=1e-3)


def test_the_first_layer_takes_the_moments_of_the_gathered_samples():
    model, images = golden_model("bn"), golden_images()[:2].flatten(0, 1) / 8
    adapter = tte.adapt(model, "norm")
    adapter(images)
    variance, mean = torch.var_mean(model.conv1[0](images), (0, 2, 3), correction=0)
    torch.testing.assert_close(adapter.export().conv1[1].running_mean, mean)
    torch.testing.assert_close(adapter.export().conv1[1].running_var, variance)


def test_a_shift_that_ends_is_forgotten_whether_masked_or_compacted():
    model, clean = golden_model("bn"), golden_images("source_images")
    torch.optim.swa_utils.update_bn([clean], model)
    masked, compacted = (tte.adapt(model, "norm", execution=e) for e in EXECUTIONS)
    for images, calls, shift in ((clean / 8, 4, 1), (clean, 40, 0)):
        both = (run(adapter, [images] * calls) for adapter in (masked, compacted))
        torch.testing.assert_close(*both, atol=1e-3, rtol=1e-3)
        assert masked.stats.shift == shift
    assert_same_state(masked, compacted, atol=1e-3)
    torch.testing.assert_close(masked.export().state_dict(), model.state_dict())


def expects_standard_normal(*head):
    torch.manual_seed(0)
    return nn.Sequential(nn.BatchNorm2d(8), nn.Conv2d(8, 5, 1), *head).eval()


def test_a_shift_shows_soon_however_long_the_quiet_before_it():
    model = expects_standard_normal(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    adapter, images = tte.adapt(model, "norm"), randn(70, 64, 8, 4, 4)
    run(adapter, images[:60] + 0.2)  # Clean data is never quite what was stored.
    assert adapter.stats.shift == 0
    run(adapter, images[60:] + 0.55)
    assert adapter.stats.shift == 1


@pytest.mark.parametrize("one_class", [False, True])
def test_a_slight_shift_shows_soon_unless_a_run_of_one_class_explains_it(one_class):
    model = expects_standard_normal(nn.Flatten(), nn.Linear(5 * 64, 64))
    # The class is the brightest position, which no offset changes.
    model[-1].weight.data = torch.eye(64).repeat(1, 5)
    model[-1].bias.data = 100.0 * one_class * torch.eye(64)[0]
    adapter, images = tte.adapt(model, "norm"), randn(85, 64, 8, 8, 8)
    with patch.object(statistics, "_effect", return_value=torch.tensor([0.5, 0.1])):
        run(adapter, images[:60])
        run(adapter, images[60:] + 0.34)
    assert (adapter.stats.shift > 0.5) != one_class


@pytest.mark.parametrize("execution", EXECUTIONS)
def test_two_unrelated_images_of_a_dense_task_are_no_shift(execution):
    model, colours = expects_standard_normal(), randn(100, 2, 8, 1, 1)
    images = 0.8 * randn(100, 2, 8, 8, 8) + 0.6 * colours
    answers = run(tte.adapt(model, "norm", execution=execution), images)
    same = answers.argmax(2) == run(model, images).argmax(2)
    assert same.float().mean() > 0.98


def test_scenes_that_are_alike_are_corrected_after_a_few():
    model, images = expects_standard_normal(), randn(6, 2, 8, 16, 16)
    adapter = tte.adapt(model, "norm")
    run(adapter, images[:5] + 1)
    torch.testing.assert_close(adapter(images[5] + 1), model(images[5]), atol=0.1, rtol=0)


@pytest.mark.parametrize(
    ("settings", "form"),
    [
        ({}, "remembered"),
        ({"ensemble": False}, "batch"),
        ({"ensemble": "paper"}, "batch"),
        ({"norm_stats": "batch"}, "batch"),
        ({"norm_stats": "source"}, "source"),
    ],
)
def test_the_settings_say_which_form_runs(settings, form):
    assert tte.adapt(batch_norm_network(), "tent", **settings).settings["batch_norm"] == form


@pytest.mark.parametrize("ensemble", [False, True])
@pytest.mark.parametrize("batch_size", [1, 2])
def test_batch_norm_on_one_or_two_images_is_as_good_as_the_source(batch_size, ensemble):
    model, batches = batch_norm_network(), digit_batches(batch_size)[:100]
    source = accuracy(model, batches)
    assert accuracy(tte.adapt(model, "tent", ensemble=ensemble), batches) >= source > 90
    careless = tte.adapt(model, "tent", ensemble=ensemble, norm_stats="batch")
    assert accuracy(careless, batches[:30]) < 60


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_a_short_last_batch_is_as_good_as_the_source(size):
    model = batch_norm_network()
    adapter = tte.adapt(model, "tent", ensemble=False)
    accuracy(adapter, digit_batches(64))
    last_batches = digit_batches(size)[: 100 // size]
    assert accuracy(adapter.predict, last_batches) >= accuracy(model, last_batches)


@pytest.mark.parametrize("execution", EXECUTIONS)
@pytest.mark.parametrize("norm_stats", ["auto", "batch"])
def test_a_batch_with_no_finite_row_leaves_the_exported_statistics_alone(norm_stats, execution):
    model = batch_norm_network()
    adapter = tte.adapt(model, "tent", ensemble=False, norm_stats=norm_stats, execution=execution)
    images = digit_batches(64, shift=0.25)[0][0]
    adapter(images)
    before = adapter.state_dict()
    adapter(images * torch.nan)
    assert_same_state(adapter, before, without=("stats.",))
