"""`sft`, `dpo` and `grpo` from the command line, on tiny random models."""

import json
import math
import signal

import numpy as np
import pytest

import jaxpar
from experiments.shared.cli import main
from experiments.shared.texts import preference
from jaxpar.tools.commands.digest import Snapshot
from tests.experiments.shared.commands import python, refusal, run
from tests.experiments.tuning.files import flags, record, turn, written
from tests.lm import tiny

ONE_LAYER = {"num_hidden_layers": 1}


@pytest.mark.slow
def test_a_model_is_tuned_asked_exported_and_aligned(tmp_path, capsys):
    records = [{"messages": turn("user", str(n)) + turn("assistant", "ok")} for n in range(40)]
    given, out = (
        flags("sft", tmp_path, records, dtype="bfloat16", hidden_size=64, eos_token_id=tiny.START, **ONE_LAYER),
        ["--out", tmp_path / "run", "--devices", 2],
    )
    before = run(capsys, "sft", "eval", *given, "--devices", 1)
    rates = ["--lora", 8, "--epochs", 30, "--learning-rate", 0.03, "--eval-every-epochs", 99, "--save-every-epochs", 99]
    assert main(list(map(str, ["sft", *given, *out, *rates, "--json"]))) == 0
    printed = "".join(output := capsys.readouterr())
    after = json.loads(output.out.splitlines()[-1])
    assert "4,928 of 49,152 weights learn." in printed and "Before training: loss " in printed
    assert (before["tokens"], after["tokens"]) == (40 * 3, 4 * 3) and after["loss"] < before["loss"] / 2

    assert run(capsys, "sft", "generate", *out, "--max-tokens", 5)["accuracy"] == 1
    lines = (tmp_path / "run-predictions" / "answers.jsonl").read_text().splitlines()
    assert json.loads(lines[0]) == {"prompt": turn("user", "36"), "answer": "ok", "expected": "ok"}
    held_out = written(tmp_path / "held.jsonl", records[36:])
    for name, more in (("merged", []), ("adapter", ["--adapter"])):
        run(capsys, "sft", "export", *out, "--to", tmp_path / name, *more)
        assert jaxpar.lm.end_tokens(jaxpar.models.load(tmp_path / name)) == (tiny.IM_END, tiny.START)
        again = run(
            capsys, "sft", "eval", "--weights", tmp_path / name, "--data", held_out, "--length", 64, "--devices", 1
        )
        assert again["loss"] == pytest.approx(after["loss"], rel=1e-4)

    pairs = written(tmp_path / "pairs.jsonl", [record("dpo", n) for n in range(10)])
    aligned = ["--out", tmp_path / "aligned", "--devices", 2]
    scores = run(
        capsys, "dpo", "--weights", tmp_path / "run", "--data", pairs, *aligned, "--steps", 4, "--learning-rate", 1e-3
    )
    assert scores["loss"] < math.log(2) and scores["accuracy"] == 1
    assert run(capsys, "dpo", "generate", *aligned, "--prompt", "7", "--max-tokens", 5) == {"answer": "ok"}
    assert "started from another" in refusal(capsys, "dpo", "export", *aligned, "--to", tmp_path / "no", "--adapter")


KILLED = """
import os, signal, sys, jaxpar
from experiments.shared import cli, tuning

class Kill(jaxpar.Callback):
    def on_step(self, trainer, logs):
        if trainer.step == 2:
            trainer.save()
        if trainer.step == 3:
            os.kill(os.getpid(), signal.SIGKILL)

options = tuning.Tuning.trainer_options
tuning.Tuning.trainer_options = lambda self: options(self) | {"callbacks": [Kill()]}
tuning.Tuning.before_training = lambda *_: None
cli.main(sys.argv[1:])
"""


@pytest.mark.slow
@pytest.mark.promise
@pytest.mark.parametrize("recipe", ["sft", "dpo", "grpo"])
def test_an_exact_run_has_one_digest_on_one_and_four_devices_and_across_a_kill(recipe, tmp_path, capsys):
    given = [recipe, *flags(recipe, tmp_path, **ONE_LAYER), "--exact", 4, "--steps", 4, "--batch-size", 5]
    given += ["--learning-rate", 0.01, *["--lora", 2] * (recipe != "sft")]
    assert python("-c", KILLED, *given, "--devices", 1, "--out", tmp_path / "killed").returncode == -signal.SIGKILL
    scores = [run(capsys, *given, "--devices", 4, "--out", tmp_path / name) for name in ("killed", "whole")]
    killed, whole = (Snapshot(tmp_path / name, "latest").digest for name in ("killed", "whole"))
    assert killed == whole and scores[0] == scores[1]
    start, end = Snapshot(tmp_path / "killed", 2).digest, killed
    assert start != end


@pytest.mark.slow
def test_grpo_raises_its_reward_with_split_weights_and_a_broken_reward_stops_it(tmp_path, capsys, said):
    given = ["grpo", *flags("grpo", tmp_path, **ONE_LAYER), "--devices", 2, "--strategy", "fsdp", "--log-every", 1]
    run(capsys, *given, "--steps", 24, "--learning-rate", 0.05, "--out", tmp_path / "run")
    lines = map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines())
    rewards = [line["reward"] for line in lines if line["kind"] == "train"]
    assert np.mean(rewards[-4:]) > np.mean(rewards[:4]) + 2
    assert "Give --reward" in refusal(capsys, "grpo", "eval", "--out", tmp_path / "run")
    broken = ["--reward", f"{tmp_path}/rewards.py:broken"]
    assert "has the reward" in refusal(capsys, *given, *broken, "--steps", 30, "--out", tmp_path / "run")
    assert run(capsys, "grpo", "eval", "--out", tmp_path / "run", *broken, "--devices", 2)["reward"] is None
    assert any("failed on the answers to" in message for message in said)


@pytest.mark.parametrize(
    ("recipe", "bad", "more", "message"),
    [
        ("sft", {"messages": turn("user", "a")}, [], "nothing to train on"),
        ("sft", {"prompt": "a", "completion": ""}, [], "completion is empty"),
        ("sft", {"prompt": "a", "completion": "b" * 70}, [], "72 tokens, more than --length 64"),
        ("sft", {"prompt": "a" * 70, "completion": "b"}, ["--cut"], "Nothing is left to train on"),
        ("sft", {"conversations": []}, [], "has the fields conversations, but needs messages"),
        ("dpo", {"chosen": "a", "rejected": "b"}, [], "both answers must start with it"),
        ("grpo", {"prompt": "a" * 70}, [], "prompt has 70 tokens"),
    ],
)
def test_a_bad_record_is_named_before_training(recipe, bad, more, message, tmp_path, capsys):
    records = [record(recipe, n) for n in range(6)]
    error = refusal(capsys, recipe, *flags(recipe, tmp_path, [*records[:3], bad, *records[3:]]), *more, "--devices", 1)
    assert message in error and "line 4" in error


def test_a_prompt_that_both_answers_start_with_is_found():
    assert preference({"chosen": "It is blue.", "rejected": "It is green."}) == ("It is", " blue.", " green.")
    question, answers = turn("user", "?"), [turn("assistant", text) for text in "ab"]
    whole = {"prompt": "?", "chosen": question + answers[0], "rejected": question + answers[1]}
    assert preference(whole) == (question, *answers)
    with pytest.raises(jaxpar.InputError, match="both be texts"):
        preference({"chosen": "a", "rejected": answers[0]})
