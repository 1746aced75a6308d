"""Measure the statistics that one value of `keep` would give, without changing the real model."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from normtools.calibration.commit import require_representable
from normtools.calibration.estimators import estimate
from normtools.calibration.invalid import running_as_stored
from normtools.data.batches import Batch
from normtools.engine.engine import Engine
from normtools.engine.observers import Observers, SamplingObserver, StoredStatistics
from normtools.engine.plan import Sweep, Task
from normtools.engine.sites import ObserverHooks, Site
from normtools.engine.wave import Outputs
from normtools.errors import DataError, some
from normtools.layers.walk import Norm
from normtools.reports.base import Skipped, label

Method = Literal["auto", "exact", "pooled", "average", "ema"]
_Results = Mapping[Site, list[Tensor] | None]  # Mean and variance, or None if there were too few values.


@dataclass
class Candidate:
    """The statistics for one value of `keep`. Each of the `caveats` says why they are not exact."""

    keep: float
    sweep: Sweep
    values: dict[Norm, list[Tensor]] = field(default_factory=dict)
    used: dict[Norm, Tensor] = field(default_factory=dict)  # Which channels.
    sizes: dict[Norm, int] = field(default_factory=dict)
    steps: dict[Norm, int] = field(default_factory=dict)
    errors: dict[Norm, float] = field(default_factory=dict)  # Of sampling, where there were samples enough to tell.
    skipped: list[Skipped] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    repaired: list[str] = field(default_factory=list)  # Layers whose stored values were invalid, and are replaced.
    partial: bool = False  # Measured on a sample only.

    @property
    def exact(self) -> bool:
        return bool(self.values) and self.sweep.exact and not self.caveats and not self.partial


class Calibrator:
    """Measures candidates in the engine's sandbox."""

    def __init__(self, engine: Engine, norms: Sequence[Norm], method: Method) -> None:
        self._engine, self.method = engine, method
        self._layers, self._hooks = [StoredStatistics(norm) for norm in norms], ObserverHooks(norms)
        if method == "exact":
            engine.allow_rereading()

    def measure(
        self, keep: float, outputs: Outputs | None = None, batches: list[Batch] | None = None, trusted: bool = False
    ) -> Candidate:
        """On all the data, unless `batches` are given. The model holds the result until `restore`."""
        engine = self._engine
        for layer in self._layers:
            layer.restore_valid()
        observers = Observers(self._hooks, lambda site: SamplingObserver(self._layers[site.layer], site.channels, keep))
        shares: dict[Site, float] = {}
        if self.method in ("auto", "exact"):
            exact, all_data = self.method == "exact", batches is None
            task = Task(
                observers, batches, exact, one_wave=exact and all_data, prove=all_data, trusted=trusted, outputs=outputs
            )
            sweep = engine.sweep(task, f"Recalibrating, keep {keep:g}")
            found = Candidate(keep, sweep, caveats=self._caveats(sweep, observers))
            totals = {site: observer.total for site, observer in observers.made.items() if observer.total}
            results = {site: [t.mean, t.unbiased_var] if t.size > 1 else None for site, t in totals.items()}
        else:
            found = Candidate(keep, Sweep(passes=1))
            estimates = estimate(engine, observers, self.method, engine.source if batches is None else batches)
            results = {site: each.result(engine.communicator) for site, each in estimates.items()}
            shares = {site: each.effective_share for site, each in estimates.items()}
            if self.method == "ema":
                found.steps = {self._layers[site.layer].norm: int(each.steps) for site, each in estimates.items()}
        self._accept(found, observers, results)
        found.errors = self._sampling_errors(observers, shares)
        if outputs and found.caveats:  # The values may then differ from those that the last pass ran with.
            outputs.clear()
        return found

    def restore(self) -> None:
        for layer in self._layers:
            layer.restore()

    def as_stored(self) -> AbstractContextManager[None]:
        """For a block that runs the model with its stored statistics."""
        self.restore()
        return running_as_stored(self._engine.communicator, self._layers)

    def _sampling_errors(self, observers: Observers[SamplingObserver], shares: dict[Site, float]) -> dict[Norm, float]:
        """Each layer's worst. `shares` has the part of the data that counts at a site, if not all does."""
        communicator = self._engine.communicator
        samples = sum(communicator.exchange(self._engine.source.distinct))
        errors: dict[Norm, float] = {}
        for site in communicator.union(observers.made):
            error = observers[site].sampling_error(communicator, samples * shares.get(site, 1.0))
            if error is not None:
                norm = self._layers[site.layer].norm
                errors[norm] = max(errors.get(norm, 0.0), error)
        return errors

    def _caveats(self, sweep: Sweep, observers: Observers[SamplingObserver]) -> list[str]:
        caveats = []
        if sweep.pooled:
            remedy = "" if self.method == "exact" else " Method exact settles them, unless they form a cycle."
            names = observers.names(sweep.pooled)
            caveats.append(
                f"Called twice in a pass or in a varying order, and so pooled over their calls: {names}.{remedy}"
            )
        if sweep.gaps:
            caveats.append(
                f"The finished model gives these layers other statistics than they store, by up to "
                f"{max(sweep.gaps.values()):.2g} (in deviations, or relative variance): {observers.names(sweep.gaps)}. "
                "Their input depends on their own statistics, as in a cycle or after QAT, or is random. "
                "After QAT, a much smaller variance also scales weights beyond their quantiser's range; "
                "let the observers see a few batches again."
            )
        return caveats

    def _accept(self, found: Candidate, observers: Observers[SamplingObserver], results: _Results) -> None:
        """Turn the results of sites into values for whole layers."""
        communicator = self._engine.communicator
        self._hooks.unmeasured.update(communicator.union(self._hooks.unmeasured.items()))
        mixed = []
        for index, layer in enumerate(self._layers):
            if sites := observers.measured(index):
                overlap = self._accept_layer(found, layer, [(o, t.size, results[site]) for site, o, t in sites])
                mixed += [label(layer.norm.name)] if overlap or index in self._hooks.unmeasured else []
            elif self._hooks.owner(index) == index:
                layer.restore()
        left = {i: layer for i, layer in enumerate(self._layers) if layer.norm not in found.values}
        found.skipped = self._engine.skipped(self._hooks, list(left))
        doubts, found.notes = self._engine.mask_notes(self._hooks)
        found.caveats += doubts
        broken = (layer for i, layer in left.items() if self._hooks.is_used(i) and not layer.all_valid)
        if names := communicator.union(label(layer.norm.name) for layer in broken):
            found.caveats.append(
                f"These keep their invalid statistics, since they cannot be measured: {some(names)}. "
                "The others were measured as if those were 0 and 1."
            )
        if mixed:
            found.caveats.append(
                f"These are used at several widths, or also in a way that cannot be measured: {some(mixed)}. "
                "For a supernet, recalibrate one subnet at a time."
            )

    def _accept_layer(
        self,
        found: Candidate,
        layer: StoredStatistics,
        uses: list[tuple[SamplingObserver, float | Tensor, list[Tensor] | None]],
    ) -> bool:
        """Channels that no site uses stay, and those that several use are pooled. Returns whether any are."""
        sizes = layer.values[0].new_zeros(len(uses), len(layer.values[0]))
        means, variances = torch.zeros_like(sizes), torch.zeros_like(sizes)
        for row, (observer, size, result) in enumerate(uses):
            if result is None:
                raise self._too_few_values(layer.norm)
            sizes[row, observer.channels] = size
            means[row, observer.channels], variances[row, observer.channels] = observer.blend(*result)
        shares = sizes / sizes.sum(0).clamp_min(1)
        mean = (shares * means).sum(0)
        var = (shares * (variances + (means - mean).square())).sum(0)
        used = found.used[layer.norm] = sizes.any(0)
        values = [new.where(used, old) for new, old in zip((mean, var), layer.values, strict=True)]
        require_representable(layer.norm, [value.where(used, 1) for value in values])
        layer.write(values)
        if found.keep < 1 and (used & ~(layer.valid[0] & layer.valid[1])).any():
            found.repaired.append(label(layer.norm.name))
        found.values[layer.norm], found.sizes[layer.norm] = values, int(sizes.sum(0).max())
        return bool(((sizes > 0).sum(0) > 1).any())

    def _too_few_values(self, norm: Norm) -> DataError:
        scope = "in each batch" if self.method in ("average", "ema") else "in all the data"
        remedy = "use larger batches or method auto" if self.method in ("average", "ema") else "give more samples"
        return DataError(f"{label(norm.name)} got one value per channel {scope}, too few for a variance; {remedy}")
