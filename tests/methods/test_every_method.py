"""What holds for all of the built-in methods, and for their combinations."""

import random

import numpy as np
import pytest
import timm
import torch
from torch import nn

import tte_methods
import tte_registry as tte
from tests.support.models import assert_same_state, golden_images, golden_model, mlp, randn, run
from tte_methods.come import COME
from tte_methods.deyo import DeYO

pytestmark = pytest.mark.usefixtures("trusting")

NAMES = list(tte_methods.tte_register_methods())
EAGER = {"cotta", "rotta", "memo", "suta", "foa", "pea"}
# Cheap, and loose enough that a random model has something to learn from.
OPTIONS = {
    "views": 2,
    "steps": 2,
    "population": 6,
    "bank_size": 4,
    "update_interval": 2,
    "reset_interval": 2,
    "plpd_threshold": -1,
    "recovery_threshold": 0,
    # At 2000 the penalty overshoots on this sharp model, and each step magnifies any rounding.
    "fisher_weight": 20,
}


def vit(classes):
    """For grey images that are not square."""
    torch.manual_seed(0)
    model = timm.models.VisionTransformer(
        img_size=(8, 12), patch_size=4, in_chans=1, embed_dim=8, depth=2, num_heads=2
    )
    model.head = nn.Linear(8, classes)
    for weight in (model.head.weight, model.blocks[0].attn.qkv.weight):
        nn.init.normal_(weight, std=2)
    return model.eval()


def images(*leading):
    return randn(*leading, 1, 8, 12)


def adapter_for(name, model, source=None, **settings):
    options = OPTIONS | {"source": images(6) if source is None else source}
    known = tte.method_options(name)
    if name == "norm":  # It needs a BatchNorm layer.
        model = nn.Sequential(nn.BatchNorm2d(1, dtype=model.head.weight.dtype), model)
    return tte.adapt(model, name, **{k: v for k, v in options.items() if k in known} | settings)


def generator_states():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


@pytest.mark.parametrize(("classes", "batch_size"), [(2, 1), (7, 3)])
@pytest.mark.parametrize("name", NAMES)
def test_any_batch_gives_usable_logits_and_touches_nothing_outside(name, classes, batch_size):
    model, batches = vit(classes), images(3, batch_size)
    loader = torch.utils.data.DataLoader(images(6), batch_size=4, shuffle=True)
    before = generator_states()

    adapter = adapter_for(name, model, loader)
    logits = run(adapter, batches)

    assert generator_states() == before
    assert torch.equal(batches, images(3, batch_size))
    assert logits.shape == (3, batch_size, classes)
    assert 0.1 < logits.std(2).mean() / run(model, batches).std(2).mean() < 10
    assert adapter.stats.overflows == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", [*NAMES, "deyo+come", "eata+sar+t3a"])
def test_a_fixed_step_needs_no_host_and_equals_the_compacted_one(name, dtype):
    batches = images(3, 6).to(dtype)
    batches[1, 2] = torch.nan
    masked, compacted = (
        adapter_for(name, vit(7).to(dtype), execution=execution, lr=0.01)
        for execution in ("masked", "compacted")
    )
    if name in EAGER:
        assert masked.capture_refusal(batches[0])
        return

    assert masked.capture_refusal(batches[0]) is None
    torch.testing.assert_close(
        run(masked, batches), run(compacted, batches), atol=1e-5, rtol=1e-5, equal_nan=True
    )
    # On this sharp model, float32 alone moves ROID's two-pass gradient by 1e-4 of its size.
    rounded = ("optimizer.",) if name in ("roid", "cmf") and dtype == torch.float32 else ()
    assert_same_state(masked, compacted, atol=1e-5, without=rounded)


@pytest.fixture
def float64_by_default():
    def switch():
        torch.set_default_dtype(torch.float64)

    yield switch
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("execution", ["compacted", "masked"])
@pytest.mark.parametrize("name", NAMES)
def test_the_default_dtype_changes_no_dtype(name, execution, float64_by_default):
    model, source, batches = vit(7), images(6), images(2, 6)

    def dtypes():
        adapter = adapter_for(name, model, source, execution=execution)
        logits = run(adapter, batches)
        assert logits.isfinite().all()
        return logits.dtype, {entry: t.dtype for entry, t in adapter.state_dict().items()}

    usual = dtypes()
    float64_by_default()

    assert dtypes() == usual


@pytest.mark.parametrize("name", NAMES)
def test_every_mask_rules_a_class_out_alike(name):
    def outcome(mask):
        model = vit(7)
        model.head.bias.data[1] = mask
        adapter = adapter_for(name, model, lr=0.01)
        logits = run(adapter, images(3, 6))
        assert (logits.softmax(2)[..., 1] == 0).all()
        assert (adapter.stats.overflows, adapter.stats.invalid_samples) == (0, 0)
        return logits.softmax(2), adapter.export("adapter").state_dict().get(
            "blocks.0.norm1.weight", 0
        )

    expected = outcome(-torch.inf)

    for mask in (torch.finfo(torch.float32).min, torch.finfo(torch.float16).min, -1e9, -1e4):
        torch.testing.assert_close(outcome(mask), expected)


class PerPixel(nn.Module):
    """Classifies each pixel of an image by itself, or samples that are single pixels."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.head = nn.LayerNorm(3), nn.Linear(3, 5)
        nn.init.normal_(self.head.weight, std=3)

    def forward(self, x):
        return self.head(self.norm(x.movedim(1, -1))).movedim(-1, 1)


@pytest.mark.parametrize("name", ["tent", "eta", "sar", "rpl", "shot", "come"])
def test_the_rows_of_a_dense_output_are_its_pixels(name):
    batches = randn(3, 2, 3, 4, 5)
    dense, flat = (adapter_for(name, PerPixel(), ensemble=False, lr=0.1) for _ in range(2))

    logits = run(dense, batches)

    expected = run(flat, batches.movedim(2, -1).flatten(1, 3))
    torch.testing.assert_close(logits.movedim(2, -1).flatten(1, 3), expected)
    assert dense.stats.selected_samples == flat.stats.selected_samples > 0


@pytest.mark.parametrize("name", ["cotta", "roid", "cmf", "rotta", "memo"])
def test_the_built_in_views_are_refused_where_they_make_no_sense(name):
    with pytest.raises(tte.TTEError, match=rf"{name} augments .* a sample is \[8\].*transform="):
        tte.adapt(mlp(), name)(randn(4, 8))
    with pytest.raises(tte.TTEError, match="the output is dense"):
        tte.adapt(PerPixel(), name)(randn(2, 3, 4, 5))


@pytest.mark.parametrize(("name", "lr"), [("cotta", 0.1), ("rotta", 0.01)])
def test_export_gives_the_teacher_that_predicts(name, lr):
    model, batches = golden_model("bn"), golden_images()
    adapter = adapter_for(name, model, lr=lr, teacher_momentum=0.5, norm_stats="source")
    torch.testing.assert_close(adapter.export().state_dict(), model.state_dict())
    run(adapter, batches[:3])

    expected = adapter.predict(batches[3])

    torch.testing.assert_close(adapter.export()(batches[3]), expected, atol=1e-4, rtol=0)
    assert not torch.allclose(adapter.export("adapter")(batches[3]), expected, atol=1e-2)
    assert adapter.stats.loss > 0


def test_names_and_instances_combine_alike():
    named = tte.adapt(vit(7), "deyo+come", lr=0.1, plpd_threshold=-1)
    mixed = tte.adapt(vit(7), [DeYO(plpd_threshold=-1), "come"], lr=0.1)
    backwards = tte.adapt(vit(7), [COME, "deyo"], lr=0.1, plpd_threshold=-1)
    alone = tte.adapt(vit(7), "deyo", lr=0.1, plpd_threshold=-1)
    for adapter in (named, mixed, backwards, alone):
        run(adapter, images(3, 6))

    weights = [adapter.state_dict()["weights"] for adapter in (named, mixed, backwards, alone)]
    assert [torch.equal(weights[0], other) for other in weights[1:]] == [True, True, False]


def test_an_output_method_refines_a_learning_one_and_leaves_its_learning_alone():
    batches = images(3, 6)
    tent, both = (tte.adapt(vit(7), name, ensemble=False, lr=0.1) for name in ("tent", "tent+lame"))
    for batch in batches:
        expected = tte.adapt(tent.export(), "lame")(batch)
        tent(batch)

        torch.testing.assert_close(both(batch), expected)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("source+tent", "source is the model without any adaptation"),
        ("tent+memo", "memo owns its whole step"),
        ("lame+t3a", "lame and t3a each decide tte_predict"),
        ("roid+cotta", "roid and cotta each decide tte_predict"),
        ("recap+come", "recap and come each decide tte_entropy"),
        ("tent+tent", "tent appears twice"),
        ("rpl+come", "none of its selections, weights or losses reads step.entropy"),
    ],
)
def test_a_senseless_combination_is_refused_with_the_reason(name, reason):
    with pytest.raises(tte.TTEError, match=reason):
        adapter_for(name, vit(7))(images(4))


@pytest.mark.parametrize(
    "name", ["source", "norm", "lame", "t3a", "tda", "neo", "cotta", "rotta", "memo", "foa", "pea"]
)
def test_tte_stays_off_where_it_cannot_join(name):
    assert adapter_for(name, vit(7)).settings["ensemble"] is None
    with pytest.raises(tte.TTEError, match=f"TTE cannot join {name}: it "):
        adapter_for(name, vit(7), ensemble=True)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("eata", {}, "eata needs source=.*use eta"),
        ("recap", {}, "recap needs source="),
        ("foa", {"source": "a/folder"}, "foa needs source=.*not 'a/folder'"),
        ("recap", {"source": images(1)}, "at least 2 finite samples"),
        ("cotta", {"optimizer": "adamw"}, "unknown optimizer 'adamw'; choose from sgd, adam"),
        (
            "cotta",
            {"restore_probability": 70},
            "restore_probability should be less than or equal to 1",
        ),
        ("lame", {"affinity": "cosine"}, "unknown affinity"),
        ("rpl", {"q": 0}, "q should be greater than 0"),
        ("rdumb", {"reset_interval": 0}, "reset_interval should be greater than or equal to 1"),
        ("t3a", {"supports": 2.5}, "supports should be a valid integer, not 2.5"),
        ("roid", {"consistency": "no"}, "consistency should be a valid boolean, not 'no'"),
        ("deyo", {"transform": "patch"}, "transform should be callable"),
        ("sar", {"entropy_margin": float("nan")}, "entropy_margin should be .*, not nan"),
    ],
)
def test_a_bad_option_is_named(name, options, message):
    with pytest.raises(tte.TTEError, match=message):
        tte.adapt(vit(7), name, **options)(images(4))


def test_a_margin_in_nats_draws_a_warning(caplog):
    tte.adapt(mlp(), "eta", entropy_margin=2.76)

    assert "entropy_margin is a fraction of ln K" in caplog.text


@pytest.mark.parametrize("name", ["t3a", "tda", "neo", "pea", "foa"])
def test_a_wild_sample_leaves_no_more_in_a_methods_buffers_than_a_missing_one(name):
    adapters, batches = [adapter_for(name, vit(7)) for _ in range(2)], images(2, 6)
    for adapter, factor in zip(adapters, (1e4, torch.nan), strict=True):
        adapter(batches[0])
        adapter(torch.cat([batches[1], factor * batches[0, :1]]))
    assert_same_state(*adapters, atol=1e-4, without=("stats.", "screen."))
