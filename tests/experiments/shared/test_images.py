import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import jaxpar
from experiments.shared import images
from experiments.shared.images import center_crop, random_resized_crop, read_image


def palette_image():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


@pytest.mark.parametrize(
    ("name", "image", "options", "shown"),
    [
        ("grey.png", Image.new("L", (4, 4), 77), {}, (77, 77, 77)),
        ("one-bit.png", Image.new("1", (4, 4), 1), {}, (255, 255, 255)),
        ("cmyk.jpg", Image.new("CMYK", (4, 4), (0, 255, 255, 0)), {}, (255, 0, 0)),
        ("opaque.png", Image.new("RGBA", (4, 4), (9, 8, 7, 255)), {}, (9, 8, 7)),
        ("half-clear.png", Image.new("RGBA", (4, 4), (0, 0, 255, 128)), {}, (127, 127, 255)),
        ("clear-grey.png", Image.new("LA", (4, 4), (0, 0)), {}, (255, 255, 255)),
        ("palette.png", palette_image(), {}, (10, 200, 30)),
        ("clear-palette.gif", palette_image(), {"transparency": 1}, (255, 255, 255)),
        ("sixteen.png", Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)), {}, (100, 100, 100)),
        ("sixteen.tif", Image.fromarray(np.full((4, 4), 100 * 257, ">u2")), {}, (100, 100, 100)),
        ("sixteen.pgm", Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)), {}, (100, 100, 100)),
        ("float.tif", Image.fromarray(np.full((4, 4), 0.2, np.float32)), {}, (51, 51, 51)),
        ("really-png.jpg", Image.new("RGB", (4, 4), (1, 2, 3)), {"format": "PNG"}, (1, 2, 3)),
        ("CAPITALS.JPEG", Image.new("RGB", (4, 4), (90, 90, 90)), {}, (90, 90, 90)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_reads_what_a_viewer_shows(tmp_path, name, image, options, shown):
    image.save(tmp_path / name, **options)

    pixels = np.asarray(read_image(tmp_path / name))

    assert pixels.dtype == np.uint8
    np.testing.assert_allclose(pixels, np.broadcast_to(shown, (4, 4, 3)), atol=1)


def test_follows_the_exif_rotation(tmp_path):
    stored = np.random.default_rng(0).integers(0, 256, (2, 3, 3), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn clockwise.
    Image.fromarray(stored).save(tmp_path / "a.png", exif=exif)

    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), np.rot90(stored, -1))


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("kept", [0, 0.005, 0.5])
def test_an_empty_or_truncated_file_is_named(tmp_path, kind, kept):
    whole = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(whole, kind)
    (tmp_path / "cut.img").write_bytes(whole.getvalue()[: int(kept * whole.tell())])

    with pytest.raises(jaxpar.InputError, match=r"cut\.img" + ("" if kept else ".*empty")):
        read_image(tmp_path / "cut.img")


@pytest.mark.parametrize("side", [9_000, 10_000, 100_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    (tmp_path / "huge.pgm").write_bytes(f"P5 {side} {side} 255 ".encode())

    with pytest.raises(jaxpar.InputError, match=f"huge.pgm.*{images.MAX_PIXELS:,} pixels"):
        read_image(tmp_path / "huge.pgm")


@pytest.mark.parametrize(("shape", "scaled", "corner"), [((32, 32), (33, 33), (0, 0)), ((40, 80), (66, 33), (17, 0))])
def test_center_crop_equals_scaling_then_cutting(shape, scaled, corner):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
    left, top = corner

    expected = np.asarray(image.resize(scaled, Image.Resampling.BICUBIC))[top : top + 32, left : left + 32]

    np.testing.assert_allclose(np.asarray(center_crop(image, 32, share=0.96), int), expected, atol=1)


@given(st.integers(1, 90), st.integers(1, 90), st.integers(1, 40), st.integers(0, 99))
def test_crops_of_any_image_stay_inside_it(width, height, size, seed):
    white = Image.new("RGB", (width, height), "white")
    crops = random_resized_crop(white, size, np.random.default_rng(seed), area=(0.75, 1)), center_crop(white, size)

    for crop in crops:
        np.testing.assert_array_equal(crop, np.full((size, size, 3), 255))
