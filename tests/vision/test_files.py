"""Images read as a person sees them, and bad ones are refused before they are decoded."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from saguaro import SaguaroError
from saguaro.checkpoints.towers import GgufTower
from saguaro.vision.files import ImageFile
from tests.vision.models import file_of, picture

RED, WHITE = (200, 30, 30), (255, 255, 255)


def claiming(width, height):
    """A PNG whose header has that size."""
    data = file_of(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def solid(mode="RGB", colour=RED):
    return Image.new(mode, (16, 8), colour)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (file_of(solid(), "WEBP", lossless=True), RED),
        (file_of(solid(), "GIF", save_all=True, append_images=[solid(colour=WHITE)]), RED),
        (file_of(solid().convert("CMYK"), "JPEG"), RED),
        (file_of(solid("RGBA", (0, 0, 0, 0))), WHITE),
        (file_of(solid("LA", (0, 128))), (127,) * 3),
        (file_of(solid("P", 0), "GIF", transparency=0), WHITE),
        (file_of(solid("I;16", 0x4040)), (64,) * 3),
    ],
    ids=["webp", "animation", "cmyk", "clear", "half clear", "clear gif", "16 bits"],
)
def test_colours(data, colour):
    np.testing.assert_allclose(ImageFile(data).pixels(), np.broadcast_to(colour, (8, 16, 3)), atol=2)


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    found = ImageFile(file_of(picture(0).rotate(90, expand=True), "WEBP", lossless=True, exif=exif)).pixels()
    np.testing.assert_array_equal(found, picture(0))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (file_of(picture(0))[:900], "cut off"),
        (file_of(picture(0), "JPEG")[:900], "cut off"),
        (file_of(picture(0), "WEBP")[:200], "cut off"),
        (claiming(30_000, 30_000), "30000 by 30000 pixels"),
        (b"Dear diary", "no PNG, JPEG, WebP or GIF"),
        (file_of(picture(0), "TIFF"), "no PNG"),
    ],
    ids=["png", "jpeg", "webp", "huge", "text", "tiff"],
)
def test_a_bad_file_is_refused_before_the_model_is_opened(data, words, saguaro, tmp_path):
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(SaguaroError, match=words):
        ImageFile(data).pixels()
    status, _, errors = saguaro("generate", "./absent", "Hi", "--image", tmp_path / "a.png")
    assert status == 1 and "a.png" in errors and words in errors


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        (["mmproj-model-f32.gguf", "mmproj-model-f16.gguf", "gem-4b-Q8_0.gguf"], "mmproj-model-f16.gguf"),
        (["mmproj-model-f16.gguf", "med-4b-Q8_0.gguf"], None),
        (["mmproj-gem-4b-Q8_0.gguf", "mmproj-med-4b-F16.gguf", "med-4b-Q8_0.gguf"], "mmproj-gem-4b-Q8_0.gguf"),
    ],
)
def test_a_projector_is_taken_only_if_it_is_plainly_the_models(others, expected, tmp_path):
    for name in ("gem-4b-Q4_K_M.gguf", *others):
        (tmp_path / name).touch()
    assert GgufTower(tmp_path / "gem-4b-Q4_K_M.gguf").find() == (expected and tmp_path / expected)
