"""What can be wrong with a norm layer. Every finding code is defined here."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from normtools.errors import count
from normtools.formats.keys import COUNTER, STATISTICS
from normtools.formats.storage import StoredTensor
from normtools.reports.inspection import BufferState, Finding, Kind, LayerInfo, NormRecord, Severity

CODES: dict[str, Severity] = {
    "non-finite-statistics": "error",
    "negative-variance": "error",
    "zero-variance": "error",
    "non-finite-affine": "error",
    "non-finite-output": "error",
    "missing-buffers": "error",
    "mismatched-shapes": "error",
    "one-value-groups": "error",
    "non-finite-batch": "warning",
    "lagging-statistics": "warning",
    "high-momentum": "warning",
    "never-updated": "warning",
    "few-batches": "warning",
    "statistics-still-move": "warning",
    "fp16-overflow": "warning",
    "fp16-input-overflow": "warning",
    "few-values": "warning",
    "shared-statistics": "warning",
    "ambiguous-axis": "warning",
    "dropout-before-batchnorm": "warning",
    "catalog-mismatch": "warning",
    "untrained": "info",
    "tiny-variance": "info",
    "fp16-sum-overflow": "info",
    "no-running-statistics": "info",
    "not-reached": "info",
    "padding-may-count": "info",
}
FP16_MAX = 65504
# Up to here a value rounds to 0 in float16. In the wider types it is subnormal, which accelerators may flush to 0.
_LEAST = {"float16": 2**-25, "bfloat16": 2**-127, "float32": 2**-127}
_KERAS_LIKE = 0.8
_USUAL_MOMENTUM = 0.1
_MOST_INITIAL_WEIGHT = 0.05
_RECALIBRATE = "'normtools recalibrate' measures them afresh."
_UNREACHED = "Only data that reaches the layer can measure them afresh. If it is unused, reset or remove it."


def finding(code: str, layer: str | None, message: str, step: int | None = None) -> Finding:
    return Finding(code, CODES[code], layer, message, step)


class StoredNorm(NamedTuple):
    """A layer's description and its own tensors, from a file or a module.

    Attributes:
        moves: Its parameters are frozen, and yet a call would update its statistics.
        unreached: The model ran on an example, and did not use it.
    """

    info: LayerInfo
    tensors: Mapping[str, StoredTensor]
    moves: bool = False
    unreached: bool = False

    def values(self, name: str) -> Sequence[float] | None:
        return self.tensors[name].values() if name in self.tensors else None


def stored_norm(
    record: NormRecord, tensors: Mapping[str, StoredTensor], candidates: tuple[Kind, ...] = ()
) -> StoredNorm:
    info = LayerInfo(
        **vars(record),
        candidates=candidates,
        weight_shape=tensors["weight"].shape if "weight" in tensors else None,
        bias_shape=tensors["bias"].shape if "bias" in tensors else None,
        buffers=_buffer_state(tensors),
    )
    return StoredNorm(info, tensors)


def _buffer_state(tensors: Mapping[str, StoredTensor]) -> BufferState | None:
    mean, var, counter = (tensors[name].values() if name in tensors else None for name in (*STATISTICS, COUNTER))
    if not var:
        return None
    means, variances = list(filter(math.isfinite, mean or ())), list(filter(math.isfinite, var))
    broken = len(means) < len(mean or ()) or len(variances) < len(var) or min(variances) < 0
    return BufferState(
        "invalid" if broken else "initial" if not any(means) and set(variances) == {1} else "updated",
        tensors["running_var"].dtype,
        int(counter[0]) if counter and math.isfinite(counter[0]) else None,
        min(means, default=None),
        max(means, default=None),
        min(variances, default=None),
        statistics.median(variances) if variances else None,
        max(variances, default=None),
    )


def check_buffers(norms: Sequence[StoredNorm]) -> list[Finding]:
    trained = any(map(_has_trained_affine, norms))
    trained |= any(norm.info.buffers and norm.info.buffers.state == "updated" for norm in norms)
    counted = any(norm.info.buffers and norm.info.buffers.batches_tracked for norm in norms)
    findings = []
    for norm in norms:
        weight, bias = norm.values("weight") or (), norm.values("bias") or ()
        problems = [
            *_shapes(norm),
            *_broken(norm),
            *_unfinished(norm, trained, counted),
            *_extremes(norm),
            *_settings(norm),
        ]
        if not all(map(math.isfinite, (*weight, *bias))):
            problems.append(
                ("non-finite-affine", "Its weight or bias holds NaN or infinity. Go back to an earlier checkpoint.")
            )
        findings += [finding(code, norm.info.name, message) for code, message in problems]
    return findings


def _has_trained_affine(norm: StoredNorm) -> bool:
    """Return True if the weight or bias varies. Initialisers make each constant, and training does not keep it so."""
    return any(len(set(norm.values(name) or ())) > 1 for name in ("weight", "bias"))


def _shapes(norm: StoredNorm) -> Iterator[tuple[str, str]]:
    absent = [name for name in STATISTICS if name not in norm.tensors]
    is_module = norm.info.mode is not None  # There, both statistics may be None on purpose, and the counter stays.
    expected = norm.info.kind == "frozen_batch" or (COUNTER in norm.tensors and not is_module) or len(absent) == 1
    if (
        absent
        and expected
        and norm.info.kind != "other"
        and (absent != ["running_mean"] or norm.info.kind != "unknown")
    ):
        names = [(norm.info.statistics or STATISTICS)[STATISTICS.index(name)] for name in absent]
        yield _missing_in_module(names) if is_module else missing_buffers(names)
    sizes = {name: math.prod(t.shape) for name, t in norm.tensors.items() if name in (*STATISTICS, "weight", "bias")}
    if not absent and len(set(sizes.values()) - {1}) > 1:
        found = ", ".join(f"{name} {size}" for name, size in sizes.items())
        yield "mismatched-shapes", f"Its tensors differ in size ({found}). Prune all of them alike."


def _missing_in_module(names: Sequence[str]) -> tuple[str, str]:
    return "missing-buffers", (
        f"It has no {' or '.join(names)}. Give it both statistics or, if it keeps them under other names, "
        "give those to nt.register as statistics=."
    )


def missing_buffers(names: Sequence[str]) -> tuple[str, str]:
    return "missing-buffers", (
        f"The checkpoint lacks its {' and '.join(names)}. If the layer was swapped, give the file that normtools "
        "saved then as --edits. If only parameters were saved, save state_dict(), or load it with strict=False "
        "and recalibrate."
    )


def _broken(norm: StoredNorm) -> Iterator[tuple[str, str]]:
    if norm.info.buffers is None or (norm.info.buffers.state != "invalid" and norm.info.eps != 0):
        return
    mean, var = norm.values("running_mean") or (), norm.values("running_var") or ()
    remedy = _UNREACHED if norm.unreached else _RECALIBRATE
    if broken := sum(not math.isfinite(v) for v in (*mean, *var)):
        yield (
            "non-finite-statistics",
            f"Its statistics hold NaN or infinity ({count(broken, 'value')}). {remedy}",
        )
    if negative := sum(v < 0 for v in var):
        yield ("negative-variance", f"Its statistics hold {count(negative, 'negative variance')}. {remedy}")
    if norm.info.eps == 0 and (zeros := _underflowing(norm, var)):
        yield (
            "zero-variance",
            f"Its eps is 0, and it has {count(zeros, 'variance')} that is 0 or too small for its dtype, "
            "so it divides by zero. Set a small eps, such as 1e-5.",
        )


def _unfinished(norm: StoredNorm, trained: bool, others_counted: bool) -> Iterator[tuple[str, str]]:
    """Yield findings for statistics that saw too few batches. After n at momentum m, (1 − m)ⁿ is still initial."""
    info = norm.info
    if info.buffers is None or norm.unreached:
        return
    state, batches = info.buffers.state, info.buffers.batches_tracked or 0
    untouched = info.buffers.batches_tracked == 0 and not _has_trained_affine(norm)
    if state == "initial" and untouched and others_counted and not info.calls:
        yield (
            "never-updated",
            "It is as initialised, and counted no batch while other layers did, so the model may never call it. "
            "Inspecting with an example (--deep) shows whether it does.",
        )
    elif state == "initial" and trained:
        yield (
            "never-updated",
            f"Its statistics were never updated: they are 0 and 1 beside trained weights. {_RECALIBRATE}",
        )
    elif state == "initial":
        yield (
            "untrained",
            "Its statistics and affine values are as initialised. Load weights or train before evaluating.",
        )
    if state != "updated" or info.recalibrated or info.kind != "batch" or batches <= 0:
        return
    # Without a class, the file does not say what the momentum was.
    momentum = (info.momentum or 0) if info.class_name else _USUAL_MOMENTUM
    if 0 < momentum < 1 and (share := (1 - momentum) ** batches) > _MOST_INITIAL_WEIGHT:
        at = f"at momentum {momentum:g}" if info.class_name else f"if the momentum was the usual {momentum:g}"
        yield (
            "few-batches",
            f"After {count(batches, 'batch')} {at}, the initial value still weighs {share:.3f} in its "
            f"statistics, unless they have been recalibrated since. "
            "'normtools recalibrate --keep 0' replaces them.",
        )


def _extremes(norm: StoredNorm) -> Iterator[tuple[str, str]]:
    eps, buffers = norm.info.eps, norm.info.buffers
    if buffers is None:
        return
    if buffers.var_max is not None and buffers.var_max > FP16_MAX:
        yield (
            "fp16-overflow",
            f"A variance of {buffers.var_max:.3g} overflows in fp16. "
            "Keep the layer in float32, use bfloat16, or fold it.",
        )
    if not eps or (buffers.var_min or 0) >= eps:
        return
    if tiny := sum(0 <= v < eps for v in norm.values("running_var") or ()):
        yield (
            "tiny-variance",
            f"It has {count(tiny, 'variance')} below eps: dead channels, usual after training. No action is needed.",
        )


def _underflowing(norm: StoredNorm, var: Sequence[float]) -> int:
    least = max(_LEAST.get(norm.tensors[name].dtype, 0) for name in ("running_var", "weight") if name in norm.tensors)
    return sum(0 <= v <= least for v in var)


def _settings(norm: StoredNorm) -> Iterator[tuple[str, str]]:
    info = norm.info
    # A hand-written layer may follow Keras on purpose. Only torch's own kind has a counter.
    if info.kind == "batch" and COUNTER in norm.tensors and info.momentum and _KERAS_LIKE <= info.momentum < 1:
        yield (
            "high-momentum",
            f"Its momentum is {info.momentum:g}, so its statistics are little more than the last batch's. Keras and "
            f"TensorFlow mean the opposite by it; in torch, set {1 - info.momentum:.3g}, and recalibrate.",
        )
    if norm.moves:
        yield (
            "statistics-still-move",
            "It is frozen but in train mode, so its statistics still move, unless the model's forward switches it "
            "to eval (inspecting with an example checks that). nt.freeze(model) stops them.",
        )
    by_batch = info.behaviour is None or info.behaviour.mixes_samples_in_eval is not False
    if info.kind == "batch" and info.class_name and by_batch and not any((info.buffers, info.channels is None)):
        yield (
            "no-running-statistics",
            "It holds no running statistics, so eval outputs depend on the batch. Swap it if that is unwanted.",
        )
