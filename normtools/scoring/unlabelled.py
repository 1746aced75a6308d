"""Run the engine's model on a sample of its data. All ranks get the predictions of all."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from torch import Tensor

from normtools.data.batches import Batch
from normtools.data.model_info import image_channels
from normtools.engine.engine import Engine
from normtools.errors import DataError
from normtools.layers.trees import map_tensors, tensors
from normtools.scoring.logits import gives_logits
from normtools.scoring.predictions import Collector, Prediction

SEARCH_SAMPLES = 200
NOT_LOGITS = "The outputs do not look like logits or detections, and only those can be scored without labels."


class Predictor:
    """Use its results once the engine's data has been read to the end."""

    def __init__(self, engine: Engine, size: int, last: bool = False) -> None:
        self._engine = engine
        self.sample = engine.draw_sample(engine.source, size, last)

    @cached_property
    def batches(self) -> list[Batch]:
        return self.sample.batches()

    @cached_property
    def gives_logits(self) -> bool:
        example = [self._engine.smallest(batch) for batch in self.batches[:1]]
        return all(self._engine.communicator.exchange(all(gives_logits(self._engine.runner, b) for b in example)))

    def collector(self, *, all_data: bool) -> Collector:
        """For a sweep over all the data, or over `batches`."""
        if all_data:
            return Collector(self.sample.positions)
        positions = range(sum(batch.samples for batch in self.batches))
        return Collector(lambda: positions)

    def predict(self, collected: Collector | None = None) -> list[Prediction] | None:
        """None if the outputs have no shape that predictions come in. What was `collected` needs no forward."""
        return self._predict(self.batches, collected)

    def predict_mirrored(self) -> list[Prediction] | None:
        """None unless the samples are images."""
        channels = image_channels(self._engine.runner.model)
        images = all(_is_one_image(batch, channels) for batch in self.batches)
        if not all(self._engine.communicator.exchange(images)):
            return None
        return self._predict([replace(b, payload=map_tensors(_mirrored, b.payload)) for b in self.batches], None)

    def _predict(self, batches: Sequence[Batch], collected: Collector | None) -> list[Prediction] | None:
        found = self.collector(all_data=False)
        if collected is not None:
            found.take_over(collected)
        if missing := [batch for batch in batches if not found.covers(batch)]:
            self._engine.run(missing, found.add)
        shares = self._engine.communicator.exchange(found.result())
        self.sample.scores += sum(t.nbytes for t in tensors(shares))  # The caller keeps them, to compare.
        return None if None in shares else [each for share in shares for each in share or ()]


def _is_one_image(batch: Batch, channels: int | None) -> bool:
    large = [t for t in tensors(batch.payload) if t.ndim > 2]
    return not batch.masks and len(large) == 1 and large[0].ndim == 4 and large[0].shape[1] == channels


def _mirrored(tensor: Tensor) -> Tensor:
    return tensor.flip(-1) if tensor.ndim == 4 else tensor


def not_scorable() -> DataError:
    return DataError(
        "the model's output is not class scores shaped (N, classes), (N, queries, classes) or (N, classes, H, W), "
        "nor a list of detections; give keep a number, or in Python select the scores with forward= "
        "or give validate a function from the model to a score"
    )
