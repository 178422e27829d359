"""Whether more of a metric is better. Only a name that is known as a whole goes without saying."""

import logging
import re

from jaxpar._errors import InputError

_log = logging.getLogger("jaxpar")

_LOWER = "loss|err|error|perplexity|r?mse|mae|nll|ppl|wer|cer|fid"
_HIGHER = r"accuracy|acc|m?iou|precision|recall|f\d|auc|auroc|m?ap|dice|kappa|bleu\d?|rouge[12l]?|cider|psnr|ssim"
_PLACE = r"(top|rank) ?\d+"
# Words that say what a metric is taken over, and so can't turn it round.
_NEUTRAL = (
    rf"{_PLACE}|val|train|test|mean|average|total|macro|micro|weighted|instance|class|pixel|word|token|rate|score"
)
# What released versions took for a direction, anywhere in a name. Their programs go on, with a warning.
_HINTS = (
    (False, r"loss|error|perplexity|\b(err|r?mse|mae|nll|ppl|wer|cer|fid)\b"),
    (True, r"accuracy|iou|precision|recall|score|\b(acc|top|rank|f|auc|auroc|ap|map|dice|kappa|bleu|rouge|cider)\b"),
    (True, r"\b(psnr|ssim)\b"),
)


def known_direction(metric: str, stated: bool | None) -> bool | None:
    """True if higher is better; None if neither the user nor the name says. A set's or a phase's name doesn't count."""
    if stated is not None:
        return stated
    name = re.sub(r"[^a-z\d]+", " ", metric.rpartition("/")[2].lower()).strip()
    for higher, core in ((False, _LOWER), (True, f"{_HIGHER}|{_PLACE}")):
        if re.fullmatch(rf"(({_NEUTRAL}) )*({core})( ({_NEUTRAL}))*", name):
            return higher
    return None


def is_higher_better(metric: str, stated: bool | None) -> bool:
    if (known := known_direction(metric, stated)) is not None:
        return known
    words = re.sub(r"[^a-z]+", " ", metric.lower())
    for higher, hint in _HINTS:
        if re.search(hint, words):
            return higher
    raise InputError(_question(metric))


def ask_for_direction(metric: str, stated: bool | None, meanwhile: str = "") -> None:
    higher = is_higher_better(metric, stated)
    if known_direction(metric, stated) is None:
        assumed = "higher" if higher else "lower"
        _log.warning("%s Until then jaxpar assumes that %s is better%s.", _question(metric), assumed, meanwhile)


def _question(metric: str) -> str:
    return f"Is a higher {metric!r} better? Say so with higher_is_better=True or False."
