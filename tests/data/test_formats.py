"""What each library writes reads back equal, and what is damaged is named."""

import gzip
import io
import json
import os
import sys
import tarfile
import tracemalloc

import numpy as np
import pytest

import jaxpar
from jaxpar import InputError
from jaxpar.data import shards
from tests.data import files
from tests.data.files import FORMATS, ids_of, plain, records, trainer, write_shards


def read_all(source):
    """The records that can be read, and the messages of the others."""
    found, messages = [], []
    for index in range(len(source)):
        try:
            found.append(plain(source[index]))
        except InputError as error:
            messages.append(str(error))
    return found, messages


@pytest.mark.parametrize("suffix", FORMATS)
def test_unequal_and_empty_files_read_back_equal_from_disk_and_over_http(suffix, tmp_path, server):
    folder = write_shards(tmp_path / "set [1]", suffix, [150, 1 if suffix in ("jsonl", "tfrecord") else 0, 1, 40])
    count = 191 + (suffix in ("jsonl", "tfrecord"))  # Without records, those would have no bytes, which is refused.
    (folder / "dataset_info.json").write_text("{\n}")
    (folder / "_SUCCESS").touch()
    for location in (folder, f"{server.url}/set%20%5B1%5D/part-{{00..03}}.{suffix}"):
        assert [plain(record) for record in shards(location)] == records(0, count)

    source = shards(folder)
    source[3].clear()
    assert plain(source[np.int64(3)])["id"] == 3 and plain(source[-1])["id"] == count - 1
    scores = trainer(devices=8, batch_size=20).evaluate(ids_of(source))
    assert (scores["examples"], scores["total"]) == (count, sum(range(count)))


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_truncated_file_is_named_and_can_be_skipped(suffix, tmp_path, caplog):
    folder = write_shards(tmp_path, suffix, [20, 300, 20])
    cut = folder / f"part-01.{suffix}"
    os.truncate(cut, cut.stat().st_size // 2 + 3)
    found, [message] = read_all(shards(folder))
    assert str(cut) in message and ("cut short" in message or "line" in message)
    assert found == records(0, len(found) - 20) + records(320, 340)
    assert len(found) > 100 or suffix in ("parquet", "array_record")  # Theirs is the index that is lost.

    with pytest.raises(InputError, match=f"part-01.{suffix}.*\n.*skip limit"):
        trainer().evaluate(ids_of(shards(folder)))
    scores = trainer(tolerance=jaxpar.Tolerance(unreadable_examples=1)).evaluate(ids_of(shards(folder)))
    assert (scores["examples"], scores["unreadable"]) == (len(found), 1)


@pytest.mark.parametrize("suffix", FORMATS)
def test_damage_anywhere_never_gives_a_wrong_record_in_silence(suffix, tmp_path):
    path = tmp_path / f"a.{suffix}"
    files.WRITERS[suffix](path, records(0, 60), **({"write_page_checksum": True} if suffix == "parquet" else {}))
    sound, noticed = path.read_bytes(), 0
    assert read_all(shards(path)) == (records(0, 60), [])
    places = np.random.default_rng(0).integers(20, len(sound.rstrip(b"\0")) - 8, 25)
    if suffix == "tar":  # Only its headers have checksums.
        with tarfile.open(path) as archive:
            places = [member.offset_data - 510 for member in archive.getmembers()[3::7]]
    elif suffix == "array_record":  # Not the padding between its chunks and its index.
        places %= 4000
    for number, place in enumerate(places):
        path.write_bytes(sound[:place] + bytes([sound[place] ^ 0xFF]) + sound[place + 1 :])
        os.utime(path, ns=(number, number))
        found, messages = read_all(shards(path))
        assert all(record in records(0, 60) for record in found) and all(path.name in each for each in messages)
        assert len(found) == 60 or messages
        assert len(found) >= 59 or suffix in ("parquet", "jsonl.gz", "array_record")
        noticed += bool(messages)
    assert noticed > 5


def test_json_lines_as_people_save_them(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_bytes(
        b'\xef\xbb\xbf{"a": 1}\r\n\r\n  {"a": "\xe2\x80\xa8", "b": 2} \r\n{"a":\n[1]\n{"a": "\xe9"}\n{"a": 3}'
    )
    source = shards(path)
    assert len(source) == 6 and [source[n]["a"] for n in (0, 1, 5)] == [1, "\u2028", 3]
    for index, fault in ((2, "line 4: it isn't valid JSON"), (3, "line 5: it holds a list"), (4, "line 6: .* UTF-8")):
        with pytest.raises(InputError, match=fault):
            source[index]
    others = {
        "JSON Lines": json.dumps([{"a": 1}]).encode(),
        "UTF-8": "{}".encode("utf-16"),
        "gzip": gzip.compress(b"{}"),
    }
    for cause, content in others.items():
        path.write_bytes(content)
        with pytest.raises(InputError, match=f"a.jsonl: it is.* {cause}"):
            shards(path)


@pytest.mark.parametrize("kind", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_with_long_names_folders_and_the_litter_of_macos(kind, tmp_path):
    (deep := tmp_path / "in" / ("é" * 70)).mkdir(parents=True)
    for name in ("._0.JPG", "0.JPG", "0.cls", "1.JPG", "1.cls", "README"):
        (deep / name).write_text(name)
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz", format=kind) as archive:
        archive.add(deep, deep.name)
    expected = [{"__key__": f"{deep.name}/{n}", "jpg": b"%d.JPG" % n, "cls": b"%d.cls" % n} for n in range(2)]
    assert list(shards(tmp_path / "a.tar.gz")) == expected


def write_members(path, members, **options):
    """A member is a name with bytes, or with a kind of link and its target."""
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w", **options) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (info.type, info.linkname), content = content, b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


@pytest.mark.parametrize(("name", "kind"), [("a.tar", tarfile.GNU_FORMAT), ("a.tar.gz", tarfile.PAX_FORMAT)])
def test_a_tar_with_scattered_members_or_links_gives_whole_samples(name, kind, tmp_path):
    top, meta = "./" + "d" * 120, ("./__meta__/info.json", b"{}")
    expected = [{"__key__": f"{top}/{n}", "jpg": bytes([n]) * 3000, "cls": b"7"} for n in range(9)]
    members = [(f"{each['__key__']}.{ending}", each[ending]) for each in expected for ending in ("jpg", "cls")]
    linked = members.copy()
    linked[3] = members[3][0], (tarfile.LNKTYPE, members[1][0])
    linked[5] = members[5][0], (tarfile.SYMTYPE, "8.cls")
    for each in (members, members[::2] + members[::-2], linked):
        assert list(shards(write_members(tmp_path / name, [meta, *each], format=kind))) == expected

    with pytest.raises(InputError, match=r"a.tar.*0.cls is a link to ../x.*--dereference"):
        shards(write_members(tmp_path / name, [("0.cls", (tarfile.SYMTYPE, "../x"))]))
    os.truncate(path := write_members(tmp_path / "cut.tar", members[::2] + members[1::2], format=kind), 50_000)
    found, [message] = read_all(shards(path))
    assert not found and "may have lost a member" in message


@pytest.mark.parametrize("suffix", ["gz", "zst"])
def test_a_large_compressed_shard_is_read_in_flat_memory(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxpar.data._shards._framed._MOST_HELD", 1 << 20)
    rows = [{"id": n, "text": f"{n} " * 1000} for n in range(2000)]
    files.write_jsonl(path := tmp_path / f"a.jsonl.{suffix}", rows)
    tracemalloc.start()
    try:
        source = shards(path)
        is_equal = [source[n] == rows[n] for n in np.random.default_rng(0).permutation(2000)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert all(is_equal) and len(source) == 2000 and peak < 2e6  # Unpacked, the file has 9 MB.

    os.truncate(path, path.stat().st_size * 3 // 4)
    *kept, lost = range(len(source := shards(path)))
    assert len(kept) > 500 and [source[n] for n in kept] == rows[:lost]
    with pytest.raises(InputError, match="cut short"):
        source[lost]


@pytest.mark.parametrize("value", [None, "seven", [None, 1]])
@pytest.mark.parametrize("batch_size", [1, 8])
def test_a_missing_value_is_named_by_file_and_line_and_can_be_skipped(value, batch_size, tmp_path):
    rows = [{"y": value if n == 2 else n, "note": None if n % 2 else "text", "never": None} for n in range(10)]
    files.write_jsonl(path := tmp_path / "a.jsonl", rows)
    for row in rows:
        row["y"] = None if row is rows[0] else 1
    files.write_jsonl(first := tmp_path / "first.jsonl", rows)
    with pytest.raises(InputError, match=r"a.jsonl, line 3.*'y' is null or not a number"):
        trainer("y", batch_size=batch_size).evaluate(shards(path))
    tolerant = trainer("y", batch_size=batch_size, tolerance=jaxpar.Tolerance(unreadable_examples=1))
    assert [tolerant.evaluate(shards(each))["total"] for each in (path, first)] == [43, 9]


def test_parquet_gives_the_values_of_pyarrow_and_reads_only_chosen_columns(tmp_path, server):
    noise = np.random.default_rng(0)
    rows = [
        {"n": n, "f": n / 2, "gap": n or None, "xs": [0.5] * n, "image": {"bytes": noise.bytes(9000), "path": None}}
        for n in range(9)
    ]
    files.write_parquet(tmp_path / "a.parquet", rows, group=4, write_statistics=False)
    assert list(shards(tmp_path / "a.parquet")) == rows
    assert list(shards(f"{server.url}/a.parquet", columns=["xs"])) == [{"xs": row["xs"]} for row in rows]
    assert server.sent.total() < 9000


@pytest.mark.external
def test_a_feature_is_a_single_value_only_if_it_is_in_every_file(tmp_path):
    files.write_tfrecord(tmp_path / "a.tfrecord-00000-of-00002", records(0, 1))
    files.write_tfrecord(tmp_path / "b.tfrecord", records(1, 3))
    (tmp_path / "b.tfrecord.gz").write_bytes(gzip.compress((tmp_path / "b.tfrecord").read_bytes()))
    shapes = [(np.shape(record["id"]), record["tokens"].shape) for record in shards(tmp_path)]
    assert shapes == [((), (count,)) for count in (1, 8, 15, 8, 15)]


def test_array_records_that_are_no_examples_come_as_bytes(tmp_path):
    raw = [b"", b"\n\x00", *(b"record %d" % n for n in range(50))]
    files.write_array_record(tmp_path / "a.array_record", raw, "group_size:7")
    assert list(shards(tmp_path)) == [{"record": each} for each in raw]


def test_token_arrays(tmp_path):
    tokens = np.random.default_rng(0).integers(60_000, size=5000)
    np.save(tmp_path / "rows.npy", tokens.reshape(50, 100).astype(">i4"))
    np.save(tmp_path / "flat.npy", tokens)
    tokens.astype(np.uint16).tofile(tmp_path / "raw.bin")
    tokens.astype(np.uint32).tofile(tmp_path / "wide.bin")
    header = np.pad(np.array([20240520, 1, 5000], "<i4"), (0, 253))
    (tmp_path / "llm-c.bin").write_bytes(header.tobytes() + tokens.astype("<u2").tobytes())

    def rows(name, **options):
        return [record["tokens"] for record in shards(tmp_path / name, **options)]

    np.testing.assert_array_equal(rows("rows.npy"), tokens.reshape(50, 100))
    for name, options in (("flat.npy", {}), ("raw.bin", {}), ("llm-c.bin", {}), ("wide.bin", {"dtype": "uint32"})):
        np.testing.assert_array_equal(np.concatenate(rows(name, **options)), tokens)
        np.testing.assert_array_equal(rows(name, length=300, **options), tokens[:4800].reshape(16, 300))
    with pytest.raises(InputError, match=r"wide.bin.*dtype="):
        shards(tmp_path / "wide.bin")
    os.truncate(tmp_path / "rows.npy", 128 + 400 * 7 + 5)
    with pytest.raises(InputError, match=r"rows.npy, record 7: the file is cut short"):
        rows("rows.npy")


def test_files_whose_columns_differ(tmp_path):
    files.write_parquet(tmp_path / "a.parquet", [{"x": 1, "y": 2}])
    files.write_parquet(tmp_path / "b.parquet", [{"y": 3, "x": "one"}])
    files.write_jsonl(tmp_path / "a.jsonl", [{"x": 1, "y": 2}, {"x": 1, "y": 2, "note": 3}])
    files.write_jsonl(tmp_path / "b.jsonl", [{"x": 1}])
    with pytest.raises(InputError, match=r"columns differ: 'x' is int in \S+a.parquet, but string in \S+b.parquet"):
        shards(tmp_path / "*.parquet")
    with pytest.raises(InputError, match=r"columns differ: \S+a.jsonl has 'y', but \S+b.jsonl has only \['x'\]"):
        shards(tmp_path / "*.jsonl")
    with pytest.raises(InputError, match="no column 'z'"):
        shards(tmp_path / "*.jsonl", columns=["z"])
    assert list(shards(tmp_path / "*.parquet", columns=["y"])) == [{"y": 2}, {"y": 3}]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("*.tar", {}, r"No file matches \S+\*.tar"),
        ("gone.jsonl", {}, "No file matches"),
        ("", {}, "may be data too"),
        ("c.bin.gz", {}, "Unpack it first"),
        ("d.jsonl.xz", {}, "Unpack it first"),
        ("a.jsonl", {"lanes": 8}, "Pass strands=8"),
        ("notes", {}, "Pass format="),
        ("a.jsonl", {"strands": 6}, "power of two"),
        ("a.jsonl", {"length": 6}, "length is for"),
        ("a.jsonl", {"columns": "text"}, "list of names"),
        ("a{0..99999999999}.jsonl", {}, "at most"),
    ],
)
def test_bad_arguments(name, options, message, tmp_path):
    for each in ("a.jsonl", "b.npy", "c.bin.gz", "d.jsonl.xz", "notes"):
        (tmp_path / each).write_text("{}")
    with pytest.raises(InputError, match=message):
        shards(tmp_path / name, **options)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    (tmp_path / "a.parquet").write_bytes(b"PAR1")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(InputError, match=r"jaxpar\[shards\]"):
        shards(tmp_path)
