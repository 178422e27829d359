import os

import pytest

import jaxpar
from experiments.shared import caches
from experiments.shared.caches import scan
from experiments.shared.splits import Splits


class Names(list):
    @property
    def names(self):
        return self


def splits(**names):
    return Splits("DATA", {split: lambda rows=rows: Names(rows) for split, rows in names.items()}, list)


def rows(source):
    return [source[index] for index in range(len(source))]


def test_unsplit_data_holds_out_a_tenth_and_knows_it_again():
    names = [f"{number}.jpg" for number in range(30)]
    own = splits(train=names)

    assert len(own.val()) == 3 and sorted(rows(own.train()) + rows(own.val())) == sorted(names)
    assert rows(splits(train=names).test(own.facts())) == rows(own.val())
    assert rows(splits(train=names[1:]).test(own.facts())) == names[1:]


def test_a_test_split_never_validates():
    data = splits(train="ab", test="c")

    assert (data.train(), data.val(), data.test({})) == (["a", "b"], None, ["c"])
    assert splits(train="ab", val="v").test({}) == ["v"]


def test_too_little_data_is_explained():
    with pytest.raises(jaxpar.InputError, match="no train split, only val"):
        splits(val="a").train()
    with pytest.raises(jaxpar.InputError, match="one example"):
        splits(train="a").facts()


def test_a_scan_is_remembered_until_a_file_changes(tmp_path):
    files, looked = [tmp_path / "a", tmp_path / "absent"], []
    files[0].write_text("one")

    def look(file):
        looked.append(file)
        if not file.exists():
            raise jaxpar.InputError("unreadable")
        return file.read_text()

    assert scan("texts", files, look) == scan("texts", files, look) == ["one", None]
    assert len(looked) == 2
    before = files[0].stat()
    while files[0].stat().st_ctime_ns == before.st_ctime_ns:  # The file system's clock is coarse.
        files[0].write_text("two")
    os.utime(files[0], ns=(before.st_atime_ns, before.st_mtime_ns))  # As `cp -p` and `tar` do.
    assert scan("texts", files, look) == ["two", None]


def test_a_cache_is_built_anew_by_other_code(monkeypatch):
    assert [caches.cached("a", 1, lambda _, x=x: x)[1] for x in "xy"] == ["x", "x"]
    monkeypatch.setattr(caches, "_code", lambda: ["changed"])
    assert caches.cached("a", 1, lambda _: "y")[1] == "y"
