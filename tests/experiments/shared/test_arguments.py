import csv
import json
import subprocess
import sys

import pytest

from experiments.cifar.settings import CifarSettings
from experiments.shared import catalog, cli
from experiments.shared.config import saved_values, typed_values
from experiments.shared.text_files import write_csv


def test_help_imports_no_jax():
    script = f"""
import contextlib, sys
from experiments.shared.cli import main
for arguments in [["--help"], *([name, "--help"] for name in {catalog.names()})]:
    with contextlib.suppress(SystemExit):
        main(arguments)
sys.exit(" ".join({{"jax", "numpy"}} & set(sys.modules)) or 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert (done.returncode, done.stderr) == (0, "")
    assert all(word in done.stdout for word in ("digits", "cifar", "predict", "--batch-size", "--mix-alpha"))


def test_the_default_is_to_train_digits():
    assert cli.parse([]) == ("digits", "train", {})
    assert cli.parse(["--devices=2", "--json"]) == ("digits", "train", {"devices": 2, "json": True})


def test_steps_alone_replace_the_default_epochs():
    assert cli.parse(["digits", "--steps", "5"])[2] == {"steps": 5, "epochs": None}
    assert cli.parse(["digits", "--steps", "5", "--epochs", "2"])[2] == {"steps": 5, "epochs": 2}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.toml", b"batch-size = 8\nseed = 3\nlearning_rate = 1"),
        ("a.toml", "batch_size = 8\r\nseed = 3\r\nlearning_rate = 1.0\r\n".encode("utf-8-sig")),
        ("a.json", '{"batch_size": 8.0, "seed": 3, "learning_rate": 1}'.encode("utf-8-sig")),
        ("a.txt", b' {"batch_size": 8, "seed": 3, "learning_rate": 1}'),
        ("a.yaml", b"# Mine\r\nbatch-size: 8\r\nseed: 5\r\nlearning_rate: 1e0\r\n"),
    ],
)
def test_flags_win_over_the_config_file_even_at_their_default(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)

    given = cli.parse(["digits", "--seed", "0", "--config", str(tmp_path / name)])[2]

    assert given == {"batch_size": 8, "seed": 0, "learning_rate": 1.0, "config": str(tmp_path / name)}
    assert type(given["batch_size"]) is int


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("batch_sise = 8", "unknown setting 'batch_sise'. Did you mean batch_size?"),
        ("batch_size = 'many'", "batch_size must be a whole number, not 'many'"),
        ("batch_size = true", "batch_size must be a whole number"),
        ("strategy = 'ddp'", "one of auto, sharded, pmap, fsdp"),
        ("batch_size = 1\nbatch-size = 2", "sets batch_size twice"),
        ('{"seed": 1, "seed": 2}', "seed twice"),
        ("batch_size: 8", "not valid TOML"),
        ('{"batch_size": 8,}', "not valid JSON"),
    ],
)
def test_a_bad_config_file_is_explained(tmp_path, capsys, content, message):
    (tmp_path / "a.cfg").write_text(content)

    assert cli.main(["digits", "--config", str(tmp_path / "a.cfg")]) == 2
    error = capsys.readouterr().err
    assert message in error and "a.cfg" in error


@pytest.mark.parametrize(
    ("content", "message"),
    [("seed: 1\nseed: 2", "seed twice"), ("seed: [", "not valid YAML"), ("seed: !!python/name:os.getcwd", "not valid")],
)
def test_a_bad_yaml_file_is_explained(tmp_path, capsys, content, message):
    (tmp_path / "a.yml").write_text(content)

    assert cli.main(["digits", "--config", str(tmp_path / "a.yml")]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("digts", "Did you mean digits?"),
        ("shared", "no experiment 'shared'"),
        ("eval", "Name the experiment first"),
        ("digits evl", "Did you mean eval?"),
        ("digits --batchsize 4", "Did you mean --batch-size?"),
        ("digits --batch-size 0", "--batch-size must be greater than 0"),
        ("digits --batch-size many", "--batch-size"),
        ("digits --learning-rate nan", "--learning-rate must be greater than 0"),
        ("digits --encoding klingon", "'klingon' is unknown"),
        ("digits --strategy ddp", "pmap"),
        ("digits --checkpoint best", "not for training"),
        ("digits --config missing.toml", "missing.toml: No such file"),
        ("digits eval", "--out"),
        ("cifar", "needs --data"),
        ("cifar --data x --depth 18", "6n + 2"),
    ],
)
def test_bad_arguments_give_status_2_and_the_fix(capsys, arguments, message):
    with pytest.raises(SystemExit) as stop:
        sys.exit(cli.main(arguments.split()))

    output = capsys.readouterr()
    assert (stop.value.code, output.out) == (2, "")
    assert message in output.err


@pytest.mark.parametrize("data", ["pictures", "tfds:mnist", "http://127.0.0.1/a.zip"])
def test_saved_settings_come_back_with_absolute_paths(tmp_path, monkeypatch, data):
    monkeypatch.chdir(tmp_path)
    saved = json.dumps(saved_values(CifarSettings(data=data, tree="tens", clip_norm=None, devices=8, json=True)))

    restored = CifarSettings(**typed_values(json.loads(saved), CifarSettings, origin="the run"))

    assert restored == CifarSettings(data=data if ":" in data else str(tmp_path / data), tree="tens", clip_norm=None)


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    write_csv(tmp_path / "a.csv", ["name"], [["=1+1"], ["=5"], ["-1"], [-2.5], ['猫, "é"']])

    with (tmp_path / "a.csv").open(encoding="utf-8", newline="") as file:
        assert list(csv.reader(file)) == [["name"], ["'=1+1"], ["'=5"], ["-1"], ["-2.5"], ['猫, "é"']]
