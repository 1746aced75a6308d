"""Score the engine's model by the user's own measure: labelled data or a function. All ranks get the same score."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from normtools.data.batches import Batch, count_samples
from normtools.engine.confirming import confirm_guesses
from normtools.engine.engine import Engine
from normtools.errors import ArgumentError, DataError, count, warn
from normtools.reports.outcome import Verdict
from normtools.running.devices import Device
from normtools.running.sandbox import sandbox
from normtools.running.trees import tensors
from normtools.scoring.outcome import by_score, unless_others_moved
from normtools.scoring.predictions import Prediction, class_scores, others_moved, read

Validate = Iterable[Any] | Callable[[Any], Any] | torch.utils.data.Dataset[Any]
MARGIN = 0.02  # Two points of accuracy, or that share of another score.
_SEARCH_SAMPLES, _COMPARED_SAMPLES = 400, 32
_IGNORED_LABELS = (-100, -1, 255)
_MANY = -1  # The class of a sample with many positions.
_REMEDY = "or give validate a function from the model to a score"


class Score(NamedTuple):
    """Higher is better. `each` has the score of each sample and `labels` its class, where there are any.

    For a model with further outputs, `predictions` has those for a few fixed samples.
    """

    value: float
    each: Tensor | None = None
    labels: Tensor | None = None
    predictions: Sequence[Prediction] = ()

    @property
    def samples(self) -> int | None:
        return None if self.each is None else len(self.each)


class Validator:
    """Scores the engine's model as it is at the time. Call `baseline` first."""

    metric = "score"

    def notes(self) -> list[str]:
        """Return what a report should say about the validation data, once all data has been read."""
        return []

    def baseline(self) -> tuple[Score, Score]:
        """Return the model's `score` and `quick_score`."""
        score = self.score()
        return score, score

    def score(self) -> Score:
        raise NotImplementedError

    def quick_score(self) -> Score:
        """Return a score for a search, which may use a part of the data."""
        return self.score()

    def margin(self, value: float) -> float:
        return MARGIN * abs(value) if math.isfinite(value) else 0.0

    def judge(self, before: Score, after: Score) -> Verdict:
        margin = self.margin(before.value)
        if before.each is None or after.each is None or before.samples != after.samples:
            return by_score(self.metric, before.value, after.value, margin, None)
        verdict = by_score(self.metric, before.value, after.value, margin, after.each - before.each)
        if verdict.outcome != "same" or before.labels is None:
            return verdict
        # A rare class can be lost whole at little cost to accuracy.
        _, classes, sizes = before.labels.unique(return_inverse=True, return_counts=True)
        old, new = (each * len(each) / (sizes[classes] * len(sizes)) for each in (before.each, after.each))
        by_class = by_score("mean accuracy over classes", float(old.mean()), float(new.mean()), margin, new - old)
        return by_class if by_class.outcome == "worse" else verdict


def validator_for(engine: Engine, validate: Validate, data: object, home: Device) -> Validator:
    """Return the validator for data or a function. `home` is where a function expects the model."""
    if callable(validate) and not isinstance(validate, Iterable):
        return _Function(engine, validate, home)
    return _Accuracy(engine, validate, data)


class _Function(Validator):
    def __init__(self, engine: Engine, function: Callable[[Any], Any], home: Device) -> None:
        self._engine, self._function, self._home = engine, function, home

    def score(self) -> Score:
        model, communicator = self._engine.runner.model, self._engine.communicator
        with sandbox(model, self._home):  # The function may call train(), and must not disturb the next trial.
            value = self._function(model)
        try:
            number = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise ArgumentError(
                f"validate returned {type(value).__name__}; return one number, higher for better"
            ) from None
        mean = sum(communicator.exchange(number)) / communicator.size
        return Score(-math.inf if math.isnan(mean) else mean)


class _Accuracy(Validator):
    metric = "top-1 accuracy"

    def __init__(self, engine: Engine, labelled: object, data: object) -> None:
        self._engine, self._source = engine, engine.open(labelled)
        self._source.cache_limit = engine.room
        self._same_data, self._several_outputs = labelled is data, False
        if (own := self._source.dataset) is not None and own.label_problem:
            raise DataError(f"validation needs labels: {own.label_problem}")
        confirm_guesses(engine, self._source)
        self._sample = engine.sample(_SEARCH_SAMPLES, self._source)

    def baseline(self) -> tuple[Score, Score]:
        score = self.score()
        whole = all(self._engine.communicator.exchange(count_samples(self._sample) == self._source.samples))
        return score, score if whole else self.quick_score()

    def score(self) -> Score:
        score = self._accuracy(self._engine.steps(self._source))
        return score._replace(predictions=self._predictions()) if self._several_outputs else score

    def _predictions(self) -> list[Prediction]:
        found: list[Prediction] = []
        self._engine.run(_leading(self._sample), lambda batch, output: found.extend(read(output, batch.samples) or ()))
        return found

    def quick_score(self) -> Score:
        return self._accuracy(self._sample)

    def margin(self, value: float) -> float:
        return MARGIN

    def judge(self, before: Score, after: Score) -> Verdict:
        old, new = before.predictions, after.predictions
        moved = others_moved(old, new) if len(old) == len(new) > 1 else 0.0
        return unless_others_moved(super().judge(before, after), max(self._engine.communicator.exchange(moved)))

    def notes(self) -> list[str]:
        own, calibration = self._source.dataset, self._engine.source.dataset
        notes = [*self._source.notes, *([own.label_note] if own is not None and own.label_note else [])]
        shared = len(own.identities & calibration.identities) if own is not None and calibration is not None else 0
        if shared or self._same_data:
            overlap = f"{count(shared, 'sample') if shared else 'all samples'} in common"
            warn(f"calibration and validation data overlap ({overlap}), which flatters the scores; use separate sets")
            notes.append(f"Calibration and validation data overlap, with {overlap}.")
        return notes

    def _accuracy(self, batches: Iterable[Batch]) -> Score:
        rows: list[tuple[float, int]] = []

        def note(batch: Batch, output: object) -> None:
            rows.extend(_scored(batch, output))
            self._several_outputs |= len(tensors(output)) > 1

        self._engine.run(batches, note)
        rows = [row for share in self._engine.communicator.exchange(rows) for row in share]
        if not rows:
            raise DataError("the data to score on is empty; check its path, and that a generator is not used up")
        each, labels = torch.tensor(rows, dtype=torch.float64, device="cpu").unbind(1)
        dense = bool((labels == _MANY).any())
        self.metric = "mean IoU per sample" if dense else self.metric
        return Score(float(each.mean()), each, None if dense else labels)


def _leading(batches: Iterable[Batch]) -> list[Batch]:
    """The first few batches."""
    found, samples = [], 0
    for batch in batches:
        found.append(batch)
        samples += batch.samples
        if samples >= _COMPARED_SAMPLES:
            break
    return found


def _scored(batch: Batch, output: object) -> list[tuple[float, int]]:
    """The score and the class of each sample that has a label."""
    scores = class_scores(output, batch.samples)
    if scores is None:
        raise DataError(
            f"the model's output is not class scores shaped (N, classes), (N, queries, classes) or "
            f"(N, classes, H, W); in Python, select them with forward=, {_REMEDY}"
        )
    if batch.labels is None:
        raise DataError(
            f"validation batch {batch.origins[0]} has no labels; give (x, y) pairs or a labels key, {_REMEDY}"
        )
    if scores.ndim == 3 and scores.shape[1:2] != batch.labels.shape[1:] == scores.shape[2:]:  # (N, classes, L)
        scores = scores.movedim(1, -1)
    predicted, labels = _aligned(scores, batch.labels.cpu())
    classes, dense = scores.shape[-1], scores.ndim > 2
    counted = (labels >= 0) & (labels < classes) & (labels == labels.long())
    ignored = torch.isin(labels, torch.tensor(_IGNORED_LABELS, device="cpu")) & dense
    if labels.shape != predicted.shape or not (counted | ignored).all():
        raise DataError(f"the labels are not class indices for the model's {classes} outputs; correct them, {_REMEDY}")
    if not dense:
        return list(zip((predicted == labels)[:, 0].double().tolist(), labels[:, 0].long().tolist(), strict=True))
    samples = zip(predicted, labels.long(), counted, strict=True)
    return [(_mean_iou(guess[real], truth[real], classes), _MANY) for guess, truth, real in samples if real.any()]


def _aligned(scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Predicted and true classes as (N, positions). NaN predicts one class more than there are."""
    predicted = scores.argmax(-1).cpu().where(~scores.isnan().any(-1).cpu(), scores.shape[-1])
    if labels.numel() == scores.numel() and (scores.ndim == 2 or labels.ndim == scores.ndim):  # One-hot or soft.
        shares = labels.float().reshape(len(labels), -1) if scores.ndim == 2 else labels.float()
        axis = 1 if scores.ndim > 3 else -1
        if ((shares == 1).sum(axis) > 1).any():
            raise DataError(f"a sample has several labels, which top-1 accuracy cannot score; correct them, {_REMEDY}")
        labels = shares.argmax(axis)
    elif scores.ndim > 3:
        labels = labels.squeeze(1) if labels.ndim == scores.ndim else labels
        if labels.ndim == predicted.ndim:  # A head may predict at a lower resolution.
            predicted = F.interpolate(predicted[:, None].double(), labels.shape[1:]).long()
    return predicted.reshape(len(labels), -1), labels.reshape(len(labels), -1)


def _mean_iou(predicted: Tensor, labels: Tensor, classes: int) -> float:
    """Over the classes that occur. The share of right positions would hide the loss of small objects."""
    guessed, true, both = (t.bincount(minlength=classes + 1) for t in (predicted, labels, labels[predicted == labels]))
    union = guessed + true - both
    return float((both.double() / union)[union > 0].mean())
