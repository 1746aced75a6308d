"""Measure how near each norm's input comes to overflowing in fp16, and find where values stop being finite."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from normtools.inspection.findings import FP16_MAX, finding
from normtools.layers.operators import storage_of
from normtools.reports.inspection import Finding, LayerInfo, Overflow
from normtools.running.trees import tensors

_LARGEST_ROOT = math.sqrt(FP16_MAX)
_CONCERNS = (
    "This concerns norms computed step by step in fp16, as in converted ONNX, TensorRT or Core ML models. torch's own "
    "kernels accumulate in float32, as does code that first calls float(). Keep it in float32, or use bfloat16."
)
_NEAR_THE_LIMIT = "Its input is over half of fp16's 65,504, so other data may overflow in any runtime, torch included. "
_MESSAGES: dict[Overflow, str] = {
    "input": "Its input reaches {peaks.input:,.0f}, beyond fp16's 65,504, so it overflows before the norm in any "
    "runtime, torch included. Keep the layers that make and carry it in float32 too, or use bfloat16.",
    "square": "It squares values up to {peaks.squared:,.0f}, and fp16 holds squares only of those below 256. "
    + _CONCERNS,
    "uncentred-square": "Its input reaches {peaks.input:,.0f}, whose square overflows fp16 unless centred first. "
    "This concerns only fp16 kernels that take the variance as E[x^2] - E[x]^2. Keep it in float32 for those.",
    "sum": "Each square fits fp16, but their sum reaches {peaks.total:.3g}. This concerns only runtimes that also add "
    "up in fp16. Keep it in float32 for those.",
}


@dataclass
class Peaks:
    """The largest magnitudes in one norm: of its input, of the values that it squares, and of a sum of squares."""

    input: float = 0.0
    squared: float = 0.0
    total: float = 0.0


class Headroom:
    """Watches the inputs of norms and the outputs of the model over any number of passes."""

    def __init__(self, layers: Mapping[nn.Module, LayerInfo]) -> None:
        self._layers = layers
        self._peaks: dict[nn.Module, Peaks] = {}
        self._receiver: nn.Module | None = None  # In this pass, the first norm whose input was not finite.
        self.non_finite: Finding | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self._layers:
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(self._measure, with_kwargs=True))
            yield

    def _measure(self, module: nn.Module, args: object, kwargs: object) -> None:
        if not (inputs := _floats((args, kwargs))):
            return
        x, info = inputs[0].float(), self._layers[module]
        largest = _largest(x)
        if not math.isfinite(largest) and self._receiver is None:
            self._receiver = module
        if math.isnan(largest):
            return
        peaks = self._peaks.setdefault(module, Peaks())
        peaks.input = max(peaks.input, largest)
        if _squares(info) and math.isfinite(largest):
            rows = _reduced_rows(x, info)
            rows = rows - rows.mean(-1, keepdim=True) if info.centered and rows.shape[-1] > 1 else rows
            peaks.squared = max(peaks.squared, _largest(rows))
            peaks.total = max(peaks.total, _largest(rows.square().sum(-1)))

    def end_pass(self, output: object) -> None:
        """Check the output of one pass. Minus infinity is allowed there, since models mask logits with it."""
        receiver, self._receiver = self._receiver, None
        if self.non_finite or all((t < math.inf).all() for t in _floats(output)):
            return
        if receiver is None:
            name, where = None, "No norm received such values, so they arise in the last norm or after it."
        else:
            name, where = self._layers[receiver].name, "This is the first norm to receive such values."
        remedy = "Check the input, the weights and the statistics up to there, and in fp16 try float32."
        self.non_finite = finding("non-finite-output", name, f"The output holds NaN or infinity. {where} {remedy}")

    def complete(self, module: nn.Module) -> tuple[LayerInfo, list[Finding]]:
        """Return a norm's description with the measurements added, and the findings that they give."""
        info, peaks = self._layers[module], self._peaks.get(module)
        if peaks is None:
            return info, []
        limit = _LARGEST_ROOT if _squares(info) else FP16_MAX
        largest, overflow = max(peaks.input, peaks.squared), _overflow(peaks, limit)
        info = replace(
            info, largest_input=peaks.input, headroom=limit / largest if largest else None, overflow=overflow
        )
        if overflow is None:
            return info, []
        code = "fp16-sum-overflow" if overflow == "sum" else "fp16-input-overflow"
        near = _NEAR_THE_LIMIT if FP16_MAX / 2 < peaks.input <= FP16_MAX else ""
        return info, [finding(code, info.name, near + _MESSAGES[overflow].format(peaks=peaks))]


def _overflow(peaks: Peaks, limit: float) -> Overflow | None:
    if peaks.input > FP16_MAX:
        return "input"
    if peaks.squared > limit:
        return "square"
    if peaks.input > limit:
        return "uncentred-square"
    return "sum" if peaks.total > FP16_MAX else None


def _squares(info: LayerInfo) -> bool:
    """Return True if the norm takes its spread from its input in eval mode, and not from stored statistics."""
    return not (info.kind == "frozen_batch" or info.buffers or (info.behaviour and info.behaviour.running_state))


def _reduced_rows(x: Tensor, info: LayerInfo) -> Tensor:
    """Return the input with each set of values that share statistics on the last axis, or single values if unknown."""
    if not info.axes or x.ndim != len(info.input_shape or ()):
        return x.unsqueeze(-1)
    kept = x.ndim - len(info.axes)
    rows = x.movedim(info.axes, tuple(range(kept, x.ndim))).flatten(kept)
    return rows.unflatten(-1, (info.groups or 1, -1)) if info.kind == "group" and 1 in info.axes else rows


def _largest(x: Tensor) -> float:
    return float(x.abs().max())


def _floats(tree: object) -> list[Tensor]:
    dense = (t.to_padded_tensor(0) if t.is_nested else t for t in tensors(tree))
    return [t for t in dense if t.is_floating_point() and t.numel() and storage_of(t) is not None and not t.is_meta]
