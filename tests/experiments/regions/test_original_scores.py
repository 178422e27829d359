import gzip
import json
import os
import pickle
import random
import re
import shutil
from collections import defaultdict

import pytest

import jaxpar
from experiments.regions.scoring.original import OriginalScores, Sentence, read_frequencies

REPORTS = ["The heart is normal. No effusion, no edema.", "lungs are clear. A 1.5 cm nodule.", "", ". No no change", ""]
REFERENCES = [
    "The heart size is normal. No effusion, edema or pneumothorax.",
    "Lungs are clear. A 1.5 cm nodule is seen.",
    "The spine is intact.",
    "No change.",
    "",
]
FREQUENCIES = {(".",): 9.0, ("is",): 3.0, ("are", "clear"): 2.0, ("normal", ".", "No"): 5.0}
# From pycocoevalcap 1.2: all scores with no frequencies, and CIDEr with those above.
ALIKE, WEIGHTED = [0.626964897, 0.506664149, 0.451386441, 0.41876644, 0.626715165, 2.693336758], 2.579675413


def frequencies_file(folder, counts):
    file = folder / "frequencies.bin.gz"
    file.write_bytes(gzip.compress(pickle.dumps(defaultdict(float, counts))))
    return str(file)


def for_pycocoevalcap(texts):
    return {number: [re.sub(" +", " ", text.replace(".", " ."))] for number, text in enumerate(texts)}


def by_pycocoevalcap(reports, references, frequencies):
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider_scorer import CiderScorer
    from pycocoevalcap.rouge.rouge import Rouge

    said, true, cider = for_pycocoevalcap(reports), for_pycocoevalcap(references), CiderScorer()
    for number in said:
        cider += (said[number][0], true[number])
    cider.document_frequency = defaultdict(float, frequencies)
    bleu, rouge = Bleu(4).compute_score(true, said, verbose=0)[0], Rouge().compute_score(true, said)[0]
    return [*bleu, rouge, sum(cider.compute_cider()) / len(said)]


def test_scores_equal_figures_from_pycocoevalcap(tmp_path):
    alike = OriginalScores(None, with_meteor=False)(REPORTS, REFERENCES)
    weighted = OriginalScores(frequencies_file(tmp_path, FREQUENCIES), with_meteor=False)(REPORTS, REFERENCES)

    assert list(alike) == [f"original/{name}" for name in ("bleu1", "bleu2", "bleu3", "bleu4", "rouge_l", "cider")]
    assert list(alike.values()) == pytest.approx(ALIKE, abs=1e-8)
    assert weighted["original/cider"] == pytest.approx(WEIGHTED, abs=1e-8)


def test_a_table_counts_each_report_once_in_lower_case(tmp_path):
    rows = [{"report": "No edema, no effusion."}, {"regions": [{"name": "a", "box": None, "sentence": "No change."}]}]
    (tmp_path / "valid.jsonl").write_text("\n".join(json.dumps(row | {"image": "a.png"}) for row in rows))

    counts = read_frequencies(str(tmp_path / "valid.jsonl"))

    assert (counts["no",], counts[".",], counts["edema", ",", "no"]) == (2, 2, 1) and ("No",) not in counts


def test_a_pickle_of_something_else_is_refused(tmp_path):
    with pytest.raises(jaxpar.InputError, match="tuples of words"):
        read_frequencies(frequencies_file(tmp_path, {"no": 1}))


@pytest.mark.parametrize(("java", "message"), [(None, "needs Java"), ("echo No runtime >&2; exit 1", "No runtime")])
def test_without_a_working_java_the_other_scores_stay(tmp_path, monkeypatch, caplog, java, message):
    (tmp_path / "pycocoevalcap").mkdir()
    if java:
        (tmp_path / "java").write_text(f"#!/bin/sh\n{java}\n")
        (tmp_path / "java").chmod(0o755)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", os.fspath(tmp_path))

    with caplog.at_level("INFO", "jaxpar.experiments"):
        scores = OriginalScores(None, with_meteor=True)(REPORTS, REFERENCES)

    assert scores == OriginalScores(None, with_meteor=False)(REPORTS, REFERENCES) and message in caplog.text


@pytest.mark.external
def test_random_reports_score_as_in_pycocoevalcap(tmp_path):
    pytest.importorskip("pycocoevalcap")
    rng, words = random.Random(0), ["No", "no", "edema", "edema,", "is", "seen.", "1.5", ".", "é", "are", "clear"]
    scores = OriginalScores(frequencies_file(tmp_path, FREQUENCIES), with_meteor=False)
    for _ in range(500):
        count, longest = rng.randint(1, 12), rng.choice([2, 6, 40])
        texts = [[" ".join(rng.choices(words, k=rng.randint(0, longest))) for _ in range(count)] for _ in range(2)]

        assert list(scores(*texts).values()) == pytest.approx(by_pycocoevalcap(*texts, FREQUENCIES), abs=1e-9)


@pytest.mark.external
@pytest.mark.skipif(not shutil.which("java"), reason="METEOR needs Java")
def test_meteor_equals_pycocoevalcaps_for_reports_sentences_and_regions():
    theirs = pytest.importorskip("pycocoevalcap.meteor.meteor").Meteor()
    pairs = [*zip(REPORTS[:4], REFERENCES, strict=False), ("The cardiac ||| silhouette is big.", "A large heart.")]
    sentences = [Sentence("ab"[number % 2], number > 2, *pair) for number, pair in enumerate(pairs)]

    scores = OriginalScores(None, with_meteor=True)(REPORTS, REFERENCES, sentences)

    for name, group in {
        "": zip(REPORTS, REFERENCES, strict=True),
        "/sentences": pairs,
        "/sentences/normal": pairs[:3],
        "/sentences/abnormal": pairs[3:],
        "/region/a": pairs[::2],
        "/region/b": pairs[1::2],
    }.items():
        said, true = map(for_pycocoevalcap, zip(*group, strict=True))
        assert 0 < scores[f"original/meteor{name}"] == pytest.approx(theirs.compute_score(true, said)[0], abs=1e-9)
