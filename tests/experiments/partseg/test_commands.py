import json

import numpy as np
import pytest

from experiments.shared import cli
from tests.experiments.partseg.datasets import replace_line, write_dataset


@pytest.mark.slow
@pytest.mark.usefixtures("small_ssg")
def test_train_eval_and_predict_on_one_category_of_two_parts(tmp_path, capsys):
    data, run = write_dataset(tmp_path / "data"), tmp_path / "run"

    def command(*arguments):
        assert cli.main(["partseg", *map(str, arguments), "--out", str(run), "--json"]) == 0
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    settings = ["--model", "pointnet2-ssg", "--points", 32, "--batch-size", 4, "--normals", "--epochs", 15]
    settings += ["--votes", 1]
    settings += ["--bn-momentum", 0.5, "--scale", 1, 1, "--shift", 0]  # Running statistics must settle in 30 steps.
    trained = command(
        "train", "--data", data, "--devices", 1, "--eval-every-epochs", 5, "--save-every-epochs", 5, *settings
    )
    evaluated = command("eval", "--devices", 1, "--checkpoint", "latest")
    predicted = command("predict", "--data", data / "100060" / "test_2.txt", "--devices", 1)

    assert trained["examples"] == 3
    assert trained["iou/100060"] == pytest.approx(trained["instance_miou"])
    assert trained["instance_miou"] > 0.6  # One part everywhere gives 0.3.
    assert evaluated == pytest.approx(trained, abs=1e-4)
    assert predicted["points"] == 102
    truth = np.loadtxt(data / "100060" / "test_2.txt")[:, -1]
    assert np.mean(np.loadtxt(tmp_path / "run-predictions" / "test_2.seg") == truth) > 0.75


def test_bad_data_is_one_message_before_training(tmp_path, capsys):
    data = write_dataset(tmp_path)
    replace_line(data / "100060" / "test_0.txt", 9, "0 0 NaN 0 0 1 0")

    assert cli.main(["partseg", "--data", str(data)]) == 2
    assert f"{data / '100060' / 'test_0.txt'}, line 9" in capsys.readouterr().err.splitlines()[-1]
