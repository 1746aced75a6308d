"""Run the model on an example, to see what a swap has to know about it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from normtools.data.batches import Batch
from normtools.data.model_info import declared_example, image_channels
from normtools.data.runner import Forward, ModelRunner
from normtools.errors import ArgumentError
from normtools.formats.classes import BATCH_KINDS
from normtools.formats.manifest import Target
from normtools.layers.walk import Norm
from normtools.running.devices import resolve_device
from normtools.running.trees import tensors
from normtools.surgery.inplace import overwriting_activations
from normtools.surgery.planning import may_be_exact
from normtools.surgery.wiring import Wiring, wiring

_TRIED_SIDE = 224


@dataclass(frozen=True)
class Survey:
    """What an example showed. The defaults stand for a model that has not been run.

    Attributes:
        run: Runs the model on the example, which has so many `samples`.
        overwriting: The in-place activations that keep Opacus from working. None if other writes do so too.
    """

    run: Callable[[], object] | None = None
    samples: int = 0
    wires: dict[Norm, Wiring] = field(default_factory=dict)
    overwriting: list[nn.Module] | None = field(default_factory=list)


def survey(runner: ModelRunner, batch: Batch, norms: Sequence[Norm], to: Target) -> Survey:
    """Trace the model on a batch, for a swap of these norms."""
    run = partial(runner, _with_varied_input(batch) if any(may_be_exact(norm, to) for norm in norms) else batch)
    wires = wiring(runner.model, norms, run)
    for_opacus = to != "batch" and all(norm.entry.kind in BATCH_KINDS for norm in norms)
    return Survey(run, batch.samples, wires, overwriting_activations(runner.model, run) if for_opacus else [])


def survey_without_data(
    model: nn.Module, example: Any, forward: Forward | None, norms: Sequence[Norm], to: Target
) -> Survey:
    """Trace the user's example, or else the input that the model declares, or else a picture."""

    def of(example: Any, forward: Forward | None = None) -> Survey:
        runner = ModelRunner(model, resolve_device(None, model), forward, False)
        return survey(runner, runner.adapt(0, example), norms, to)

    if example is not None:
        return of(example, forward)
    if any(may_be_exact(norm, to) for norm in norms):
        if (declared := declared_example(model)) is None:
            raise ArgumentError("a swap of LayerNorms has to run the model; give --input-shape (example= in Python)")
        return of(declared)
    with suppress(Exception):  # This input is ours, and the swap works without it.
        if (declared := declared_example(model)) is not None:
            return of(declared)
        if channels := image_channels(model):  # A picture shows the wiring, but not the real sizes.
            found = of(declared_example(model, (channels, _TRIED_SIDE, _TRIED_SIDE)))
            return replace(found, wires={norm: wire._replace(shapes=[]) for norm, wire in found.wires.items()})
    return Survey()


def _with_varied_input(batch: Batch) -> Batch:
    """Return the batch with noise in place of a constant first input. Zeros would look centred whatever the weights."""
    first = next(iter(tensors(batch.payload)), None)
    if first is None or not first.is_floating_point() or first.min() != first.max():
        return batch
    noise = torch.randn(first.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(first)
    return batch.map(lambda tensor: noise if tensor is first else tensor)
