import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import jaxpar
from experiments.regions import from_coco, generate
from experiments.regions.data.examples import Examples, Frame, Images, nudged
from experiments.regions.data.records import CHEST_REGIONS, Region, read_records
from experiments.regions.data.splits import region_names, split_readers
from experiments.regions.language.merges import learn_merges
from experiments.regions.language.vocabulary import Vocabulary

PHRASE = 'The patient\'s "left" lung, too, is clear.'
VOCABULARY = Vocabulary.from_merges(learn_merges([PHRASE] * 2))


def original_row(labels, image="/home/someone/mimic/files/p10/a.png"):
    """As the original's script writes it, with a phrase for the second region."""
    return {
        "subject_id": 1,
        "mimic_image_file_path": image,
        "bbox_coordinates": [[label, 2, label + 10, 12] for label in labels],
        "bbox_labels": labels,
        "bbox_phrases": ["", PHRASE] + [""] * 27,
        "bbox_phrase_exists": [False, True] + [False] * 27,
        "bbox_is_abnormal": [False, True] + [False] * 27,
    }


def write_csv(file, rows, encoding="utf-8", **options):
    with file.open("w", newline="", encoding=encoding) as stream:
        writer = csv.DictWriter(stream, rows[0], **options)
        writer.writeheader()
        writer.writerows(rows)
    return file


def write_lines(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def examples_in(root, split="train", longest=16):
    table = split_readers(root)[split]()
    return Examples(Images(table, 32, 1), region_names(table), VOCABULARY, longest)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "files/p10").mkdir(parents=True)
    Image.new("L", (64, 32), 200).save(tmp_path / "files/p10/a.png")
    return tmp_path


@pytest.mark.parametrize("count", [0, 3, 5, 6, 9, 29])
def test_an_image_has_one_shape_whatever_boxes_it_has(root, count):
    write_csv(root / "train.csv", [original_row(list(range(1, count + 1)))])

    example = examples_in(root)[0]

    assert example["present"].tolist() == [True] * count + [False] * (29 - count)
    assert example["boxes"][:count].tolist() == [[n / 2, 9, n / 2 + 5, 14] for n in range(1, count + 1)]
    assert example["image"][:, 0, 0].tolist() == [0] * 8 + [200] * 16 + [0] * 8
    assert VOCABULARY.decode(example["tokens"][1]) == PHRASE and np.count_nonzero(example["lengths"]) == 1
    assert example["tokens"][1, example["lengths"][1] - 1] == VOCABULARY.end_token


def test_both_layouts_give_the_same_arrays(root):
    write_csv(root / "train.csv", [original_row([2, 29])])
    regions = [
        {"name": "abdomen", "box": [29, 2, 39, 12], "selected": False},
        {"name": "right upper lung zone", "box": [2, 2, 12, 12], "sentence": PHRASE, "abnormal": True},
    ]
    write_lines(root / "valid.jsonl", [{"image": "files\\p10\\a.png", "regions": regions}])

    np.testing.assert_equal(examples_in(root)[0], examples_in(root, "val")[0])


@pytest.mark.parametrize("options", [{"delimiter": ";", "encoding": "utf-8-sig"}, {"delimiter": "\t"}])
def test_a_table_saved_by_a_spreadsheet_reads_the_same(tmp_path, options):
    clean = write_csv(tmp_path / "a.csv", [original_row([1, 2])])
    saved = write_csv(tmp_path / "b.csv", [{k.upper(): v for k, v in original_row([1, 2]).items()}], **options)

    assert list(read_records(saved)) == list(read_records(clean))


def test_parquet_and_a_json_array_read_like_csv(tmp_path):
    rows = [original_row([1, 2]), original_row([3])]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "train.parquet")

    expected = list(read_records(write_csv(tmp_path / "a.csv", rows)))
    assert split_readers(tmp_path)["train"]().records == list(read_records(tmp_path / "a.json")) == expected


def test_both_test_tables_are_pooled(root):
    write_csv(root / "test-2.csv", [original_row([1, 2, 3]) | {"reference_report": "Second."}])
    write_csv(root / "test.csv", [original_row([1]) | {"reference_report": "First."}])

    assert [record.report for record in split_readers(root)["test"]().records] == ["First.", "Second."]


def test_names_come_from_the_list_the_chest_or_the_data(root):
    def names(*found):
        write_lines(root / "train.jsonl", [{"image": "a", "regions": [{"name": name}]} for name in found])
        return region_names(split_readers(root)["train"]())

    assert names("spine") == list(CHEST_REGIONS) and len(CHEST_REGIONS) == 29
    assert names("roof", "door", "roof") == ["roof", "door"]
    (root / "regions.txt").write_text("\ufeffdoor\r\n\r\n tür \r\n", encoding="utf-8")
    assert names("door") == ["door", "tür"]
    with pytest.raises(jaxpar.InputError, match=r"'roof' in line 1 of .* not one of"):
        names("roof", "door"), examples_in(root)
    (root / "regions.txt").write_text("label\ndoor\n")
    with pytest.raises(jaxpar.InputError, match="may be a header or a class"):
        names("door")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bbox_labels": [1]}, "equally long"),
        ({"bbox_labels": [0, 1]}, "from 1 to 29"),
        ({"bbox_labels": [2, 2]}, "distinct"),
        ({"bbox_labels": [[1], 2]}, "distinct"),
        ({"bbox_labels": "__import__('os')"}, "a list in square brackets"),
        ({"bbox_coordinates": [[5, 5, 1, 9], [0, 0, 1, 1]]}, "x1 <= x2"),
        ({"bbox_is_abnormal": ["maybe"] * 29}, "true or false"),
        ({"mimic_image_file_path": ""}, "no image path"),
    ],
)
def test_a_faulty_row_is_named(root, change, message):
    file = write_csv(root / "train.csv", [original_row([1, 2]), original_row([1, 2]) | change])

    with pytest.raises(jaxpar.InputError, match=message) as error:
        list(read_records(file))
    assert f"line 3 of {file}" in str(error.value)


@pytest.mark.parametrize(
    ("regions", "message"),
    [
        ([{"name": "a"}, {"name": "a"}], "twice"),
        ([{"name": "a", "bbox": [0, 0, 1, 1]}], "Rename it to 'box'"),
        ([{"name": "a", "coordinates": [0, 0, 1, 1]}], "'coordinates' but no 'box'"),
        ([{"name": "a", "box": [0, 0, 1, float("nan")]}], "two corners"),
        ([{"name": "a", "sentence": ["x"]}], "must be text"),
        ({"a": {}}, "a list"),
        (None, "Only predict works without labels"),
    ],
)
def test_a_faulty_line_is_named(root, regions, message):
    write_lines(root / "train.jsonl", [{"image": "a", "regions": [{"name": "a"}]}, {"image": "b", "regions": regions}])

    with pytest.raises(jaxpar.InputError, match=message) as error:
        examples_in(root)
    assert "line 2 of" in str(error.value)


@given(st.integers(1, 4000), st.integers(1, 4000))
def test_boxes_come_back_to_the_images_own_pixels(width, height):
    frame, boxes = Frame(width, height, 512), np.array([[0, 0, width, height], [width / 3, 0.5, width / 2, 1]])

    square = frame.to_square(boxes)

    assert (square[0, 2:] - square[0, :2]).max() == 512 and abs(square[0, :2] + square[0, 2:] - 512).max() <= 1
    np.testing.assert_allclose(frame.to_image(square), boxes, atol=1e-6)


def test_boxes_follow_the_augmentation():
    image = np.zeros((512, 512, 1), np.uint8)
    image[40:100, 300:480] = 255
    example = {"image": image, "boxes": np.float32([[300, 40, 480, 100]]), "present": np.array([True])}
    for seed in range(5):
        moved = nudged(example, np.random.default_rng(seed))
        rows, columns, _ = np.nonzero(moved["image"] > 127)

        np.testing.assert_allclose(moved["boxes"][0], [*map(min, (columns, rows)), *map(max, (columns, rows))], atol=2)
        assert abs(moved["boxes"] - example["boxes"]).max() > 2


@given(st.text("aT .'\"é中🫁<|>\x00", min_size=1).map(lambda text: " ".join(text.split())))
def test_a_learned_vocabulary_spells_any_text(text):
    assert VOCABULARY.decode(np.array(VOCABULARY.encode(text), int)) == text


def test_a_sentence_that_is_cut_short_has_no_end_token():
    tokens, lengths = VOCABULARY.padded([PHRASE, ""], 3)

    assert lengths.tolist() == [3, 0] and VOCABULARY.end_token not in tokens[0]


def test_synthetic_scenes_say_so_and_have_the_awkward_counts(tmp_path):
    generate.write_scenes(tmp_path, {"train": 33, "test": 2})

    train, test = (split_readers(tmp_path)[split]() for split in ("train", "test"))

    assert {len(record.regions) for record in train.records} == {0, 3, 5, 6, 9, 12}
    assert all(record.synthetic and "synthetic" in record.image for record in train.records)
    assert train[1].regions != test[1].regions
    with pytest.raises(SystemExit, match="2"):
        generate.main(tmp_path)


def test_coco_keeps_the_largest_object_of_each_class(tmp_path):
    objects = [([0, 0, 10, 10], 0, 7), ([60, 70, 30, 20], 0, 7), ([0, 0, 99, 99], 1, 7), ([1, 1, 5, 5], 0, 9)]
    coco = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": 100, "height": 100} for n in (1, 2)],
        "categories": [{"id": 7, "name": "cup"}, {"id": 9, "name": "cat"}],
        "annotations": [{"image_id": 1, "bbox": b, "iscrowd": crowd, "category_id": c} for b, crowd, c in objects],
    }
    (tmp_path / "annotations").mkdir()
    (tmp_path / "annotations/instances_val2017.json").write_text(json.dumps(coco))

    from_coco.convert(tmp_path, tmp_path / "converted")

    first, second = read_records(tmp_path / "converted/val.jsonl")
    cup = Region((60, 70, 90, 90), "The largest cup is at the bottom right.")
    assert first.regions == {"cup": cup, "cat": Region((1, 1, 6, 6))} and second.regions == {}
    assert first.synthetic and first.image == str(tmp_path / "val2017/1.jpg")
