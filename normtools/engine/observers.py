"""An observer measures what one site receives, and acts on the result."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from normtools.engine.communicator import Communicator
from normtools.engine.masking.moves import Move
from normtools.engine.moments import Moments, measure, merge, of_samples
from normtools.engine.noise import SampleNoise, sample_moments
from normtools.engine.sites import ObserverHooks, Site
from normtools.errors import DataError, some
from normtools.layers.devices import float64
from normtools.layers.walk import Norm
from normtools.reports.base import label

_MOST_PARTS = 512


class Input(NamedTuple):
    """What a site receives in one call. `x` has its channels on axis 1, and `mask` marks real positions.

    `lengths` are the samples', if x holds just their real positions. `moves` are for the check of the mask.
    """

    x: Tensor
    mask: Tensor | None
    samples: int
    lengths: Tensor | None = None
    moves: frozenset[Move] = frozenset()


class Observer:
    """Measures only. Subclasses say what to do with the moments.

    Attributes:
        total: The moments of all finished waves.
    """

    def __init__(self) -> None:
        self.total: Moments | None = None

    def measure(self, given: Input) -> Moments:
        """Without side effects, since the self-check calls it too."""
        return measure(given.x, given.mask)

    def observe(self, given: Input) -> Moments:
        """A measurement that counts."""
        return self.measure(given)

    def finalize(self, total: Moments) -> None:
        """Act on all that has been measured so far, before any batch goes on through the site."""

    def commit(self, total: Moments) -> None:
        """The current wave has succeeded."""
        self.total = total

    def reset(self) -> None:
        """The measurements of the current wave are void and will be taken again."""


AnyObserver = TypeVar("AnyObserver", bound=Observer, covariant=True)


class Observers(Generic[AnyObserver]):
    """The observers of one operation. Each is made when its site is first met, since only a pass shows slices."""

    def __init__(self, hooks: ObserverHooks, make: Callable[[Site], AnyObserver]) -> None:
        self.hooks, self._make = hooks, make
        self.made: dict[Site, AnyObserver] = {}

    def __getitem__(self, site: Site) -> AnyObserver:
        if site not in self.made:
            self.made[site] = self._make(site)
        return self.made[site]

    def measured(self, layer: int) -> list[tuple[Site, AnyObserver, Moments]]:
        """Those of one layer that have seen data, with their totals."""
        found = [(site, o, o.total) for site, o in self.made.items() if site.layer == layer and o.total is not None]
        return sorted((each for each in found if float(each[2].size)), key=lambda each: each[0].channels[0])

    def names(self, sites: Iterable[Site]) -> str:
        return some([label(self.hooks.norms[layer].name) for layer in sorted({site.layer for site in sites})])

    def non_finite(self, site: Site, batch: int) -> DataError:
        remedy = "check that batch and the layers before, and use float32 if half precision overflows"
        if names := self.hooks.invalid_elsewhere():
            remedy = (
                f"the model holds such values in {some(names)}, so recalibrate those too, with frozen=True if need be"
            )
        layer = self.names([site])
        return NonFinite(f"batch {batch} (counting from 0) gives NaN or infinite values at layer {layer}; {remedy}")


class NonFinite(DataError):
    """A measurement came out as NaN or infinite."""


class StoredStatistics:
    """A layer's statistics as they were, in float64, and the way to overwrite them in a sandbox."""

    def __init__(self, norm: Norm) -> None:
        self.norm = norm
        self.values = [float64(t).flatten().clone() for t in norm.statistics]
        mean, var = self.values
        self.valid = [mean.isfinite(), var.isfinite() & (var >= 0)]

    @property
    def all_valid(self) -> bool:
        return bool((self.valid[0] & self.valid[1]).all())

    def write(self, values: Sequence[Tensor], channels: slice | list[int] = slice(None)) -> None:
        for buffer, value in zip(self.norm.statistics, values, strict=True):
            buffer.view(-1)[channels] = value.to(buffer.dtype).to(buffer.device)

    def restore(self) -> None:
        self.write(self.values)

    def restore_valid(self) -> None:
        """With a fresh layer's values in place of the others, so that the model can run until they are measured."""
        self.write([self.values[0].where(self.valid[0], 0), self.values[1].where(self.valid[1], 1)])


class RunningStatsObserver(Observer):
    """Writes the measured statistics into the site's channels, blended with the stored ones."""

    def __init__(self, layer: StoredStatistics, channels: Sequence[int], keep: float = 0.0) -> None:
        super().__init__()
        self.layer, self.keep = layer, keep
        self.channels = (
            slice(channels.start, channels.stop, channels.step) if isinstance(channels, range) else [*channels]
        )
        self.stored = [value[self.channels] for value in layer.values]

    def blend(self, mean: Tensor, var: Tensor) -> list[Tensor]:
        # A stored value that is broken is not worth keeping, and 0 * NaN would spread it.
        return [
            torch.where(valid[self.channels], self.keep * old + (1 - self.keep) * new, new)
            for old, new, valid in zip(self.stored, (mean, var), self.layer.valid, strict=True)
        ]

    def finalize(self, total: Moments) -> None:
        self.layer.write(self.blend(total.mean, total.unbiased_var), self.channels)

    def use_batch(self, moments: Moments) -> Moments:
        """Count one batch, and make the layer normalise it as training would. Returns its merged moments."""
        moments = merge([moments])
        total = self.total = moments if self.total is None else merge([self.total, moments])
        # Training refuses a single value; here it is normalised with all that has been seen.
        alone = moments.mean.new_ones(()) * moments.size < 2
        self.layer.write([total.mean.where(alone, moments.mean), total.var.where(alone, moments.var)], self.channels)
        return moments


class SamplingObserver(RunningStatsObserver):
    """Also notes how whole samples differ."""

    def __init__(self, layer: StoredStatistics, channels: Sequence[int], keep: float = 0.0) -> None:
        super().__init__(layer, channels, keep)
        self.noise = SampleNoise(layer.norm.eps)

    def observe(self, given: Input) -> Moments:
        x, (mean, var, sizes) = given.x, sample_moments(given.x, given.mask, given.samples, given.lengths)
        self.noise.add(mean, var, sizes)
        whole = given.mask is None and given.lengths is None and len(x) % len(mean) == 0
        return of_samples(x, mean, var) if whole and x.is_cpu else self.measure(given)

    def commit(self, total: Moments) -> None:
        super().commit(total)
        self.noise.commit()

    def reset(self) -> None:
        self.noise.reset()

    def sampling_error(self, communicator: Communicator, samples: float) -> float | None:
        """Of `total`, over all ranks. None if fewer than two samples have reached the site.

        `samples` is how many the data is worth, which a layer that is called twice does not exceed.
        """
        if self.total is None:
            return None
        noise, seen = self.noise.pooled(self.total, communicator)
        return noise / math.sqrt(min(seen, samples)) if min(seen, samples) > 1 else None


class MomentAccumulator:
    """The moments that one site has gathered, each with the number of its batch."""

    def __init__(self) -> None:
        self._parts: list[tuple[int, Moments]] = []

    def add(self, batch: int, moments: Moments) -> None:
        self._parts.append((batch, moments))
        if len(self._parts) > _MOST_PARTS:
            merged = merge([part for _, part in self._parts])
            self._parts = [(batch if merged.finite() else self._culprit(), merged)]

    def merged(self, non_finite: Callable[[int], Exception]) -> Moments | None:
        merged = merge([part for _, part in self._parts]) if self._parts else None
        if merged and not merged.finite():
            raise non_finite(self._culprit())
        return merged

    def _culprit(self) -> int:
        return next((batch for batch, part in self._parts if not part.finite()), self._parts[0][0])
