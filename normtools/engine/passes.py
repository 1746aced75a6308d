"""The pass engine: streams data through a model and settles stations, within a memory budget.

It starts with the fastest way of running the model and steps down while a way proves unsafe.
"""

import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from normtools.data.batches import Batch, Caller, Forward, Mask
from normtools.data.feed import Feed
from normtools.data.progress import progress_bar
from normtools.engine.layout import FastConvolutions
from normtools.engine.memory import budget
from normtools.engine.moments import Moments
from normtools.engine.peers import Peers
from normtools.engine.pilot import Pilot, fly
from normtools.engine.stations import Station, non_finite
from normtools.engine.taps import Run, tapped
from normtools.engine.wave import Wave, leading
from normtools.errors import DataError
from normtools.layers.state import Device, resolve_device, sandbox

_ALWAYS_CACHED = 16 * 2**20


class Way(IntEnum):
    LAYER_BY_LAYER = 0
    LOCKSTEP = 1
    MICRO_BATCHES = 2  # Lockstep, with channels-last weights and split batches.


@dataclass
class Sweep:
    """How a sweep went. `before` and `after` are outputs for the `preview` batches, where they were kept."""

    waves: int = 0
    passes: int = 0
    irregular: set[int] = field(default_factory=set)
    preview: list[Batch] = field(default_factory=list)
    before: list[Any] | None = None
    after: list[Any] | None = None


class Engine:
    """Use `engine_for` to make one."""

    def __init__(self, caller: Caller, feed: Feed, peers: Peers, memory: int, progress: bool) -> None:
        self.caller, self.feed, self.peers, self.memory, self._progress = (caller, feed, peers, memory, progress)
        self.notes: list[str] = []
        self._way = Way.MICRO_BATCHES if caller.device.type == "cpu" else Way.LOCKSTEP
        self._pilot = Pilot()
        self._verified = False
        self._may_split = True
        self._suspect: Exception | None = None
        self._fast: FastConvolutions | None = None

    def sweep(
        self,
        stations: Sequence[Station],
        batches: Iterable[Batch] | None = None,
        *,
        exact: bool = False,
        before: bool = False,
        title: str = "Measuring",
    ) -> Sweep:
        """Settle each station on all the data, with everything upstream of it settled first.

        Data that does not fit in memory goes in waves, or with `exact` in several passes.
        """
        result, queue = Sweep(), _Queue(self.feed if batches is None else batches)
        result.preview = leading(queue.peek())
        self.require_data(bool(result.preview))
        everywhere, piloted = list(range(len(stations))), None
        with progress_bar(self._progress, title, self.feed.expected) as bar:
            if self._way == Way.MICRO_BATCHES and self._fast is None:
                self._fast = FastConvolutions(self.caller.model)
            while True:
                if piloted != self._way:
                    if not self._attempt(partial(self._fly, stations, result, before)):
                        continue
                    piloted = self._way
                taken = queue.take(lambda size, number: self._cost(size, number, everywhere) <= self.memory)
                more = any(self.peers.exchange(bool(queue)))
                source: Iterable[Batch] = taken
                size, number = sum(batch.nbytes for batch in taken), len(taken)
                if exact and (more or queue.drained):
                    (size, number), source, more = queue.drain(taken), self.feed, False
                    taken = []
                step = partial(self._wave, stations, source, size, number, result, bar)
                if not self._attempt(step, self._cost(size, number, everywhere) if number > 1 else 0):
                    queue.put_back(taken)
                elif not more:
                    return result

    def each_batch(
        self, stations: Sequence[Station], batches: Iterable[Batch], visit: Callable[[int, Moments], None], title: str
    ) -> Iterator[Any]:
        """Plain passes, one batch at a time. `visit` gets each station's moments before the layer runs."""
        checks: list[tuple[int, Tensor]] = []

        def visitor(run: Run, index: int, measure: Callable[[], Moments]) -> None:
            moments = measure()
            checks.append((index, moments.finite()))
            visit(index, moments)

        with tapped(self.caller, stations) as taps, progress_bar(self._progress, title, self.feed.expected) as bar:
            for batch in batches:
                checks.clear()
                output = taps.run(batch, visitor)
                # One look per batch rather than per layer, since each makes a GPU wait.
                if checks and not torch.stack([ok.to(self.caller.device) for _, ok in checks]).all():
                    raise non_finite(batch.index, stations[next(index for index, ok in checks if not ok)])
                bar.update(batch.samples)
                yield output

    def predict(self, batches: Iterable[Batch]) -> list[Any]:
        return [self.caller(piece) for piece in self.pieces(batches)]

    def pieces(self, batches: Iterable[Batch]) -> list[Batch]:
        """Micro-batches, if a sweep has shown them to be safe."""
        return [piece for batch in batches for piece in (self._split(batch) if self._verified else [batch])]

    def allow_rereading(self) -> None:
        """Keep the batches for further passes, if they fit in a quarter of the memory."""
        self.feed.cache_limit = max(self.memory // 4, _ALWAYS_CACHED)

    def totals(self) -> tuple[int, int]:
        """The samples and batches read, over all ranks."""
        counts = self.peers.exchange((self.feed.samples, self.feed.batches))
        return sum(samples for samples, _ in counts), sum(batches for _, batches in counts)

    def require_data(self, found: bool) -> None:
        if not any(self.peers.exchange(found)):
            raise DataError(
                "the data is empty; check the loader's path and drop_last, and that a generator is not used up"
            )

    def _fly(self, stations: Sequence[Station], result: Sweep, before: bool) -> None:
        if not result.preview:
            return
        first = result.preview[0]
        small = self._way == Way.MICRO_BATCHES and first.sliceable and first.nbytes > 2**18
        self._pilot = fly(self.caller, stations, first.slice(0, 2) if small else first, self._way == Way.MICRO_BATCHES)
        if before and result.before is None:
            result.before = [self.caller(piece) for batch in result.preview for piece in self._split(batch)]

    def _wave(
        self, stations: Sequence[Station], batches: Iterable[Batch], size: int, number: int, result: Sweep, bar: Any
    ) -> None:
        def fits(remaining: list[int]) -> bool:
            alone = isinstance(batches, list) and number <= 1
            return self._way != Way.LAYER_BY_LAYER and (alone or self._cost(size, number, remaining) <= self.memory)

        shown = bar.n
        with tapped(self.caller, stations, self._pilot.thrift) as taps:
            wave = Wave(taps, stations, self._pilot, self.peers, self.caller.device, self._split, bar.update)
            try:
                wave.solve(batches, fits, check=not self._verified or not result.waves)
                self.peers.exchange(None)  # No rank may count this wave unless all can.
            except Exception:
                bar.n = shown
                for station in stations:
                    station.forget()
                raise
        wave.commit()
        if wave.verified and not self._verified:
            self._verified, self._may_split = True, wave.was_split
        result.after = wave.outputs if batches is not self.feed and not result.waves else None
        result.waves, result.passes = result.waves + 1, max(result.passes, wave.passes)
        result.irregular |= wave.irregular

    def _attempt(self, step: Callable[[], None], cost: float = 0) -> bool:
        """Run a step, or change something so that trying it again makes sense.

        An exception is blamed on a shortcut only if it repeats with the shortcut and goes away without.
        Any other is the model's or the loader's own, and passes through. `cost` is the memory that the step
        was expected to need, or 0 if it cannot be made smaller.
        """
        try:
            with self.peers.together():
                step()
        except Exception as error:
            kind = self.peers.failure.kind
            if kind == "memory" and any(self.peers.exchange(cost > 0 and self.memory > 1)):
                self.memory = int(min(self.memory, cost or self.memory) // 2) or 1
                self._note("Memory ran out, so the work was repeated in smaller waves.")
            elif kind in ("fatal", "memory") or self._way == Way.LAYER_BY_LAYER:
                raise
            elif kind == "unknown" and self._suspect is None:
                self._suspect = error
            else:
                self._step_down()
            traceback.clear_frames(error.__traceback__)  # They hold the failed attempt's activations.
            return False
        if self._suspect is not None:
            raise self.peers.reraise(self._suspect)
        return True

    def _step_down(self) -> None:
        self._way, self._suspect, self._verified = Way(self._way - 1), None, False
        if self._fast:
            self._fast.undo()
        if self._way == Way.LAYER_BY_LAYER:
            self._note("The model failed the lockstep self-check, so it was run once for each layer, which is slower.")

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _cost(self, size: int, number: int, stations: list[int]) -> float:
        activations = self._pilot.cost(size, number, [] if self._way == Way.LAYER_BY_LAYER else stations)
        return activations + (self._fast.nbytes if self._fast else 0)

    def _split(self, batch: Batch) -> list[Batch]:
        split = self._way == Way.MICRO_BATCHES and self._may_split
        return batch.split(self._pilot.piece_size(batch) if split else None)


class _Queue:
    """Batches that have not been counted yet."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        self._rest, self._held = iter(batches), deque[Batch]()
        self.drained: tuple[int, int] | None = None

    def __bool__(self) -> bool:
        return next(self.peek(), None) is not None

    def peek(self) -> Iterator[Batch]:
        yield from list(self._held)
        for batch in self._rest:
            self._held.append(batch)
            yield batch

    def take(self, fits: Callable[[int, int], bool]) -> list[Batch]:
        """As many as fit, given their bytes and number, but at least one."""
        taken: list[Batch] = []
        size = 0
        while (self._held or self) and (not taken or fits(size + self._held[0].nbytes, len(taken) + 1)):
            taken.append(self._held.popleft())
            size += taken[-1].nbytes
        return taken

    def put_back(self, batches: list[Batch]) -> None:
        self._held.extendleft(reversed(batches))

    def drain(self, taken: list[Batch]) -> tuple[int, int]:
        """Read to the end, for the bytes and number of all batches."""
        if self.drained is None:
            sizes = [batch.nbytes for source in (taken, self._held, self._rest) for batch in source]
            self._held.clear()
            self.drained = sum(sizes), len(sizes)
        return self.drained


@contextmanager
def engine_for(
    model: nn.Module,
    data: Any,
    *,
    forward: Forward | None,
    mask: Mask,
    max_samples: int | None,
    device: Device,
    memory: float | None,
    progress: bool,
    peers: Peers | None = None,
) -> Iterator[Engine]:
    """An engine on a sandboxed model: nothing done inside the block changes the real one."""
    target = resolve_device(device, model)
    with sandbox(model, device):
        caller = Caller(model, target, forward, mask)
        yield Engine(caller, Feed(data, caller, max_samples), peers or Peers(False), budget(memory, target), progress)
