"""The plan: stream data through a model in waves that fit in memory, as fast as the model safely allows."""

import math
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from normtools.data.batches import Batch, Forward, Mask, ModelRunner
from normtools.data.progress import progress_bar
from normtools.data.sampling import Sample
from normtools.data.source import BatchQueue, BatchSource, MaxSamples
from normtools.engine import self_check
from normtools.engine.communicator import Communicator, ShortcutFailed
from normtools.engine.executors import Done, ObservedModel, Run, run_sequentially
from normtools.engine.memory import budget, give_back_above, resident_bytes
from normtools.engine.moments import Moments
from normtools.engine.observers import Input, NonFinite, Observer, Observers
from normtools.engine.profile import ModelProfile, profile, samples_are_independent
from normtools.engine.sites import Site
from normtools.engine.wave import ExecutionMode, Outputs, Setup, Wave
from normtools.errors import DataError
from normtools.layers.devices import CPU, Device, resolve_device
from normtools.layers.state import isolated, sandbox, use_channels_last

_ALWAYS_CACHED = 16 * 2**20
_AHEAD_ONE_IN = 16  # The share of the memory for decoded images. As bytes, that holds the next wave of most models.
_MODEST_BYTES, _MODEST_SAMPLES = 2**31, 256
_PREVIEW_SAMPLES = 32
_PROFILED_BYTES = 2**20
_FASTEST = ExecutionMode.MICRO_BATCHES


@dataclass
class Sweep:
    """How a sweep went.

    Attributes:
        pooled: Sites that were called again after they had been finalized, if no check has cleared them.
        gaps: Sites that a check of all the data found to be off, and by how much.
        preview: The first few batches.
    """

    waves: int = 0
    passes: int = 0
    pooled: set[Site] = field(default_factory=set)
    gaps: dict[Site, float] = field(default_factory=dict)
    preview: list[Batch] = field(default_factory=list)

    @property
    def exact(self) -> bool:
        return self.waves == 1 and not self.pooled and not self.gaps


class Engine:
    """Use `engine_for` to make one."""

    def __init__(
        self, runner: ModelRunner, source: BatchSource, communicator: Communicator, memory: float | None, progress: bool
    ) -> None:
        self.runner, self.source, self.communicator, self._progress = runner, source, communicator, progress
        self.memory = budget(memory, runner.device)
        # Batches wait on the host, which may have less room than the device.
        self._host_memory = self.memory if runner.device == CPU else min(self.memory, budget(None, CPU))
        if source.own is not None and source.own.decodes_ahead:
            source.ahead = self._host_memory // _AHEAD_ONE_IN
        self._most_resident = resident_bytes() + self._host_memory
        self._may_spare_memory = memory is None and source.own is not None and source.in_random_order
        self.notes: list[str] = []
        self._mode = _FASTEST if runner.device == CPU else min(_FASTEST, ExecutionMode.LOCKSTEP)
        self._setup: Setup | None = None
        self._suspect: BaseException | None = None
        self._independent: bool | None = None

    def sweep(
        self,
        observers: Observers[Observer],
        batches: Iterable[Batch] | None = None,
        *,
        exact: bool = False,
        one_wave: bool = False,
        prove: bool = False,
        trusted: bool = False,
        outputs: Outputs | None = None,
        title: str = "Measuring",
    ) -> Sweep:
        """Finalize each site on all the data, with everything upstream of it finalized first.

        Args:
            exact: Take several passes rather than pool the calls of a shared layer.
            one_wave: Take several passes rather than waves.
            prove: Establish whether the result is exact, even if that takes a further pass.
            trusted: Spare the self-check, for a trial on batches that have passed it before.
            outputs: Gets those outputs of the finished model that the sweep comes by anyway.
        """
        queue = BatchQueue(self.source if batches is None else batches)
        result, self._setup = Sweep(preview=leading(queue.peek())), None
        self.require_data(bool(result.preview))
        modest = self._may_spare_memory and batches is None and not one_wave
        with progress_bar(self._progress, title, self.source.expected) as bar:
            more = True
            while more:
                while self._setup is None:
                    self._attempt(lambda: self._prepare(observers, result, outputs, trusted), 0)
                limit = self._modest_wave(self._setup, result.preview[0]) if modest and result.preview else math.inf
                more = self._next_wave(self._setup, queue, result, limit, exact, one_wave, prove, bar)
        return result

    def each_batch(
        self,
        observers: Observers[Observer],
        batches: Iterable[Batch],
        visit: Callable[[Site, Moments], None],
        title: str,
        done: Done | None = None,
    ) -> None:
        """One plain pass. `visit` gets each site's moments before the batch goes on through it."""
        checks: list[tuple[Site, Tensor]] = []

        def measure(run: Run, site: Site, given: Input) -> None:
            moments = observers[site].observe(given)
            checks.append((site, moments.finite()))
            visit(site, moments)

        def finish(run: Run, output: object) -> None:
            # One look per batch rather than per layer, since each makes a GPU wait.
            if checks and not torch.stack([ok.to(self.runner.device) for _, ok in checks]).all():
                raise observers.non_finite(next(site for site, ok in checks if not ok), run.batch.index)
            checks.clear()
            bar.update(run.batch.samples)
            if done:
                done(run, output)

        with progress_bar(self._progress, title, self.source.expected) as bar:
            run_sequentially(ObservedModel(self.runner, observers.hooks), batches, measure, finish)

    def run(self, batches: Iterable[Batch], done: Callable[[Batch, Any], None]) -> None:
        """Unobserved forwards, with the shortcuts that the last sweep has shown to be safe. `done` gets each piece."""
        with isolated(self.runner.model):
            if self._setup and self._mode == ExecutionMode.MICRO_BATCHES:
                use_channels_last(self.runner.model)
            for piece in (piece for batch in batches for piece in self.pieces(batch)):
                done(piece, self.runner(piece))

    def independent(self, batch: Batch) -> bool:
        """Whether the model treats each sample by itself. The first batch that is asked about decides."""
        if self._independent is None:
            self._independent = samples_are_independent(self.runner, batch)
        return self._independent

    def draw_sample(self, source: BatchSource, size: int, last: bool = False) -> Sample:
        """It fills as the source is read. `size` is over all ranks."""
        source.sample = Sample(-(-size // self.communicator.size), self._room(), self.independent, last)
        return source.sample

    def read_through(self) -> int:
        """Read the data without running the model. Returns the number of samples."""
        with progress_bar(self._progress, "Sampling", self.source.expected) as bar:
            for batch in self.source:
                bar.update(batch.samples)
        return self.source.samples

    def smallest(self, batch: Batch) -> Batch:
        return batch.split(2 if self._independent else None)[0]

    def pieces(self, batch: Batch) -> list[Batch]:
        """Micro-batches, if the last sweep has shown them to be safe."""
        return self._setup.split(batch) if self._setup and self._independent else [batch]

    def allow_rereading(self) -> None:
        """Keep the batches for further passes, if they fit in a quarter of the memory."""
        self.source.cache_limit = self._room()

    def _room(self) -> int:
        return max(self._host_memory // 4, _ALWAYS_CACHED)

    def totals(self) -> tuple[int, int]:
        """The samples and batches read, over all ranks."""
        counts = self.communicator.exchange((self.source.samples, self.source.batches))
        return sum(samples for samples, _ in counts), sum(batches for _, batches in counts)

    def conclude(self, source: BatchSource) -> None:
        """If files are checked as they are met, judge those that all ranks have met."""
        surveys = self.communicator.exchange(None if source.own is None else source.own.survey)
        if source.own is not None and source.own.survey is not None:
            source.own.conclude(survey for survey in surveys if survey is not None)

    def require_data(self, found: bool) -> None:
        if not any(self.communicator.exchange(found)):
            raise DataError(
                "the data is empty; check the loader's path and drop_last, and that a generator is not used up"
            )

    def _prepare(self, observers: Observers[Observer], result: Sweep, outputs: Outputs | None, trusted: bool) -> None:
        model, found = ObservedModel(self.runner, observers.hooks), ModelProfile()
        if result.preview:
            first = result.preview[0]
            # Kernels are compiled for each batch size, and the probe of independence has run with 2.
            part = max(2, first.samples * _PROFILED_BYTES // first.nbytes)
            found = profile(model, first.split(part if self._mode == ExecutionMode.MICRO_BATCHES else None)[0])
        if any(self.communicator.exchange(found.reads_ahead)):  # The self-check could not clear the shortcuts.
            self._mode = min(self._mode, ExecutionMode.LOCKSTEP)
        if outputs:
            outputs.clear()
        # The self-check covers the layers up to the last site, and those behind it may mix samples.
        usable = self._mode < ExecutionMode.MICRO_BATCHES or self._independent
        self._setup = Setup(
            model, observers, self.communicator, self._mode, found, outputs if usable else None, trusted
        )

    def _next_wave(
        self,
        setup: Setup,
        queue: BatchQueue,
        result: Sweep,
        limit: float,
        exact: bool,
        one_wave: bool,
        prove: bool,
        bar: Any,
    ) -> bool:
        """Returns whether data is left."""
        everything = None if setup.mode > ExecutionMode.SEQUENTIAL else list[Site]()
        taken = queue.take(lambda size, number: self._fits(setup, size, number, everything) and size <= limit)
        give_back_above(self._most_resident)
        more = any(self.communicator.exchange(bool(queue)))
        batches: Iterable[Batch] = taken
        size, number = sum(batch.nbytes for batch in taken), len(taken)
        if one_wave and (more or queue.drained):
            (size, number), batches, more, taken = queue.drain(taken), self.source, False, []
        setup.sampler.shapes = queue.shapes

        def solve() -> None:
            def fits(sites: list[Site]) -> bool:
                return (batches is taken and number <= 1) or self._fits(setup, size, number, sites or None)

            wave = Wave(setup, batches, fits, lambda samples: bar.update(min(samples, shown + expected - bar.n)))
            wave.solve(exact=exact, prove=prove and not more and not result.waves)
            self.communicator.exchange(None)  # No rank may count this wave unless all can.
            wave.commit()
            result.waves, result.passes = result.waves + 1, max(result.passes, wave.passes)
            result.pooled |= wave.late if wave.gaps is None else set()
            tolerance = self_check.tolerance(setup.model)
            result.gaps = {site: gap for site, gap in (wave.gaps or {}).items() if gap > tolerance}

        shown, expected = bar.n, sum(batch.samples for batch in taken) or self.source.samples
        if self._attempt(solve, setup.profile.cost(size, number, everything) if number > 1 else 0):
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
        if not self.source.expected:
            return math.inf
        batches = math.ceil(self.source.expected / first.samples)
        size = batches * first.nbytes
        if self._fits(setup, size, batches, None):
            return math.inf
        waves = min(self.source.expected / _MODEST_SAMPLES, setup.profile.cost(size, batches) / _MODEST_BYTES)
        return math.ceil(batches / max(int(waves), 1)) * first.nbytes

    def _fits(self, setup: Setup, size: int, number: int, sites: list[Site] | None) -> bool:
        ahead = self.source.ahead if self.runner.device == CPU else 0
        on_device = setup.profile.cost(size, number, sites) + ahead
        return on_device <= self.memory and size + self.source.ahead <= self._host_memory

    def _attempt(self, step: Callable[[], None], cost: float) -> bool:
        """Run a step, or change something so that trying it again makes sense.

        An exception is blamed on a shortcut only if it repeats with the shortcut and goes away without.
        Any other is the model's or the loader's own, and passes through. `cost` is the memory that the step
        was expected to need, or 0 if it cannot be made smaller.
        """
        try:
            with self.communicator.together():
                try:
                    step()
                except NonFinite as error:
                    if self._mode == ExecutionMode.MICRO_BATCHES:  # As the deviation of a single sample is.
                        raise ShortcutFailed(str(error)) from None
                    raise
        except (Exception, ShortcutFailed) as error:
            kind = self.communicator.failure.kind
            if kind == "memory" and any(self.communicator.exchange(cost > 0 and self.memory > 1)):
                self.memory = int(min(self.memory, cost or self.memory) // 2) or 1
                self._note("Memory ran out, so the work was repeated in smaller waves.")
            elif kind in ("fatal", "memory") or self._mode == ExecutionMode.SEQUENTIAL:
                raise
            elif kind == "unknown" and self._suspect is None:
                self._suspect = error
            else:
                self._step_down()
            traceback.clear_frames(error.__traceback__)  # They hold the failed attempt's activations.
            return False
        if self._suspect is not None:
            raise self.communicator.reraise(self._suspect)
        return True

    def _step_down(self) -> None:
        self._mode, self._suspect, self._setup = ExecutionMode(self._mode - 1), None, None
        if self._mode == ExecutionMode.SEQUENTIAL:
            self._note("The model failed the lockstep self-check, so it was run once for each layer, which is slower.")

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


def leading(batches: Iterable[Batch]) -> list[Batch]:
    """The first few batches."""
    found, samples = [], 0
    for batch in batches:
        found.append(batch)
        samples += batch.samples
        if samples >= _PREVIEW_SAMPLES:
            break
    return found


@contextmanager
def engine_for(
    model: nn.Module,
    data: Any,
    *,
    forward: Forward | None,
    mask: Mask,
    max_samples: MaxSamples,
    device: Device,
    memory: float | None,
    progress: bool,
    communicator: Communicator | None = None,
) -> Iterator[Engine]:
    """An engine on a sandboxed model: nothing done inside the block changes the real one."""
    target = resolve_device(device, model)
    with sandbox(model, device):
        runner = ModelRunner(model, target, forward, mask)
        with closing(BatchSource(data, runner, max_samples)) as source:
            engine = Engine(runner, source, communicator or Communicator(False), memory, progress)
            yield engine
            engine.conclude(source)
