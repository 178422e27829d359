import io
import sys

import cv2
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import jaxpar
from experiments.shared import images
from experiments.shared.images import center_crop, random_resized_crop, read_image
from experiments.shared.pixels import read_pixels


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


RAMP = np.arange(256).reshape(16, 16)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize(("name", "kind", "channels"), [("a.png", "u2", 1), ("a.png", "u2", 3), ("a.tif", "f4", 1)])
def test_fewer_bits_than_the_file_has_keep_their_contrast(tmp_path, bits, name, kind, channels):
    cv2.imwrite(tmp_path / name, np.dstack([np.rint(RAMP / 255 * (2**bits - 1))] * channels).astype(kind))

    np.testing.assert_array_equal(read_pixels(tmp_path / name), np.dstack([RAMP] * 3))


def test_a_dark_image_that_was_widened_stays_dark(tmp_path):
    Image.fromarray((RAMP // 16 * 257).astype(np.uint16)).save(tmp_path / "a.png")

    np.testing.assert_array_equal(read_pixels(tmp_path / "a.png")[..., 0], RAMP // 16)


def write_dicom(path, values, kind="MONOCHROME2", **tags):
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    scan.set_pixel_data(values, kind, 8 if values.itemsize == 1 else 12)
    scan.update(tags)
    scan.save_as(path, enforce_file_format=True)
    return path


@pytest.mark.parametrize(
    ("values", "tags", "shown"),
    [
        ((RAMP * 9 + 100).astype("u2"), {}, RAMP),
        ((RAMP * 9).astype("u2"), {"kind": "MONOCHROME1"}, 255 - RAMP),
        ((RAMP // 2).astype("u1"), {}, RAMP // 2),
        (np.dstack([RAMP] * 3).astype("u1"), {"kind": "RGB"}, RAMP),
        (
            (RAMP + 400).astype("i2"),
            {"RescaleSlope": 2, "RescaleIntercept": -1000, "WindowCenter": [28, 500], "WindowWidth": [256, 9]},
            (2 * RAMP - 100).clip(0, 255),
        ),
    ],
)
def test_dicom_is_read_as_a_viewer_shows_it(tmp_path, values, tags, shown):
    file = write_dicom(tmp_path / "a.DCM", values, **tags)

    for source in (file, file.read_bytes()):
        np.testing.assert_array_equal(read_pixels(source), np.dstack([shown] * 3))


def test_only_a_dicom_file_needs_the_dicom_extra(tmp_path, monkeypatch):
    file = write_dicom(tmp_path / "a.dcm", RAMP.astype("u2"))
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    monkeypatch.setitem(sys.modules, "pydicom", None)

    assert read_image(tmp_path / "a.png").size == (4, 4)
    with pytest.raises(jaxpar.InputError, match=r"Reading DICOM needs the dicom extra .*jaxpar\[dicom\]"):
        read_image(file)


def test_dicom_that_is_no_single_whole_picture_is_refused(tmp_path):
    with pytest.raises(jaxpar.InputError, match=r"a\.dcm: it holds 2 frames"):
        read_image(write_dicom(tmp_path / "a.dcm", np.zeros((2, 4, 4), "u2")))
    with pytest.raises(jaxpar.InputError, match="larger than the limit"):
        read_image(write_dicom(tmp_path / "a.dcm", np.zeros((4, 4), "u2"), Rows=60_000, Columns=60_000))
    whole = write_dicom(tmp_path / "a.dcm", RAMP.astype("u2")).read_bytes()
    for kept in (0, 200, -100):
        (tmp_path / "a.dcm").write_bytes(whole[:kept])
        with pytest.raises(jaxpar.InputError, match=r"Can't read .*a\.dcm"):
            read_image(tmp_path / "a.dcm")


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
