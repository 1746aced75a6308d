"""Score the engine's model on labelled data, by the metric that suits its task. All ranks get the same score."""

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from normtools.data.batches import Batch, count_samples
from normtools.engine.confirming import confirm_guesses
from normtools.engine.engine import Engine
from normtools.errors import DataError, count, warn
from normtools.reports.outcome import Verdict
from normtools.running.trees import tensors
from normtools.scoring.logits import count_logits
from normtools.scoring.metrics import METRICS, OTHER_METRICS, Columns
from normtools.scoring.outcome import unless_others_moved
from normtools.scoring.predictions import Prediction, main_tensor, others_moved, read
from normtools.scoring.tasks import MetricOption, choose_metric
from normtools.scoring.validator import MARGIN, Score, Validator

_SEARCH_SAMPLES, _COMPARED_SAMPLES = 400, 32
_MOST_LABELS = 2**22  # So many values show what kind of labels they are.
_JACKKNIFE_GROUPS = 32
_MISORDERED, _FEWEST_OF_A_CLASS = 0.25, 5
_OWN_FUNCTION = "or give validate a function from the model to a score"
_OWN_CLASSES = 'If the labels are other classes than the head\'s, give --metric knn (metric="knn")'


class Labelled(Validator):
    """Opens the validation data and chooses the metric, so make it before the engine's first pass."""

    def __init__(self, engine: Engine, labelled: object, data: object, metric: MetricOption) -> None:
        self._engine, self._source = engine, engine.open(labelled)
        self._same_data, self._several_outputs = labelled is data, False
        confirm_guesses(engine, self._source)
        first = self._source.head(1)
        are_logits = all(engine.communicator.exchange(not first or count_logits(engine.runner, first[0]) is not None))
        if (own := self._source.dataset) is not None and own.label_problem:
            if own.classes is None or not (metric == "knn" or (not metric and (own.has_own_classes or not are_logits))):
                raise DataError(
                    f"validation needs labels: {own.label_problem}{f'. {_OWN_CLASSES}' * bool(own.classes)}"
                )
            self._source, metric = engine.open(own.by_own_classes()), "knn"
        self._source.cache_limit = engine.room
        self._sample = engine.sample(_SEARCH_SAMPLES, self._source)
        outputs, labels = self._examples()
        self._metric = choose_metric(metric, outputs, labels, are_logits)
        self.metric, self.lower_is_better = self._metric.name, self._metric.lower_is_better
        self.is_share = self._metric.is_share
        by_neighbours = self._metric is METRICS["knn"]
        self._head = _head(engine, outputs) if by_neighbours and (are_logits or outputs[0].numel() == 1) else None
        # Indices may be those of the user's own classes or identities, unless names have shown whose they are.
        self._may_be_foreign = metric is None and self._metric is METRICS["top1"] and not (own and own.named_labels)
        self._unused_outputs = (
            self._may_be_foreign and labels[0].numel() == 1 and labels.max() < outputs.shape[1] // 2 > 2
        )
        if by_neighbours or self._metric in (METRICS["auroc"], METRICS["map"]):
            _require_classes(labels)

    def baseline(self) -> tuple[Score, Score]:
        score = self.score()
        if self._unused_outputs and _at_chance(score):
            raise DataError(
                f"the labels use few of the model's outputs, and its top-1 accuracy is only {score.value:.0%}. "
                f"{_OWN_CLASSES}, and otherwise --metric top1"
            )
        if self._may_be_foreign and (relabelled := _best_relabelled(score)) > score.value + _MISORDERED:
            raise DataError(
                f"top-1 accuracy is {score.value:.0%}, but {relabelled:.0%} with the classes in another order, so the "
                "labels may not be numbered as in training; give a CSV of paths and class indices, or --label-order "
                "for numbers. If they are right, give --metric top1"
            )
        whole = all(self._engine.communicator.exchange(count_samples(self._sample) == self._source.samples))
        return score, score if whole else self.quick_score()

    def score(self) -> Score:
        columns = self._columns(self._engine.steps(self._source))
        score = self._score(columns)
        if score.each is None:
            score = score._replace(each=self._pseudo_values(columns, score.value))
        return score._replace(predictions=self._predictions()) if self._several_outputs else score

    def quick_score(self) -> Score:
        return self._score(self._columns(self._sample))

    def margin(self, value: float) -> float:
        return MARGIN if self.is_share else super().margin(value)

    def doubt(self, before: Score, after: Score) -> str | None:
        if self._may_be_foreign and _at_chance(before) and _at_chance(after):
            return "Top-1 accuracy is no better than chance, before or after, so it shows nothing. " + (
                f"{_OWN_CLASSES}. If they count from 1, give --label-order from-1."
            )
        return None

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

    def _examples(self) -> tuple[Tensor, Tensor]:
        """Return one batch's outputs and the sample's labels, which are the same on all ranks."""
        outputs: list[Tensor] = []
        self._engine.run(self._sample[:1], lambda batch, output: outputs.append(_main_output(batch, output)[:1]))
        labels = [_labels(batch) for batch in self._sample]
        labels = [each for each in labels if each.shape[1:] == labels[0].shape[1:]]
        own = torch.cat(labels)[: max(_MOST_LABELS // labels[0][0].numel(), 2)] if labels else None
        shares = [share for share in self._engine.communicator.exchange((outputs, own)) if share[0]]
        if not shares:
            raise DataError("the data to score on is empty; check its path, and that a generator is not used up")
        every = [own for _, own in shares if own is not None]
        return shares[0][0][0], torch.cat([own for own in every if own.shape[1:] == every[0].shape[1:]])

    def _columns(self, batches: Iterable[Batch]) -> Columns:
        """Run the batches, and return what the metric keeps of the samples of all ranks."""
        parts: list[Columns] = []
        features: list[Tensor] = []
        nbytes = 0

        def note(batch: Batch, output: object) -> None:
            nonlocal nbytes
            parts.append(
                self._metric.reduce(_main_output(batch, features.pop() if features else output), _labels(batch))
            )
            self._several_outputs |= len(tensors(output)) > 1
            if (nbytes := nbytes + sum(column.nbytes for column in parts[-1])) > self._engine.room:
                raise DataError(f"{self.metric} needs all outputs at once, which do not fit; give less data, or memory")

        def keep_input(module: nn.Module, args: tuple[Tensor, ...]) -> None:
            features[:] = args[:1]

        with self._head.register_forward_pre_hook(keep_input) if self._head else nullcontext():
            self._engine.run(batches, note)
        parts = [part for share in self._engine.communicator.exchange(parts) for part in share]
        if len({tuple(column.shape[1:] for column in part) for part in parts}) > 1:
            raise DataError(f"{self.metric} needs outputs of one shape; resize the samples, {_OWN_FUNCTION}")
        columns = tuple(torch.cat(column) for column in zip(*parts, strict=True))
        if not (columns and len(columns[0])):
            raise DataError("no sample to score on has a label; check the labels, and that a generator is not used up")
        return columns

    def _score(self, columns: Columns) -> Score:
        if self._metric.whole:
            return Score(self._gain(self._metric.whole(*columns)), len(columns[0]))
        each = self._metric.each(*columns) * (-1 if self.lower_is_better else 1)
        labels = columns[-1] if self._metric.by_class else None
        return Score(float(each.mean()), len(each), each, labels, columns[1] if self._may_be_foreign else None)

    def _gain(self, value: float) -> float:
        return -math.inf if math.isnan(value) else -value if self.lower_is_better else value

    def _pseudo_values(self, columns: Columns, value: float) -> Tensor | None:
        """Return the jackknife's stand-ins for independent scores, by leaving out each of some groups in turn."""
        groups = min(len(columns[0]), _JACKKNIFE_GROUPS)
        if self._metric.whole is None or groups < 2:
            return None
        group = torch.arange(len(columns[0]), device="cpu") % groups
        rests = (self._metric.whole(*(column[group != left] for column in columns)) for left in range(groups))
        without = torch.tensor([self._gain(rest) for rest in rests], dtype=torch.float64, device="cpu")
        return groups * value - (groups - 1) * without

    def _predictions(self) -> list[Prediction]:
        """Return those for the sample's first few batches."""
        found: list[Prediction] = []
        leading = (b for i, b in enumerate(self._sample) if count_samples(self._sample[:i]) < _COMPARED_SAMPLES)
        self._engine.run(leading, lambda batch, output: found.extend(read(output, batch.samples) or ()))
        return found


def _main_output(batch: Batch, output: object) -> Tensor:
    found = main_tensor(output[None] if isinstance(output, Tensor) and not output.ndim else output)
    found = found[None] if found is not None and batch.samples == 1 != len(found) else found  # It was squeezed.
    if found is None or len(found) != batch.samples or not found.numel():
        raise DataError(
            f"the model's output is no tensor with a row for each sample; in Python, select one with forward=, "
            f"{_OWN_FUNCTION}"
        )
    return found.detach().to("cpu", torch.promote_types(found.dtype, torch.float32), copy=True)


def _labels(batch: Batch) -> Tensor:
    if batch.labels is None:
        raise DataError(
            f"validation batch {batch.origins[0]} has no labels; give (x, y) pairs or a labels key, {_OWN_FUNCTION}"
        )
    return batch.labels.to("cpu", torch.long if batch.labels.dtype == torch.bool else None)


def _head(engine: Engine, outputs: Tensor) -> nn.Module | None:
    """Return the layer that makes the logits, whose input are the features."""
    size = outputs.shape[1] if outputs.ndim > 1 else 1
    layers = [module for module in engine.runner.model.modules() if isinstance(module, (nn.Linear, nn.Conv2d))]
    called = [module for module in engine.shortcuts.called if module in layers] or layers
    return next((module for module in reversed(called) if len(module.weight) == size), None)


def _require_classes(labels: Tensor) -> None:
    if len(labels.unique(dim=0)) < 2 or len(labels.unique()) == len(labels):
        raise DataError(f"the labels need two classes or more, and samples that share one; add some, {OTHER_METRICS}")


def _best_relabelled(score: Score) -> float:
    """Return the accuracy if classes and outputs were paired one to one, by their commonest coincidences first."""
    if score.predicted is None or score.labels is None:
        return 0.0
    pairs = Counter(zip(score.labels.tolist(), score.predicted.tolist(), strict=True))
    classes, outputs, right = set[int](), set[int](), 0
    for (label, output), samples in pairs.most_common():
        # Any model would seem right on tiny classes, and one that always gives one answer on a single class.
        if samples >= _FEWEST_OF_A_CLASS and label not in classes and output not in outputs:
            classes.add(label)
            outputs.add(output)
            right += samples
    return right / len(score.labels) if len(classes) > 1 else 0.0


def _at_chance(score: Score) -> bool:
    """Return whether always giving the commonest of several classes would do as well, give or take sampling."""
    if score.labels is None or not score.samples:
        return False
    commonest = float(score.labels.unique(return_counts=True)[1].max()) / score.samples
    if commonest > 0.5:  # Then so does a fair model, and only one that is mostly wrong stands out.
        return score.value < 1 - commonest + MARGIN
    return score.value <= commonest + 2 * math.sqrt(commonest * (1 - commonest) / score.samples)
