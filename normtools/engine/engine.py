"""What an operation works with: a sandboxed model, its data, and the ways to pass the one through the other."""

import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from normtools.data.batches import Batch, Forward, Mask, ModelRunner
from normtools.data.progress import progress_bar
from normtools.data.sampling import Sample
from normtools.data.source import BatchQueue, BatchSource, MaxSamples
from normtools.engine.communicator import Communicator
from normtools.engine.executors import Done, ObservedModel, Run, run_sequentially
from normtools.engine.masking.check import check_masks
from normtools.engine.masking.log import MaskNotes, mask_notes
from normtools.engine.moments import Moments
from normtools.engine.observers import Input, Observer, Observers
from normtools.engine.plan import ALWAYS_KEPT, Plan, Sweep, Task
from normtools.engine.profile import samples_are_independent
from normtools.engine.sites import ObserverHooks, Site
from normtools.errors import DataError
from normtools.layers.devices import Device, resolve_device
from normtools.layers.influence import influential
from normtools.layers.state import isolated, sandbox, use_channels_last
from normtools.reports.base import Skipped


class Engine:
    """Use `engine_for` to make one."""

    def __init__(
        self, runner: ModelRunner, source: BatchSource, communicator: Communicator, memory: float | None, progress: bool
    ) -> None:
        self.runner, self.source, self.communicator, self._progress = runner, source, communicator, progress
        self._plan = Plan(runner, source, communicator, memory)
        self._independent: bool | None = None

    @property
    def notes(self) -> list[str]:
        return self._plan.fallback.notes

    def sweep(self, task: Task, title: str = "Measuring") -> Sweep:
        """Finalize each site on all the data, with everything upstream of it finalized first."""
        queue = BatchQueue(self.source if task.batches is None else task.batches)
        self.require_data(bool(queue))
        with progress_bar(self._progress, title, self.source.expected) as bar:
            return self._plan.sweep(task, queue, bool(self._independent), bar)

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
            if (setup := self._plan.setup) and setup.may_take_shortcuts:
                use_channels_last(self.runner.model)
            for batch in batches:
                for piece in setup.split(batch) if setup and self.may_split else [batch]:
                    done(piece, self.runner(piece))

    def independent(self, batch: Batch) -> bool:
        """Whether the model treats each sample by itself. The first batch that is asked about decides."""
        if self._independent is None:
            self._independent = samples_are_independent(self.runner, batch)
        return self._independent

    def skipped(self, hooks: ObserverHooks, layers: Sequence[int]) -> list[Skipped]:
        """Why these were not measured. One is called unreached only if its statistics do not change an output."""
        idle = {
            hooks.norms[layer]: layer for layer in layers if hooks.owner(layer) == layer and not hooks.is_used(layer)
        }
        if (first := self.source.first) and not hooks.tried.issuperset(idle.values()):
            found = influential(self.runner.model, lambda: self.runner(self.smallest(first)), list(idle))
            hooks.read_directly.update(idle[norm] for norm in found)
            hooks.tried.update(idle.values())
        return hooks.skipped(layers)

    def mask_notes(self, hooks: ObserverHooks) -> MaskNotes:
        """On the passes so far, of all ranks."""
        check_masks(ObservedModel(self.runner, hooks))
        return mask_notes(self.communicator.union(hooks.mask_log.remarks), hooks.norms)

    def draw_sample(self, source: BatchSource, size: int, last: bool = False) -> Sample:
        """It fills as the source is read. `size` is over all ranks."""
        self._plan.sources.add(source)
        source.sample = Sample(-(-size // self.communicator.size), self.room, self.independent, last)
        return source.sample

    def read_through(self) -> int:
        """Read the data without running the model. Returns the number of samples."""
        with progress_bar(self._progress, "Sampling", self.source.expected) as bar:
            for batch in self.source:
                bar.update(batch.samples)
        return self.source.samples

    def smallest(self, batch: Batch) -> Batch:
        return batch.split(2 if self._independent else None)[0]

    @property
    def may_split(self) -> bool:
        """Whether the last sweep has shown micro-batches to be safe."""
        return bool(self._plan.setup and self._plan.setup.may_take_shortcuts and self._independent)

    def allow_rereading(self) -> None:
        """Keep the batches for further passes, if they fit in a quarter of the memory."""
        self.source.cache_limit = self.room

    @property
    def room(self) -> int:
        """The bytes that each cache or sample may hold."""
        return max(self._plan.host_memory // 4, ALWAYS_KEPT)

    def totals(self) -> tuple[int, int]:
        """The samples and batches read, over all ranks."""
        counts = self.communicator.exchange((self.source.samples, self.source.batches))
        return sum(samples for samples, _ in counts), sum(batches for _, batches in counts)

    def close(self) -> None:
        self._plan.close()

    def require_data(self, found: bool) -> None:
        if not any(self.communicator.exchange(found)):
            raise DataError(
                "the data is empty; check the loader's path and drop_last, and that a generator is not used up"
            )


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
        source = BatchSource(data, runner, max_samples)
        with closing(Engine(runner, source, communicator or Communicator(False), memory, progress)) as engine:
            try:
                yield engine
            except BaseException as error:
                _clear_own_frames(error)
                raise


def _clear_own_frames(error: BaseException) -> None:
    """They hold batches for as long as the exception lives. The user's frames stay, for a debugger."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith("normtools."):
            with suppress(RuntimeError):  # It is still running.
                frame.clear()
