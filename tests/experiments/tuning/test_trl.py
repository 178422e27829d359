"""One step of each recipe against one of TRL's trainer. Plain SGD at a rate of 1 shows the gradients in the weights."""

import numpy as np
import optax
import pytest

import jaxpar
from experiments.dpo.experiment import Dpo
from experiments.dpo.settings import DpoSettings
from experiments.grpo.experiment import objective
from experiments.sft.experiment import Sft
from experiments.sft.settings import SftSettings
from jaxpar import models
from tests.experiments.tuning.files import record, turn, written
from tests.lm import tiny

pytestmark = pytest.mark.external

# TRL finds the assistant's tokens by these tags. jaxpar doesn't read them.
TAGGED = tiny.CHATML.replace(
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>",
    "<|im_start|>{{ m.role + '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}",
)


@pytest.fixture
def base(tmp_path):
    return tiny.write_tokenizer(tiny.folder_of(tmp_path / "base", pad_token_id=tiny.IM_END), TAGGED)


def step_of_trl(kind, base, records, rows, arguments=None, **settings):
    trl = pytest.importorskip("trl")
    import datasets

    settings |= {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}
    settings |= {"max_steps": 1, "per_device_train_batch_size": rows, "use_cpu": True, "bf16": False}
    settings |= {"report_to": [], "save_strategy": "no", "gradient_checkpointing": False}
    config = getattr(trl, f"{kind}Config")(str(base.parent / "trl"), **settings)
    data = datasets.Dataset.from_list(records)
    trainer = getattr(trl, f"{kind}Trainer")(str(base), args=config, train_dataset=data, **arguments or {})
    return trainer.train().training_loss, {name: x.detach().numpy() for name, x in trainer.model.state_dict().items()}


def assert_same_step(base, theirs, model, loss, data, collate=None, **options):
    trainer = jaxpar.Trainer(model, optax.sgd(1.0), loss, batch_size=8, devices=3, quiet=True, **options)
    [history] = trainer.fit(data, epochs=1, collate=collate)
    assert trainer.step == 1 and history["loss"] == pytest.approx(theirs[0], abs=1e-5)
    for (name, ours), start in zip(
        sorted(models.to_torch(trainer.model).items()), models.read_weights(base).values(), strict=True
    ):
        assert np.abs(ours - start).max() > 1e-4
        np.testing.assert_allclose(ours, theirs[1][name], atol=2e-5, err_msg=name)


@pytest.mark.parametrize("kind", ["conversations", "texts"])
def test_sft(base, kind):
    turns = [turn("user", "?" * n) + turn("assistant", str(7**n)) for n in range(1, 6)]
    records = [{"messages": turns[n] + turns[n - 1] * (n % 2)} for n in range(5)]
    records = (
        records if kind == "conversations" else [{"prompt": "?" * n, "completion": str(7**n)} for n in range(1, 6)]
    )
    theirs = step_of_trl("SFT", base, records, 5, assistant_only_loss=kind == "conversations")
    file = str(written(base.parent / "data.jsonl", records))
    recipe = Sft(SftSettings(weights=str(base), data=file, length=80))
    assert_same_step(base, theirs, models.load(base), recipe.loss, recipe.rows(jaxpar.data.shards(file)))


def test_dpo(base):
    import transformers

    other = tiny.folder_of(base.parent / "reference", seed=1)
    records = [{name: turns[0]["content"] for name, turns in record("dpo", n).items()} for n in range(5)]
    reference = transformers.AutoModelForCausalLM.from_pretrained(other)
    theirs = step_of_trl("DPO", base, records, 5, {"ref_model": reference})
    file = str(written(base.parent / "data.jsonl", records))
    recipe, model = Dpo(DpoSettings(weights=str(base), data=file)), models.load(base)
    model.reference = models.load(other)
    data = recipe.rows(jaxpar.data.shards(file))
    assert_same_step(base, theirs, model, recipe.loss, data, recipe.padded, **recipe.trainer_options())


def test_grpo(base):
    seen = {}

    def reward(prompts, completion_ids, **_):
        seen.update(prompts=prompts[::4], answers=completion_ids, rewards=[sum(x) % 7 for x in completion_ids])
        return list(map(float, seen["rewards"]))

    settings = {"num_generations": 4, "max_completion_length": 100, "temperature": 1.5}
    theirs = step_of_trl("GRPO", base, [{"prompt": "a"}, {"prompt": "bcd"}], 8, {"reward_funcs": reward}, **settings)
    assert len(set(map(len, seen["answers"]))) > 1
    data = {
        "prompts": np.array([list(x.encode().ljust(5)) for x in seen["prompts"]]),
        "starts": np.array(list(map(len, seen["prompts"]))),
        "answers": np.array([x + [0] * (100 - len(x)) for x in seen["answers"]]).reshape(2, 4, -1),
        "lengths": np.array(list(map(len, seen["answers"]))).reshape(2, 4),
        "rewards": np.float32(seen["rewards"]).reshape(2, 4),
    }
    assert_same_step(
        base, theirs, models.load(base), lambda model, batch: objective(model, **batch, temperature=1.5), data
    )
