import math

import jax
import numpy as np
import pytest
from sklearn.metrics import precision_recall_fscore_support

from experiments.regions import region_metrics
from experiments.regions.reports import join_report
from experiments.regions.scoring.text import TextMetrics, cider


def scores(found, truth, names=()):
    return region_metrics.scores(jax.tree.map(lambda each: each.sum(0), region_metrics.counts(found, truth)), names)


def iou_scores(boxes, true_boxes, detected, present):
    no = np.zeros((1, len(boxes)), bool)
    found = {"boxes": np.array([boxes], float), "detected": np.array([detected]), "selected": no, "abnormal": no}
    truth = {"boxes": np.array([true_boxes], float), "present": np.array([present]), "has_sentence": no, "abnormal": no}
    return scores(found, truth, "ab")


def test_iou_divides_sums_and_skips_only_missing_truth():
    boxes, true_boxes = [[0, 0, 2, 2], [0, 0, 4, 4]], [[1, 1, 3, 3], [0, 0, 4, 4]]

    both = iou_scores(boxes, true_boxes, [True, True], [True, True])
    undetected = iou_scores(boxes, true_boxes, [False, True], [True, True])
    unlabelled = iou_scores(boxes, true_boxes, [True, True], [False, True])

    assert [both[name] for name in ("iou", "mean_iou", "iou/a")] == pytest.approx([17 / 23, 4 / 7, 1 / 7])
    assert (undetected["iou"], undetected["iou/a"]) == (16 / 20, 0)
    assert unlabelled["iou"] == unlabelled["mean_iou"] == 1 and math.isnan(unlabelled["iou/a"])


def test_classifier_scores_equal_scikit_learns():
    detected, selected, flagged, has_sentence, abnormal = np.random.default_rng(0).random((5, 30, 7)) < 0.6
    boxes = np.zeros((30, 7, 4))
    found = {"boxes": boxes, "detected": detected, "selected": selected & detected, "abnormal": flagged & detected}

    ours = scores(found, {"boxes": boxes, "present": detected, "has_sentence": has_sentence, "abnormal": abnormal})

    for name, true, said, among in [
        ("selection", has_sentence, found["selected"], np.ones_like(detected)),
        ("selection/normal", has_sentence, found["selected"], ~abnormal),
        ("selection/abnormal", has_sentence, found["selected"], abnormal),
        ("abnormality", abnormal, flagged, detected),
    ]:
        expected = precision_recall_fscore_support(true[among], said[among], average="binary")[:3]
        assert [ours[f"{name}/{kind}"] for kind in ("precision", "recall", "f1")] == pytest.approx(expected)


def test_bleu_and_rouge_by_hand():
    found = TextMetrics()(["The heart is normal", ""], ["the heart size is normal", ""])

    expected = [math.exp(-0.25), math.exp(-0.25) * math.sqrt(2 / 3), 0, 0, 8 / 9]
    assert [found[name] for name in ("bleu1", "bleu2", "bleu3", "bleu4", "rouge_l")] == pytest.approx(expected)


def test_text_in_any_script_counts_and_a_missing_report_costs():
    metrics, text = TextMetrics(), "сердце имеет обычный размер"

    assert metrics([text], [text])["rouge_l"] == 1
    assert metrics([text, ""], [text, text])["rouge_l"] == 0.5
    assert metrics([""], [text])["bleu1"] == 0
    assert math.isnan(metrics([""], [""])["cider"])


def test_cider_equals_the_coco_caption_servers():
    reports = ["the heart is normal", "no no effusion is seen on the left side", "lungs are clear", "a b"]
    references = ["the heart size is normal", "no effusion is seen", "the lungs are clear", "the spine is intact"]

    # From pycocoevalcap 1.2.
    assert cider([r.split() for r in reports], [r.split() for r in references]) == pytest.approx(3.3561884)


def test_a_report_has_each_sentence_once_in_region_order():
    texts = ["No effusion. A 1.5 cm nodule.", "", "Told Dr. Li. No effusion.", "Told Dr. Wu.", "A 1.5 cm nodule."]

    assert join_report(texts) == "No effusion. A 1.5 cm nodule. Told Dr. Li. Told Dr. Wu."
    assert join_report([]) == ""


def test_of_two_near_repeats_the_shorter_goes():
    texts = ["Lungs clear.", "Heart normal.", "Lungs are clear.", "Lungs fine."]

    assert join_report(texts, lambda a, b: 0.95 if a[0] == b[0] else 0.9) == "Heart normal. Lungs are clear."
