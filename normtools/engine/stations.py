"""A station is a place where the engine measures, and acts on the result."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from normtools.engine.moments import Moments, measure, merge
from normtools.engine.peers import Peers
from normtools.errors import DataError
from normtools.layers.catalog import running_statistics
from normtools.layers.walk import Norm, Patterns, batch_norms
from normtools.reports.base import Skipped, label

_MOST_PARTS = 512


class NonFinite(DataError):
    """A measurement came out as NaN or infinite."""


class Station:
    """Measures the input of one module. Subclasses say what to do with the moments."""

    def __init__(self, norm: Norm, module: nn.Module | None = None) -> None:
        self.norm, self.module = norm, module or norm.module
        self.total: Moments | None = None
        self.unmatched = False

    def measure(self, x: Tensor, mask: Tensor | None, samples: int) -> Moments:
        """x has its channels on axis 1."""
        return measure(x, mask)

    def settle(self, total: Moments) -> None:
        """Act on all that has been measured so far, before any batch goes on through the module."""

    def forget(self) -> None:
        """The measurements of the current wave are void and will be taken again."""

    def skipped(self) -> Skipped | None:
        if self.unmatched:
            return Skipped(self.norm.name, "its running statistics describe no axis of its input")
        if self.total is None or not float(self.total.size):
            return Skipped(self.norm.name, "not reached by the data in eval mode")
        return None


class Writer(Station):
    """Writes the measured statistics into the layer, blended with the stored ones."""

    def __init__(self, norm: Norm, keep: float = 0.0) -> None:
        super().__init__(norm)
        self.stored = [t.detach().double().flatten().clone() for t in norm.statistics]
        self.keep = keep

    def blend(self, mean: Tensor, var: Tensor) -> list[Tensor]:
        # A stored value that is broken is not worth keeping, and 0 * NaN would spread it.
        return [
            torch.where(old.isfinite(), self.keep * old + (1 - self.keep) * new, new)
            for old, new in zip(self.stored, (mean, var), strict=True)
        ]

    def settle(self, total: Moments) -> None:
        self.write(self.blend(total.mean, total.unbiased_var))

    def write(self, values: Sequence[Tensor]) -> None:
        for buffer, value in zip(self.norm.statistics, values, strict=True):
            buffer.copy_(value.view(buffer.shape))

    def restore(self) -> None:
        self.write(self.stored)

    def use_batch(self, moments: Moments) -> Moments:
        """Count one batch, and make the layer normalise it as training would. Returns its merged moments."""
        moments = merge([moments])
        total = self.total = moments if self.total is None else merge([self.total, moments])
        # Training refuses a single value; here it is normalised with all that has been seen.
        alone = moments.mean.new_ones(()) * moments.size < 2
        self.write([total.mean.where(alone, moments.mean), total.var.where(alone, moments.var)])
        return moments


class Tally:
    """The moments that one station has gathered in the current wave."""

    def __init__(self, station: Station) -> None:
        self._station = station
        self._parts: list[tuple[int, Moments]] = []
        self._wave: Moments | None = None

    @property
    def total(self) -> Moments | None:
        parts = [part for part in (self._station.total, self._wave) if part is not None]
        return merge(parts) if parts else None

    @property
    def pending(self) -> bool:
        return bool(self._parts)

    def add(self, batch: int, moments: Moments) -> None:
        self._parts.append((batch, moments))
        if len(self._parts) > _MOST_PARTS:
            self._parts = [(batch, self._merged())]

    def settle(self, peers: Peers, device: torch.device) -> None:
        """Merge what is new, across ranks too, and let the station act."""
        new = peers.merged(self._merged() if self._parts else None, device)
        self._parts = []
        if new is not None:
            self._wave = new if self._wave is None else merge([self._wave, new])
            if (total := self.total) is not None:
                self._station.settle(total)

    def _merged(self) -> Moments:
        merged = merge([moments for _, moments in self._parts])
        if not merged.finite():
            batch = next((batch for batch, moments in self._parts if not moments.finite()), self._parts[0][0])
            raise non_finite(batch, self._station)
        return merged


def non_finite(batch: int, station: Station) -> DataError:
    return NonFinite(
        f"batch {batch} (counting from 0) gives NaN or infinite values at layer {label(station.norm.name)}; "
        "check that batch and the layers before, and use float32 if half precision overflows"
    )


def with_statistics(model: nn.Module, layers: Patterns, frozen: bool, verb: str) -> tuple[list[Norm], list[Skipped]]:
    """The selected layers whose statistics can be written, and the others with their reasons."""
    found, skipped = batch_norms(model, layers, verb)
    usable = []
    for norm in found:
        if running_statistics(norm.module) is None or not getattr(norm.module, "track_running_stats", True):
            skipped.append(Skipped(norm.name, "it tracks no statistics (track_running_stats=False)"))
        elif norm.entry.kind == "frozen_batch" and not frozen and layers is None:
            skipped.append(Skipped(norm.name, "frozen; --frozen (frozen=True in Python) includes such layers"))
        else:
            usable.append(norm)
    return usable, skipped
