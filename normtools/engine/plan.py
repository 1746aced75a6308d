"""The plan: stream data through a model in waves that fit in memory, as fast as the model safely allows."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from normtools.data.batches import Batch, ModelRunner
from normtools.data.source import BatchQueue, BatchSource
from normtools.engine import self_check
from normtools.engine.communicator import Communicator
from normtools.engine.executors import ObservedModel
from normtools.engine.fallback import Fallback
from normtools.engine.heap import Heap
from normtools.engine.memory import budget
from normtools.engine.observers import Observer, Observers
from normtools.engine.profile import Profiler
from normtools.engine.sites import Site
from normtools.engine.wave import ExecutionMode, Outputs, Setup, Wave
from normtools.layers.devices import CPU

_AHEAD_ONE_IN = 16  # The share of the memory for decoded images. As bytes, that holds the next wave of most models.
_MODEST_BYTES, _MODEST_SAMPLES = 2**31, 256
ALWAYS_KEPT = 2**24  # So many bytes of data may be kept, whatever the budget.
_FASTEST = ExecutionMode.MICRO_BATCHES


@dataclass(frozen=True)
class Task:
    """What a sweep is to do.

    Attributes:
        batches: To be used instead of the engine's data.
        exact: Take several passes rather than pool the calls of a shared layer.
        one_wave: Take several passes rather than waves.
        prove: Establish whether the result is exact, even if that takes a further pass.
        trusted: Spare the self-check, for a trial on batches that have passed it before.
        outputs: Gets those outputs of the finished model that the sweep comes by anyway.
    """

    observers: Observers[Observer]
    batches: Iterable[Batch] | None = None
    exact: bool = False
    one_wave: bool = False
    prove: bool = False
    trusted: bool = False
    outputs: Outputs | None = None


@dataclass
class Sweep:
    """How a sweep went.

    Attributes:
        pooled: Sites that were called again after they had been finalized, if no check has cleared them.
        gaps: Sites that a check of all the data found to be off, and by how much.
    """

    waves: int = 0
    passes: int = 0
    pooled: set[Site] = field(default_factory=set)
    gaps: dict[Site, float] = field(default_factory=dict)

    @property
    def exact(self) -> bool:
        return self.waves == 1 and not self.pooled and not self.gaps

    def count(self, wave: Wave, tolerance: float) -> None:
        self.waves, self.passes = self.waves + 1, max(self.passes, wave.passes)
        self.pooled |= wave.late if wave.gaps is None else set()
        self.gaps = {site: gap for site, gap in (wave.gaps or {}).items() if gap > tolerance}


class Plan:
    """Lasts for one operation, so that each sweep starts from what the earlier ones have learnt.

    Attributes:
        host_memory: The budget for batches. They wait on the host, which may have less room than the device.
        sources: All that keep batches or samples, which leaves less for a wave.
        setup: Of the latest sweep.
    """

    def __init__(
        self, runner: ModelRunner, source: BatchSource, communicator: Communicator, memory: float | None
    ) -> None:
        self._runner, self._source, self._communicator = runner, source, communicator
        on_cpu, room = runner.device == CPU, budget(memory, runner.device)
        self.fallback = Fallback(communicator, _FASTEST if on_cpu else min(_FASTEST, ExecutionMode.LOCKSTEP), room)
        self.host_memory = room if on_cpu else min(room, budget(None, CPU))
        if source.own is not None and source.own.decodes_ahead:
            source.ahead = self.host_memory // _AHEAD_ONE_IN
        self._heap = Heap(self.host_memory)
        self._may_spare_memory = memory is None and source.own is not None and source.in_random_order
        self.sources, self._kept = {source}, 0
        self.setup: Setup | None = None

    def sweep(self, task: Task, queue: BatchQueue, independent: bool, bar: Any) -> Sweep:
        """Work the queue off, wave by wave. `independent` says whether the whole model treats each sample by itself."""
        outputs_agree = self.setup is None or self.setup.outputs_agree
        self.setup, more, result, first = None, True, Sweep(), next(queue.peek(), None)
        modest = self._may_spare_memory and task.batches is None and not task.one_wave
        while more:
            while self.setup is None or self.setup.mode != self.fallback.mode:
                self.fallback.attempt(lambda: self._prepare(task, first, independent, outputs_agree))
            limit = self._modest_wave(self.setup, first) if modest and first else math.inf
            # No name holds the batches here, so that they are gone before the next wave's are read.
            more = self._try_wave(task, self.setup, queue, self._take(self.setup, queue, limit), result, bar)
        return result

    def close(self) -> None:
        """Free the data now, since cycles would hold it until the next collection of garbage."""
        self.setup = None
        for source in self.sources:
            source.release()
        self._heap.close()

    def _prepare(self, task: Task, first: Batch | None, independent: bool, outputs_agree: bool) -> None:
        model, fallback = ObservedModel(self._runner, task.observers.hooks), self.fallback
        found = Profiler(model, first, in_pieces=fallback.mode == ExecutionMode.MICRO_BATCHES)
        if any(self._communicator.exchange(found.first.reads_ahead)):  # The self-check could not clear the shortcuts.
            fallback.mode = min(fallback.mode, ExecutionMode.LOCKSTEP)
        if task.outputs:
            task.outputs.clear()
        # The layers behind the last site may mix samples.
        outputs = task.outputs if fallback.mode < ExecutionMode.MICRO_BATCHES or independent else None
        self.setup = Setup(
            model, task.observers, self._communicator, fallback.mode, found, outputs, task.trusted, outputs_agree
        )

    def _take(self, setup: Setup, queue: BatchQueue, limit: float) -> list[Batch]:
        def fits(size: int, number: int) -> bool:
            kept = self._kept_besides(size)
            if size > limit or not self._fits(setup, size, number, _paused_at(setup), kept):
                return False
            self._kept = kept  # Reading on may keep more, but what has been taken must go on fitting.
            return True

        taken = queue.take(fits, setup.profiler.weigh)
        size = sum(map(setup.profiler.weigh, taken))
        self._heap.reserve(setup.profile.cost(size, len(taken), _paused_at(setup)) if self._runner.device == CPU else 0)
        return taken

    def _kept_besides(self, size: int) -> int:
        """The bytes in caches and samples, apart from a wave of this size. A quarter of the memory stays for it."""
        kept = sum(source.kept for source in self.sources)
        return min(max(kept - min(size, self._source.cached) - ALWAYS_KEPT, 0), self.host_memory * 3 // 4)

    def _try_wave(
        self, task: Task, setup: Setup, queue: BatchQueue, taken: list[Batch], result: Sweep, bar: Any
    ) -> bool:
        """Returns whether data is left, which includes that of a failed attempt."""
        more = any(self._communicator.exchange(bool(queue)))
        size, number = sum(map(setup.profiler.weigh, taken)), len(taken)
        streamed = task.one_wave and (more or queue.drained is not None)  # Each pass then reads the data again.
        if streamed:
            (size, number), more, taken = queue.drain(taken, setup.profiler.weigh), False, []
            self._kept = self._kept_besides(size)
        setup.sampler.shapes = queue.shapes
        shown, samples = bar.n, sum(batch.samples for batch in taken) or self._source.samples

        def fits(sites: list[Site]) -> bool:
            return (not streamed and number <= 1) or self._fits(setup, size, number, sites or None, self._kept)

        def advance(step: float) -> None:
            bar.update(min(step, shown + samples - bar.n))
            self._heap.keep_within_budget()

        def solve() -> None:
            wave = Wave(setup, self._source if streamed else taken, fits, advance)
            wave.solve(exact=task.exact, prove=task.prove and not more and not result.waves)
            self._communicator.exchange(None)  # No rank may count this wave unless all can.
            wave.commit()
            result.count(wave, self_check.tolerance(setup.model))

        if self.fallback.attempt(solve, setup.profile.cost(size, number, _paused_at(setup)) if number > 1 else 0):
            return more
        bar.n = shown
        queue.put_back(taken)
        for observer in setup.observers.made.values():
            observer.reset()
        return True

    def _modest_wave(self, setup: Setup, first: Batch) -> float:
        """The bytes of input that are worth holding at once.

        If data in random order cannot be one wave anyway, a few hundred samples stand for it as well as thousands.
        They start sooner, and every wave reuses the same memory.
        """
        samples = self._source.expected
        if not samples:
            return math.inf
        batches = math.ceil(samples / first.samples)
        size = batches * first.nbytes
        if self._fits(setup, size, batches, None, self._kept_besides(size)):
            return math.inf
        waves = min(samples / _MODEST_SAMPLES, setup.profile.cost(size, batches) / _MODEST_BYTES)
        return math.ceil(batches / max(int(waves), 1)) * first.nbytes

    def _fits(self, setup: Setup, size: int, number: int, sites: list[Site] | None, kept: int) -> bool:
        besides = self._source.ahead + kept
        on_device = setup.profile.cost(size, number, sites) + (besides if self._runner.device == CPU else 0)
        return on_device <= self.fallback.memory and size + besides <= self.host_memory


def _paused_at(setup: Setup) -> list[Site] | None:
    """None stands for all sites. The sequential executor pauses nowhere."""
    return None if setup.mode > ExecutionMode.SEQUENTIAL else []
