"""Stream data through a model in plain forwards, and tally what each site receives.

A site's observer acts on all that it has seen before the layer runs. So later layers are measured behind nearly final
statistics, and one pass is enough. If all the data goes through in one forward, it is exact.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from normtools.data import padding
from normtools.data.batches import Batch
from normtools.data.progress import progress_bar
from normtools.engine.engine import Engine
from normtools.engine.memory import is_out_of_memory
from normtools.engine.moments import SampleMoments, concatenate
from normtools.engine.observers import Observer, Observers
from normtools.engine.sites import Site
from normtools.engine.tally import Tally, sample_moments
from normtools.errors import NonFinite, NormToolsError, some
from normtools.formats.keys import STATISTICS
from normtools.running.devices import float64_device

# Acting costs as much as a small layer, so it waits for an eighth more samples, or for so many.
_GROWTH, _MOST_WAITING = 8, 128
_ALL_MASKED = "the mask leaves none of its positions"
RESIZED = (
    "Some samples could not run without their padding, so the mask was resized to each layer. That is close, but "
    "not exact, and padding counted wherever the mask fits no axis."
)


@dataclass
class Measurement:
    """What passes over the data found, on all ranks.

    Attributes:
        tallies: In the order of the sites' first calls.
        steps: How many parts the data went through the model in.
        resized: Some padding was left out by resizing its mask.
        gaps: The sites that a plain pass found to be off, and by how much. None if the result is left as streamed.
    """

    tallies: dict[Site, Tally] = field(default_factory=dict)
    steps: int = 0
    passes: int = 1
    resized: bool = False
    gaps: dict[Site, float] | None = None

    def of_layer(self, layer: int) -> list[tuple[Site, Tally]]:
        """Return one layer's sites and their tallies, in the order of their channels."""
        return sorted((each for each in self.tallies.items() if each[0].layer == layer), key=lambda x: x[0].channels[0])


def stream(
    engine: Engine,
    observers: Observers[Observer],
    batches: Iterable[Batch],
    title: str,
    *,
    acting: bool = True,
    plain: bool = False,
    cut: bool = True,
    done: Callable[[Batch, Any], None] | None = None,
) -> Measurement:
    """Make one pass over the batches.

    Args:
        acting: Let the observers act on their tallies.
        plain: Take none of the engine's shortcuts.
        cut: Run padded samples at their real length where that works. Otherwise their mask is resized.
        done: Gets each forward's batch and output.
    """
    sites, running = observers.sites, _Stream(engine, observers, acting, cut, done)
    total = sum(batch.samples for batch in batches) if isinstance(batches, list) else engine.source.expected
    with progress_bar(engine.progress, title, total) as bar:

        def forward(batch: Batch) -> None:
            running.step(batch)
            bar.update(batch.samples)

        written = [tensor for pair in sites.statistics for tensor in pair]
        hooks = sites.attached(engine.runner.model)
        engine.each(running.merging_ranks(batches), forward, plain=plain, written=written, hooks=hooks)
    sites.unmeasured |= {site.layer: _ALL_MASKED for site, tally in running.shared.items() if not tally.total.size}
    for unmeasured in engine.communicator.exchange(sites.unmeasured):
        sites.unmeasured.update(unmeasured)
    steps, resized = zip(*engine.communicator.exchange((running.steps, running.resized)), strict=True)
    tallies = {site: tally for site, tally in running.shared.items() if tally.total.size}
    return Measurement(tallies, sum(steps), resized=any(resized))


class _Stream:
    """The running tallies of one pass.

    Attributes:
        shared: What all ranks had seen when they last merged.
    """

    def __init__(
        self,
        engine: Engine,
        observers: Observers[Observer],
        acting: bool,
        cut: bool,
        done: Callable[[Batch, Any], None] | None,
    ) -> None:
        self._engine, self._observers, self._acting, self._cut, self._done = engine, observers, acting, cut, done
        self.shared: dict[Site, Tally] = {}
        self._own: dict[Site, Tally] = {}  # What this rank has seen since.
        self._waiting: dict[Site, tuple[SampleMoments, ...]] = {}  # And has not added up yet.
        self._calls: list[tuple[Site, Batch, Tensor]] = []  # Each with its samples' variances, in this step.
        self._samples = self._summed = self.steps = 0
        self.resized = False

    def step(self, batch: Batch) -> None:
        """Run one batch. If that fails, none of it counts."""
        padded = padding.is_padded(batch)
        may_cut = padded and self._cut and (self._engine.shortcuts.separable or padding.has_samples_first(batch))
        if may_cut and (pieces := padding.cut(batch)) is not None:
            try:
                return self._run(pieces, masked=False)
            except Exception as error:  # Perhaps the model takes one length only, or a sample is too short for it.
                if isinstance(error, NormToolsError) or is_out_of_memory(error):
                    raise
        self._run([batch], masked=padded)
        self.resized |= padded
        return None

    def merging_ranks(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield the batches, and merge the ranks' tallies after 1, 4, 16 and so on more of them, and at the end."""
        rest, communicator = iter(batches), self._engine.communicator
        for power in itertools.count():
            length, before = 4**power if communicator.size > 1 else None, self.steps
            yield from itertools.islice(rest, length)
            self._merge()
            if not any(communicator.exchange(length is not None and self.steps > before)):
                return

    def _run(self, pieces: list[Batch], masked: bool) -> None:
        own, waiting, outputs = dict(self._own), dict(self._waiting), []
        samples, summed, runner = self._samples, self._summed, self._engine.runner
        try:
            for piece in pieces:
                samples += piece.samples
                due = samples - summed >= min(summed / _GROWTH, _MOST_WAITING)
                summed = samples if due else summed
                payload = runner.place(piece)
                with self._observers.sites.watching(partial(self._visit, piece, masked, due)):
                    outputs.append(runner.call(payload))
        except Exception:
            self._own, self._waiting = own, waiting
            self._require_finite()  # The model may have rejected NaN.
            raise
        self._require_finite()
        self._samples, self._summed, self.steps = samples, summed, self.steps + 1
        if self._done:
            for piece, output in zip(pieces, outputs, strict=True):
                self._done(piece, output)

    def _visit(self, batch: Batch, masked: bool, due: bool, site: Site, x: Tensor) -> None:
        observer = self._observers[site]
        mask = padding.resized(batch.masks, x, self._observers.names([site])) if masked else None
        samples = sample_moments(observer.values(x), mask, batch.samples, batch.lengths)
        self._calls.append((site, batch, samples.var))
        self._waiting[site] = (*self._waiting.get(site, ()), samples)
        observer.see(samples)
        if due or not (site in self._own or site in self.shared):
            self._add_up(site)
            if self._acting:
                observer.act(Tally.merged([part[site] for part in (self.shared, self._own) if site in part]))

    def _add_up(self, site: Site) -> None:
        new = Tally.of(concatenate(self._waiting.pop(site)))
        self._own[site] = Tally.merged([self._own[site], new]) if site in self._own else new

    def _merge(self) -> None:
        for site in list(self._waiting):
            self._add_up(site)
        shares, communicator = [self._own], self._engine.communicator
        if communicator.size > 1:
            device = float64_device(self._engine.runner.device)
            shares = communicator.exchange({site: tally.to("cpu") for site, tally in self._own.items()})
            shares = [{site: tally.to(device) for site, tally in share.items()} for share in shares]
        for site in dict.fromkeys(site for share in shares for site in share):
            self.shared[site] = Tally.merged([part[site] for part in (self.shared, *shares) if site in part])
            if self._acting:
                self._observers[site].act(self.shared[site])
        self._own = {}

    def _require_finite(self) -> None:
        """Raise if a site has received NaN or infinity. One look for a whole step, since each makes a GPU wait."""
        calls, self._calls = self._calls, []
        if not calls or torch.stack([var.sum().to(calls[0][2].device) for *_, var in calls]).isfinite().all():
            return
        site, batch, var = next(call for call in calls if not call[2].sum().isfinite())
        row = min(int(var.isfinite().all(1).int().argmin()), batch.samples - 1)
        watched = {id(tensor) for pair in self._observers.sites.statistics for tensor in pair}
        others = (each for each in self._engine.runner.model.named_buffers() if id(each[1]) not in watched)
        remedy = "check that batch and the layers before, and use float32 if half precision overflows"
        if names := [name for name, t in others if name.endswith(STATISTICS) and not t.isfinite().all()]:
            remedy = f"the model holds such values in {some(names)}; recalibrate those too, with frozen=True if need be"
        raise NonFinite(
            f"batch {batch.origins[row]} (counting from 0) gives NaN or infinite values at layer "
            f"{self._observers.names([site])}; {remedy}"
        ) from None
