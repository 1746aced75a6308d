"""The one check of a model: may its samples be regrouped, and its kernels be laid out channels-last?"""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from normtools.data.batches import Batch, gather
from normtools.data.runner import ModelRunner
from normtools.layers.catalog import running_statistics
from normtools.running.devices import CPU, float64, float_bytes, uses_tf32
from normtools.running.sandbox import isolated, set_kernel_layout
from normtools.running.trees import tensors

CHECKED_SAMPLES = 3


class Shortcuts(NamedTuple):
    """What a few samples have shown about a model.

    Attributes:
        separable: Each sample's output is the same in any company, so batches may be split, shuffled and joined.
        channels_last: That layout, which is faster on a CPU, gives the same outputs.
        growth: The bytes of the largest activation, for each byte of a batch.
        called: The modules, in the order of their first calls.
    """

    separable: bool = False
    channels_last: bool = False
    growth: float = 1.0
    called: Sequence[nn.Module] = ()


def check(runner: ModelRunner, head: Sequence[Batch]) -> Shortcuts:
    """Run the first samples plainly, and again with the shortcuts. A shortcut that fails or differs is not taken."""
    if not head:
        return Shortcuts()
    first, model = head[0], runner.model
    alike = (batch for batch in head if first.sliceable and batch.sliceable and batch.layout == first.layout)
    rows = [(batch, row) for batch in alike for row in range(min(batch.samples, CHECKED_SAMPLES))][:CHECKED_SAMPLES]
    few = gather(rows) if rows else first
    sizes: dict[nn.Module, int] = {}
    try:
        plain = _outputs(runner, [few], False, sizes)[0]
    except Exception:  # It may take one batch size only. Any other error will show in the real pass.
        return Shortcuts()
    found = Shortcuts(growth=max([few.nbytes, *sizes.values()]) / few.nbytes, called=list(sizes))
    may_turn = runner.device == CPU and any(isinstance(module, nn.Conv2d) for module in model.modules())
    half, tf32 = float_bytes(model, runner.device) == 2, uses_tf32(runner.device)
    tolerance = 5e-2 if half else 1e-2 if tf32 else 1e-3
    for separable, channels_last in ((True, True), (True, False), (False, True)):
        if (separable and len(rows) < 2) or (channels_last and not may_turn):
            continue
        with suppress(Exception):
            parts = _outputs(runner, [few.slice(0, 1), few.slice(1, len(rows))] if separable else [few], channels_last)
            pairs = _by_sample(plain, parts, len(rows)) if separable else list(zip(plain, parts[0], strict=True))
            if (pairs or not separable) and all(_close(*pair, tolerance) for pair in pairs):
                return found._replace(separable=separable, channels_last=channels_last)
    return found


def _outputs(
    runner: ModelRunner, batches: list[Batch], channels_last: bool, sizes: dict[nn.Module, int] | None = None
) -> list[list[Tensor]]:
    """Return the float outputs for each batch. `sizes` gets the bytes of each module's largest output."""

    def note(module: nn.Module, args: object, output: object) -> None:
        if sizes is not None:
            dense = (t.numel() * t.element_size() for t in tensors(output) if t.layout == torch.strided)
            sizes[module] = max([sizes.get(module, 0), *dense])

    with isolated(runner.model), ExitStack() as stack:
        for module in runner.model.modules():
            if statistics := running_statistics(module):  # Invalid ones would hide every difference.
                statistics[0].nan_to_num_(0, 0, 0)
                statistics[1].nan_to_num_(1, 1, 1).abs_()
            if sizes is not None and not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_hook(note))
        if channels_last:
            set_kernel_layout(runner.model, torch.channels_last)
        return [[t for t in tensors(runner(batch)) if t.is_floating_point()] for batch in batches]


def _by_sample(whole: list[Tensor], parts: list[list[Tensor]], samples: int) -> list[tuple[Tensor, Tensor]]:
    """Pair the outputs that grow with the samples with their joined parts. Others, such as a loss, are left out."""
    columns = zip(whole, *parts, strict=True)
    rows = ((t, own) for t, *own in columns if t.ndim and len(t) % samples == 0 and t.shape != own[0].shape)
    return [(t, torch.cat(own)) for t, own in rows if len(own[0]) * samples == len(t)]


def _close(expected: Tensor, actual: Tensor, tolerance: float) -> bool:
    if expected.shape != actual.shape:
        return False
    expected, actual = float64(expected), float64(actual)
    gap = (expected - actual).where(expected != actual, 0).norm()  # Logits may be -inf on both sides.
    return bool(gap <= tolerance * expected.nan_to_num(0, 0, 0).norm())
