import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_sample_image

import jaxpar
from experiments.shared.images import random_box, read_image
from experiments.shared.pixels import read_crop, read_pixels, resize


@pytest.fixture(scope="module")
def photo():
    return Image.fromarray(load_sample_image("china.jpg"))


@pytest.mark.parametrize(
    ("mode", "kind", "orientation"),
    [
        ("RGB", "JPEG", 1),
        ("L", "JPEG", 1),
        ("CMYK", "JPEG", 1),
        ("RGB", "JPEG", 6),
        ("P", "PNG", 1),
        ("RGBA", "PNG", 3),
    ],
)
def test_the_fast_path_shows_the_same_picture(tmp_path, photo, mode, kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    photo.resize((60, 40)).convert(mode).save(tmp_path / "é 猫.JPEG", kind, exif=exif)
    file = tmp_path / "é 猫.JPEG"

    expected = np.asarray(read_image(file), int)

    np.testing.assert_allclose(read_pixels(file), expected, atol=1)
    np.testing.assert_allclose(read_pixels(file.read_bytes()), expected, atol=1)
    corner = read_crop(file, lambda width, height: (width - 9, height - 9, 9, 9), 9)
    np.testing.assert_allclose(corner, expected[-9:, -9:], atol=1)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.99])
def test_a_truncated_jpeg_is_never_filled_with_grey(tmp_path, photo, progressive, kept):
    whole = io.BytesIO()
    photo.save(whole, "JPEG", progressive=progressive)
    (tmp_path / "cut.jpg").write_bytes(whole.getvalue()[: int(kept * whole.tell())])

    for read in read_pixels, lambda file: read_crop(file, lambda *_: (0, 0, 64, 64), 8):
        with pytest.raises(jaxpar.InputError, match=r"cut\.jpg"):
            read(tmp_path / "cut.jpg")


@pytest.mark.parametrize("size", [448, 260, 224, 128, 64, 32])
def test_a_crop_is_close_to_pillows_at_every_reduction(tmp_path, photo, size):
    photo.save(tmp_path / "a.jpg", quality=95)
    expected = Image.open(tmp_path / "a.jpg").crop((101, 53, 501, 413)).resize((size, size), Image.Resampling.BILINEAR)

    found = read_crop(tmp_path / "a.jpg", lambda *_: (101, 53, 400, 360), size)

    assert np.abs(found - np.asarray(expected, int)).mean() < 7  # Of 255, on a very detailed photograph.


@pytest.mark.parametrize("width", [10, 18])
def test_shrinking_does_not_alias(width):
    stripes = np.tile(np.uint8([0, 254])[:, None], (10, 15, 3))

    assert np.abs(resize(stripes, 10, width) - 127.0).max() < 45


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 20), st.integers(0, 99))
def test_any_jpeg_gives_a_full_square(tmp_path, width, height, size, seed):
    Image.new("RGB", (width, height), (200, 100, 0)).save(tmp_path / "a.jpg")
    rng = np.random.default_rng(seed)

    found = read_crop(tmp_path / "a.jpg", lambda *sides: random_box(*sides, rng, area=(0.001, 1)), size)

    np.testing.assert_allclose(found, np.full((size, size, 3), (200, 100, 0)), atol=3)


def test_boxes_span_the_recipes_areas_and_ratios():
    rng = np.random.default_rng(0)

    left, top, width, height = np.array([random_box(500, 500, rng, area=(0.08, 1)) for _ in range(2000)]).T

    area, ratio = width * height / 500**2, width / height
    assert (left + width).max() == (top + height).max() == 500 and left.min() == top.min() == 0
    np.testing.assert_allclose([area.min(), area.max(), ratio.min(), ratio.max()], [0.08, 1, 3 / 4, 4 / 3], rtol=0.04)
    assert abs(np.log(ratio).mean()) < 0.01
