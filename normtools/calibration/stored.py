"""A layer's statistics as they were stored, which may be initial or invalid."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from normtools.errors import ModelError, NonFinite, NormToolsError, brief, some
from normtools.layers.walk import Norm
from normtools.reports.base import label
from normtools.running.devices import float64


class StoredStatistics:
    """Keeps a layer's mean and variance in float64, and overwrites them in a sandbox.

    Attributes:
        valid: For the mean and the variance, the channels that are finite and, for the variance, not negative.
        initial: All means are 0 and all variances 1, as in a layer that has never seen data.
    """

    def __init__(self, norm: Norm) -> None:
        self.norm = norm
        self.values = mean, var = [float64(t).flatten().clone() for t in norm.statistics]
        self.valid = [mean.isfinite(), var.isfinite() & (var >= 0)]
        self.invalid = not (self.valid[0] & self.valid[1]).all()
        self.initial = bool(((mean == 0) & (var == 1)).all())

    def write(self, values: Sequence[Tensor], channels: slice | list[int] = slice(None)) -> None:
        for buffer, value in zip(self.norm.statistics, values, strict=True):
            buffer.view(-1)[channels] = value.to(buffer.dtype).to(buffer.device)

    def restore(self) -> None:
        self.write(self.values)

    def restore_valid(self) -> None:
        """Restore them with 0 and 1 in place of invalid values, so that the model can run until those are measured."""
        self.write([self.values[0].where(self.valid[0], 0), self.values[1].where(self.valid[1], 1)])


@contextmanager
def as_stored(layers: Sequence[StoredStatistics]) -> Iterator[None]:
    """Give the layers their stored statistics for a block. If it fails and some are invalid, the error names those."""
    for layer in layers:
        layer.restore()
    try:
        yield
    except Exception as error:
        names = [label(layer.norm.name) for layer in layers if layer.invalid]
        if not names or (isinstance(error, NormToolsError) and not isinstance(error, NonFinite)):
            raise
        raise ModelError(
            f"the stored statistics of {some(names)} are NaN, infinite or negative, and the model fails with them "
            f"({brief(error)}); first recalibrate without validation, which replaces them"
        ) from error
