import os
import struct
import zlib
from unittest.mock import Mock

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps
from timm.data import create_transform
from torchvision import transforms

from tte_registry.data.images import Preprocessing, UnreadableImage, open_rgb, send

GREYS = np.arange(24 * 10, dtype=np.uint8).reshape(10, 24)
GREY = Image.fromarray(GREYS)
COLOUR = Image.fromarray(np.stack([GREYS, GREYS[::-1], 255 - GREYS], axis=2))
PALETTE = GREY.copy()
PALETTE.putpalette(COLOUR.tobytes())
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 411, 3), dtype=np.uint8))


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("a.png", COLOUR, COLOUR),
        ("a.webp", COLOUR, COLOUR),
        ("a.bmp", COLOUR, COLOUR),
        ("opaque.png", COLOUR.convert("RGBA"), COLOUR),
        ("palette.png", PALETTE, COLOUR),
        ("palette.gif", PALETTE, COLOUR),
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


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_mistyped_exif_tag_costs_neither_the_image_nor_its_rotation(tmp_path, orientation):
    turn = struct.pack("<HHIHH", 0x0112, 3, 1, orientation, 0)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    for name, tags in {"sound.jpg": [turn], "mistyped.jpg": [turn, resolution_as_text]}.items():
        table = struct.pack("<IH", 8, len(tags)) + b"".join(tags) + bytes(4)
        COLOUR.save(tmp_path / name, exif=b"Exif\0\0II*\0" + table)
    upright = ImageOps.exif_transpose(Image.open(tmp_path / "sound.jpg"))
    assert np.array_equal(open_rgb(tmp_path / "mistyped.jpg"), upright)


@pytest.mark.parametrize(("dtype", "scale"), [("u1", 1), ("u2", 257)])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_white_is_zero_is_not_inverted(tmp_path, dtype, scale, compression):
    stored = (255 - GREYS).astype(dtype) * scale
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="miniswhite", compression=compression)
    assert np.array_equal(open_rgb(tmp_path / "a.tif"), GREY.convert("RGB"))


def test_a_12_bit_tiff_spans_the_whole_range(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.zeros((1, 2), "u2"))
    with tifffile.TiffFile(path, mode="r+b") as file:
        file.pages[0].tags["BitsPerSample"].overwrite(12)
        file.filehandle.seek(file.pages[0].dataoffsets[0])
        file.filehandle.write(bytes.fromhex("800fff"))
    assert np.array(open_rgb(path))[0, :, 0].tolist() == [128, 255]


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "u4", "f4"])
def test_pixels_of_no_known_range_are_a_named_skip(tmp_path, dtype):
    tifffile.imwrite(tmp_path / "a.tif", GREYS.astype(dtype))
    with pytest.raises(UnreadableImage, match="no known range"):
        open_rgb(tmp_path / "a.tif")


def test_a_pipe_is_never_opened(tmp_path):
    os.mkfifo(tmp_path / "a.png")
    with pytest.raises(UnreadableImage, match="not a regular file"):
        open_rgb(tmp_path / "a.png")


@pytest.mark.parametrize(("device", "non_blocking"), [("cuda", True), ("mps", False)])
def test_only_a_copy_to_cuda_does_not_block(device, non_blocking):
    tensor = Mock()
    send(tensor, torch.device(device))
    tensor.to.assert_called_once_with(torch.device(device), non_blocking=non_blocking)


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
