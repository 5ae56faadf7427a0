import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import create_transform
from torchvision import transforms

from tte_registry.data.images import Preprocessing, UnreadableImage, open_rgb

GREYS = np.arange(24 * 10, dtype=np.uint8).reshape(10, 24)
GREY = Image.fromarray(GREYS)
COLOUR = Image.fromarray(np.stack([GREYS, GREYS[::-1], 255 - GREYS], axis=2))
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 411, 3), dtype=np.uint8))


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("a.png", COLOUR, COLOUR),
        ("a.webp", COLOUR, COLOUR),
        ("a.bmp", COLOUR, COLOUR),
        ("opaque.png", COLOUR.convert("RGBA"), COLOUR),
        ("palette.png", COLOUR.quantize(), COLOUR),
        ("palette.gif", COLOUR.quantize(), COLOUR),
        ("cmyk.tif", COLOUR.convert("CMYK"), COLOUR),
        ("grey.png", GREY, GREY),
        ("grey-alpha.png", GREY.convert("LA"), GREY),
        ("16-bit.png", Image.fromarray(GREYS.astype(np.uint16) * 257), GREY),
        ("16-bit.tif", Image.fromarray((GREYS.astype(np.uint16) * 257).astype(">u2")), GREY),
        ("clear.png", Image.new("RGBA", (4, 4), (9, 9, 9, 0)), Image.new("L", (4, 4), 255)),
    ],
)
def test_every_encoding_gives_the_same_pixels(tmp_path, name, image, expected):
    image.save(tmp_path / name, lossless=True)
    assert np.array_equal(open_rgb(tmp_path / name), expected.convert("RGB"))


def test_cmyk_jpeg_is_not_inverted(tmp_path):
    Image.new("RGB", (16, 16), (200, 60, 30)).convert("CMYK").save(tmp_path / "a.jpg")
    assert open_rgb(tmp_path / "a.jpg").getpixel((8, 8)) == pytest.approx((200, 60, 30), abs=2)


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tif"])
def test_exif_rotation_is_applied(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    COLOUR.rotate(90, expand=True).save(tmp_path / name, exif=exif, lossless=True)
    assert np.array_equal(open_rgb(tmp_path / name), COLOUR)


def test_the_content_decides_the_format(tmp_path):
    COLOUR.save(tmp_path / "a.JPEG", "PNG")
    assert np.array_equal(open_rgb(tmp_path / "a.JPEG"), COLOUR)


@pytest.mark.parametrize("keep", [0, 3, 2000])
def test_a_truncated_file_is_unreadable(tmp_path, keep):
    PHOTO.save(path := tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(UnreadableImage, match=r"not an image|runcated"):
        open_rgb(path)


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ((9_000, 9_000), "limit of 80,000,000 pixels"),
        ((11_000, 11_000), "limit of 80,000,000 pixels"),
        ((60_000, 60_000), "limit of 80,000,000 pixels"),
        ((1, 50_000), "times as long"),
    ],
)
def test_a_huge_image_is_refused_from_its_header_alone(tmp_path, size, message):
    COLOUR.save(path := tmp_path / "a.png")
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", *size)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(UnreadableImage, match=message):
        open_rgb(path)


def prepared(preprocessing, image):
    return preprocessing.normalise(torch.tensor(preprocessing.crop(image))[None])[0]


def test_a_models_preprocessing_is_timms():
    config = {"interpolation": "bicubic", "crop_pct": 0.9, "mean": (0.5,) * 3, "std": (0.5,) * 3}
    expected = create_transform(224, **config)(PHOTO)
    torch.testing.assert_close(prepared(Preprocessing(**config), PHOTO), expected)


def test_the_default_is_the_papers():
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    expected = transforms.Compose([*steps, normalise])(PHOTO)
    torch.testing.assert_close(prepared(Preprocessing(), PHOTO), expected)


def test_a_cropped_image_is_used_as_it_is():
    cropped = PHOTO.crop((0, 0, 224, 224))
    assert np.array_equal(Preprocessing().crop(cropped).transpose(1, 2, 0), cropped)
