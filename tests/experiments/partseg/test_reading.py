import json
import re

import numpy as np
import pytest

import jaxpar
from experiments.partseg import layout
from experiments.partseg.experiment import Partseg
from experiments.partseg.point_files import Points, normalised
from experiments.partseg.settings import PartsegSettings
from tests.experiments.partseg.datasets import list_path, replace_line, write_dataset

CLEAN = "0.5 -1.25 2 3\n1e-3 0 7.5 4\n"
TWO = (("Steel beam", "0042", (7, 3)), ("Träger", "mein Ordner", (3, 1)))


def experiment(root, **settings):
    return Partseg(PartsegSettings(data=str(root), **settings))


def read(path, normals=False):
    file = Points(path)
    return np.column_stack([file.points(normals), file.labels()]).tolist()


def refusal(*pieces):
    return pytest.raises(jaxpar.InputError, match=".*".join(re.escape(str(piece)) for piece in pieces))


@pytest.mark.parametrize(
    "raw",
    [
        CLEAN.encode(),
        CLEAN.replace(" ", ",").encode(),
        CLEAN.replace(" ", " , ").encode(),
        CLEAN.replace(" ", "\t").encode(),
        CLEAN.replace(" ", ";").replace(".", ",").encode(),
        CLEAN.replace(".", ",").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        ("\n" + CLEAN.replace("\n", "\n \n,,,\n")).encode(),
        CLEAN.replace(" 3\n", " 3.000000\n").strip().encode(),
        ("Scan of bay 4\n//X,Y,Z,Label\n# a comment\n" + CLEAN).encode(),
        ("Scanned on 25.12.\n" + CLEAN.replace(" ", ";").replace(".", ",")).encode(),
        b'"0,5","-1,25",2,3\n"1e-3",0,"7,5",4\n',
        b"# label x y z\n3 0.5 -1.25 2\n4 1e-3 0 7.5\n",
        ("# x y z in metres, then the part\n" + CLEAN).encode(),
        ("x y z\n" + CLEAN).encode(),
        ("X, Y and Z are in metres\nx y z label\n" + CLEAN).encode(),
        ("ply\nformat ascii 1.0\n" + "comment made by hand\n" * 20 + "end_header\n" + CLEAN).encode(),
        b"Part,Z,Y,X\n3,2,-1.25,0.5\n4,7.5,0,1e-3\n",
        b"x y z intensity label\n0.5 -1.25 2 80 3\n1e-3 0 7.5 90 4\n",
        b",x,y,z,label\n0,0.5,-1.25,2,3\n1,0.001,0,7.5,4\n",
        b",0,1,2,3\n0,0.5,-1.25,2,3\n1,0.001,0,7.5,4\n",
        b"0,1,2,3\n0.5,-1.25,2,3\n0.001,0,7.5,4\n",
        b",x,y,z,name,label\n0,0.5,-1.25,2,left leg,3\n1,0.001,0,7.5,,4\n",
        b'"","x","y","z","label"\n"1",0.5,-1.25,2,3\n"2",0.001,0,7.5,4\n',
        b'"";"V1";"V2";"V3";"V4"\n"1";0,5;-1,25;2;3\n"2";0,001;0;7,5;4\n',
        b'"x" "y" "z" "label"\n"1" 0.5 -1.25 2 3\n"2" 0.001 0 7.5 4\n',
        b'"V1" "V2" "V3" "V4"\n"1" 0.5 -1.25 2 3\n"2" 0.001 0 7.5 4\n',
        b'"V1" "V2" "V3" "V4"\n0.5 -1.25 2 3\n0.001 0 7.5 4\n',
        b"0.5 -1.25 2 80 3\n1e-3 0 7.5 90 4\n",
        b"//X Y Z R G B Scalar field\n0.5 -1.25 2 255 0 0 3.000000\n1e-3 0 7.5 9 9 9 4.000000\n",
        b"//X Y Z Intensity Scalar_field Nx Ny Nz\n2\n0.5 -1.25 2 nan 3 0 0 1\n1e-3 0 7.5 9 4 0 1 0\n",
        b"Id;X [m];Y [m];Z [m];Class\r\n7;0,5;-1,25;2;3\r\n9;0,001;0;7,5;4\r\n",
        b" x y z label\n0 0.5 -1.25 2 3\n1 0.001 0 7.5 4\n",
        (" x y z\n" + CLEAN).encode(),
        b",label,x,y,z\n,-,m,m,m\n0,3,0.5,-1.25,2\n1,4,0.001,0,7.5\n",
        b"x,y,z,label\nm,m,m,-\n0.5,-1.25,2,3\n0.001,0,7.5,4\n",
        b"x y z class label\n0.5 -1.25 2 9 3\n1e-3 0 7.5 9 4\n",
    ],
)
def test_files_as_people_save_them(tmp_path, raw):
    (tmp_path / "a.txt").write_bytes(raw)

    table = Points(tmp_path / "a.txt")

    assert table.points(normals=False).tolist() == [[0.5, -1.25, 2], [0.001, 0, 7.5]]
    assert table.labels().tolist() == [3, 4]


def test_colours_are_not_taken_for_normals(tmp_path):
    (tmp_path / "a.txt").write_text("x y z r g b label\n1 2 3 255 0 0 4\n")

    assert read(tmp_path / "a.txt") == [[1, 2, 3, 4]]


@pytest.mark.parametrize(
    "text",
    [
        ",x,y,z\n0,0.1,0.2,0.3\n",
        ",0,1,2\n0,0.1,0.2,0.3\n",
        "1\n0.1 0.2 0.3 -1200 90 80 70\n",
        "0.1 0.2 0.3 0.7 90 80 70 1\n",
    ],
)
def test_points_without_labels(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)

    assert Points(tmp_path / "a.txt").points(normals=False).tolist() == [[0.1, 0.2, 0.3]]


@pytest.mark.parametrize("header", ["", "x y z r g b label\n"])
@pytest.mark.parametrize("colour", ["255 128 0", "0.9 0.8 0.7"])
def test_normals_must_be_unit_vectors(tmp_path, header, colour):
    (tmp_path / "a.txt").write_text(f"{header}1 2 3 {colour} 4\n")
    with refusal("a.txt", "aren't unit vectors"):
        read(tmp_path / "a.txt", normals=True)

    (tmp_path / "a.txt").write_text(f"1 2 3 {colour} 0.6 0 0.8 4\n")
    assert read(tmp_path / "a.txt", normals=True) == [[1, 2, 3, 0.6, 0, 0.8, 4]]


def scan(path, last, header=""):
    """200 points along a helix."""
    turns = np.linspace(0, 6, 200)
    np.savetxt(path, np.column_stack([np.sin(turns), np.cos(turns), turns, last]), ["%.4f"] * 3 + ["%d"], header=header)
    return path


@pytest.mark.parametrize(
    "intensity",
    [*(np.random.default_rng(0).integers(top, size=200) for top in (256, 20)), np.arange(200), np.arange(200) // 16],
    ids=["noisy", "noisy and dim", "smooth", "smooth and dim"],
)
def test_an_intensity_is_not_taken_for_the_label(tmp_path, intensity):
    with refusal("a.txt, line 1", "column 4 has", "may be an intensity", "--most-parts", "name them in a header"):
        read(scan(tmp_path / "a.txt", intensity))
    assert len(Points(tmp_path / "a.txt").points(normals=False)) == 200  # Prediction needs no label.
    assert Points(scan(tmp_path / "a.txt", intensity, "x y z label")).labels().tolist() == intensity.tolist()


def test_a_shape_of_many_parts_needs_the_flag_or_a_header(tmp_path):
    parts = np.arange(200) // 10 + 100
    assert Points(scan(tmp_path / "a.txt", parts)).labels(most_parts=20).tolist() == parts.tolist()


def test_commas_between_whole_numbers_part_cells(tmp_path):
    (tmp_path / "a.txt").write_text("1,2,3,4\n5,6,7,8\n")

    assert read(tmp_path / "a.txt") == [[1, 2, 3, 4], [5, 6, 7, 8]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n" + CLEAN + "0 nan 0 1\n", "line 4: column 2 is 'nan'"),
        (CLEAN + "0 0 1e999 1\n", "line 3: column 3"),
        ("1.304,5;0,25;-2,5;3\n", "line 1: column 1 is '1.304,5'"),
        ("1,250\t980\t1,020\t3\n", "line 1: column 1 is '1,250'"),
        ("0.1 0.2 0.3 812\n0.4 0.5 0.6 97\n", "varies like an intensity"),
        ("x y z class part\n0 0 0 1 2\n", "none is clearly the label"),
        ("0,,0,1\n1,2,3,4\n", "line 1: column 2 is ''"),
        ("0 0 0 0 0 1\n" * 2, "line 1: 6 columns"),
        ("O.5 0 0 1\n" + CLEAN, "line 1: column 1 is 'O.5'"),
        (CLEAN + "#N/A 0 0 1\n", "line 3: column 1 is '#N/A'"),
        ("0 0 0 roof\n" + CLEAN, "line 1: column 4 is 'roof'"),
        (CLEAN + "\n0 0 0 1.5\n", "line 4: a part label must be a whole number"),
        ("#N/A #N/A #N/A 1\n" + CLEAN, "line 1: column 1 is '#N/A'"),
        ("x y z intensity\n" + CLEAN, "line 2: the columns are x y z intensity"),
        ("id x y z\n" + CLEAN, "line 2: the columns are id x y z"),
        ("1,250\t0.5\t2\t3\n", "line 1: column 1 is '1,250'"),
        ("x,y,z,label\n1 234.5,0,0,1\n", "line 2: column 1 is '1 234.5'"),
        ("2\n0 0 0 -1200\n1 1 1 -900\n", "line 2: 4 columns, and no label (the PTS format has none)"),
        ("0 0 0 -1200 90 80 70\n1 1 1 -900 91 81 71\n", "`x y z intensity r g b`, with no label"),
        ("0,0.1,0.2,0.3\n1,0.4,0.5,0.6\n2,0.7,0.8,0.9\n", "the first only counts the rows"),
        ("0 0 1.5 2.5 3.5 90 80 70\n0 1 1.6 2.6 3.6 90 80 70\n", "a scan's row and column"),
        ("x y z zone kind\n0 0 0 1 2\n", "none is clearly the label"),
        ("\n\n", "holds no points"),
    ],
)
def test_faults_are_named_with_file_and_line(tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text)

    with refusal(tmp_path / "a.txt", message):
        read(tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("text", "line"), [(CLEAN + "0 0 1\n", 3), ("0 0 1\n" + CLEAN, 1), ("x y z a label\n" + CLEAN, 2)]
)
def test_a_line_that_lacks_a_column_is_named(tmp_path, text, line):
    (tmp_path / "a.txt").write_text(text)

    with refusal(f"too few columns in line {line} of {tmp_path / 'a.txt'}"):
        read(tmp_path / "a.txt")


def test_normalising_keeps_detail_far_from_the_origin():
    points = np.array([[0, 0, 0, 0, 1, 0], [0.002, 0, 0, 1, 0, 0]]) + np.array([5e6, 4e6, 1, 0, 0, 0])

    np.testing.assert_allclose(normalised(points), [[-1, 0, 0, 0, 1, 0], [1, 0, 0, 1, 0, 0]], atol=1e-5)
    assert not normalised(np.ones((1, 3))).any()


def test_both_kinds_give_the_same_examples_and_parts(tmp_path):
    text, pts = (experiment(write_dataset(tmp_path / kind, TWO, kind=kind), points=300) for kind in ("txt", "pts"))

    assert text.facts == pts.facts
    assert text.parts.names == ["Steel beam", "Träger"]
    assert text.parts.labels.tolist() == [3, 7, 1, 3]
    assert (len(text.train_data()), len(text.val_data()), len(text.test_data())) == (20, 4, 6)
    example = text.test_data()[5]
    np.testing.assert_equal(example, pts.test_data()[5])
    assert example["points"].shape == (300, 3)  # From a shape of 102.
    assert example["category"] == 1
    heights = example["points"][:, 1]
    assert heights[example["labels"] == 3].min() >= heights[example["labels"] == 2].max()  # The top is on the legs.


def test_training_scales_and_shifts_only_the_coordinates(tmp_path):
    root = write_dataset(tmp_path)
    still = experiment(root, normals=True, scale=(1, 1), shift=0).train_data()
    moved = experiment(root, normals=True).train_data()

    scales = []
    for before, after in ((still[i]["points"], moved[i]["points"]) for i in range(len(still))):
        scales.append(after[:, :3].std(0).sum() / before[:, :3].std(0).sum())
        shift = after[:, :3] - scales[-1] * before[:, :3]
        assert np.ptp(shift, axis=0).max() < 1e-4 < np.abs(shift).max() <= 0.1
        np.testing.assert_equal(after[:, 3:], before[:, 3:])
    assert 0.8 <= min(scales) < 1 < max(scales) <= 1.25


def test_the_test_shapes_pick_no_checkpoint_unless_asked(tmp_path):
    root = write_dataset(tmp_path, splits=(5, 2, 3))
    held_out = experiment(root, train_on_val=False)

    assert (len(held_out.train_data()), len(held_out.val_data())) == (5, 2)
    assert len(experiment(root, best_on="test").val_data()) == 3
    list_path(root, "val").unlink()
    assert len(experiment(root).val_data()) == 5


def test_files_are_parsed_once_and_again_after_a_change(tmp_path, monkeypatch):
    root = write_dataset(tmp_path)
    experiment(root)
    reads = []
    monkeypatch.setattr(layout, "Points", lambda *args: reads.append(args) or Points(*args))

    experiment(root)
    assert not reads
    replace_line(root / "100060" / "train_3.txt", 1, "0 0 0 0 0 1 9")
    assert experiment(root).parts.labels.tolist() == [0, 1, 9]


def test_lists_and_tables_as_people_save_them(tmp_path):
    root = write_dataset(tmp_path, TWO)
    expected = experiment(root)
    (root / layout.CATEGORY_TABLE).write_bytes("\r\nSteel beam, 0042\r\n\r\nTräger  mein Ordner ".encode("utf-8-sig"))
    entries = json.loads(list_path(root, "train").read_text())
    list_path(root, "train").write_text(json.dumps([e.replace("/", "\\") + ".txt" for e in entries * 2]), "utf-8-sig")

    found = experiment(root)

    assert found.facts == expected.facts
    assert [shape.file for shape in found.train_shapes] == [shape.file for shape in expected.train_shapes]


def test_the_data_is_found_below_an_archives_top_folder(tmp_path):
    write_dataset(tmp_path / "shapenetcore")
    (tmp_path / "__MACOSX" / "shapenetcore").mkdir(parents=True)

    assert len(experiment(tmp_path).train_data()) == 10


def test_a_shorter_table_selects_categories(tmp_path):
    root = write_dataset(tmp_path, TWO)
    (root / layout.CATEGORY_TABLE).write_text("Steel beam 0042")

    assert len(experiment(root).train_data()) == 10


def test_a_listed_shape_with_no_file(tmp_path):
    root = write_dataset(tmp_path)
    (root / "100060" / "train_2.txt").unlink()

    with refusal(list_path(root, "train"), "line 4", root / "100060" / "train_2.txt"):
        experiment(root)


def test_a_category_with_no_folder(tmp_path):
    root = write_dataset(tmp_path)
    (root / layout.CATEGORY_TABLE).write_text("100060 100060\n\nCar 02958343\n")

    with refusal(root / layout.CATEGORY_TABLE, "line 3", "02958343"):
        experiment(root)


def test_faults_of_the_pts_kind(tmp_path):
    root = write_dataset(tmp_path, kind="pts")
    labels = root / "100060" / "points_label" / "train_0.seg"

    with refusal("train_0.pts", "no normals"):
        experiment(root, normals=True)
    replace_line(labels, 5, "")
    with refusal("train_0.pts, line 100", labels, "100 points and 99 labels"):
        experiment(root)
    labels.unlink()
    with refusal(list_path(root, "train"), "line 2", labels):
        experiment(root)


def test_a_test_label_that_training_lacks(tmp_path, caplog):
    root = write_dataset(tmp_path)
    trained = experiment(root)
    replace_line(root / "100060" / "test_1.txt", 7, "0 0 0 0 0 1 5")

    with refusal("test_1.txt, line 7", "label 5", "[0, 1]"):
        Partseg(trained.settings, trained.facts).test_data()
    assert experiment(root).parts.labels.tolist() == [0, 1, 5]
    assert "test_1.txt, line 7 has the label 5" in caplog.text


def test_unreadable_shapes_can_be_left_out(tmp_path):
    root = write_dataset(tmp_path)
    replace_line(root / "100060" / "train_1.txt", 7, "nan 0 0 0 0 1 0")

    assert len(experiment(root, skip_unreadable=1).train_data()) == 9
    with refusal("train_1.txt, line 7"):
        experiment(root)


@pytest.mark.external
def test_the_real_archives(real_data):
    with_normals = experiment(real_data / "shapenet-part" / "shapenet-part-normal-4shapes.tar.gz", normals=True)
    cars = experiment(real_data / "shapenet-part" / "shapenet-part-pts-seg.tar.gz")

    assert with_normals.parts.labels.tolist() == [45, 47, 48, 49]
    np.testing.assert_allclose(np.linalg.norm(with_normals.test_data()[0]["points"][:, 3:], axis=1), 1, atol=0.01)
    assert (cars.parts.names, len(cars.parts)) == (["Airplane", "Car"], 8)
    assert (len(cars.train_data()), len(cars.test_data())) == (128, 33)
