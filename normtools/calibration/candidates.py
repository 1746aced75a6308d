"""Measure the statistics that one rule for `keep` would give, without changing the real model."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from normtools.calibration.commit import require_representable
from normtools.calibration.estimators import AsInTraining
from normtools.calibration.guard import Blender, Rule
from normtools.calibration.stored import StoredStatistics
from normtools.data.batches import Batch
from normtools.engine.engine import Engine
from normtools.engine.exact import measure_all
from normtools.engine.observers import Observers
from normtools.engine.sites import Site
from normtools.engine.skipping import skipped_layers
from normtools.engine.streaming import RESIZED, Measurement, stream
from normtools.engine.tally import Tally
from normtools.errors import DataError, some
from normtools.layers.catalog import running_statistics
from normtools.layers.walk import Norm
from normtools.reports.base import Skipped, label

Method = Literal["auto", "exact", "pooled", "average", "ema"]
BATCHWISE = ("pooled", "average", "ema")


class NewStatistics(NamedTuple):
    """One layer's result.

    Attributes:
        values: The mean and the variance, in float64.
        used: The channels that the data reached.
        size: The values per channel.
        error: The sampling error, if there were samples enough to tell.
        steps: What `ema` adds to the batch counter.
    """

    values: list[Tensor]
    used: Tensor
    keep: float
    size: int
    error: float | None
    steps: int


@dataclass
class Candidate:
    """The statistics for one rule. Each of the `caveats` says why they are not exact."""

    rule: Rule
    measurement: Measurement
    layers: dict[Norm, NewStatistics] = field(default_factory=dict)
    skipped: list[Skipped] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)

    @property
    def keep(self) -> float:
        """The share that stays, averaged over the layers."""
        if isinstance(self.rule, float):
            return self.rule
        return statistics.fmean([layer.keep for layer in self.layers.values()] or [0.0])

    @property
    def exact(self) -> bool:
        return bool(self.layers) and self.measurement.gaps == {} and not self.caveats


class Calibrator:
    """Measures candidates in the engine's sandbox. The model then holds the latest one."""

    def __init__(self, engine: Engine, norms: Sequence[Norm], method: Method = "auto") -> None:
        self._engine, self._norms, self.method = engine, norms, method
        self.stored = [StoredStatistics(norm) for norm in norms]
        self._depths = _depths(engine, norms)
        for layer in self.stored:
            layer.restore_valid()
        if method == "exact":
            engine.allow_rereading()

    def try_on(self, rule: Rule, batches: list[Batch], done: Callable[[Batch, Any], None] | None = None) -> Candidate:
        """Stream some batches, as a quick trial. `done` gets the outputs on the way."""
        observers = self._observers(rule)
        return self._candidate(rule, observers, stream(self._engine, observers, batches, "Trying", done=done))

    def measure(self, rule: Rule) -> Candidate:
        """Measure all the data by the calibrator's method."""
        engine, title = self._engine, "Recalibrating"
        observers = self._observers(rule, self.method)
        if self.method in BATCHWISE:
            measurement = stream(engine, observers, engine.source, title, acting=False, plain=True, cut=False)
        else:
            measurement = measure_all(engine, observers, title, exact=self.method == "exact")
        found = self._candidate(rule, observers, measurement)
        for norm, layer in found.layers.items():
            require_representable(norm, [value.where(layer.used, 1) for value in layer.values])
        left = [index for index, norm in enumerate(self._norms) if norm not in found.layers]
        found.skipped = skipped_layers(engine, observers.sites, left)
        found.caveats = self._caveats(found, observers)
        return found

    def _observers(self, rule: Rule, method: Method = "auto") -> Observers[Blender]:
        def make(site: Site) -> Blender:
            arguments = self.stored[site.layer], site.channels, rule, self._depths[site.layer]
            return AsInTraining(*arguments, method) if method in BATCHWISE else Blender(*arguments)

        for layer in self.stored:
            layer.restore_valid()
        return Observers(self._norms, make)

    def _candidate(self, rule: Rule, observers: Observers[Blender], measurement: Measurement) -> Candidate:
        found = Candidate(rule, measurement)
        distinct = sum(self._engine.communicator.exchange(self._engine.source.distinct))
        for index, layer in enumerate(self.stored):
            if sites := measurement.of_layer(index):
                new = found.layers[layer.norm] = self._layer(layer, [(observers[s], t) for s, t in sites], distinct)
                layer.write(new.values)
            elif observers.sites.owner(index) == index:
                layer.restore()
        return found

    def _layer(self, layer: StoredStatistics, sites: list[tuple[Blender, Tally]], distinct: float) -> NewStatistics:
        """Join the results of a layer's sites. Channels that none uses stay, and those that several use are pooled."""
        sizes = layer.values[0].new_zeros(len(sites), len(layer.values[0]))
        means, variances, keeps, errors, steps = torch.zeros_like(sizes), torch.zeros_like(sizes), [], [], 0
        for row, (observer, tally) in enumerate(sites):
            estimate, share = [tally.total.mean, tally.total.unbiased_var] if tally.total.size > 1 else None, 1.0
            if isinstance(observer, AsInTraining):
                estimate, share = observer.estimate(tally, self._engine.communicator), observer.effective_share
                steps = int(observer.steps) if self.method == "ema" else 0
            if estimate is None:
                raise _too_few_values(layer.norm, observer)
            keeps.append(float(observer.keep(tally)))
            errors.append(tally.sampling_error(layer.norm.eps, distinct * share))
            sizes[row, observer.channels] = tally.total.size
            means[row, observer.channels], variances[row, observer.channels] = observer.blend(estimate, keeps[-1])
        shares, used = sizes / sizes.sum(0).clamp_min(1), sizes.any(0)
        mean = (shares * means).sum(0)
        var = (shares * (variances + (means - mean).square())).sum(0)
        values = [new.where(used, old) for new, old in zip((mean, var), layer.values, strict=True)]
        error = max((error for error in errors if error is not None), default=None)
        return NewStatistics(values, used, statistics.fmean(keeps), int(sizes.sum(0).max()), error, steps)

    def _caveats(self, found: Candidate, observers: Observers[Blender]) -> list[str]:
        measurement, caveats = found.measurement, [RESIZED] if found.measurement.resized else []
        if gaps := measurement.gaps:
            caveats.append(
                f"In the finished model, the input of {observers.names(gaps)} differs from what is stored, by "
                f"{max(gaps.values()):.2g} in the worst single channel (in deviations, or relative variance). It "
                "depends on those very statistics, as in a cycle or after QAT, or is random. After QAT on other "
                "data, let the observers see a few batches again, and then disable them."
            )
        if measurement.passes > 1 and not all(self._engine.communicator.exchange(self._engine.source.repeatable)):
            caveats.append(
                "The data differed from one pass to the next; a list avoids that, "
                "as does a loader with no generator or persistent workers of its own."
            )
        used = {each.name for each in found.skipped if each.code not in ("unreached", "shared")}
        if names := [label(layer.norm.name) for layer in self.stored if layer.invalid and layer.norm.name in used]:
            caveats.append(
                f"These keep their invalid statistics, since they cannot be measured: {some(names)}. "
                "The others were measured as if those were 0 and 1."
            )
        unmeasured = observers.sites.unmeasured
        if mixed := [s for s in measurement.tallies if s.layer in unmeasured or _overlaps(s, measurement)]:
            caveats.append(
                f"These are used at several widths, or also in a way that cannot be measured: "
                f"{observers.names(mixed)}. For a supernet, recalibrate one subnet at a time."
            )
        return caveats


def _overlaps(site: Site, measurement: Measurement) -> bool:
    others = (other for other in measurement.tallies if other.layer == site.layer and other != site)
    return any(not set(site.channels).isdisjoint(other.channels) for other in others)


def _depths(engine: Engine, norms: Sequence[Norm]) -> list[float]:
    """Return each layer's place, from 0 to 1, among all the model's layers with statistics in the order of calls."""
    modules = [module for module in engine.runner.model.modules() if running_statistics(module)]
    numbers = {module: number for number, module in enumerate(modules)}
    called = engine.call_order(modules)
    places = {number: (place + 0.5) / len(called) for place, number in enumerate(called)}
    return [places.get(number, (number + 0.5) / len(modules)) for number in (numbers[norm.module] for norm in norms)]


def _too_few_values(norm: Norm, observer: Blender) -> DataError:
    scope, remedy = "all the data", "give more samples"
    if isinstance(observer, AsInTraining):
        scope, remedy = "each batch", "use larger batches or method auto"
    return DataError(f"{label(norm.name)} got one value per channel in {scope}, too few for a variance; {remedy}")
