"""Run the engine's model on a sample of its data, and read its predictions. All ranks get those of all."""

import copy
from typing import NamedTuple

import torch

from normtools.data.batches import Batch
from normtools.engine.engine import Engine
from normtools.running.trees import tensors
from normtools.scoring.logits import count_logits
from normtools.scoring.outcome import LEAST_SAMPLES
from normtools.scoring.predictions import MOST_LOGITS, Prediction, has_boxes, main_tensor, read

SEARCH_SAMPLES = 200
NOT_LOGITS = "The outputs do not look like logits or detections, and only those can be scored without labels."
_BYTES_PER_LOGIT = 20  # Of the engine's room, for the predictions before and after, and for comparing them.


class Outputs(NamedTuple):
    """What a model gave for a sample. `predictions` is empty unless it gave logits or detections."""

    predictions: list[Prediction]
    has_nan: bool


class Predictor:
    """Draws the sample, so make it before the engine's first pass.

    Attributes:
        gives_logits: The model gives logits or detections.
        takes_labels: Labelled data can score its output, as far as that has been seen. It cannot score detections.
    """

    def __init__(self, engine: Engine, size: int) -> None:
        self._engine = engine
        counts = engine.communicator.exchange(count_logits(engine.runner, engine.example) if engine.example else 0)
        self.gives_logits, self.takes_labels = None not in counts, True
        logits = min(max(count or 1 for count in counts), MOST_LOGITS)
        self.batches = engine.sample(min(size, max(engine.room // (_BYTES_PER_LOGIT * logits), LEAST_SAMPLES)))
        self._predictions: list[list[Prediction] | None] = []
        self._has_nan = False

    def on(self, batches: list[Batch]) -> "Predictor":
        """Return a predictor like this one, for other samples."""
        other = copy.copy(self)
        other.batches, other._predictions = batches, []
        return other

    def predict(self) -> Outputs:
        self._engine.run(self.batches, self.add)
        return self.collected()

    def add(self, batch: Batch, output: object) -> None:
        """Read one forward's output."""
        self._predictions.append(read(output, batch.samples) if self.gives_logits else None)
        main = main_tensor(output)
        self.takes_labels &= main is not None and len(main) == batch.samples and not has_boxes(output)
        dense = (t for t in tensors(output) if t.is_floating_point() and t.layout == torch.strided and not t.is_nested)
        self._has_nan = self._has_nan or any(bool(t.isnan().any()) for t in dense)

    def add_failure(self) -> None:
        """Count a forward that rejected NaN as one that gave it."""
        self._predictions, self._has_nan = [None], True

    def collected(self) -> Outputs:
        """Return what all ranks have added since the last call."""
        shares = self._engine.communicator.exchange((self._predictions, self._has_nan))
        self._predictions, self._has_nan = [], False
        batches = [batch for own, _ in shares for batch in own]
        predictions = [] if None in batches else [each for batch in batches for each in batch or ()]
        return Outputs(predictions, any(has_nan for _, has_nan in shares))
