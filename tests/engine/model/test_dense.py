"""Dense outputs: a pixel is a row."""

import pytest
import torch
import torchvision
from torch import nn

import tte_registry as tte
from tests.support.models import assert_same_state, mlp, randn, run

pytestmark = pytest.mark.usefixtures("trusting")


def as_rows(images):
    return images.movedim(1, -1).flatten(0, -2)


class PerPixel(nn.Module):
    """Applies a classifier of vectors to each pixel."""

    def __init__(self, classifier):
        super().__init__()
        self.classifier = classifier

    def forward(self, images):
        return self.classifier(images.movedim(1, -1)).movedim(-1, 1).contiguous()


@pytest.mark.parametrize("execution", ["compacted", "masked"])
@pytest.mark.parametrize("ensemble", [False, tte.Ensemble.paper(dropout=0.0, ramp_samples=0)])
@pytest.mark.parametrize("method", ["tent", "eta", "sar"])
def test_pixels_are_selected_and_weighted_as_samples_are(method, ensemble, execution):
    settings = {"ensemble": ensemble, "lr": 0.05, "execution": execution}
    dense, flat = (tte.adapt(model, method, **settings) for model in (PerPixel(mlp()), mlp()))
    for images in randn(4, 2, 8, 5, 3):
        torch.testing.assert_close(as_rows(dense(images)), flat(as_rows(images)), atol=1e-4, rtol=0)
    assert dense.stats.selected_samples == flat.stats.selected_samples > 0
    assert_same_state(dense, flat, atol=1e-5, without=("stats", "header", "signature"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off")
def test_the_kernels_serve_dense_outputs():
    pytest.importorskip("triton")
    fused, plain = (
        tte.adapt(PerPixel(mlp()), "sar", lr=0.05, backend=b) for b in ("triton", "torch")
    )
    batches = randn(3, 2, 8, 5, 3)
    torch.testing.assert_close(run(fused, batches), run(plain, batches), atol=1e-5, rtol=1e-5)
    assert_same_state(fused, plain, atol=1e-5)


def test_a_segmentation_model_with_a_broken_image():
    torch.manual_seed(0)
    model = torchvision.models.segmentation.lraspp_mobilenet_v3_large(
        weights_backbone=None, num_classes=4
    )
    adapter, images = tte.adapt(model, "tent", lr=0.1), randn(3, 3, 32, 48)
    images[1, 0, 0, 0] = torch.inf

    logits = adapter(images)

    assert logits.shape == (3, 4, 32, 48)
    assert logits.isnan().flatten(1).float().mean(1).tolist() == [0, 1, 0]
    assert (adapter.stats.invalid_samples, adapter.stats.selected_samples) == (1, 2 * 32 * 48)
    assert adapter.capture_refusal(images) is None


def test_a_method_that_needs_features_says_so():
    with pytest.raises(tte.TTEError, match=r"lame needs one feature vector a sample; a dense"):
        tte.adapt(PerPixel(mlp()), "lame")(randn(2, 8, 5, 3))
