"""Judge a change from the scores or predictions before and after it. Differences must stand out from noise."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from normtools.errors import capitalised, count
from normtools.reports.outcome import Evidence, Outcome, Verdict
from normtools.scoring.predictions import (
    LEAST_INFORMATION,
    Prediction,
    agreement,
    at_one_scale,
    cover_few_classes,
    entropies,
    information,
    others_moved,
)

INFORMATION = "information without labels"
AGREEMENT = "agreement with the original"
FEW_CLASSES = "The predictions cover few classes, as a broken model's do, and a sound one's on data of few classes"
_STANDARD_ERRORS = 2
_SAME_SHARE = 0.95  # Of predictions that stay.
_WORSE_SHARE = 0.9
_INFORMATION_MARGIN = 0.05  # Relative.
_CLASSIFIER_SHARE = 0.35
_OTHERS_MOVED = 0.25
_LEAST_BOXES, _FEW_BOXES_LEFT = 5, 0.25
_FEWEST_CLASSES = 4  # With fewer, guessing on data of one class looks just like varied answers.
LEAST_SAMPLES, _LEAST_DENSE_SAMPLES = 32, 8


def unknown(reason: str) -> Verdict:
    return Verdict("unknown", Evidence(reason))


class Scale(NamedTuple):
    """How a metric is named and shown."""

    metric: str
    is_share: bool = True
    lower_is_better: bool = False


def by_score(
    scale: Scale, before: float, after: float, margin: float, gains: Tensor | None = None, samples: int | None = None
) -> Verdict:
    """Judge by a score in which higher is better. A loss within `margin` is none.

    `gains` has the changes of its independent parts, such as its samples, where those are known.
    """
    change = 0.0 if after == before else after - before
    old, new = (-before, -after) if scale.lower_is_better else (before, after)
    shown = "{:.1%}" if scale.is_share else "{:.4g}"
    text = f"{capitalised(scale.metric)} went from {shown.format(old)} to {shown.format(new)}"
    text += "" if samples is None else f" on {count(samples, 'sample')}"
    # As in McNemar's test: the error that the change would have if gains and losses were equally likely.
    noise = margin if gains is None else _STANDARD_ERRORS * float(gains.nan_to_num(math.inf).norm()) / len(gains)
    outcome: Outcome
    if change > noise or (math.isinf(change) and change > 0):
        outcome = "better"
    elif change < -max(noise, margin) or math.isinf(change):
        outcome = "worse"
    elif abs(change) <= margin and (samples is None or samples >= LEAST_SAMPLES):
        outcome = "same"
    else:
        outcome, text = "unknown", f"{text}, which are too few to tell that from chance"
    return Verdict(
        outcome, Evidence(f"{text}.", scale.metric, samples, old, new, lower_is_better=scale.lower_is_better)
    )


def by_information(before: list[Prediction], after: list[Prediction], representative: bool = False) -> Verdict:
    """Judge a change that is meant to repair the model, so that other predictions may be better ones.

    `representative` says that the data is known to cover the model's classes.
    """
    before, after = at_one_scale([before, after])
    (old, old_parts), (new, new_parts) = information(before), information(after)
    kept = agreement(before, after)
    evidence = Evidence("", INFORMATION, len(before), old, new, kept and kept[0])
    if verdict := _obvious(before, after, evidence):
        return verdict
    # The jackknife: the estimates that each leave one sample out vary n - 1 times less than single samples.
    noise = _STANDARD_ERRORS * standard_error(new_parts - old_parts) * (len(before) - 1)
    moved = abs(new - old) > max(noise, _INFORMATION_MARGIN * max(old, new))
    surer, skewed = is_surer(before, after), cover_few_classes(before) and before[0].single and not representative
    changed = _changed(kept[0], before) if kept else "the model found nothing"
    scored = f"The score without labels went from {old:.3g} to {new:.3g}, and {changed}"
    outcome: Outcome = "unknown"
    if max(old, new) < LEAST_INFORMATION:
        text = "The outputs hardly tell one sample from another, so they may not be a trained classifier's"
    elif kept and kept[0] >= _SAME_SHARE and not skewed:
        outcome, text = "same", capitalised(changed)
    elif moved and new < old and not (skewed and surer) and _fall_shows_harm(before, after):
        outcome, text = "worse", scored
    elif may_be_skewed(before) and not representative:  # The score then rises whether the model is mended or ruined.
        text = f"{capitalised(changed)}. {FEW_CLASSES}"
    elif moved and new > old and (surer or representative) and are_sure_and_varied(after):
        outcome, text = "better", scored
    else:
        text = f"{capitalised(changed)}. Nothing shows whether for better or worse"
    return _concluded(outcome, text, evidence, before, after)


def is_surer(before: Sequence[Prediction], after: Sequence[Prediction]) -> bool:
    """Return whether the predictions' entropy fell by more than chance explains."""
    change = entropies(after) - entropies(before)
    return float(change.mean()) < -_STANDARD_ERRORS * standard_error(change)


def are_sure_and_varied(predictions: Sequence[Prediction]) -> bool:
    """Return whether the predictions tell samples apart as a trained classifier's do.

    A regression head and a new, random head end in a linear layer too. Their softmax held up to 0.2 of the most
    information that there could be, and that of classifiers over 0.5, even on damaged images.
    """
    first = predictions[0]
    most = math.log(min(len(predictions), len(first.probabilities))) if first.single else 1
    return first.boxes is not None or information(predictions)[0] >= _CLASSIFIER_SHARE * most


def confident_boxes(predictions: Sequence[Prediction]) -> int:
    return sum(each.confident or 0 for each in predictions)


def may_be_skewed(predictions: Sequence[Prediction]) -> bool:
    """Return whether these could be a sound model's answers on data of few classes."""
    return cover_few_classes(predictions) or max(len(each.probabilities) for each in predictions) < _FEWEST_CLASSES


def _fall_shows_harm(before: Sequence[Prediction], after: Sequence[Prediction]) -> bool:
    """Return whether a lower score means harm, since a model also scores lower when it gives up wrong answers."""
    if cover_few_classes(after) and not cover_few_classes(before):
        return True
    if before[0].boxes is not None:  # Fewer boxes may be fewer false ones, but none at all are not.
        old, new = (sum(len(each.classes) > 0 for each in side) for side in (before, after))
        return new < old / 2
    if not before[0].single or information(after)[0] < LEAST_INFORMATION:
        return True
    # By its own estimate, the model must have been right more often than wrong.
    confidence = torch.stack([each.probabilities.max() for each in before])
    return float(confidence.mean()) - _STANDARD_ERRORS * standard_error(confidence) > 0.5


def _concluded(
    outcome: Outcome, text: str, evidence: Evidence, before: Sequence[Prediction], after: Sequence[Prediction]
) -> Verdict:
    return unless_others_moved(Verdict(outcome, replace(evidence, reason=f"{text}.")), others_moved(before, after))


def unless_others_moved(verdict: Verdict, moved: float) -> Verdict:
    """Turn `same` into `unknown` if an output that is not scored has moved. See `others_moved`."""
    if verdict.outcome != "same" or moved <= _OTHERS_MOVED:
        return verdict
    reason = f"{verdict.evidence.reason} But the model's other outputs, which cannot be scored, have changed."
    return Verdict("unknown", replace(verdict.evidence, reason=reason))


def by_agreement(before: Sequence[Prediction], after: Sequence[Prediction]) -> Verdict:
    """Judge a change that is meant to keep what the model does."""
    kept = agreement(before, after)
    if kept is None:
        return unknown("The model finds nothing in these samples, before or after.")
    share, error = kept
    evidence = Evidence("", AGREEMENT, len(before), 1.0, share, share)
    if verdict := _obvious(before, after, evidence):
        return verdict
    text = f"Against the original, {_changed(share, before)}"
    outcome: Outcome = "unknown"
    if share + _STANDARD_ERRORS * error < _WORSE_SHARE:
        outcome = "worse"
    elif before[0].single and cover_few_classes(before):
        text += f". {FEW_CLASSES}"
    elif share >= _SAME_SHARE:
        outcome = "same"
    else:
        text += ". That may or may not cost accuracy"
    return _concluded(outcome, text, evidence, before, after)


def _obvious(before: Sequence[Prediction], after: Sequence[Prediction], evidence: Evidence) -> Verdict | None:
    """Return the verdict in the cases where no score is needed, or none means anything."""
    was_finite, is_finite = (bool(entropies(side).isfinite().all()) for side in (before, after))
    least = LEAST_SAMPLES if before[0].single else _LEAST_DENSE_SAMPLES
    old, new = confident_boxes(before), confident_boxes(after)
    if verdict := by_nan(not was_finite, not is_finite):
        return verdict
    if old >= _LEAST_BOXES and new < _FEW_BOXES_LEFT * old:
        reason = f"The confident boxes in {count(len(before), 'sample')} went from {old} to {new}."
        return Verdict("worse", Evidence(reason, "confident boxes", len(before), old, new, evidence.agreement))
    if len(before) < least:
        reason = f"It takes {least} samples to tell, and there were {len(before)}."
        return Verdict("unknown", replace(evidence, reason=reason))
    return None


def by_nan(before: bool, after: bool) -> Verdict | None:
    """Judge by whether the outputs held NaN, if they did on either side."""
    if before and after:
        return unknown("Some outputs are NaN, before and after.")
    if before:
        return Verdict("better", Evidence("The outputs are no longer NaN."))
    return Verdict("worse", Evidence("The outputs have become NaN.")) if after else None


def _changed(share: float, predictions: Sequence[Prediction]) -> str:
    first = predictions[0]
    what = "predictions" if first.single else "foreground predictions" if first.boxes is None else "confident boxes"
    return f"{1 - share:.0%} of the {what} changed on {count(len(predictions), 'sample')} from across the data"


def standard_error(values: Tensor) -> float:
    return float(values.std()) / math.sqrt(len(values)) if len(values) > 1 else math.inf
