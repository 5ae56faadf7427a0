"""The random views work on normalised images of any shape."""

import pytest
import torch
from torchvision.transforms.v2 import functional as F

from tests.models import randn
from tte_methods.parts import augment

VIEWS = [augment.roid_view, augment.cotta_view, augment.memo_view]


def drawn(view, images, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return view(images)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("shape", [(2, 3, 9, 14), (1, 1, 16, 7), (2, 5, 8, 8), (1, 3, 2, 1)])
def test_a_view_keeps_the_shape_and_leaves_its_input(view, shape):
    images = randn(*shape)

    seen = drawn(view, images)

    assert seen.shape == shape
    assert seen.isfinite().all()
    assert not torch.equal(seen, images)
    assert torch.equal(images, randn(*shape))


@pytest.mark.parametrize("view", [augment.roid_view, augment.cotta_view])
def test_a_view_is_the_same_before_and_after_normalisation(view):
    pixels = randn(2, 3, 12, 12).sigmoid()

    seen = drawn(view, (pixels - 0.45) / 0.22)

    torch.testing.assert_close(seen, (drawn(view, pixels) - 0.45) / 0.22, atol=1e-4, rtol=0)


@pytest.mark.parametrize("view", [augment.roid_view, augment.cotta_view])
def test_an_image_s_view_depends_on_no_other_image(view):
    images = randn(3, 3, 12, 12)

    torch.testing.assert_close(drawn(view, images[2:]), drawn(view, images)[2:])


def test_memo_s_views_span_the_normalised_range():
    ramp = torch.linspace(-2, 2, 32).expand(1, 3, 32, 32)

    seen = torch.cat([drawn(augment.memo_view, ramp, seed) for seed in range(8)])

    assert -2.001 < seen.min() < -1.5
    assert 1.5 < seen.max() < 2.001


@pytest.mark.parametrize("seed", range(8))
def test_colour_jitter_merges_no_two_greys(seed):
    ramp = torch.linspace(-2, 2, 64).expand(1, 3, 1, 64)

    assert (drawn(augment._jitter, ramp, seed).diff() > 0).all()


@pytest.mark.parametrize("adjust", [F.adjust_brightness, F.adjust_contrast, F.adjust_saturation])
def test_unclipped_is_torchvision_s_result_before_it_clips(adjust):
    pixels = randn(2, 3, 8, 8).sigmoid()

    free = augment._unclipped(adjust, 1.4, pixels)

    assert free.max() > 1
    torch.testing.assert_close(free.clamp(0, 1), adjust(pixels, 1.4))


@pytest.mark.parametrize("view", VIEWS)
def test_a_blank_image_stays_blank(view):
    blank = torch.full((1, 3, 8, 8), -1.5)

    torch.testing.assert_close(drawn(view, blank), blank, atol=1e-3, rtol=0)
