import pkgutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torchvision

from tests.data.trees import write_corrupted, write_folder
from tte_registry import TTEError
from tte_registry.data.classes import Classes, is_imagenet_subset
from tte_registry.data.datasets import Dataset
from tte_registry.data.domains import UNLABELLED, FolderDomain
from tte_registry.data.files import list_files


def labels_by_folder(root, classes):
    return dict(
        zip((domain := FolderDomain(root)).class_names, domain.labels(classes), strict=True)
    )


def test_wordnet_ids_map_by_id_and_not_by_position(tmp_path):
    write_folder(tmp_path, ["n15075141", "n01443537"], count=1)
    assert labels_by_folder(tmp_path, Classes(1000)) == {"n01443537": 1, "n15075141": 999}


def test_a_number_is_the_label(tmp_path):
    write_folder(tmp_path, ["2", "10", "100"], count=1)
    assert labels_by_folder(tmp_path, Classes(1000)) == {"2": 2, "10": 10, "100": 100}


@pytest.mark.parametrize(
    "content",
    [
        "zèbre\nsea lion\n10\n",
        "\ufeffzèbre\r\nsea lion \r\n10\r\n\r\n",
        unicodedata.normalize("NFD", "zèbre\rsea lion\r10"),
    ],
)
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_class_lists_from_any_system(tmp_path, content, form):
    zebra = unicodedata.normalize(form, "zèbre")
    write_folder(tmp_path / "data", [zebra, "sea lion", "10"], count=1)
    (tmp_path / "classes.txt").write_bytes(content.encode())
    classes = Classes.from_file(tmp_path / "classes.txt", 3)
    assert labels_by_folder(tmp_path / "data", classes) == {zebra: 0, "sea lion": 1, "10": 2}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"name\na\nb\nc\n", "lists 4 classes but the model has 3"),
        ("a\nb\nc".encode("utf-16"), "save it again as UTF-8"),
        (b"a\na\nb", "ambiguous"),
        (b"x\ny\nz", "'a' is none of the model's 3 classes"),
    ],
)
def test_a_bad_class_list_is_named(tmp_path, content, message):
    (tmp_path / "classes.txt").write_bytes(content)
    with pytest.raises(TTEError, match=message):
        Classes.from_file(tmp_path / "classes.txt", 3).label("a")


def test_sorting_numbers_is_refused_where_training_may_have_done_it_either_way():
    names = [str(number) for number in range(1, 13)]
    assert Classes.in_sorted_order(names, 12, in_table=False).label("10") == 1
    assert Classes.in_sorted_order(names[:9], 9, in_table=True).label("9") == 8
    with pytest.raises(TTEError, match="one way as numbers and another as text"):
        Classes.in_sorted_order(names, 12, in_table=True)
    with pytest.raises(TTEError, match=r"3 classes \('Dog', 'cat', 'dog'\) but the model has 2"):
        Classes.in_sorted_order(["cat", "dog", "Dog"], 2, in_table=True)


def test_in_a_list_of_numbers_a_folder_is_a_name_and_no_index():
    classes = Classes(3, ["1", "2", "3"])
    assert [classes.label(folder) for folder in ("1", "01", "003")] == [0, 0, 2]
    with pytest.raises(TTEError, match="'0' is not among the numbers"):
        classes.label("0")


@pytest.mark.parametrize("subset", ["r", "a"])
def test_imagenet_r_and_a_are_known_by_their_classes(subset):
    wnids = pkgutil.get_data("timm.data", f"_info/imagenet_{subset}_synsets.txt").decode().split()
    assert is_imagenet_subset(Path("renamed"), wnids)
    assert not is_imagenet_subset(Path("renamed"), wnids[1:])


def test_listing_leaves_out_what_is_hidden_or_no_image(tmp_path):
    wanted = ["0/a b.JPG", "0/nested/é.Png", "1/x.webp", "loose.jpeg"]
    unwanted = [".DS_Store", "0/._a.jpg", "0/Thumbs.db", ".cache/a.jpg", "__MACOSX/0/._a.jpg"]
    for name in wanted + unwanted:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "empty").mkdir()
    (tmp_path / "1/loop").symlink_to(tmp_path)
    domain = FolderDomain(tmp_path)
    assert [domain.file(i) for i in range(len(domain))] == wanted
    assert domain.labels(Classes(3)).tolist() == [0, 0, 1, UNLABELLED]


def test_linked_images_are_listed_once(tmp_path):
    data, store = (
        write_folder(tmp_path / "data", "0", count=1),
        write_folder(tmp_path / "store", count=1),
    )
    (data / "1").symlink_to(store / "1")
    (data / "0/a.png").symlink_to(store / "0/000.png")
    (data / "0/again.png").symlink_to(data / "0/000.png")
    (store / "1/back").symlink_to(data)
    for name in ("more", "same"):
        (data / "0" / name).symlink_to(store / "2")
    files = list_files(data, (".png",))
    assert files == ["0/000.png", "0/a.png", "0/more/000.png", "1/000.png"]


@pytest.mark.parametrize(
    ("links", "message"),
    [
        ({"3": "gone"}, "3 is a link that leads nowhere"),
        ({"3": "3"}, "3 is a link that leads nowhere"),
        ({"3": "1"}, "1 and .*3 are linked"),
        ({"0/other": "../1", "1/other": "../0"}, "are linked"),
        ({"1/x.png": "../0/000.png"}, r"000\.png and .*x\.png are linked"),
    ],
)
def test_a_link_that_would_lose_or_repeat_images_is_an_error(tmp_path, links, message):
    write_folder(tmp_path, count=1)
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    with pytest.raises(TTEError, match=message):
        FolderDomain(tmp_path)


def test_imagenet_c_layout(tmp_path):
    dataset = Dataset(write_corrupted(tmp_path, ["fog", "snow", "spatter"], (3, 5), count=1))
    assert dataset.layout == "imagenet-c"
    assert dataset.select(()) == ["snow", "fog"]
    assert dataset.select(["spatter", "fog"]) == ["spatter", "fog"]
    assert dataset.domain("fog", 3).file(2) == "fog/3/2/000.png"
    with pytest.raises(TTEError, match=r"no severity 1; it has \[3, 5\]"):
        dataset.domain("fog", 1)
    with pytest.raises(TTEError, match="has no frost; it has: fog, snow, spatter"):
        dataset.select(["frost"])


@pytest.mark.parametrize("name", ["fog", "speckle_noise", "rain", "7"])
@pytest.mark.parametrize("severities", [(5,), (1, 2, 3, 4, 5)])
def test_severities_are_recognised_under_any_name(tmp_path, name, severities):
    write_corrupted(tmp_path, [name], severities, count=1)
    (tmp_path / name / "results").mkdir()
    for root, file in [(tmp_path, f"{name}/5/2/000.png"), (tmp_path / name, "5/2/000.png")]:
        dataset = Dataset(root)
        assert (dataset.layout, dataset.select(())) == ("imagenet-c", [name])
        assert dataset.domain(name, 5).file(2) == file
        assert dataset.domain(name, 5).labels(Classes(10)).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "files",
    [
        "1/a 2/a 3/a",
        "1/images/a 2/images/a",
        "1/day/a 1/night/b 2/day/c 2/night/d",
        "0/1/a 0/2/a 1/1/a 1/2/a",
    ],
)
def test_numbered_classes_are_no_severities(tmp_path, files):
    for file in files.split():
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{file}.png").touch()
    labels = Dataset(tmp_path).domain(tmp_path.name, 5).labels(Classes(10))
    assert labels.tolist() == [int(file[0]) for file in files.split()]


def test_severities_with_different_images_are_not_scored_as_classes(tmp_path):
    for severity in (1, 2):
        write_folder(tmp_path / str(severity), count=severity)
    with pytest.raises(TTEError, match="as severities do"):
        Dataset(tmp_path).domain(tmp_path.name, 5).labels(Classes(10))


def test_imagenets_classes_go_by_id_and_by_word_whichever_the_model_has():
    words = torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"]
    for classes in (Classes(1000), Classes(1000, words)):
        names = ("n01443537", "Goldfish", "great_white_shark")
        assert [classes.label(name) for name in names] == [1, 1, 2]
    assert "n01443537" not in Classes(1000, words[::-1])


def test_cifar_c_layout(tmp_path):
    np.save(tmp_path / "labels.npy", np.tile(np.array([7, 0, 3], dtype=np.uint8), 5))
    rows = np.arange(15, dtype=np.uint8).reshape(15, 1, 1, 1)
    np.save(tmp_path / "fog.npy", np.broadcast_to(rows, (15, 32, 32, 3)))
    domain = Dataset(tmp_path).domain("fog", 4)
    assert domain.labels(Classes(10)).tolist() == [7, 0, 3]
    assert [domain.open(i).getpixel((0, 0))[0] for i in range(3)] == [9, 10, 11]
    with pytest.raises(TTEError, match="labels from 0 to 7, but the model has 5"):
        domain.labels(Classes(5))


@pytest.mark.parametrize("array", [np.zeros((5, 3, 32, 32), np.uint8), np.array([{}] * 5)])
def test_a_foreign_array_is_refused_and_never_unpickled(tmp_path, array):
    np.save(tmp_path / "labels.npy", np.zeros(5))
    np.save(tmp_path / "fog.npy", array)
    with pytest.raises(TTEError, match=r"fog\.npy"):
        Dataset(tmp_path).domain("fog", 5)
