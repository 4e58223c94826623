import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps

from jaxserve.errors import RequestError
from jaxserve.media.pictures import clean_images
from tests.media.files import picture, saved

CLEAN = picture()
LEVELS = np.asarray(CLEAN)[..., 0]


def see_through(mode):
    """Its white quarter is transparent black."""
    is_shown = LEVELS < 255
    return Image.fromarray(np.dstack([LEVELS * is_shown, is_shown * np.uint8(255)])).convert(mode)


def tagged(orientation):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    return exif


FILES = {
    "jpeg": saved(CLEAN, "JPEG", quality=100, progressive=True),
    "rotated": saved(CLEAN.rotate(90, expand=True), "JPEG", quality=100, exif=tagged(6)),
    "bad tags": saved(CLEAN, "JPEG", quality=100, exif=b"Exif\0\0nonsense"),
    "cmyk": saved(CLEAN.convert("CMYK"), "JPEG", quality=100),
    "grey": saved(CLEAN.convert("L")),
    "16 bits": saved(Image.fromarray(LEVELS.astype(np.uint16) * 257)),
    "palette": saved(CLEAN.quantize(4)),
    "alpha": saved(see_through("RGBA")),
    "grey alpha": saved(see_through("LA")),
    "palette alpha": saved(see_through("RGBA").quantize(4)),
    "colour key": saved(CLEAN.point(lambda v: 7 if v == 255 else v), transparency=(7, 7, 7)),
    "webp": saved(see_through("RGBA"), "WEBP", lossless=True),
    "animation": saved(CLEAN, "GIF", save_all=True, append_images=[picture(50)]),
    "bmp": saved(CLEAN, "BMP"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_picture_gives_what_a_clean_one_does(name):
    for given in (FILES[name], Image.open(io.BytesIO(FILES[name]))):
        [once] = clean_images([given], "f")
        assert (once.mode, once.size) == ("RGB", CLEAN.size)
        np.testing.assert_allclose(np.asarray(once, int), np.asarray(CLEAN, int), atol=2)
        assert clean_images([once], "f")[0] is once


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_undone_as_pillow_does_it(orientation):
    data = saved(CLEAN, exif=tagged(orientation))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    np.testing.assert_array_equal(clean_images([data], "f")[0], expected)


def claiming(width, height):
    """A PNG whose header gives that size."""
    data = saved(CLEAN)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([(8, 8), (8193, 8192)], "image 2 is 8193 by 8192"),
        ([(10**6, 10**6)], "over 67108864 pixels"),
        ([(8192, 8192)] * 3, "pixels together"),
    ],
)
def test_too_many_pixels_are_refused_before_any_is_decoded(monkeypatch, sizes, message):
    files, loads = [claiming(*size) for size in sizes], []
    monkeypatch.setattr(ImageFile.ImageFile, "load", loads.append)
    with pytest.raises(RequestError, match=message):
        clean_images(files, "f")
    assert not loads


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (b"", "not a JPEG"),
        (saved(CLEAN, "TIFF"), "not a JPEG"),
        (saved(CLEAN)[:70], "cut short"),
        (FILES["jpeg"][:-60], "cut short"),
        (Image.new("RGB", (0, 4)), "is 0 by 4"),
        (CLEAN.convert("F"), "convert it to RGB"),
        (LEVELS, "must be a PIL image"),
    ],
    ids=range(7),
)
def test_a_bad_image_is_refused_with_its_place(given, message):
    with pytest.raises(RequestError, match=f"image 2 .*{message}"):
        clean_images([CLEAN, given], "f")
