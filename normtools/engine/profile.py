"""What one traced batch tells about a model. It guides the plan, and no result rests on it."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from normtools.data.batches import Batch, ModelRunner
from normtools.engine.executors import ObservedModel, Run
from normtools.engine.observers import Input
from normtools.engine.sites import Site
from normtools.layers.devices import CPU, float64
from normtools.layers.flow import Flow, Value
from normtools.layers.locks import recording_locks
from normtools.layers.process import can_compile
from normtools.layers.state import isolated
from normtools.layers.trees import tensors

_PIECE_BYTES = 2**26  # The largest activation of a micro-batch. Smaller ones suit the caches, but take more calls.
_PROFILED_BYTES = 2**20
_SIZE_STEP = 1.25
_HEAP_SLACK = 1.4  # Paused forwards fragment the heap.
_FORWARD_BYTES = 48 * 2**10
_CALL_BYTES = 8 * 2**10  # The moments that are kept for the self-check.


@dataclass
class ModelProfile:
    """Sizes are in bytes for each byte of input, so that they scale with batch and image size.

    Attributes:
        calls: How often each site was called, in the order of their first calls.
        held: What a forward holds while it is paused at each site.
        largest: Its largest tensor. `peak` is the most that it holds at once, its output included.
        divisible: Nothing suggests that a part of a batch would be treated differently from the whole.
        stateful: The forward leaves something of its batch behind, where another forward could read it.
    """

    calls: Counter[Site] = field(default_factory=Counter)
    held: dict[Site, float] = field(default_factory=dict)
    largest: float = 0.0
    peak: float = 0.0
    divisible: bool = True
    reads_ahead: bool = False
    stateful: bool = False
    locks: set[Any] = field(default_factory=set)

    def piece_size(self, batch: Batch) -> int | None:
        """Samples per micro-batch, spread evenly over the batch."""
        pieces = -(-int(self.largest * batch.nbytes) // _PIECE_BYTES)
        return -(-batch.samples // pieces) if self.divisible and pieces > 1 else None

    def per_byte(self, sites: list[Site] | None = None) -> float:
        """What a forward that waits at these sites, or at any, takes up with its input."""
        most = max(self.held.values(), default=0.0)
        held = most if sites is None else max((self.held.get(site, most) for site in sites), default=0.0)
        return 1 + held * _HEAP_SLACK

    def cost(self, size: int, batches: int, sites: list[Site] | None = None) -> float:
        """The memory that lockstep needs to take this many bytes and batches through these sites, or all."""
        waiting = self.per_byte(sites)
        running = max(self.peak + 1 - waiting, 0) * size / max(batches, 1)
        return size * waiting + running + batches * (_FORWARD_BYTES + self.calls.total() * _CALL_BYTES)


class Profiler:
    """Traces the first batch, and weighs the others against it.

    Activations need not follow the bytes of input: attention grows faster, and a detector resizes its images.
    So a batch of each rough size is traced.

    Attributes:
        first: The profile that sizes are relative to.
    """

    def __init__(self, model: ObservedModel, first: Batch | None, in_pieces: bool) -> None:
        self._model, self._in_pieces = model, in_pieces
        self.first = self._trace(first) if first else ModelProfile()
        self._factors = {self._rough_size(first): 1.0} if first else {}

    def weigh(self, batch: Batch) -> int:
        """Its bytes, or as many as would cost the same in batches like the first."""
        if (size := self._rough_size(batch)) not in self._factors:
            self._factors[size] = 1.0
            with suppress(Exception):  # Its wave will meet this again, where the fallback can tell the cause.
                self._factors[size] = self._factor(self._trace(batch))
        return max(round(batch.nbytes * self._factors[size]), 1)

    def _factor(self, other: ModelProfile) -> float:
        """Less than 1 only on the CPU. Elsewhere the weight also stands for the bytes that wait on the host."""
        least = min((other.peak + 1) / (self.first.peak + 1), 1) if self._model.runner.device == CPU else 1
        return max(other.per_byte() / self.first.per_byte(), least)

    def _traced_samples(self, batch: Batch) -> int:
        # Kernels are compiled for each batch size, and the probe of independence has run with 2.
        part = max(2, batch.samples * _PROFILED_BYTES // batch.nbytes)
        return min(part, batch.samples) if self._in_pieces and batch.sliceable else batch.samples

    def _trace(self, batch: Batch) -> ModelProfile:
        piece = batch.split(self._traced_samples(batch))[0]
        if not can_compile():
            try:
                return profile(self._model, piece)
            except Exception:
                if not can_compile():  # Otherwise the forward has loaded the compiler, which met our hooks.
                    raise
        return profile(self._model, piece)

    def _rough_size(self, batch: Batch) -> tuple[int, ...]:
        """Of the trace, of one sample, and of each of its inputs: a text may grow beside a far larger picture."""
        dense = (t for t in tensors(batch.payload) if t.ndim > 1 and not t.is_nested)
        inputs = [t.numel() for t in dense if len(t) == batch.samples]
        sizes = (self._traced_samples(batch), *(size / batch.samples for size in (batch.nbytes, *inputs[:4])))
        return tuple(round(math.log(max(size, 1), _SIZE_STEP)) for size in sizes)


def profile(model: ObservedModel, batch: Batch) -> ModelProfile:
    flow, found = Flow(), ModelProfile()

    def visit(run: Run, site: Site, given: Input) -> None:
        found.calls[site] += 1
        found.held[site] = max(found.held.get(site, 0), flow.held() / batch.nbytes)
        found.divisible, found.reads_ahead = not run.watch.branches, run.watch.reads_ahead

    with model.one_pass(), recording_locks(model.runner.model, found.locks), flow:
        model.run(batch, visit, None)
        found.stateful = flow.keeps_any_of(tensors(batch.payload))
    found.largest, found.peak = flow.largest / batch.nbytes, flow.peak / batch.nbytes
    return found


def samples_are_independent(runner: ModelRunner, batch: Batch) -> bool:
    """Whether axis 0 really holds samples: part of a batch gives that part of the output."""
    if not batch.sliceable:
        return False
    rows = sorted({0, batch.samples // 2, batch.samples - 1})
    few = replace(batch.map(lambda t: t[rows]), samples=len(rows))
    try:
        return _parts_agree(runner, few)
    except Exception:
        try:
            _parts_agree(runner, few)
        except Exception:  # The model rejects such slices. If it rejects whole batches too, they will say why.
            return False
        raise  # It did not repeat, so it has another cause.


def _parts_agree(runner: ModelRunner, few: Batch) -> bool:
    mixed = few.map(lambda t: torch.cat([t.flip(0), t[:1]]))  # Another order and another size.
    with isolated(runner.model):
        runner(few.slice(0, 1))  # A bare squeeze() fails on it.
        whole = tensors(runner(replace(mixed, samples=few.samples + 1)))[0]
        part = tensors(runner(few.slice(0, 2)))[0]
    expected, actual = float64(whole[: few.samples].flip(0)[:2]).nan_to_num(0), float64(part).nan_to_num(0)
    alike = expected.shape == actual.shape and len(whole) == few.samples + 1
    return alike and bool((expected - actual).norm() <= 1e-2 * expected.norm())


def dependencies(model: ObservedModel, batch: Batch) -> set[tuple[Site, int]]:
    """Pairs of a site and another layer whose statistics its input was computed from."""
    flow, inputs = Flow(), list[tuple[Site, Value | None]]()
    with model.one_pass(), flow:
        model.run(batch, lambda run, site, given: inputs.append((site, flow.known(given.x))), None)
    means = [flow.known(mean) for mean, _ in model.hooks.statistics]
    return {
        (site, layer)
        for site, value in inputs
        for layer, mean in enumerate(means)
        if value and mean and layer != site.layer and value.depends_on(mean)
    }
