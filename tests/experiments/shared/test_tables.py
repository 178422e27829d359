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
        CLEAN.replace("a good, warm film", '"a good, warm film"').replace("\n", "\r\n").encode("utf-16"),
        "\n" + CLEAN.replace("\n", "\n\n \n\t\n"),
        CLEAN.rstrip(),
        CLEAN.replace("NA", "NA\0"),
        CLEAN.replace("\t", " \t ").replace("\n", " \n "),
        CLEAN.replace("\n", "\t\t\n"),
        CLEAN.replace("text\tlabel", "TEXT\tLabel"),
        "Reviews, from the text of March\n\n" + CLEAN,
        "Label\t\n" + CLEAN,
        CLEAN.partition("\n")[2],
        CLEAN.replace("null", "text\tlabel\nnull"),
        "".join(f'"{text}"\t"{label}"\n' for text, label in [["text", "label"], *ROWS]),
        COMMAS,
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


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("cp1252", ["un café très réussi", "“dull” \u2013 5 €"]),
        ("gbk", ["这部电影很好看", "太差了"]),
        ("utf-8", ["BMW", "😀 Ã©"]),
    ],
)
def test_the_encoding_is_detected_and_a_guess_is_shown(tmp_path, caplog, encoding, texts):
    rows = [[text, "1"] for text in texts]
    assert cells(read(tmp_path, "".join(f"{text},1\r\n" for text in texts).encode(encoding), "a.csv")) == rows
    assert ("give --encoding" in caplog.text) == (encoding != "utf-8")


def test_a_given_encoding_overrules(tmp_path):
    contents = "text,label\nświetny żart,1\n".encode("cp1250")
    assert cells(read(tmp_path, contents, encoding="cp1250")) == [["świetny żart", "1"]]
    with pytest.raises(jaxpar.InputError, match="not utf-8 text"):
        read(tmp_path, contents, encoding="utf-8")


@pytest.mark.parametrize(("yes", "no"), [("1", "0"), ("yes", "no")])
@pytest.mark.parametrize("label_first", [False, True])
@pytest.mark.parametrize(
    "text", ["a\tb", "a\nb", "a\tb c\nd", "a b\nc d\te", 'a "b"\n\nc', "a, b", "x" * 200_000], ids=len
)
def test_quoted_cells_between_tabs(tmp_path, text, label_first, yes, no):
    rows = [row[:: -1 if label_first else 1] for row in (["text", "label"], ["fine", yes], [text, no], ["ok", yes])]
    with (tmp_path / "a.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows(rows)
    assert cells(read_table(tmp_path / "a.tsv", ["text", "label"])) == rows[1:]


def test_quotes_as_r_escapes_them(tmp_path):
    assert cells(read(tmp_path, '"text" "label"\n"1" "a \\"b\\" c" 1\n')) == [["1", 'a "b" c', "1"]]


@pytest.mark.parametrize("mark", [" ", "\t"])
@pytest.mark.parametrize("numbered", [False, True])
def test_rs_write_table_with_a_line_break_in_a_text(tmp_path, mark, numbered):
    rows = [[str(n)] * numbered + [text, "1"] for n, text in enumerate(["a good film", "two\nlines", "fine"], 1)]
    lines = [[*(f'"{cell}"' for cell in row[:-1]), row[-1]] for row in rows]
    assert cells(read(tmp_path, "\n".join(map(mark.join, [['"text"', '"label"'], *lines])))) == rows


@pytest.mark.timeout(20)
def test_quotes_that_never_close_take_linear_time(tmp_path):
    assert len(cells(read(tmp_path, "text,label\n" + 'x","y\n' * 20_000))) == 20_000


def test_columns_are_found_in_any_order_and_case(tmp_path):
    table = read(tmp_path, "Row ID;LABEL;Text\n1;0;bad\n")
    assert [table.find("sentence", "text"), table.find("label"), table.find("row_id"), table.find("x")] == [
        2,
        1,
        0,
        None,
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_quote_that_never_closes_between_tabs_is_text(tmp_path, encoding):
    table = read(tmp_path, 'text\tlabel\n"so it opens\t1\nplain\t0\nand closes"\t1\n'.encode(encoding))
    assert cells(table) == [['"so it opens', "1"], ["plain", "0"], ['and closes"', "1"]]


def test_plain_tsv_keeps_its_quotes_but_undoes_doubled_ones(tmp_path):
    table = read(tmp_path, '"great"\t1\n"so-called" art\t0\n"a ""b"" c"\t1\n')
    assert [text for text, _ in cells(table)] == ['"great"', '"so-called" art', 'a "b" c']


def test_a_quote_that_never_closes_between_commas_is_text(tmp_path):
    table = read(tmp_path, 'text,label\n"so it opens,1\nplain,0\n"two\nlines, quoted",1\nlast,0')
    assert cells(table) == [['"so it opens', "1"], ["plain", "0"], ["two\nlines, quoted", "1"], ["last", "0"]]
    assert [row.line for row in table.rows()] == [2, 3, 4, 6]


@settings(max_examples=100)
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
        (b"PK\x03\x04\x14\0\x06\0\x08\0\xa5\xff", "not plain text. Save or export it as text"),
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
