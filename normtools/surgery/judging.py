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
from normtools.scoring.predictions import agreement, main_tensor
from normtools.scoring.unlabelled import NOT_LOGITS, Predictor
from normtools.scoring.validation import MARGIN, Validator
from normtools.surgery.fitting import Target, fit
from normtools.surgery.proposal import Proposal

_GROUP_COUNTS = (1, 4, 8, 32)
_COMPARED_VALUES = 4096


class Judge:
    """Scores the engine's model as it is at the time. Make it while that is still the original."""

    metric: str

    def begin_search(self) -> None:
        """Called while the model is still the original, before any `score`."""

    def verdict(self) -> Verdict:
        raise NotImplementedError

    def score(self) -> float:
        raise NotImplementedError

    def margin(self, best: float) -> float:
        return MARGIN


def judge_for(engine: Engine, predictor: Predictor, validator: Validator | None) -> Judge:
    if validator:
        return _ByValidation(validator)
    return _ByPredictions(predictor) if predictor.gives_logits else _ByDistance(engine, predictor.batches)


class _ByValidation(Judge):
    def __init__(self, validator: Validator) -> None:
        self._validator, self._before = validator, validator.baseline()[0]
        self.metric = validator.metric

    def verdict(self) -> Verdict:
        return self._validator.judge(self._before, self._validator.score())

    def score(self) -> float:
        return self._validator.quick_score().value

    def margin(self, best: float) -> float:
        return self._validator.margin(best)


class _ByPredictions(Judge):
    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._before = predictor, predictor.predict().predictions
        self._single = all(each.single for each in self._before)
        self.metric = "overlap with the original's probabilities" if self._single else AGREEMENT

    def verdict(self) -> Verdict:
        after = self._predictor.predict().predictions
        return by_agreement(self._before, after) if self._before and after else unknown(NOT_LOGITS)

    def score(self) -> float:
        if not self._before or not (after := self._predictor.predict().predictions):
            return -math.inf
        if not self._single:
            return (agreement(self._before, after) or (0.0,))[0]
        # On a few hundred samples, a count of equal predictions is too noisy to choose by.
        pairs = zip(self._before, after, strict=True)
        return sum(float(a.probabilities.minimum(b.probabilities).sum()) for a, b in pairs) / len(after)


class _ByDistance(Judge):
    """Scores embeddings, feature maps and images by their distance from the original's."""

    metric = "closeness to the original's outputs"

    def __init__(self, engine: Engine, batches: list[Batch]) -> None:
        self._engine, self._batches = engine, batches
        self._before: Tensor | None = None

    def verdict(self) -> Verdict:
        return unknown(NOT_LOGITS)

    def begin_search(self) -> None:
        self._before = self._outputs()

    def score(self) -> float:
        before, now = self._before, self._outputs()
        if before is None or now.shape != before.shape:
            return -math.inf
        return 1 - float((now - before).norm() / before.norm())

    def _outputs(self) -> Tensor:
        parts = []

        def note(batch: Batch, output: object) -> None:
            if (values := main_tensor(output)) is None:
                raise DataError("the model's output holds no floats to compare; give validate to choose groups by")
            values = values.reshape(batch.samples if len(values) == batch.samples else 1, -1)
            parts.append(float64(values[:, :: values.shape[1] // _COMPARED_VALUES | 1]).cpu().flatten())

        self._engine.run(self._batches, note)
        return torch.cat(parts)


def choose_groups(
    engine: Engine,
    judge: Judge,
    batches: list[Batch],
    propose: Callable[[int], Proposal],
    targets: Mapping[Norm, Target],
) -> tuple[SwapTrial, ...]:
    """Fit ever more groups on the batches, and choose the most that score nearly as well as the best."""
    judge.begin_search()
    trials: list[SwapTrial] = []
    chosen, edits = 0, None
    for groups in _GROUP_COUNTS:
        proposal = propose(groups)
        if edits == (edits := [step.edit for step in proposal.steps]):  # The layers are too narrow for more.
            continue
        proposal.fitted = fit(engine, batches, proposal.steps, proposal.rebalance, targets)
        with rehearsal(engine.runner.model) as changes:
            proposal.carry_out(changes)
            score = judge.score()
        trials.append(SwapTrial(groups, proposal.rebalance, judge.metric, -math.inf if math.isnan(score) else score))
        best = max(trial.score for trial in trials)
        if trials[-1].score < best - judge.margin(best):  # Still more groups would keep still less.
            break
        chosen = groups
    return tuple(replace(trial, chosen=trial.groups == chosen) for trial in reversed(trials))
