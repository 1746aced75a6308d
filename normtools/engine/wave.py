"""Settle every station on one set of batches, so that each sees what the finished model would give it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch

from normtools.data.batches import Batch
from normtools.engine.lockstep import Lockstep
from normtools.engine.moments import Moments, merge
from normtools.engine.peers import Peers, ShortcutFailed
from normtools.engine.pilot import Pilot
from normtools.engine.stations import NonFinite, Station, Tally
from normtools.engine.taps import Enough, Run, Taps

_PREVIEW_SAMPLES = 32


def leading(batches: Iterable[Batch]) -> list[Batch]:
    """The first few batches: those that the self-check replays, and whose predictions are compared."""
    found, samples = [], 0
    for batch in batches:
        found.append(batch)
        samples += batch.samples
        if samples >= _PREVIEW_SAMPLES:
            break
    return found


class Wave:
    """One attempt. Stations' totals change only at `commit`, so a failed attempt can be dropped.

    Attributes:
        irregular: Stations that were called twice in a pass, or in an order that allows no exact result.
        outputs: The model's outputs for the leading batches, if they are still valid.
        verified: The self-check ran; `was_split` says whether it covered micro-batches.
    """

    def __init__(
        self,
        taps: Taps,
        stations: Sequence[Station],
        pilot: Pilot,
        peers: Peers,
        device: torch.device,
        split: Callable[[Batch], list[Batch]],
        advance: Callable[[float], object],
    ) -> None:
        self._taps, self._stations, self._pilot, self._peers = taps, stations, pilot, peers
        self._device, self._split, self._advance = device, split, advance
        self._tallies = [Tally(station) for station in stations]
        self._order = list(dict.fromkeys(i for order in peers.exchange(pilot.order) for i in order))
        self._open = set(range(len(stations)))
        self.irregular: set[int] = set()
        self.outputs: list[Any] | None = None
        self.passes = 0
        self.verified = self.was_split = False

    def solve(self, batches: Iterable[Batch], fits: Callable[[list[int]], bool], check: bool) -> None:
        """Go one layer per pass until the remaining layers fit in memory, and then in lockstep."""
        self._solve(batches, fits, check)
        if self.irregular and (regular := set(self._order) - self.irregular):
            # Pooling moved those layers after the others had been measured behind them.
            for index in regular:
                self._stations[index].forget()
                self._tallies[index] = Tally(self._stations[index])
            self._open = regular
            self._solve(batches, fits, False)

    def commit(self) -> None:
        for station, tally in zip(self._stations, self._tallies, strict=True):
            station.total = tally.total

    def _solve(self, batches: Iterable[Batch], fits: Callable[[list[int]], bool], check: bool) -> None:
        while self._open:
            if all(self._peers.exchange(fits(sorted(self._open)))):
                self._lockstep(list(batches), check)
                break
            target = next((index for index in self._order if index in self._open), None)
            if not self._one_layer(batches, target) and target is None:
                break
        self.irregular = set().union(*self._peers.exchange(self.irregular))
        if self.irregular:
            self.outputs = None

    def _settle(self, index: int) -> None:
        self._tallies[index].settle(self._peers, self._device)
        self._open.discard(index)

    def _record(self, run: Run, index: int, moments: Moments) -> None:
        self._tallies[index].add(run.batch.index, moments)
        self._advance(run.batch.samples / max(len(self._order), 1))

    def _one_layer(self, batches: Iterable[Batch], target: int | None) -> bool:
        """One plain pass that measures one station. Returns whether it met stations that the pilot had not."""
        met: dict[int, None] = {}

        def visit(run: Run, index: int, measure: Callable[[], Moments]) -> None:
            if index in self._open and index not in self._order:
                met[index] = None
            if index == target:
                if run.visited & self._open:  # Behind itself, or behind a layer that is still to change.
                    self.irregular.add(index)
                self._record(run, index, measure())
                if index in self._pilot.stoppable:
                    raise Enough

        self.passes += 1
        for batch in batches:
            self._taps.run(batch, visit)
        if target is not None:
            self._settle(target)
        new = list(dict.fromkeys(index for found in self._peers.exchange(list(met)) for index in found))
        self._order += new
        return bool(new)

    def _lockstep(self, batches: list[Batch], check: bool) -> None:
        lockstep, todo = Lockstep(), frozenset(self._open)
        pieces = [piece for batch in batches for piece in self._split(batch)]
        split = [batch for batch in batches if len(self._split(batch)) > 1]
        preview = leading(batches)
        checked = {batch.index: batch for batch in (*preview, *split[:1]) if check and len(pieces) > 1}
        seen: dict[int, list[Moments]] = {}

        def visit(run: Run, index: int, measure: Callable[[], Moments]) -> None:
            if index not in todo:
                return
            moments = measure()
            self._record(run, index, moments)
            if run.batch.index in checked:
                seen.setdefault(index, []).append(moments)
            elif index in self._pilot.stoppable and index in self._open and todo <= run.visited | {index}:
                raise Enough
            if index in self._open:
                lockstep.pause(index)
            else:
                self.irregular.add(index)

        def job(piece: Batch) -> None:
            self._taps.run(piece, visit, thrifty=True)

        def release(waiting: list[int]) -> int | None:
            stops = [index for found in self._peers.exchange(waiting) for index in found]
            self._order += [index for index in dict.fromkeys(stops) if index not in self._order]
            stop = min(stops, key=self._order.index, default=None)
            if stop is not None:
                self._settle(stop)
            return stop

        self.passes += 1
        try:
            lockstep.run([partial(job, piece) for piece in pieces], release)
        except NonFinite:
            if self._pilot.thrift.overwrite or any(self._pilot.thrift.release.values()):
                raise ShortcutFailed("a discarded activation may have been used after all") from None
            raise
        if checked:
            self.outputs = self._check(list(checked.values()), seen)[: len(preview)]
            self.verified, self.was_split = True, bool(split)
        # Layers that no pass waited at, and later calls of layers that were called twice.
        late = self._peers.exchange([index for index in todo if self._tallies[index].pending])
        for index in sorted(set().union(*late)):
            self._settle(index)

    def _check(self, batches: list[Batch], seen: dict[int, list[Moments]]) -> list[Any]:
        """Replay whole batches, and give their outputs. Every station must receive what it did in lockstep."""
        replayed: dict[int, list[Moments]] = {}
        todo = set(seen) | self._open

        def visit(run: Run, index: int, measure: Callable[[], Moments]) -> None:
            if index in todo:
                replayed.setdefault(index, []).append(measure())

        outputs = [self._taps.run(batch, visit) for batch in batches]
        tolerance = _tolerance(self._stations, self._device)
        if replayed.keys() != seen.keys() or not all(
            _same(merge(seen[i]), merge(replayed[i]), tolerance) for i in seen
        ):
            raise ShortcutFailed("a plain replay gave other activations")
        return outputs


def _tolerance(stations: Sequence[Station], device: torch.device) -> float:
    """Kernels round differently for different batch sizes, and more so in reduced precision."""
    halves = any(t.element_size() < 4 and t.is_floating_point() for s in stations for t in s.module.buffers())
    return 3e-2 if halves or torch.is_autocast_enabled(device.type) else 2e-4


def _same(a: Moments, b: Moments, tolerance: float) -> bool:
    spread = b.var.mean() + 1e-6 * b.mean.square().mean()
    means_agree = (a.mean - b.mean).square().mean() <= tolerance**2 * spread
    return bool(a.size == b.size) and bool(means_agree & ((a.var - b.var).abs().mean() <= tolerance * spread))
