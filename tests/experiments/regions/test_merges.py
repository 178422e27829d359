import json

import numpy as np
import pytest

from experiments.regions.language import merges


@pytest.mark.parametrize("most", [300, 8192])
def test_the_merges_are_those_that_tokenizers_learned_before_version_1(most, monkeypatch):
    reference = getattr(pytest.importorskip("tokenizers"), "ByteLevelBPETokenizer", None) or pytest.skip("it is gone")
    rng, signs = np.random.default_rng(0), [*"aaabbcé中1 2.,_   ", "'s", "\n"]
    sentences = ["".join(rng.choice(signs, 30)) for _ in range(200)]
    theirs = reference()
    theirs.train_from_iterator(sentences, vocab_size=most, min_frequency=2, show_progress=False)
    monkeypatch.setattr(merges, "MOST_TOKENS", most)

    assert merges.learn_merges(sentences) == list(map(" ".join, json.loads(theirs.to_str())["model"]["merges"]))
