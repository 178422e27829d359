"""Whether more of a metric is better. Only a name that is known as a whole goes without saying."""

import re

from jaxpar._errors import InputError

_LOWER = "loss|err|error|perplexity|r?mse|mae|nll|ppl|wer|cer|fid"
_HIGHER = r"accuracy|acc|m?iou|precision|recall|f\d|auc|auroc|m?ap|dice|kappa|bleu\d?|rouge[12l]?|cider|psnr|ssim"
_PLACE = r"(top|rank) ?\d+"
# Words that say what a metric is taken over, and so can't turn it round.
_NEUTRAL = (
    rf"{_PLACE}|val|train|test|mean|average|total|macro|micro|weighted|instance|class|pixel|word|token|rate|score"
)


def is_higher_better(metric: str, stated: bool | None) -> bool:
    """Refuses if neither the user nor the name says. A set's or a phase's name doesn't count."""
    if stated is not None:
        return stated
    name = re.sub(r"[^a-z\d]+", " ", metric.rpartition("/")[2].lower()).strip()
    for higher, core in ((False, _LOWER), (True, f"{_HIGHER}|{_PLACE}")):
        if re.fullmatch(rf"(({_NEUTRAL}) )*({core})( ({_NEUTRAL}))*", name):
            return higher
    raise InputError(f"Is a higher {metric!r} better? Say so with higher_is_better=True or False.")
