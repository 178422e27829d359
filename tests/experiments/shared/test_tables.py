import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxpar
from experiments.shared.tables import read_table

ROWS = [["a good, warm film", "1"], ["NA", "0"], ["", "1"], ["null", "0"], ["C:\\new\\text; café", "1"]]
CLEAN = "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS)
COMMAS = CLEAN.replace("a good, warm film", '"a good, warm film"').replace("\t", ",")


def read(tmp_path, contents, name="table.tsv", **options):
    (tmp_path / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return read_table(tmp_path / name, ["text", "label"], **options)


def cells(table):
    return [row.cells for row in table.rows()]


@pytest.mark.parametrize(
    "contents",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n\n \n\t\n"),
        CLEAN.rstrip(),
        CLEAN.replace("\t", " \t ").replace("\n", " \n "),
        CLEAN.replace("\n", "\t\t\n"),
        CLEAN.replace("text\tlabel", "TEXT\tLabel"),
        "Reviews, from the text of March\n\n" + CLEAN,
        "Label\t\n" + CLEAN,
        CLEAN.partition("\n")[2],
        CLEAN.replace("null", "\ufefftext\tlabel\nnull"),
        "".join(f'"{text}"\t"{label}"\n' for text, label in [["text", "label"], *ROWS]),
        COMMAS,
        COMMAS.replace('",', '" , '),
        COMMAS.partition("\n")[2],
        "sep=;\n" + CLEAN.replace("C:\\new\\text; café", '"C:\\new\\text; café"').replace("\t", ";"),
        "".join(json.dumps({"Text": text, "label": label}) + "\n\n" for text, label in ROWS),
    ],
    ids=lambda contents: repr(contents[:24]),
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, contents):
    assert cells(read(tmp_path, contents)) == ROWS


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("by_column", [False, True])
def test_whole_json_documents(tmp_path, indent, by_column):
    records = [{"text": text, "label": label} for text, label in ROWS]
    columns = {name: {str(row): record[name] for row, record in enumerate(records)} for name in records[0]}
    assert cells(read(tmp_path, json.dumps(columns if by_column else records, indent=indent), "a.json")) == ROWS


def test_parquet(tmp_path):
    pq.write_table(
        pa.Table.from_pylist([{"Text": text, "label": label} for text, label in ROWS]), tmp_path / "a.parquet"
    )
    assert cells(read_table(tmp_path / "a.parquet", ["text"])) == ROWS
    with pytest.raises(jaxpar.InputError, match="as Parquet"):
        read(tmp_path, CLEAN, "a.parquet")


def test_another_encoding_is_read_only_if_it_is_given(tmp_path):
    contents = "text,label\nświetny żart,1\n".encode("cp1250")
    assert cells(read(tmp_path, contents, encoding="cp1250")) == [["świetny żart", "1"]]
    with pytest.raises(jaxpar.InputError, match=r"table\.tsv is not UTF-8 text: line 2"):
        read(tmp_path, contents)


@pytest.mark.parametrize(("yes", "no"), [("1", "0"), ("yes", "no")])
@pytest.mark.parametrize("label_first", [False, True])
@pytest.mark.parametrize("text", ["a\tb", "a\nb", 'a "b"\n\nc', "a, b", "x" * 200_000], ids=len)
def test_quoted_cells_between_tabs(tmp_path, text, label_first, yes, no):
    rows = [row[:: -1 if label_first else 1] for row in (["text", "label"], ["fine", yes], [text, no], ["ok", yes])]
    with (tmp_path / "a.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows(rows)
    assert cells(read_table(tmp_path / "a.tsv", ["text", "label"])) == rows[1:]


@pytest.mark.parametrize("mark", [" ", "\t"])
@pytest.mark.parametrize("numbered", [False, True])
def test_rs_write_table_with_a_line_break_in_a_text(tmp_path, mark, numbered):
    rows = [[str(n)] * numbered + [text, "1"] for n, text in enumerate(["a good film", "two\nlines", "fine"], 1)]
    lines = [[*(f'"{cell}"' for cell in row[:-1]), row[-1]] for row in rows]
    assert cells(read(tmp_path, "\n".join(map(mark.join, [['"text"', '"label"'], *lines])))) == rows


def test_columns_are_found_in_any_order_and_case(tmp_path):
    table = read(tmp_path, "Row ID;LABEL;Text\n1;0;bad\n")
    assert [table.find("sentence", "text"), table.find("label"), table.find("row_id"), table.find("x")] == [
        2,
        1,
        0,
        None,
    ]


def test_quotes_between_tabs_are_text_if_one_is_inside_a_cell(tmp_path):
    rows = [['"so it opens', "1"], ['"great"', "0"], ['"so-called" art', "0"], ['and closes"', "1"]]
    assert cells(read(tmp_path, "text\tlabel\n" + "\n".join(map("\t".join, rows)))) == rows
    assert cells(read(tmp_path, '"so-called" art\t0\n"a ""b"" c"\t1\n'))[1] == ['a "b" c', "1"]


def test_a_row_of_several_lines_has_the_number_of_its_first(tmp_path):
    table = read(tmp_path, 'text,label\n\nplain,0\n"two\nlines, quoted",1\nlast,0')
    assert [row.line for row in table.rows()] == [3, 4, 6]


@pytest.mark.parametrize(
    "units", ["(string),(0 or 1)", ",points", "-,-", "string,int", "String,Category", "[text],[class]"]
)
@pytest.mark.parametrize("rows", ["good,1\n", "good,1\nbad,0\n", "good,yes\nbad,no\nfine,yes\ndull,no\n"])
def test_a_row_of_units_is_refused(tmp_path, units, rows):
    with pytest.raises(jaxpar.InputError, match=r"line 2 of .*a\.csv .* If it holds units, remove it"):
        read(tmp_path, f"text,label\n{units}\n{rows}", "a.csv")


@pytest.mark.parametrize(
    "contents",
    [
        "text,label,score\ngood,2,NA\nbad,0,0.5\nfine,1,0.7\n",
        "text,label\n[deleted],2\nbad,0\nfine,1\n",
        "text,label\nso-so,mixed\n" + "good,yes\nbad,no\n" * 100 + "fair,mixed\n",
        "text,label\ngood,e\u0301\n" + "fine,\u00e9\nbad,no\n" * 2,
    ],
    ids=["a missing score", "a text in brackets", "a rare class", "two spellings of an accent"],
)
def test_an_unusual_first_example_stays(tmp_path, contents):
    assert cells(read(tmp_path, contents)) == [line.split(",") for line in contents.split()[1:]]


@settings(max_examples=40)
@given(st.lists(st.text('ab ,;"\n\u2028é', max_size=8), min_size=1, max_size=6), st.sampled_from(",;"))
def test_what_the_csv_module_writes_comes_back(tmp_path, texts, separator):
    with (tmp_path / "table.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("text", "label"), *((text, 1) for text in texts)])
    assert cells(read_table(tmp_path / "table.csv", ["text", "label"])) == [[text.strip(), "1"] for text in texts]


def test_an_example_whose_text_is_a_column_name_is_no_header(tmp_path):
    assert len(cells(read(tmp_path, "text\t1\ngood\t0\n"))) == 2
    assert len(cells(read(tmp_path, "text\tyes\ngood\tno\nfine\tyes\n"))) == 3


def test_lines_of_text_keep_their_commas(tmp_path):
    assert cells(read(tmp_path, "good, fun\nbad, dull\n", "a.txt", prose=True)) == [
        ["good, fun"],
        ["bad, dull"],
    ]
    assert cells(read(tmp_path, "Text\ngood, fun\nbad, dull\n", "a.csv")) == [["good, fun"], ["bad, dull"]]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("text\tlabel\ngood\t1\n\nbad\n", r"too few columns in line 4 of .*table\.tsv"),
        ("text,label\ngood,1\nbad, dull,0\n", "too many columns in line 3.*double quotes"),
        ("My reviews\ngood\t1\nbad\t0\n", "line 1 .* if it is a title"),
        ('{"text": "good"}\n{"text": bad}\n', "line 2 .* not valid JSON"),
        ('{"text": "good"}\n[1]\n', "line 2 .* not a JSON object"),
        (" \n", "is empty"),
        ('[\n{"text": "good"},\n{"text": bad}]', "line 3 .* not valid JSON"),
        ('[{"text": "good"}, "bad"]', "record 2 .* not a JSON object"),
        (b"PK\x03\x04\x14\0\x06\0\x08\0\xa5\xff", "not UTF-8 text"),
        ('text,label\nfine,1\n"so it opens,1\nplain,0\n', "A quote in line 3 .* none closes it"),
        ('text,label\n"so-called" art,1\n', "A quote in line 2 .* Put the whole cell in quotes"),
        ('"text" "label"\n"1" "a \\"b\\" c" 1\n', "A quote in line 2"),
        ('text\tlabel\n"a \\"b\\" c"\t1\n', "A quote in line 2"),
        ('"text"\t"label"\n"good"\t1\n"so-called" art\t0\n', "A quote in line 3"),
        ('text\tlabel\n"so it opens\t1\nplain\t0\nand closes"\t1\n', "quote in line 2 .* may be text, or open a cell"),
        ("good, fun;1\nbad, dull;0\n", "line 1 .* either semicolons or commas"),
        ("body,stars\ngood,1\nbad,0\n", "line 1 .* If that line is a header"),
        ("good,1\ntext,label\nbad,0\n", "Line 2 .* header, but line 1 may be an example"),
        ("text\tlabel\ngood\t1\t0.9\nbad\t0\t0.8\n", "too many columns in line 2"),
    ],
)
def test_refusals(tmp_path, contents, message):
    with pytest.raises(jaxpar.InputError, match=message):
        cells(read(tmp_path, contents))


def test_two_columns_of_one_name_are_refused(tmp_path):
    with pytest.raises(jaxpar.InputError, match="2 columns named text"):
        read(tmp_path, "text,Text,label\na,b,1\n").find("text")


@pytest.mark.parametrize("second", ["Text", "price, label, text"])
def test_a_later_line_of_text_is_no_header(tmp_path, second):
    lines = ["good, but long", second, "slow, dull, long"]
    assert cells(read(tmp_path, "\n".join(lines), "a.txt", prose=True)) == [[line] for line in lines]
