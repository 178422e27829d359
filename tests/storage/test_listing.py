"""Which files `shards` reads, on a disk, in a bucket and from a server."""

import json
import os
import random
import time
from datetime import timedelta

import pytest

import jaxpar
from jaxpar import InputError
from jaxpar.data import shards
from jaxpar.data._shards import _listing
from jaxpar.storage import Location, _requests
from tests.data.files import ids_of, records, trainer, write_shards


def write(folder, files):
    """`files` gives each path the id of its one record, or its content."""
    for name, content in files.items():
        (Location.of(folder) / name).write(json.dumps({"id": content}) + "\n" if isinstance(content, int) else content)
    return folder


def ids(files, **options):
    return [record["id"] for record in shards(files, **options)]


@pytest.fixture
def told(monkeypatch):
    """What the listing logs."""
    lines = []
    monkeypatch.setattr(_listing._log, "info", lambda text, *values: lines.append(text % values))
    return lines


@pytest.fixture(params=["disk", "gcs"])
def root(request, tmp_path):
    return str(tmp_path / "disk") if request.param == "disk" else request.getfixturevalue("gcs")


def test_hidden_files_and_notes_are_named_and_a_glob_matches_whole_names(root, told):
    hidden = {"_temporary/0/train.jsonl": 7, ".ipynb_checkpoints/train.jsonl": 8, "t.jsonl/_SUCCESS": ""}
    data = {"a/pretrain.jsonl": 0, "a/train.jsonl": 1, "t.jsonl/part-0.jsonl": 2, "train.jsonl": 3}
    write(root, hidden | data | {"README.txt": "Notes", "dataset_info.json": 9})

    assert ids(root) == ids(f"{root}/") == [0, 1, 2, 3]
    assert told[0].endswith(
        "Left out: .ipynb_checkpoints/, README.txt, _temporary/, dataset_info.json, t.jsonl/_SUCCESS."
    )
    assert ids(f"{root}/**/*.jsonl") == [0, 1, 2, 3] and ids(f"{root}/**/train.jsonl") == [1, 3]
    assert ids(f"{root}/*.jsonl") == [2, 3] and ids(f"{root}/t.jsonl") == [2] and ids(f"{root}/?/t*") == [1]
    assert ids(f"{root}/_temporary") == ids(f"{root}/_*/*/*") == [7]
    for name in ("*.tar", "absent", "a/*/"):
        with pytest.raises(InputError, match="No file matches"):
            shards(f"{root}/{name}")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"b.jsonl": ""}, "b.jsonl has 0 bytes"),
        ({"b.csv": "id\n1"}, "b.csv beside shards"),
        ({"b.jsonl.part": 1}, "b.jsonl.part beside shards"),
        ({"vocab.json": 1}, "vocab.json beside shards"),
        ({"b.npy": "1"}, "differ in format"),
        ({"_delta_log/0.json": 1}, "Delta"),
        ({"metadata/v1.metadata.json": 1}, "Iceberg"),
        ({"test.jsonl": 1}, "several splits"),
        ({"trainset.jsonl": 1, "testData.jsonl": 2}, "several splits"),
        ({"label=0/b.jsonl": 1}, "different columns"),
        ({"train-0.jsonl": 1, "test-0.jsonl": 2}, "several splits"),
        ({"split=train/0.jsonl": 1, "split=val/0.jsonl": 2}, "several splits"),
        ({"train/0.jsonl": 1, "unsupervised/0.jsonl": 2}, "several splits"),
    ],
)
def test_a_folder_that_would_take_a_guess_is_refused(root, extra, message):
    write(root, {"a.jsonl": 0} | extra)
    with pytest.raises(InputError, match=message):
        shards(root)
    assert ids([f"{root}/a.jsonl"]) == [0]


def test_a_glob_or_a_format_settles_the_doubt_but_not_for_a_delta_table(root, told):
    write(root, {"trains.jsonl": 0, "values.jsonl": 1, "b.csv": "id\n1"})
    assert ids(root, format="jsonl") == ids(f"{root}/*.jsonl") == [0, 1] and told[0].endswith("Left out: b.csv.")
    with pytest.raises(InputError, match="Delta"):
        shards(f"{write(root, {'_delta_log/0.json': 1})}/*.jsonl")


def test_a_file_that_links_lead_to_is_read_once(tmp_path, told):
    write(tmp_path, {"data/v2/a.jsonl": 1, "blobs/9f86": 2, "test.jsonl": 3})
    links = {"latest": "v2", "b.jsonl": "../blobs/9f86", "c.jsonl": "../blobs/9f86", "up": "..", "v2/again": "."}
    for name, target in links.items():
        (tmp_path / "data" / name).symlink_to(target)
    assert ids(tmp_path / "data") == [2, 1] and "c.jsonl, latest/a.jsonl" in told[0]
    assert ids(tmp_path / "data/latest") == ids(tmp_path / "data/l*/*.jsonl") == [1]
    (tmp_path / "data/v3").symlink_to("unmounted")
    with pytest.raises(InputError, match=r"v3.*broken link"):
        shards(tmp_path / "data")


def test_hives_folders_give_the_columns_that_pyarrow_reads(tmp_path):
    pa, dataset = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.dataset")
    table = pa.table({"id": range(4), "label": [0, 10, None, -1], "site": ["a/b", "7", "é", "7"]})
    dataset.write_dataset(table, tmp_path, format="parquet", partitioning=["label", "site"], partitioning_flavor="hive")
    assert sorted(shards(tmp_path), key=lambda record: record["id"]) == table.to_pylist()
    assert list(shards(tmp_path / "**/*.parquet", columns=["label"])) == [{"label": x} for x in (-1, 0, 10, None)]


FOLDERS = ["", "", "a/", "a/b/", "a b [1]/", "é+/", "t.jsonl/", "_temporary/", ".cache/", "a/_x/", "train/", "test/"]
NAMES = ["0.jsonl", "1.jsonl", "a.jsonl", "a-.ndjson", "train.jsonl", "pretrain.jsonl", "_SUCCESS", ".0.jsonl.crc"]
NAMES += ["README.md", "_0.jsonl"]
ODD = ["x.csv", "y.json", "label=1/z.jsonl", "_delta_log/0.json"]
ASKED = ["", "", "/", "/a", "/*.jsonl", "/**/*.jsonl", "/**/train.jsonl", "/*/[01].*", "/a/**", "/a b [1]"]


@pytest.mark.parametrize("cloud", ["gcs", pytest.param("s3", marks=pytest.mark.external)])
def test_random_trees_give_the_same_records_or_the_same_refusal_on_a_disk_and_in_a_bucket(
    cloud, request, tmp_path, told
):
    def outcome(root, asked):
        told.clear()
        try:
            return list(shards(root + asked)), told[0].replace(root, "ROOT")
        except InputError as error:
            return None, str(error).replace(root, "ROOT")

    bucket, refused, read = request.getfixturevalue(cloud), 0, 0
    for seed in range(int(os.environ.get("JAXPAR_TREES", 25))):
        rng = random.Random(seed)
        paths = {
            rng.choice(FOLDERS) + rng.choice(ODD if rng.random() < 0.04 else NAMES) for _ in range(rng.randint(1, 9))
        }
        files = {path: "" if rng.random() < 0.03 else number for number, path in enumerate(sorted(paths))}
        roots = [write(f"{place}/{seed}", files) for place in (tmp_path / "disk", bucket)]
        for asked in ["", *rng.sample(ASKED, 2)]:
            (found, said), in_the_bucket = (outcome(root, asked) for root in roots)
            assert (found, said) == in_the_bucket, (seed, asked, files)
            refused, read = refused + (found is None), read + (found is not None)
            used = [record["id"] for record in found or ()]
            assert used == sorted(set(used))
            if found and not asked:
                left_out = said.partition("Left out: ")[2].removesuffix(".").split(", ")
                for path, number in files.items():
                    assert (number in used) != any(name and path.startswith(name) for name in left_out), (path, said)
    assert min(refused, read) > 10


def test_a_servers_outage_is_waited_for_and_its_refusal_is_never_skipped(stand_in, monkeypatch):
    monkeypatch.setenv("JAXPAR_SHARD_CACHE_GB", "0")
    monkeypatch.setattr(_requests, "_FIRST_PAUSE_SECONDS", 0.02)
    write_shards(stand_in.root / "runs", "jsonl", [100])
    presigned = f"{stand_in.url}/runs/part-00.jsonl?signature=secret"
    for address in (presigned, "s3://runs/part-00.jsonl"):
        source = shards(address)
        assert len(source) == 100
        stand_in.faults, stand_in.down_until = [500, "cut", 429, "cut"], time.monotonic() + 2 * (address == presigned)
        assert list(source) == records(0, 100) and not stand_in.faults

    source, stand_in.faults = shards(presigned), [403] * 99
    with pytest.raises(InputError, match=r"Can't read http\S+part-00.jsonl\..*403.*credentials") as caught:
        trainer(tolerance=jaxpar.Tolerance(unreadable_examples=999)).evaluate(ids_of(source))
    assert "secret" not in str(caught.value)
    for name, message in ((f"{stand_in.url}/*.jsonl", "HTTP can't list"), ("ftp://127.0.0.1/a.tar", "s3, gs, http")):
        with pytest.raises(InputError, match=message):
            shards(name)


@pytest.mark.external
def test_a_url_that_is_presigned_for_get(s3):
    import obstore

    file = Location.of(write(s3, {"a é+.jsonl": 5})) / "a é+.jsonl"
    url = obstore.sign(file.store._client, "GET", file.key, timedelta(minutes=5))
    assert ids(url) == [5]
    with pytest.raises(InputError, match="403"):
        shards(url + "0")


def test_the_disk_cache_spares_downloads_and_stays_within_its_bound(stand_in, tmp_path, monkeypatch):
    size = sum(path.stat().st_size for path in write_shards(stand_in.root / "x", "jsonl", [200] * 12).iterdir())
    for _ in range(2):
        assert len(list(shards(f"{stand_in.url}/x/part-{{00..11}}.jsonl"))) == 2400
    assert stand_in.sent.total() == size

    monkeypatch.setenv("JAXPAR_CACHE", str(tmp_path / "small"))
    monkeypatch.setenv("JAXPAR_SHARD_CACHE_GB", str(size / 3e9))
    assert list(shards(f"{stand_in.url}/x/part-{{00..11}}.jsonl")) == records(0, 2400)
    assert 0 < sum(entry.stat().st_size for entry in os.scandir(tmp_path / "small" / "ranges")) <= size / 3
