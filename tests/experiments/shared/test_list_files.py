import codecs
import unicodedata
from pathlib import Path

import pytest

import jaxpar
from experiments.shared.class_lists import plain_label, read_class_list
from experiments.shared.lists import find_lists, locate, read_list, relative_names
from experiments.shared.settings import ListSettings

ROWS = [["été/a 1.jpg", "m/a 1.png"], ["Paris, 東京/b.JPEG", "m/b.png"], ["Paris, 東京/c.jpg", "m/c.png"]]


def joined(separator, rows=ROWS, cell="{}", end="\n"):
    return "".join(separator.join(map(cell.format, row)) + end for row in rows)


def cells(tmp_path, content):
    file = tmp_path / "list.txt"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [line.cells for line in read_list(file, [("image",), ("mask",)], (".jpg", ".jpeg", ".png"))]


SAME_AS_CLEAN = {
    "spaces": joined(" "),
    "bom": codecs.BOM_UTF8 + joined(" ").encode(),
    "crlf": joined(" ", end="\r\n"),
    "blank lines": "\n" + joined(" ", end="\n \n"),
    "no final newline": joined(" ").rstrip(),
    "spaces around cells": joined(";", cell="  {} "),
    "tabs": joined("\t"),
    "some tabs": joined(" ", ROWS[:2]) + joined("\t", ROWS[2:]),
    "bars": joined("|"),
    "quoted commas": joined(",", cell='"{}"'),
    "quoted spaces": joined(" ", cell='"{}"'),
    "empty cells and rows": joined(";", end=";;\n;;;\n"),
    "header": "image mask\n" + joined(" "),
    "header in capitals and another order": "Mask Path;IMAGE_FILE\n" + joined(";", [row[::-1] for row in ROWS]),
    "further columns": "id\tmask\timage\n" + joined("\t", [[n, *row[::-1]] for n, row in enumerate(ROWS)]),
    "pandas": ",image,mask\n" + joined(",", [[n, *row] for n, row in enumerate(ROWS)], '"{}"'),
    "pandas without names": ",0,1\n" + joined(",", [[n, *row] for n, row in enumerate(ROWS)], '"{}"'),
    "r": '"image" "mask"\n' + joined(" ", [[n, *row] for n, row in enumerate(ROWS)], '"{}"'),
    "title": "Exported 2024\n\nimage;mask\n" + joined(";"),
    "pandas between spaces": " image mask\n" + joined(" ", [[n, *row] for n, row in enumerate(ROWS)], '"{}"'),
    "comment": "# split 1\n" + joined(" "),
    "excel's hint": "sep=;\n" + joined(";"),
}


@pytest.mark.parametrize("name", SAME_AS_CLEAN)
def test_a_list_reads_as_the_clean_one(tmp_path, name):
    assert cells(tmp_path, SAME_AS_CLEAN[name]) == ROWS


def test_an_open_quote_stays_in_its_line(tmp_path):
    rows = [['"a.jpg', "a.png"], ["b.jpg", "b.png"], ["NA", "null"]]
    assert cells(tmp_path, joined("\t", rows)) == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n\n", "lists nothing"),
        ("image,mask\n", "lists nothing"),
        ("image,truth\na.jpg,a.png\n", "line 1 .* unknown column 'truth'.*Rename it to mask"),
        ("image,mask\na.jpg,a.png\n,b.png\n", "no path in line 3"),
        ("image,mask\na.jpg,a.png\nb.jpg,b.png,c.png\n", "too many columns in line 3"),
    ],
)
def test_a_faulty_list_is_refused(tmp_path, content, message):
    with pytest.raises(jaxpar.InputError, match=message):
        cells(tmp_path, content)


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.mark.parametrize(
    "listed",
    ["img/é.png", ".\\img\\é.png", "/SegNet/CamVid/img/é.png", "D:\\sets\\img\\é.png", "data/img/é.png"],
)
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_paths_from_other_machines_are_found(tmp_path, listed, form):
    touch(tmp_path, "data/img/é.png", "data/é.png")
    assert locate(unicodedata.normalize(form, listed), tmp_path / "data").samefile(tmp_path / "data/img/é.png")


def test_a_missing_mask_is_not_replaced_by_a_file_of_its_name(tmp_path):
    touch(tmp_path, "a.png")
    assert not locate("/elsewhere/masks/a.png", tmp_path).exists()


def test_lists_are_found_below_top_folders_and_flags_win(tmp_path):
    lists = ["trainlist01.txt", "trainlist02.txt", "VAL.CSV", "test_10.list", "trainval.txt", "._train.txt"]
    touch(tmp_path, "__MACOSX/train.txt", "top/set/videos/a.avi", *(f"top/set/lists/{name}" for name in lists))

    root, found = find_lists(tmp_path, ListSettings())
    assert root == tmp_path / "top/set"
    assert {k: v.name for k, v in found.items()} == {"train": lists[0], "val": "VAL.CSV", "test": "test_10.list"}
    assert find_lists(tmp_path, ListSettings(train_list=lists[1]))[1]["train"] == root / "lists" / lists[1]

    touch(root, "lists/test_5.list")
    with pytest.raises(jaxpar.InputError, match=r"test_10.list and .*test_5.list both .* --test-list"):
        find_lists(tmp_path, ListSettings())


def test_names_never_lead_out_of_a_folder():
    assert relative_names([Path("/d/set/a/x.png")], Path("/d/set")) == ["a/x.png"]
    assert relative_names([Path("/d/set/x.png"), Path("/d/set/../x.png")], Path("/d/set")) == ["set/x.png", "x.png"]


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        ("1 Archery\r\n2 3 point shot\r\n", {1: "Archery", 2: "3 point shot"}),
        ('id,name\n0,"tench, a fish"\n1.0,NA\n', {0: "tench, a fish", 1: "NA"}),
        ("name;id\nsky;3\nroad;1", {3: "sky", 1: "road"}),
        ("__ignore__\nsign\n\n class 1 \n3 point shot\n", {0: "sign", 1: "class 1", 2: "3 point shot"}),
        ("Classes:\nsky\nroad\n", {0: "sky", 1: "road"}),
        ("sky 1\nside road 2\n", {1: "sky", 2: "side road"}),
        ("class 1\nclass 2\n", {0: "class 1", 1: "class 2"}),
        ("sky 0\nroad 1\nvoid 255\n", {0: "sky", 1: "road", 255: "void"}),
        (",id,name\n0,4,sky\n1,7,road\n", {4: "sky", 7: "road"}),
        ("\tid\tname\n0\t4\tsky\n1\t7\troad\n", {4: "sky", 7: "road"}),
        ("class_name\nsky\nroad\n", {0: "sky", 1: "road"}),
        ("```csv\nid,name\n4,sky\n7,road\n```\n", {4: "sky", 7: "road"}),
        ("1) sky\n2) road\n", {1: "sky", 2: "road"}),
        ("1,sky,checked\n2,road,\n", {1: "sky", 2: "road"}),
        ("0,label\n1,x\n", {0: "label", 1: "x"}),
    ],
)
def test_class_lists(tmp_path, text, classes):
    (tmp_path / "labels.txt").write_text(text)
    assert list(read_class_list(tmp_path / "labels.txt").items()) == list(classes.items())


@pytest.mark.parametrize(
    ("text", "used", "classes"),
    [
        ("road 7\nwall 12\n", {"7", "12"}, {7: "road", 12: "wall"}),
        ("road 7\nwall 12\n", {"road", "wall"}, {7: "road", 12: "wall"}),
        ("Formula 1\nApollo 2\n", {"Formula 1", "Apollo 2"}, {0: "Formula 1", 1: "Apollo 2"}),
        ("Boeing 737\nAirbus 320\n", {"0", "1"}, {0: "Boeing 737", 1: "Airbus 320"}),
        ("names\nsky\nroad\n", {"0"}, {0: "sky", 1: "road"}),
        ("sky\nroad\nwall\n", {"sky"}, {0: "sky", 1: "road", 2: "wall"}),
        ("Boeing 737\nAirbus 320\nConcorde\n", {"0", "2"}, {0: "Boeing 737", 1: "Airbus 320", 2: "Concorde"}),
        ("0\n12\n2.0\n", {"0", "12"}, {0: "0", 12: "12", 2: "2"}),
        ("label\nbottle\n", {"label", "bottle"}, {0: "label", 1: "bottle"}),
        ("10 m dive\n100 m sprint\n", {"0", "1"}, {0: "10 m dive", 1: "100 m sprint"}),
    ],
)
def test_the_data_tells_a_label_from_part_of_a_name(tmp_path, text, used, classes):
    (tmp_path / "labels.txt").write_text(text)
    assert read_class_list(tmp_path / "labels.txt", used) == classes


@pytest.mark.parametrize("text", ["a\nb\na\n", "1 a\n2 b\n1 c\n", "1 a\n2 b\nc\n", "\n\n64 128 64 Animal\n"])
def test_a_faulty_class_list_is_refused_with_its_line(tmp_path, text):
    (tmp_path / "labels.txt").write_text(text)
    with pytest.raises(jaxpar.InputError, match=r"line 3 of .*labels\.txt"):
        read_class_list(tmp_path / "labels.txt")


@pytest.mark.parametrize("first", ["label", "0", '"x"', "Name", "Objektklasse", "Things in the street"])
@pytest.mark.parametrize("used", [{"0", "1"}, {"1", "2"}, {"sky", "road"}])
def test_a_first_line_that_may_be_a_header_or_a_class_is_refused(tmp_path, first, used):
    (tmp_path / "labels.txt").write_text(f"{first}\nsky\nroad\n")
    with pytest.raises(jaxpar.InputError, match=r"line 1 of .*labels\.txt may be a header or a class\. Remove"):
        read_class_list(tmp_path / "labels.txt", used)


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        (' 0\n0 sky\n1 "side road"\n', (0, 1)),
        (' name\n0 sky\n1 "side road"\n', (0, 1)),
        ('id name\n4 sky\n7 "side road"\n', (4, 7)),
        (' id name\n0 4 sky\n1 7 "side road"\n', (4, 7)),
        (' name id\n0 sky 4\n1 "side road" 7\n', (4, 7)),
        (' 0 1\n0 4 sky\n1 7 "side road"\n', (4, 7)),
    ],
)
def test_class_lists_that_pandas_wrote_with_spaces(tmp_path, text, labels):
    (tmp_path / "labels.txt").write_text(text)
    classes = read_class_list(tmp_path / "labels.txt", set(map(str, labels)))
    assert classes == dict(zip(labels, ["sky", "side road"], strict=True))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 1\n1 sky\n2 road\n", "may be a header or a class"),
        ('"0","1"\n"1","sky"\n"2","road"\n', "may be a header or a class"),
        ("0 1 sky\n1 2 road\n", "several numbers"),
        ("0 sky 1\n1 road 2\n", "several numbers"),
        ("sky,70,130,180\nroad,128,64,128\n", "several numbers"),
        ("id name colour\n1 sky blue\n2 road grey\n", "lacks a number or a name"),
        ("sky 1\nroad 2\nwall 12\ncar 13\n", "a label or part of a name"),
    ],
)
def test_an_ambiguous_class_list_is_refused(tmp_path, text, message):
    (tmp_path / "labels.txt").write_text(text)
    with pytest.raises(jaxpar.InputError, match=rf"line 1 of .*labels\.txt .*{message}.*`0,Archery`"):
        read_class_list(tmp_path / "labels.txt", {"1", "2"})


def test_labels_have_one_spelling():
    assert [plain_label(x) for x in ("01", "1.0", "1,00", "1E+00", "1.5", "null")] == [*"1111", "1.5", "null"]
