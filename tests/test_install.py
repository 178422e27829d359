"""The package as users get it: each extra alone, with no constraints, and used outside the checkout.

uv resolves each install anew and removes all else, but in one environment, so that JAX is unpacked and byte-compiled
once. With JAXPAR_TEST_RESOLUTION=lowest-direct, the same tests take the oldest versions that pyproject.toml allows.
"""

import importlib
import json
import os
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pytest
from packaging.requirements import Requirement

from tests.conftest import QUICK_COMPILER, ROOT
from tests.data.files import records, write_jsonl, write_parquet
from tests.experiments.shared.test_images import write_dicom
from tests.experiments.text.files import distilbert, reviews, write_tsv
from tests.experiments.video.datasets import ramp, write_video

pytestmark = pytest.mark.timeout(900)

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
# They bring gigabytes for accelerators, so they are just resolved. Each must bring this package.
FOR_HARDWARE = {"cuda12": "jax-cuda12-plugin", "cuda13": "jax-cuda13-plugin", "tpu": "libtpu", "pytorch": "torch"}
ONE_STEP = """
import jaxpar, numpy as np, optax
trainer = jaxpar.Trainer({"w": np.ones(1, "f")}, optax.sgd(1), lambda m, x: m["w"] * x, batch_size=2, callbacks=[%s])
trainer.fit([1.0, 1.0], steps=1, log_every=1)
"""


def uv(*arguments, folder):
    environment = {name: value for name, value in os.environ.items() if name != "UV_CONSTRAINT"}
    command = [importlib.import_module("uv").find_uv_bin(), "--quiet", *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, text=True, capture_output=True, check=False)
    if "libtpu was not found" in done.stderr and "403 Forbidden" in done.stderr:
        pytest.skip("the package index refuses to serve libtpu")
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    uv("build", "--python", sys.executable, "--out-dir", folder, ROOT, folder=folder)
    uv("venv", "--python", sys.executable, folder=folder)
    return folder


class Installed:
    def __init__(self, home, folder, resolution):
        self._home, self.folder, self._resolution = home, folder, resolution
        ours = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "XLA_", "JAX_")
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        self.environment |= {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": " ".join(QUICK_COMPILER)}

    def install(self, extra=None, *more):
        [wheel] = self._home.glob("*.whl")
        wanted = [f"{wheel}[{extra}]" if extra else wheel, *more]
        if self._resolution == "lowest-direct":
            wanted += [each for each in (*PROJECT["dependencies"], *EXTRAS.get(extra, ())) if "jaxpar" not in each]
        options = "--python", ".venv", "--exact", "--upgrade", "--resolution", self._resolution
        uv("pip", "install", *options, *wanted, folder=self._home)

    def python(self, *arguments):
        command = [self._home / ".venv/bin/python", *map(str, arguments)]
        return subprocess.check_output(command, cwd=self.folder, env=self.environment, text=True)

    def value(self, script):
        """Of the script's last line."""
        *lines, last = script.strip().splitlines()
        return json.loads(self.python("-c", "\n".join([*lines, f"import json; print(json.dumps({last}))"])))

    def experiment(self, *arguments):
        return json.loads(self.python("-m", "experiments", *arguments, "--json"))


@pytest.fixture
def user(home, tmp_path):
    return Installed(home, tmp_path, os.environ.get("JAXPAR_TEST_RESOLUTION", "highest"))


def test_every_dependency_is_bounded_and_every_extra_is_tried():
    for text in (*PROJECT["dependencies"], *(each for extra in EXTRAS.values() for each in extra)):
        operators = {each.operator for each in Requirement(text).specifier}
        assert text.startswith("jaxpar[") or "==" in operators or (">=" in operators and operators & {"<", "<="}), text
    used = {name.removeprefix("test_") for name in globals()}
    assert set(EXTRAS) - used == {*FOR_HARDWARE, "dev", "references"}  # The tests themselves use the last two.


@pytest.mark.external
def test_a_plain_install_runs_digits_and_the_selftest(user, home):
    user.install()
    homes = user.value("import experiments, jaxpar\n[experiments.__file__, jaxpar.__file__]")
    assert all(file.startswith(str(home)) for file in homes)

    print(user.python("-m", "jaxpar", "selftest", "--cpu-devices", 2, "--out", "selftest.json"))
    report = json.loads((user.folder / "selftest.json").read_text())
    assert report["device"] == "cpu" and {(each["part"], each["status"]) for each in report["results"]} == {
        *(("agreement", "passed"), ("resume", "passed"), ("machine", "measured"), ("rates", "measured")),
        *(("attention", "not measured"), ("memory", "not measured")),
    }

    del user.environment["XLA_FLAGS"]
    assert user.experiment("digits", "--devices", 4, "--out", "run")["accuracy"] >= 0.97


@pytest.mark.external
def test_hub(user):
    user.install("hub")
    ids = user.value("""
from jaxpar import models
bert, gpt2 = map(models.load_tokenizer, ["distilbert/distilbert-base-uncased", "distilbert/distilgpt2"])
[each.encode("Hello world").ids for each in (bert, gpt2)]
""")
    assert ids == [[101, 7592, 2088, 102], [15496, 995]]

    distilbert(user.folder / "model", attention_dropout=0)
    write_tsv(user.folder / "reviews.tsv", reviews(200))
    flags = "--weights", "model", "--data", "reviews.tsv", "--buckets", 1, "--max-length", 8, "--batch-size", 16
    assert user.experiment("text", *flags, "--epochs", 10, "--learning-rate", 0.02, "--devices", 1)["accuracy"] > 0.9

    write_jsonl(user.folder / "train.jsonl", [{"text": text} for text, _ in reviews(200)])
    flags = "--tokenizer", "model", "--data", "train.jsonl", "--decoder", 1, 16, 2, "--length", 16, "--steps", 2
    assert user.experiment("lm", *flags, "--devices", 1)["loss"] < 4

    user.install("hub", "pytest>=9")
    user.python("-m", "pytest", "--quiet", shutil.copy(ROOT / "tests/models/test_tokenizer.py", user.folder))


@pytest.mark.external
def test_regions(user):
    user.install("regions")
    distilbert(user.folder / "model")
    text, scores, similarity = user.value("""
import numpy as np
from experiments.regions.language import bert_score, merges, vocabulary
from experiments.regions.scoring.text import TextMetrics
text = "the film is very good, é"
words = vocabulary.Vocabulary.from_merges(merges.learn_merges([text] * 2))
[words.decode(np.array(words.encode(text))), TextMetrics()([text], [text]), bert_score.BertScore("model")(text, text)]
""")
    assert text == "the film is very good, é"
    assert [scores["bleu4"], scores["rouge_l"], similarity] == pytest.approx([1, 1, 1], abs=1e-4)


@pytest.mark.external
def test_meteor(user):
    user.install("meteor")
    if not shutil.which("java"):
        pytest.skip("it is installed, but using it needs Java")
    script = "from experiments.regions.scoring.meteor import meteor\nmeteor({'same': [('a small cat', 'a small cat')]})"
    assert user.value(script) == {"same": 1}


@pytest.mark.external
def test_video(user):
    user.install("video")
    write_video(user.folder / "clip.mp4", ramp(20))
    levels = user.value("""
import numpy as np, pathlib
from experiments.video.decode import read_video
[float(frame.mean()) for frame in read_video(pathlib.Path("clip.mp4"), lambda count: np.array([2, count - 1]))]
""")
    assert levels == pytest.approx([30, 115], abs=2.5)


@pytest.mark.external
def test_dicom(user):
    user.install("dicom")
    write_dicom(user.folder / "scan.dcm", np.array([[0, 100], [200, 400]], np.uint16))
    assert user.value("""
import pathlib
from experiments.shared.images import read_image
read_image(pathlib.Path("scan.dcm")).size
""") == [2, 2]


@pytest.mark.external
def test_shards(user):
    user.install("shards")
    write_parquet(user.folder / "a.parquet", records(3, 5))
    found = user.value("""
import google_crc32c, jaxpar, obstore.store, struct
from array_record.python.array_record_module import ArrayRecordWriter
example = bytes.fromhex("0a0d0a0b0a02696412051a030a0107")  # A tf.train.Example whose id is 7.
def checked(content):
    crc = google_crc32c.value(content)
    return content + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
open("a.tfrecord", "wb").write(checked(struct.pack("<Q", len(example))) + checked(example))
writer = ArrayRecordWriter("a.array_record", "group_size:1")
writer.write(example), writer.close()
[int(jaxpar.data.shards(f"a.{kind}")[0]["id"]) for kind in ("parquet", "tfrecord", "array_record")]
""")
    assert found == [3, 7, 7]


@pytest.mark.external
def test_wandb(user):
    user.install("wandb")
    settings = {"MODE": "offline", "BASE_URL": "http://127.0.0.1:9", "ERROR_REPORTING": "false"}
    settings |= dict.fromkeys(("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"), str(user.folder))
    user.environment |= {f"WANDB_{name}": value for name, value in settings.items()}
    user.python("-c", ONE_STEP % "jaxpar.WandB('tests')")
    assert b"train/loss" in next(user.folder.rglob("run-*.wandb")).read_bytes()


@pytest.mark.external
def test_mlflow(user):
    user.install("mlflow")
    settings = {
        "TRACKING_URI": (user.folder / "runs").as_uri(),
        "ALLOW_FILE_STORE": "true",
        "DISABLE_TELEMETRY": "true",
    }
    user.environment |= {f"MLFLOW_{name}": value for name, value in settings.items()}
    user.python("-c", ONE_STEP % "jaxpar.MLflow()")
    assert next(user.folder.rglob("metrics/train.loss")).read_text().split()[1:3] == ["1.0", "1"]


@pytest.mark.external
@pytest.mark.skipif(sys.platform != "linux", reason="XLA's GPU compiler needs Linux")
def test_plan(user):
    """On each JAX, XLA's GPU compiler gets every option that jaxpar has for it."""
    user.install("plan")
    sharded, fsdp, exact = user.value("""
import jaxpar
from jaxpar.tools.commands.selftest import workloads as w
work = w.Workload(lambda: w.ConvNet(32, 2), (8, 8, 3), 32)
step = work.build, w.optimizer(), w.loss, work.data(1)
cases = {}, {"strategy": "fsdp"}, {"exact": jaxpar.Exact(16)}
[jaxpar.plan(*step, batch_size=32, hardware="h100:16", **options).collectives for options in cases]
""")
    assert set(sharded) == {"all-reduce"} and "reduce-scatter" in fsdp and "all-gather" in exact


@pytest.mark.external
@pytest.mark.parametrize("extra", FOR_HARDWARE)
def test_an_extra_for_hardware_resolves(extra, home):
    (home / "wanted.txt").write_text(f"{next(home.glob('*.whl'))}[{extra}]")
    uv("pip", "compile", "--python", ".venv", "--output-file", f"{extra}.txt", "wanted.txt", folder=home)
    assert f"\n{FOR_HARDWARE[extra]}==" in (home / f"{extra}.txt").read_text()
