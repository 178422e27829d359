"""Against a small hub on the loopback address."""

import hashlib
import http.server
import json
import sys
import threading
import time

import numpy as np
import pytest
from safetensors.numpy import load_file, save

import jaxpar
from tests.experiments.text.files import distilbert

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`maker/tiny` in two shards, whose first revision had other classes."""
    client, revisions = pytest.importorskip("huggingface_hub"), {}
    for commit, classes in {OLD: ["x", "y"], NEW: ["a", "b", "c"]}.items():
        folder = distilbert(tmp_path / commit, classes)
        tensors = load_file(folder / "model.safetensors")
        places = {name: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, name in enumerate(tensors)}
        files = {shard: save({k: x for k, x in tensors.items() if places[k] == shard}) for shard in places.values()}
        files["model.safetensors.index.json"] = json.dumps({"weight_map": places}).encode()
        revisions[commit] = files | {name: (folder / name).read_bytes() for name in ("config.json", "vocab.txt")}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            revision, _, name = self.path.removeprefix("/maker/tiny/resolve/").partition("/")
            commit = {"main": NEW, "v1": OLD}.get(revision, revision)
            content = revisions.get(commit, {}).get(name)
            self.send_response(200 if content else 404)
            if commit in revisions:
                self.send_header("X-Repo-Commit", commit)
            if not content:
                self.send_header("X-Error-Code", "EntryNotFound" if commit in revisions else "RevisionNotFound")
            self.send_header("ETag", hashlib.sha1(content or b"").hexdigest())
            self.send_header("Content-Length", str(len(content or b"")))
            self.end_headers()
            return content or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    constants = {"ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
    constants |= {"HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}"}
    for name, value in (constants | {"HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    assert client.hf_hub_url("maker/tiny", "config.json").startswith(address)
    yield server
    server.shutdown()
    server.server_close()


def test_shards_revisions_and_the_cache_with_the_network_down(hub, tmp_path):
    def load_all():
        newest = jaxpar.models.load("maker/tiny")
        expected = load_file(tmp_path / NEW / "model.safetensors")
        np.testing.assert_equal(jaxpar.models.to_torch(newest), expected)
        assert newest.classes == ("a", "b", "c") and jaxpar.models.load_tokenizer("maker/tiny").token_to_id("good") == 5
        assert jaxpar.models.load("maker/tiny", revision="v1").classes == ("x", "y")
        assert len(jaxpar.models.read_weights(f"maker/tiny@{OLD}")["classifier.bias"]) == 2

    load_all()
    with pytest.raises(jaxpar.InputError, match=r"(?s)maker/tiny@v9 is not a local path.*404"):
        jaxpar.models.load("maker/tiny@v9")

    hub.shutdown()
    hub.server_close()
    start = time.monotonic()
    load_all()
    assert time.monotonic() - start < 15  # The client's retries would take longer for a single absent file.


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(jaxpar.InputError, match=r"jaxpar\[hub\]"):
        jaxpar.models.load("maker/tiny")
