import json
import unicodedata

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.metrics import balanced_accuracy_score

import tte_registry as tte
from tests.data.trees import COLOURS, SIZE, colour_model, write_corrupted, write_folder
from tests.evaluation.runs import evaluate, read_csv, room_for, settings, without_timing
from tte_registry.data.protocols import PROTOCOLS, SEVERITIES
from tte_registry.evaluation.experiment import Experiment
from tte_registry.evaluation.run import run
from tte_registry.evaluation.settings import Resources

pytestmark = pytest.mark.usefixtures("trusting")

IMAGENET_MODEL = "tests.data.trees:imagenet_model"
WNIDS = ["n01443537", "n01484850", "n01530575"]  # classes 1, 2 and 10


@pytest.fixture(scope="module")
def corrupted(tmp_path_factory):
    return write_corrupted(tmp_path_factory.mktemp("c"), ["snow", "fog"], count=24)


def column(out, name, domain=None):
    rows = read_csv(out / "predictions.csv")
    return [row[name] for row in rows if domain in (None, row["domain"])]


def test_a_run_is_the_adapter_called_on_each_batch(corrupted, tmp_path):
    result = evaluate(corrupted, tmp_path, stream="continual", seed=3)
    files = column(tmp_path, "file")
    images = torch.tensor(np.stack([Image.open(corrupted / file) for file in files]))
    adapter = tte.adapt(colour_model(), "tent", lr=0.05, seed=3)
    batches = (images.permute(0, 3, 1, 2) / 127.5 - 1).split(8)
    confidences, predictions = torch.cat([adapter(batch) for batch in batches]).softmax(1).max(1)
    hits = predictions == torch.tensor([int(file.split("/")[2]) for file in files])

    assert list(map(int, column(tmp_path, "prediction"))) == predictions.tolist()
    assert list(map(float, column(tmp_path, "confidence"))) == pytest.approx(confidences, abs=2e-4)
    assert (result["samples"], result["top1"]) == (144, pytest.approx(100 * hits.sum() / 144))
    assert result["domains"]["fog"]["correct"] == hits[72:].sum()
    assert result["events"]["selected_samples"] == adapter.stats.selected_samples
    assert result["timeline"][-1]["momentum"] == pytest.approx(adapter.stats.momentum, rel=1e-3)


@pytest.mark.parametrize(("stream", "resets"), [("iid", True), ("continual", False)])
def test_whether_a_domain_starts_afresh(corrupted, tmp_path, stream, resets):
    evaluate(corrupted, tmp_path / "both", stream=stream)
    evaluate(corrupted, tmp_path / "alone", stream=stream, corruptions=["fog"])
    both, alone = (column(tmp_path / out, "confidence", "fog") for out in ("both", "alone"))
    assert (both == alone) == resets


@pytest.mark.parametrize("stream", PROTOCOLS)
def test_every_stream_runs(tmp_path, stream):
    data = write_corrupted(tmp_path / "c", ["snow"], SEVERITIES, count=1, tint=0)
    result = evaluate(data, tmp_path, stream=stream, batch_size=None, lr=None)
    expected = {"gradual": 27, "label-shift": 6, "continual-label-shift": 6}.get(stream, 3)
    assert (result["samples"], result["top1"]) == (expected, 100)
    assert result["protocol"]["batch_size"] == (1 if stream == "batch-size-1" else 64)
    assert result["adapter"]["episodic"] == (stream == "episodic")


@pytest.mark.parametrize("stream", ["iid", "continual"])
@pytest.mark.parametrize("stop_after", [1, 3, 4, 6])
def test_an_interrupted_run_continues_exactly(corrupted, tmp_path, stream, stop_after):
    chosen = settings(corrupted, stream=stream, clean=corrupted / "fog" / "5", method="sar")
    whole = run(chosen, tmp_path / "whole", Resources("cpu"))
    seen = []

    def watch(tally, total):
        seen.append(tally.total.samples)
        if len(seen) == stop_after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(chosen, tmp_path / "cut", Resources("cpu", checkpoint_seconds=0), watch)
    with next((tmp_path / "cut").glob(".unfinished-*/predictions.csv")).open("a") as file:
        file.write("a row that came after the checkpoint")
    resumed = run(chosen, tmp_path / "cut", Resources("cpu"), watch)

    assert seen == [32, 64, 72, 104, 136, 144]  # Nothing was done twice.
    assert without_timing(resumed) == without_timing(whole)
    assert read_csv(tmp_path / "cut/predictions.csv") == read_csv(
        tmp_path / "whole/predictions.csv"
    )
    assert not list((tmp_path / "cut").glob(".unfinished-*"))


def test_clean_accuracy_is_measured_without_learning(corrupted, tmp_path):
    clean = write_folder(tmp_path / "clean", ["0", "2", "1"])  # Two classes are mislabelled.
    result = evaluate(corrupted, tmp_path / "with", stream="continual", clean=clean)
    evaluate(corrupted, tmp_path / "without", stream="continual")
    assert [d["clean_top1"] for d in result["domains"].values()] == [pytest.approx(100 / 3)] * 2
    assert column(tmp_path / "with", "confidence") == column(tmp_path / "without", "confidence")


def test_a_gradual_stream_reads_the_clean_images_once_for_each_domain(tmp_path, monkeypatch):
    data = write_corrupted(tmp_path / "c", ["snow", "fog"], SEVERITIES, count=1)
    predict, sizes = tte.Adapter.predict, []

    def counting(adapter, inputs):
        sizes.append(len(inputs))
        return predict(adapter, inputs)

    monkeypatch.setattr(tte.Adapter, "predict", counting)
    clean = write_folder(tmp_path / "clean", count=2)
    result = evaluate(data, tmp_path, stream="gradual", clean=clean)
    assert [domain["clean_top1"] for domain in result["domains"].values()] == [100, 100]
    assert sizes.count(6) == 2


def test_clean_accuracy_is_over_the_classes_that_compete(tmp_path):
    data = write_folder(tmp_path / "imagenet-r", WNIDS[:2])
    clean = write_folder(tmp_path / "val", WNIDS)
    result = evaluate(data, tmp_path, model=IMAGENET_MODEL, method="source", clean=clean)
    assert result["domains"]["imagenet-r"]["clean_top1"] == 100


def test_a_clean_folder_that_cannot_be_scored_is_named_at_the_start(corrupted, tmp_path):
    clean = write_folder(tmp_path / "clean")
    with pytest.raises(tte.TTEError, match=r"nothing to score in .*clean.0"):
        Experiment(settings(corrupted, clean=clean / "0"), Resources("cpu"))
    with pytest.raises(tte.TTEError, match=r"13 samples of .*clean, which has 12"):
        Experiment(settings(corrupted, clean=clean, limit=13), Resources("cpu"))


def test_a_messy_folder_gives_the_same_result_as_a_tidy_one(tmp_path):
    tidy = write_folder(tmp_path / "tidy", ["a", "b", "c"], tint=90)
    (tmp_path / "tidy.txt").write_text("a\nb\nc")
    names = {"a": "a é", "b": "b (2)", "c": "c_日本"}
    (tmp_path / "messy.txt").write_text("\r\n".join(names.values()) + "\r\n", "utf-8-sig")
    upright = Image.Exif()
    upright[0x0112] = 8
    for path in tidy.glob("*/*"):
        folder = tmp_path / "messy" / unicodedata.normalize("NFD", names[path.parent.name])
        (folder / ".thumbnails").mkdir(parents=True, exist_ok=True)
        image = Image.open(path)
        image.save(folder / ".thumbnails" / path.name)
        (folder / f"._{path.name}").write_bytes(b"\0\5\26\7")
        match int(path.stem):
            case 0:
                image.convert("RGBA").save(folder / "0 à.PNG")
            case 1:
                image.save(folder / "1.WebP", lossless=True)
            case 2:
                image.convert("CMYK").save(folder / "2.TIFF")
            case 3:
                image.rotate(-90).save(folder / "3.png", exif=upright)

    for name in ("tidy", "messy"):
        evaluate(tmp_path / name, tmp_path / f"{name}-out", classes=tmp_path / f"{name}.txt")
    for name in ("label", "prediction", "confidence"):
        assert column(tmp_path / "messy-out", name) == column(tmp_path / "tidy-out", name)


def test_a_corrupt_image_is_named_skipped_and_counted(tmp_path, caplog):
    data = write_folder(tmp_path / "data")
    (data / "1" / "bad\udcff.jpg").write_bytes(b"\xff\xd8\xff")
    result = run(settings(data), tmp_path, Resources("cpu", checkpoint_seconds=0))
    assert (result["samples"], result["skipped"], result["top1"]) == (12, 1, 100)
    assert list(result["skipped_files"]) == ["1/bad\\udcff.jpg"]
    assert "skipped 1/bad" in caplog.text


def test_nan_logits_are_no_prediction_of_the_first_class(corrupted, tmp_path):
    model = "tests.evaluation.faulty:overflowing_model"
    result = evaluate(corrupted, tmp_path, model=model, method="source")
    assert (result["top1"], result["labelled"]) == (0, 144)
    assert set(column(tmp_path, "prediction") + column(tmp_path, "confidence")) == {""}


def test_unlabelled_images_get_predictions_alone(tmp_path):
    data = write_folder(tmp_path / "data", ["monday", "tuesday"])
    for folder, options in [(data / "tuesday", {}), (data, {"unlabelled": True})]:
        result = evaluate(folder, tmp_path, stream="sorted", **options)
        assert (result["top1"], result["labelled"]) == (None, 0)
        assert set(column(tmp_path, "label")) == {""}
        assert column(tmp_path, "prediction")[-4:] == ["1"] * 4


@pytest.mark.parametrize(
    ("name", "folders", "restrict", "classes"),
    [
        ("sketch", WNIDS, None, 1000),
        ("sketch", WNIDS, True, 3),
        ("imagenet-r", WNIDS, None, 3),
        ("imagenet-a", WNIDS, None, 3),
        ("imagenet-r", WNIDS, False, 1000),
        ("imagenetv2-matched-frequency-format-val", ["1", "2", "10"], True, 3),
    ],
)
def test_which_classes_compete(tmp_path, name, folders, restrict, classes):
    data = write_folder(tmp_path / name, folders)
    result = evaluate(data, tmp_path, model=IMAGENET_MODEL, restrict_classes=restrict, lr=0)
    assert (result["data"]["classes"], result["top1"]) == (classes, 100 if classes == 3 else 0)
    assert set(column(tmp_path, "predicted_class")) == (
        set(WNIDS) if classes == 3 else {"n01440764"}
    )


def test_cifar_c(tmp_path):
    labels = np.tile([2, 0, 1], 5)
    colours = np.array([COLOURS[label] for label in labels], dtype=np.uint8)
    colours[:12] = COLOURS[0]  # Only severity 5 is right.
    np.save(tmp_path / "labels.npy", labels)
    np.save(tmp_path / "fog.npy", np.tile(colours[:, None, None], (1, SIZE, SIZE, 1)))
    top1 = [evaluate(tmp_path, tmp_path / "out", severity=s)["top1"] for s in (4, 5)]
    assert top1 == pytest.approx([100 / 3, 100])


def test_a_result_says_how_it_was_made(corrupted, tmp_path):
    options = {"temperature": 2.0, "dropout": 0.1}
    evaluate(
        corrupted, tmp_path, limit=9, mean=[0.4] * 3, ensemble="paper", ensemble_options=options
    )
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["format"], result["reduced"], result["samples"]) == (2, True, 18)
    assert (result["preprocessing"]["mean"], result["preprocessing"]["std"]) == (
        [0.4] * 3,
        [0.5] * 3,
    )
    assert tte.Ensemble(**result["adapter"]["ensemble"]) == tte.Ensemble.paper(**options)
    assert (result["device"], result["versions"]["timm"]) == ("cpu", timm.__version__)
    assert settings(**result["settings"]).to_json() == result["settings"]


@pytest.mark.parametrize(("limit", "rate"), [(None, 0.001 * 8 / 64), (4, 0.001 * 4 / 64)])
def test_a_result_gives_the_default_rate_that_was_used(corrupted, tmp_path, limit, rate):
    default = evaluate(corrupted, tmp_path, lr=None, limit=limit)
    assert (default["settings"]["lr"], default["lr"]) == (None, rate)
    assert evaluate(corrupted, tmp_path, lr=0.05, limit=limit)["lr"] == 0.05
    assert evaluate(corrupted, tmp_path, method="source", limit=limit)["lr"] is None


def test_numpys_numbers_are_recorded_as_plain_ones(corrupted, tmp_path):
    given = {"seed": np.int64(3), "lr": np.float32(0.5), "options": {"rho": np.float32(0.25)}}
    recorded = json.loads(json.dumps(settings(corrupted, **given).to_json()))
    assert [recorded[name] for name in given] == [3, 0.5, {"rho": 0.25}]


def test_calibration_error_and_balanced_accuracy(tmp_path):
    data = write_corrupted(tmp_path / "c", ["snow", "fog"], count=24)
    for path in data.glob("*/5/0/0[01]*"):
        path.unlink()
    result = evaluate(data, tmp_path)
    for domain, found in [(None, result), *result["domains"].items()]:
        labels, predictions, confidences = (
            np.array(column(tmp_path, name, domain), float)
            for name in ("label", "prediction", "confidence")
        )
        bins = np.digitize(confidences, np.linspace(0, 1, 16), right=True)
        gaps = [
            rows.mean() * abs(confidences[rows].mean() - (labels == predictions)[rows].mean())
            for rows in (bins == place for place in set(bins))
        ]
        balanced = 100 * balanced_accuracy_score(labels, predictions)
        assert found["calibration_error"] == pytest.approx(100 * sum(gaps))
        assert found["balanced_accuracy"] == pytest.approx(balanced)
        assert found["top1"] != pytest.approx(balanced)


def test_a_result_says_how_far_learning_moved_the_answers(corrupted, tmp_path):
    chosen = {"stream": "continual", "corruptions": ["fog"], "ensemble": False}
    result = evaluate(corrupted, tmp_path, **chosen)
    images = np.stack([Image.open(corrupted / file) for file in column(tmp_path, "file")])
    inputs = torch.tensor(images).permute(0, 3, 1, 2) / 127.5 - 1
    adapter = tte.adapt(colour_model(), "tent", lr=0.05, ensemble=False)
    for batch in inputs.split(8):
        adapter(batch)
    last = torch.cat([adapter(batch) for batch in inputs[:16].split(8)])
    shifts = last.softmax(1) - colour_model()(inputs[:16]).softmax(1)
    assert result["moved"] == pytest.approx(shifts.abs().sum(1).mean().item() / 2, rel=1e-3)
    assert evaluate(corrupted, tmp_path, lr=0, **chosen)["moved"] == 0
    assert evaluate(corrupted, tmp_path, method="source", limit=8)["moved"] is None
    assert evaluate(corrupted, tmp_path, **chosen | {"stream": "episodic"}, limit=8)["moved"] > 0


@pytest.mark.parametrize(("room", "file"), [(300, "predictions.csv"), (2000, "result.json")])
def test_on_a_full_disk_a_rerun_leaves_the_earlier_result(corrupted, tmp_path, room, file):
    evaluate(corrupted, tmp_path, limit=8)
    before = {path: path.read_bytes() for path in tmp_path.glob("[!.]*")}
    with room_for(room), pytest.raises(OSError, match=f"File too large.*/{file}"):
        evaluate(corrupted, tmp_path, limit=9)
    assert {path: path.read_bytes() for path in tmp_path.glob("[!.]*")} == before
    assert evaluate(corrupted, tmp_path, limit=9)["samples"] == len(column(tmp_path, "file")) == 18


def test_source_images_reach_only_the_methods_that_take_them(corrupted, tmp_path):
    source = write_folder(tmp_path / "source")
    with pytest.raises(tte.TTEError, match="source"):
        evaluate(corrupted, tmp_path, method="eata", limit=8)
    for method in ("eata", "tent"):
        assert evaluate(corrupted, tmp_path, method=method, limit=8, source=source)["samples"] == 16


def test_an_unreadable_source_image_is_named_too(corrupted, tmp_path, caplog):
    source = write_folder(tmp_path / "source")
    (source / "0/bad.png").touch()
    result = evaluate(corrupted, tmp_path, method="eata", limit=8, source=source)
    assert (list(result["skipped_files"]), result["skipped"]) == ([f"{source}/0/bad.png"], 0)
    assert caplog.text.count("0/bad.png:") == 1


def test_ensemble_options_reach_only_the_methods_that_take_tte(corrupted, tmp_path):
    shared = {"limit": 8, "ensemble_options": {"ramp_samples": 100}}
    source, tent = (evaluate(corrupted, tmp_path, method=m, **shared) for m in ("source", "tent"))
    assert source["adapter"]["ensemble"] is None
    assert tent["adapter"]["ensemble"]["ramp_samples"] == 100
    with pytest.raises(tte.TTEError, match="TTE cannot join source"):
        evaluate(corrupted, tmp_path, method="source", ensemble="on", **shared)
