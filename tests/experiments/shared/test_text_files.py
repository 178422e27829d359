import pytest

import jaxpar
from experiments.shared.text_files import read_text

TEXT = "text,label\ngood,1\nun café très réussi,1\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_utf8_is_read_with_or_without_its_mark(tmp_path, encoding, end):
    (tmp_path / "a.csv").write_text(TEXT, encoding, newline=end)
    assert read_text(tmp_path / "a.csv") == read_text(tmp_path / "a.csv", "utf-8") == TEXT


@pytest.mark.parametrize(
    ("text", "encoding", "line"),
    [
        (TEXT, "cp1252", 3),
        ("text\n太差了\n", "gbk", 2),
        (TEXT, "utf-16", 1),
        ("text,label\n", "utf-16-le", 1),  # These bytes are valid UTF-8.
    ],
)
def test_another_encoding_is_refused_unless_it_is_named(tmp_path, text, encoding, line):
    (tmp_path / "a.csv").write_text(text, encoding, newline="\r\n")
    with pytest.raises(
        jaxpar.InputError, match=rf"a\.csv is not UTF-8 text: line {line} .* Save it as UTF-8.*--encoding"
    ):
        read_text(tmp_path / "a.csv")
    assert read_text(tmp_path / "a.csv", encoding) == text
