"""Records of each recipe, and the flags that train a tiny model on them."""

import json

from tests.lm import tiny

REWARDS = """
def vowels(completions, wanted, **_):
    return [sum(map(str(answer).count, letters)) for answer, letters in zip(completions, wanted)]

def broken(completions):
    return [1 / 0 for _ in completions]
"""


def turn(role, content):
    return [{"role": role, "content": content}]


def record(recipe, n):
    prompt, answer = turn("user", f"{n}+{n}?" + "!" * (n % 5)), turn("assistant", str(2 * n))
    if recipe == "sft":
        return {"messages": prompt + answer} if n % 2 else {"prompt": prompt, "completion": answer}
    if recipe == "dpo":
        return {"prompt": prompt, "chosen": answer, "rejected": turn("assistant", "no" * (1 + n % 3))}
    return {"prompt": prompt, "wanted": "aeiouAEIOU0123456789"}


def written(file, records):
    file.write_text("".join(json.dumps(each) + "\n" for each in records))
    return file


def flags(recipe, folder, records=None, **settings):
    data = written(folder / "data.jsonl", records or [record(recipe, n) for n in range(20)])
    (folder / "rewards.py").write_text(REWARDS)
    own = ["--reward", f"{folder}/rewards.py:vowels", "--completions", 3, "--max-tokens", 6] * (recipe == "grpo")
    return ["--weights", tiny.folder_of(folder / "base", **settings), "--data", data, "--length", 64, *own]
