from itertools import groupby

import numpy as np
import pytest
import torch

from tests.data.trees import SIZE, write_corrupted, write_folder
from tte_registry import TTEError
from tte_registry.data import orders
from tte_registry.data.classes import Classes
from tte_registry.data.datasets import Dataset
from tte_registry.data.digits import DIGIT_STREAMS
from tte_registry.data.images import Preprocessing
from tte_registry.data.loader import Loader
from tte_registry.data.protocols import PROTOCOLS, SEVERITIES
from tte_registry.data.streams import Stream, plan_segments

IMAGENET_LABELS = np.arange(1000).repeat(50)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    corruptions = ["shot_noise", "defocus_blur", "snow"]
    return Dataset(write_corrupted(tmp_path_factory.mktemp("c"), corruptions, SEVERITIES))


def stream(dataset, name, corruptions=(), **options):
    protocol = PROTOCOLS[name]
    return Stream(plan_segments(dataset, protocol, corruptions), protocol, Classes(3), **options)


def files(stream):
    return [
        segment.domains[domain].file(row)
        for position, segment in enumerate(stream.segments)
        for domain, row, _ in zip(*stream.samples(position), strict=True)
    ]


@pytest.mark.parametrize(
    ("seed", "first", "total"),
    [
        (2022, [24635, 24638, 24636], 2499900518),
        (2023, [10090, 10089, 10056], 2500281668),
        (2024, [13296, 13297, 13284], 2500507468),
    ],
)
def test_label_shifts_are_the_published_sequences(seed, first, total):
    block_size = orders.default_block_size(IMAGENET_LABELS)
    order = orders.label_shift(IMAGENET_LABELS, seed, 500_000, block_size)
    assert (len(order), order[:3].tolist(), order.sum()) == (100_000, first, total)


def test_label_shifts_on_uneven_unsorted_classes():
    labels = np.random.default_rng(0).permutation([4] * 2 + [9] * 7 + [500] * 3)
    blocks = labels[orders.label_shift(labels, 0, 1e12, 8)].reshape(3, 8)
    assert sorted(blocks.tolist()) == [[4] * 8, [9] * 8, [500] * 8]


@pytest.mark.parametrize(("classes", "size"), [(10, 1000), (1000, 50), (1000, 1)])
def test_dirichlet_visits_every_image_once(classes, size):
    labels = np.arange(classes).repeat(size)
    order = orders.dirichlet(labels, np.random.default_rng(0), 0.1)
    assert np.array_equal(np.sort(order), np.arange(len(labels)))


def test_a_smaller_delta_gives_longer_runs():
    labels = np.arange(10).repeat(1000)
    runs = [
        np.count_nonzero(np.diff(labels[orders.dirichlet(labels, np.random.default_rng(0), delta)]))
        for delta in (0.05, 100)
    ]
    assert runs[0] < 50 < 90 < runs[1] < 100


@pytest.mark.parametrize("name", PROTOCOLS)
def test_a_stream_follows_its_seed_and_labels_follow_their_files(dataset, name):
    first = stream(dataset, name, seed=1)
    assert files(first) == files(stream(dataset, name, seed=1))
    distinct = {tuple(files(stream(dataset, name, seed=seed))) for seed in range(5)}
    assert (len(distinct) == 1) == (name == "sorted")
    labels = [label for at in range(len(first.segments)) for label in first.samples(at).label]
    assert labels == [int(file.split("/")[2]) for file in files(first)]
    assert len(first) == len(labels)


def visits(stream):
    return [domain for domain, _ in groupby(file.rsplit("/", 2)[0] for file in files(stream))]


def test_the_order_of_domains(dataset):
    assert visits(stream(dataset, "continual")) == ["shot_noise/5", "defocus_blur/5", "snow/5"]
    interleaved = ["defocus_blur/5", "snow/5", "shot_noise/5"]
    assert visits(stream(dataset, "continual-label-shift")) == interleaved
    assert visits(stream(dataset, "gradual", ["snow"])) == [f"snow/{s}" for s in "123454321"]


def test_mixed_pools_and_shuffles_all_domains(dataset):
    mixed = stream(dataset, "mixed")
    assert sorted(files(mixed)) == sorted(files(stream(dataset, "iid")))
    assert len(visits(mixed)) > 15


def test_a_corruptions_order_does_not_depend_on_the_others(dataset):
    assert files(stream(dataset, "iid", ["snow"])) == files(stream(dataset, "iid"))[-12:]


def test_a_limit_keeps_the_start_and_cannot_exceed_the_data(dataset):
    assert files(stream(dataset, "mixed", limit=2)) == files(stream(dataset, "mixed"))[:6]
    with pytest.raises(TTEError, match="13 samples of shot_noise, which has 12"):
        len(stream(dataset, "iid", limit=13))


def test_streams_that_a_plain_folder_cannot_give(tmp_path):
    unlabelled = Dataset(write_folder(tmp_path) / "0")
    with pytest.raises(TTEError, match="needs a class for every image"):
        len(stream(unlabelled, "label-shift"))
    with pytest.raises(TTEError, match="needs severities"):
        stream(unlabelled, "gradual")


def test_parallel_decoding_gives_the_same_batches(dataset):
    mixed, state = stream(dataset, "mixed"), torch.get_rng_state()
    loaders = [Loader(Preprocessing((3, SIZE, SIZE)), 5, torch.device("cpu"), n) for n in (0, 2)]
    alone, parallel = (list(loader.labelled_batches(mixed)) for loader in loaders)
    assert [len(labels) for _, labels in alone] == [5] * 7 + [1]
    torch.testing.assert_close(parallel, alone, rtol=0, atol=0)
    assert next(loaders[0].chunks(mixed)).pixels.dtype == torch.uint8
    assert torch.equal(torch.get_rng_state(), state)


def test_digit_streams_come_in_seeded_runs_of_one_class():
    digits = DIGIT_STREAMS[4]
    images, labels = map(torch.cat, zip(*digits.batches(seed=3), strict=True))
    runs = labels.view(-1, digits.run_length)
    assert len(labels) == digits.samples
    assert (runs == runs[:, :1]).all()
    assert sorted(runs[:10, 0].tolist()) == list(range(10))
    assert torch.equal(images[:32], next(digits.batches(seed=3))[0])
