"""Score a swapped model against the original, and choose among settings."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from normtools.data.batches import Batch
from normtools.engine.engine import Engine
from normtools.errors import DataError
from normtools.layers.walk import Norm
from normtools.reports.outcome import Verdict
from normtools.reports.surgery import SwapTrial
from normtools.running.devices import float64
from normtools.running.transaction import rehearsal
from normtools.scoring.outcome import AGREEMENT, by_agreement, unknown
from normtools.scoring.predictions import Prediction, agreement, main_tensor
from normtools.scoring.unlabelled import NOT_LOGITS, Predictor
from normtools.scoring.validator import MARGIN, Validator
from normtools.surgery.fitting import Target, fit
from normtools.surgery.proposal import Proposal

_GROUP_COUNTS = (1, 4, 8, 32)
_COMPARED_VALUES = 4096
_OVERLAP = "overlap with the original's probabilities"
_CLOSENESS = "closeness to the original's outputs"


class Judge:
    """Compares the engine's model, as it is at the time, with the original. Make it before any edit.

    It uses `validator` if there is one, or else the predictions, or else the distance between the outputs.
    """

    def __init__(self, engine: Engine, predictor: Predictor, validator: Validator | None) -> None:
        self._engine, self._predictor, self._validator = engine, predictor, validator
        self._baseline = validator.baseline()[0] if validator else None
        self._predictions = [] if validator else predictor.predict().predictions
        self._values: Tensor | None = None

    @property
    def needs_labels(self) -> bool:
        """True if labelled data would tell more."""
        return self._validator is None and self._predictor.takes_labels

    @property
    def lower_is_better(self) -> bool:
        return self._validator is not None and self._validator.lower_is_better

    def verdict(self) -> Verdict:
        if self._validator and self._baseline:
            return self._validator.judge(self._baseline, self._validator.score())
        after = self._predictor.predict().predictions if self._predictions else []
        return by_agreement(self._predictions, after) if after else unknown(NOT_LOGITS)

    def begin_search(self) -> bool:
        """Call while the model is still the original, before any `score`. Return False if there is nothing to score."""
        if not (self._validator or self._predictions):
            self._values = self._output_values()
        return self._values is None or bool(len(self._values))

    def score(self) -> tuple[str, float]:
        """Return the name of the metric and its value, which is higher for a model that keeps more."""
        if self._validator:
            return self._validator.metric, self._validator.quick_score().value
        if self._values is not None:
            return _CLOSENESS, _closeness(self._values, self._output_values())
        after = self._predictor.predict().predictions
        if not all(each.single for each in self._predictions):
            return AGREEMENT, (agreement(self._predictions, after) or (math.nan,))[0] if after else math.nan
        return _OVERLAP, _overlap(self._predictions, after) if after else math.nan

    def margin(self, best: float) -> float:
        """Return how far below the best score a setting still counts as equally good."""
        return self._validator.margin(best) if self._validator else MARGIN

    def _output_values(self) -> Tensor:
        """Return evenly spaced values of each sample's main output."""
        parts = [torch.empty(0, dtype=torch.float64, device="cpu")]

        def note(batch: Batch, output: object) -> None:
            if (values := main_tensor(output)) is None:
                return
            values = values.reshape(batch.samples if len(values) == batch.samples else 1, -1)
            parts.append(float64(values[:, :: values.shape[1] // _COMPARED_VALUES | 1]).cpu().flatten())

        self._engine.run(self._predictor.batches, note)
        return torch.cat(parts)


def _closeness(before: Tensor, after: Tensor) -> float:
    return 1 - float((after - before).norm() / before.norm()) if after.shape == before.shape else math.nan


def _overlap(before: list[Prediction], after: list[Prediction]) -> float:
    """Return the mean shared probability. A count of equal predictions is too noisy on a few hundred samples."""
    pairs = zip(before, after, strict=True)
    return sum(float(a.probabilities.minimum(b.probabilities).sum()) for a, b in pairs) / len(after)


def choose_groups(
    engine: Engine,
    judge: Judge,
    batches: list[Batch],
    propose: Callable[[int], Proposal],
    targets: Mapping[Norm, Target],
) -> tuple[SwapTrial, ...]:
    """Return trials of ever more groups. The most that score nearly as well as the best are marked as chosen."""
    if not judge.begin_search():
        raise DataError("the model's output holds no floats to compare; give validate to choose groups by")
    trials: list[SwapTrial] = []
    chosen, previous = 0, None
    for groups in _GROUP_COUNTS:
        proposal = propose(groups)
        edits = [step.edit for step in proposal.steps]
        if edits == previous:  # The layers are too narrow for more.
            continue
        previous = edits
        proposal.fitted = fit(engine, batches, proposal.steps, proposal.rebalance, targets)
        with rehearsal(engine.runner.model) as changes:
            proposal.carry_out(changes)
            metric, score = judge.score()
        score, lower = -math.inf if math.isnan(score) else score, judge.lower_is_better
        trials.append(SwapTrial(groups, proposal.rebalance, metric, -score if lower else score, lower_is_better=lower))
        best = max(trial.gain for trial in trials)
        if chosen and (score == -math.inf or score < best - judge.margin(best)):  # Still more would keep still less.
            break
        chosen = groups
    return tuple(replace(trial, chosen=trial.groups == chosen) for trial in reversed(trials))
