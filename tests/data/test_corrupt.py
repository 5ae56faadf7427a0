import importlib.metadata

import numpy as np
import pytest
from PIL import Image

from tests.data.trees import SIZE, write_folder
from tte_registry import TTEError
from tte_registry.data.corrupt import corrupt_folder
from tte_registry.data.datasets import Dataset
from tte_registry.data.protocols import CORRUPTIONS

NOISES = ["gaussian_noise", "impulse_noise"]


@pytest.fixture
def source(tmp_path):
    return write_folder(tmp_path / "clean", ["n01440764", "n01443537"], count=1)


def contents(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*.JPEG")}


def test_all_corruptions_at_all_severities_and_an_exact_resume(source, tmp_path):
    out = tmp_path / "c"
    assert corrupt_folder(source, out, size=SIZE) == (2, {})
    dataset, whole = Dataset(out), contents(out)
    assert dataset.select(()) == list(CORRUPTIONS)
    assert dataset.generated["seed"] == 0
    assert Dataset(out / "fog" / "5").generated == dataset.generated
    assert len(whole) == 2 * 15 * 5
    assert len({content for name, content in whole.items() if "/1/" in name}) == 2 * 15
    assert len({content for name, content in whole.items() if "shot" in name}) == 2 * 5

    for path in out.glob("*/*/n01443537/*"):
        path.unlink()
    (kept := out / "fog/1/n01440764/000.png.JPEG").write_bytes(b"kept")
    corrupt_folder(source, out, size=SIZE)
    assert contents(out) == whole | {str(kept.relative_to(out)): b"kept"}


def test_bytes_follow_the_seed_and_not_the_workers(source, tmp_path):
    trees = []
    for seed, workers in [(0, 1), (0, 2), (1, 1)]:
        out = tmp_path / f"{seed}-{workers}"
        corrupt_folder(source, out, NOISES, [3], size=SIZE, seed=seed, workers=workers)
        trees.append(contents(out))
    assert trees[0] == trees[1]
    assert set(trees[0].values()).isdisjoint(trees[2].values())


def test_images_are_cropped_and_a_bad_one_is_named(source, tmp_path):
    Image.new("L", (90, 50), 100).save(source / "wide.bmp")
    (source / "bad.jpg").write_text("not an image")
    outcome = corrupt_folder(source, tmp_path / "c", ["brightness"], [1], size=40)
    assert (outcome.images, list(outcome.skipped)) == (3, ["bad.jpg"])
    written = np.array(Image.open(tmp_path / "c/brightness/1/wide.bmp.JPEG"))
    assert written.shape == (40, 40, 3)
    assert written.mean() == pytest.approx(100 + 0.1 * 255, abs=1.5)


def test_it_never_writes_among_other_files(source, tmp_path):
    corrupt_folder(source, tmp_path / "c", NOISES, [1], size=SIZE)
    with pytest.raises(TTEError, match="was begun with seed 0"):
        corrupt_folder(source, tmp_path / "c", size=SIZE, seed=1)
    with pytest.raises(TTEError, match="not generated"):
        corrupt_folder(source, write_folder(tmp_path / "real"))
    with pytest.raises(TTEError, match="lies inside"):
        corrupt_folder(source, source / "c")


def test_a_missing_package_names_the_extra(source, tmp_path, monkeypatch):
    def absent(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", absent)
    with pytest.raises(TTEError, match="'corrupt' extra"):
        corrupt_folder(source, tmp_path / "c")
