"""What an operation works with: a sandboxed model, its data, and forwards of the size that suits the device."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from normtools.data.batches import Batch, count_samples
from normtools.data.mixing import mixed
from normtools.data.runner import Forward, Mask, ModelRunner
from normtools.data.source import BatchSource, MaxSamples
from normtools.engine.communicator import Communicator
from normtools.engine.memory import budget, is_out_of_memory
from normtools.engine.shortcuts import CHECKED_SAMPLES, Shortcuts, check
from normtools.errors import DataError, NormToolsError
from normtools.running.devices import CPU, Device, resolve_device
from normtools.running.sandbox import isolated, sandbox, set_kernel_layout

# The largest activation of one step. A CPU is fastest while that stays in its cache, and below the 32 MiB from which
# glibc maps memory afresh each time. A GPU wants more work at once.
_CPU_STEP_BYTES, _GPU_STEP_BYTES, _STEP_SAMPLES = 26 * 2**20, 2**28, 1024
_HELD_AT_ONCE = 8  # A forward and its measurement hold about so many tensors of the largest size.
_DEFAULT_BUFFER = 2**27
_ALWAYS_KEPT = 2**24  # So many bytes of data may be kept, whatever the budget.
_OUT_OF_MEMORY = "Memory ran out, so the work went on in smaller steps."
_REFUSED_STEP = "The model failed on samples that were shuffled and joined, so the work went on in smaller steps."


class Engine:
    """Runs a sandboxed model over data. Use `engine_for` to make one.

    Attributes:
        memory: The bytes that activations may take on the device.
        room: The bytes that a cache, a buffer or a sample may each hold on the host.
        notes: What a report should say about the passes.
    """

    def __init__(self, runner: ModelRunner, communicator: Communicator, memory: float | None, progress: bool) -> None:
        self.runner, self.communicator, self.progress = runner, communicator, progress
        self.memory = budget(memory, runner.device)
        self.room = max(min(self.memory, budget(memory, CPU)) // 4, _ALWAYS_KEPT)
        self._buffer = min(self.room, _DEFAULT_BUFFER) if memory is None else self.room
        self._most_samples: int | None = None  # Lowered when a step fails.
        # No cached_property: before Python 3.12 it has one lock for all instances, and these run the user's code.
        self._shortcuts: Shortcuts | None = None
        self._examples: list[Batch] | None = None
        self._sources = ExitStack()
        self.source: BatchSource
        self.notes: list[str] = []

    def open(self, data: Any, max_samples: MaxSamples = None, reorder: bool = True) -> BatchSource:
        """Return a source of this data, which is closed with the engine."""
        source = self._sources.enter_context(closing(BatchSource(data, self.runner, max_samples, reorder)))
        source.ahead, source.cache_limit = self._buffer // 4, min(self._step_bytes, self.room)
        return source

    def close(self) -> None:
        self._sources.close()

    def allow_rereading(self) -> None:
        """Keep the batches for further passes, if they fit."""
        self.source.cache_limit = self.room

    @property
    def shortcuts(self) -> Shortcuts:
        """The shortcuts that the first samples have shown to be safe."""
        if self._shortcuts is None:
            self._shortcuts = check(self.runner, self.source.head(CHECKED_SAMPLES))
        return self._shortcuts

    @property
    def example(self) -> Batch | None:
        """The smallest batch that the model takes, or None on a rank without data. Ask before the first pass."""
        if self._examples is None:
            size = 2 if self.shortcuts.separable else None
            self._examples = [batch.split(size)[0] for batch in self.source.head(1)]
        return next(iter(self._examples), None)

    def call_order(self, modules: Sequence[nn.Module]) -> list[int]:
        """Return the positions of those modules that the first samples called on any rank, in the order of calls."""
        numbers = {module: number for number, module in enumerate(modules)}
        return self.communicator.union(numbers[module] for module in self.shortcuts.called if module in numbers)

    def require_data(self) -> None:
        """Raise if no rank has a sample."""
        if not any(self.communicator.exchange(self.example is not None)):
            raise DataError(
                "the data is empty; check the loader's path and drop_last, and that a generator is not used up"
            )

    def steps(self, source: BatchSource | None = None, *, joined: float = 0) -> Iterator[Batch]:
        """Return the data shuffled, in batches that suit the device, or else of `joined` samples if those fit."""
        source = source or self.source
        size = partial(self._step_size, joined=joined)
        buffer = math.inf if source.in_memory else 0 if source.shuffled else self._buffer
        return mixed(source, size, buffer)

    def sample(self, size: int, source: BatchSource | None = None) -> list[Batch]:
        """Return this rank's share of `size` samples from across the data. Ask before the first pass."""
        source, size = source or self.source, math.ceil(size / self.communicator.size)
        head = source.head(size, self.room) if source.shuffled else source.head(math.inf, self._buffer)
        found: list[Batch] = []
        for step in mixed(head, lambda batch: (own := self._step_size(batch)) and min(own, size), math.inf):
            missing = size - count_samples(found)
            if missing <= 0 or sum(batch.nbytes for batch in found) >= self.room:
                break
            found.append(step.split(missing if self.shortcuts.separable else None)[0])
        return found

    def run(self, batches: Iterable[Batch], done: Callable[[Batch, Any], None]) -> None:
        """Run the model on each batch, and give `done` the output."""
        self.each(batches, lambda batch: done(batch, self.runner(batch)))

    def each(
        self,
        batches: Iterable[Batch],
        forward: Callable[[Batch], None],
        *,
        plain: bool = False,
        written: Collection[Tensor] = (),
        hooks: AbstractContextManager[None] | None = None,
    ) -> None:
        """Make one pass. It starts from the model's own state, and only the `written` tensors outlast it.

        Unless the pass is `plain`, it takes the shortcuts, and calls `forward` again if one of them fails.
        `hooks` is entered once the model holds the buffers that the pass will use.
        """
        before = self.shortcuts, self._most_samples, list(self.notes)
        with isolated(self.runner.model, written), hooks or nullcontext():
            if self.shortcuts.channels_last and not plain:
                set_kernel_layout(self.runner.model, torch.channels_last)
            try:
                for batch in batches:
                    if plain:
                        forward(batch)
                    else:
                        self._with_retries(batch, forward)
            except Exception:  # The shortcuts were not to blame, so a later pass may take them.
                self._shortcuts, self._most_samples, self.notes[:] = before
                raise

    def totals(self) -> tuple[int, int]:
        """Return the samples and the batches read, over all ranks."""
        counts = self.communicator.exchange((self.source.samples, self.source.batches))
        return sum(samples for samples, _ in counts), sum(batches for _, batches in counts)

    @property
    def _step_bytes(self) -> int:
        return min(_CPU_STEP_BYTES if self.runner.device == CPU else _GPU_STEP_BYTES, self.memory // _HELD_AT_ONCE)

    def _step_size(self, batch: Batch, joined: float = 0) -> int | None:
        if not (self.shortcuts.separable and batch.sliceable):
            return None
        largest = self.shortcuts.growth * batch.nbytes / batch.samples
        if joined:
            fitting = min(self.memory // _HELD_AT_ONCE, self.room * self.shortcuts.growth) / largest
            return max(int(min(fitting, joined)), 1)
        return max(min(int(self._step_bytes / largest), _STEP_SAMPLES), 1)

    def _with_retries(self, batch: Batch, forward: Callable[[Batch], None]) -> None:
        """Run one step. After an error, give up channels-last, and then halve the steps down to single samples."""
        for piece in batch.split(self._most_samples):
            try:
                forward(piece)
                continue
            except NormToolsError:
                raise
            except Exception as error:
                if self.shortcuts.channels_last and not is_out_of_memory(error):  # A view on a rare path, say.
                    self._shortcuts = self.shortcuts._replace(channels_last=False)
                    set_kernel_layout(self.runner.model, torch.contiguous_format)
                elif self._step_size(piece) and piece.samples > 1:  # Or it needs samples sorted by length, say.
                    self._most_samples = piece.samples // 2
                    note = _OUT_OF_MEMORY if is_out_of_memory(error) else _REFUSED_STEP
                    self.notes += [] if note in self.notes else [note]
                else:
                    raise
            self._with_retries(piece, forward)  # Outside the handler, whose traceback holds the activations.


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
    reorder: bool = True,
) -> Iterator[Engine]:
    """Yield an engine on a sandboxed model: nothing done inside the block changes the real one."""
    target = resolve_device(device, model)
    with sandbox(model, device):
        runner = ModelRunner(model, target, forward, mask)
        with closing(Engine(runner, communicator or Communicator(False), memory, progress)) as engine:
            engine.source = engine.open(data, max_samples, reorder)
            yield engine
