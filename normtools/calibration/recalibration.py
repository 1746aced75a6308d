"""Re-estimate running statistics on new data."""

import math
from dataclasses import replace
from numbers import Real
from typing import Any, Literal, get_args

from torch import nn

from normtools.calibration.candidates import Calibrator, Candidate, Method
from normtools.calibration.choosing import KEEP_GRID, Choice, with_fixed_keep, with_validation, without_labels
from normtools.calibration.commit import commit, overlapping, shifts
from normtools.calibration.enough import stop_when_enough
from normtools.data.batches import Forward, Mask
from normtools.data.source import MaxSamples
from normtools.engine.communicator import Communicator
from normtools.engine.engine import Engine, engine_for
from normtools.errors import ArgumentError, some, warn
from normtools.layers.devices import Device, resolve_device
from normtools.layers.graphs import exported_graph, graph_norms
from normtools.layers.modes import watch_mode_switch
from normtools.layers.walk import Patterns, nothing_to_do, require_module, with_statistics
from normtools.reports.base import label
from normtools.reports.calibration import LARGE_ERROR, CalibrationReport, LayerMove
from normtools.scoring.validation import Validate, validator_for

Keep = float | Literal["auto"] | None
_STILL_TRAINING = "The model's eval() leaves these in training mode, but they ran in eval mode: {}."
_OVERLAPPING = "These hold parts of the same buffers, so one's statistics overwrite another's: {}."


def recalibrate(
    model: nn.Module,
    data: Any,
    *,
    method: Method = "auto",
    keep: Keep = None,
    validate: Validate | None = None,
    forward: Forward | None = None,
    mask: Mask = None,
    layers: Patterns = None,
    frozen: bool = False,
    max_samples: MaxSamples = None,
    device: Device = None,
    memory: float | None = None,
    distributed: bool = False,
    progress: bool = False,
) -> CalibrationReport:
    """Set each BatchNorm's running statistics to those of what it receives from `data` in eval mode.

    Only running means and variances change (and, with `ema`, batch counters). After any error, nothing has.
    The report's `outcome` says whether it helped, and `worse` is also a warning.

    Args:
        data: An iterable of tensors, `(x, y)` pairs or mappings, or a Dataset.
        method: `auto` is exact if the activations fit in `memory` and otherwise pools waves. `exact` takes
            more passes instead, and for shared layers too. `pooled`, `average` and `ema` go batch by batch,
            as training does.
        keep: The share of the stored statistics that stays. Default 0, or the best one with `validate`.
            `auto`, which we recommend, picks one without labels from a model's logits or detections.
        validate: Labelled data, or a function from the model to a score (higher is better). The model
            changes only if that improves the score.
        forward: `forward(model, batch)` replaces the usual call.
        mask: `mask(batch)` gives a boolean (N, L) or (N, H, W) tensor, true for real positions. By default a
            mapping's `attention_mask`, `decoder_attention_mask` and `pixel_mask` are used; False turns that off.
        layers: Glob patterns over dotted paths.
        frozen: Include frozen BatchNorm layers. Selecting them with `layers` does so too.
        max_samples: Read at most this many samples (on each rank). `auto` stops once the sampling error of every
            layer is small, and needs data in random order.
        device: Where to compute. The model itself stays where it is.
        memory: Bytes for activations. Default: half of what is free.
        distributed: Merge the statistics of all ranks. Every rank must make this call.

    Example:
        >>> report = nt.recalibrate(model, loader, keep="auto")
        >>> report.exact
        True
    """
    communicator = Communicator(distributed)
    with communicator.together():
        require_module(model)
        home = None if device is None else resolve_device(None, model)
        communicator.device = resolve_device(device, model)
        _check(method, keep, max_samples, communicator)
        norms, skipped = with_statistics(model, layers, frozen, "recalibrate")
        options: dict[str, Any] = {"forward": forward, "mask": mask, "max_samples": max_samples, "device": device}
        with engine_for(model, data, memory=memory, progress=progress, communicator=communicator, **options) as engine:
            switch = watch_mode_switch(model, norms)
            norms, skipped = switch.usable, [*skipped, *switch.skipped]
            if max_samples == "auto":
                stop_when_enough(engine, norms)
            choice = _choose(engine, Calibrator(engine, norms, method), keep, validate, data, home)
            if switch.still_training:
                pinned = some([label(name) for name in switch.still_training])
                choice.candidate.caveats.append(_STILL_TRAINING.format(pinned))
            report = _report(engine, choice, method)
        best = choice.candidate
        if names := [label(norm.name) for norm in overlapping(list(best.values))]:  # Only the real buffers show it.
            report = replace(report, exact=False, notes=(*report.notes, _OVERLAPPING.format(some(names))))
        if not best.values:
            warn(str(nothing_to_do("recalibrate", [*skipped, *best.skipped])))
        new = best.values if best.keep < 1 else {}
        moves = shifts(new, best.used)
    report = replace(
        report,
        layers=tuple(
            LayerMove(norm.name, *move.summary(), best.sizes[norm], best.errors.get(norm))
            for norm, move in zip(new, moves, strict=True)
        ),
        skipped=(*skipped, *best.skipped),
        notes=tuple(dict.fromkeys((*engine.source.notes, *report.notes))),
        suggestion=_suggestion(choice, keep, validate),
        _shifts=tuple(moves),
    )
    _warn(report, choice)  # Before the commit, so that the model stays as it was if warnings are errors.
    fresh = best.keep == 0 and method != "ema"
    counts = {norm: (size, None) for norm, size in best.sizes.items() if fresh}
    commit(model, new, fresh=fresh, steps=best.steps, counts=counts)
    return report


def _choose(
    engine: Engine, calibrator: Calibrator, keep: Keep, validate: Validate | None, data: Any, home: Device
) -> Choice:
    if validate is None:
        if keep == "auto":
            return without_labels(engine, calibrator)
        return with_fixed_keep(engine, calibrator, float(keep or 0))
    engine.allow_rereading()
    validator = validator_for(engine, validate, data, home)
    keeps = KEEP_GRID if keep is None or keep == "auto" else (float(keep),)
    choice = with_validation(engine, calibrator, validator, keeps)
    choice.notes = validator.notes
    return choice


def _report(engine: Engine, choice: Choice, method: str) -> CalibrationReport:
    """All but what shows only once the engine has ended: the stored statistics, and the notes on the data."""
    best, communicator = choice.candidate, engine.communicator
    samples, batches = engine.totals()
    masks = sorted(communicator.union(engine.source.masks))
    repeatable = all(communicator.exchange(engine.source.repeatable))
    if method in ("auto", "exact"):
        method = "exact" if best.sweep.waves == 1 else "waves"
    on_data = communicator.union([*engine.source.notes_on_cut, *engine.source.notes_on_masks])
    caveats = _caveats(best, engine.runner.model, repeatable)
    return CalibrationReport(
        method=method,
        exact=best.exact and (repeatable or best.sweep.passes == 1),
        changed=bool(best.values) and best.keep < 1,
        keep=best.keep,
        samples=samples,
        batches=batches,
        waves=best.sweep.waves,
        passes=best.sweep.passes,
        layers=(),
        skipped=(),
        mask=" and ".join(masks) or None,
        ranks=communicator.size,
        validation=choice.validation,
        predictions_changed=choice.changed and choice.changed[0],
        predictions_compared=choice.changed and choice.changed[1],
        notes=(*on_data, *engine.notes, *choice.notes, *best.notes, *_repairs(best), *caveats, *choice.warnings),
        remaining_error=max(best.sweep.gaps.values(), default=None),
        sampling_error=max(best.errors.values(), default=None),
        too_few_samples=_too_few_samples(best),
        outcome=choice.verdict.outcome,
        evidence=choice.verdict.evidence,
    )


def _warn(report: CalibrationReport, choice: Choice) -> None:
    for warning in choice.warnings:
        warn(warning, depth=1)
    if report.outcome == "worse":
        remedy = '--keep auto (keep="auto")' if "keep" in report.suggestion else "--validate (validate=)"
        reason = choice.verdict.evidence.reason
        warn(f"recalibrating made the model worse. {reason} On the original, try {remedy}.", depth=1)


def _repairs(best: Candidate) -> list[str]:
    if not best.repaired or best.keep == 0:
        return []
    return [f"Stored values that were NaN, infinite or negative were replaced, not kept: {some(best.repaired)}."]


def _too_few_samples(best: Candidate) -> bool:
    return any(best.errors.get(norm, math.inf) > LARGE_ERROR for norm in best.values)


def _suggestion(choice: Choice, keep: object, validate: object) -> dict[str, str | int]:
    if validate is not None or choice.candidate.keep == 1 or not choice.candidate.values:
        return {}
    if not choice.predicts or (choice.candidate.repaired and choice.verdict.outcome == "better"):
        return {}  # Labels could not score such an output, and invalid statistics are not worth a blend.
    if keep != "auto" and choice.scorable:
        return {} if choice.verdict.outcome == "same" else {"keep": "auto"}
    return {"validate": "LABELLED_DATA"} if choice.verdict.outcome in ("worse", "unknown") else {}


def _check(method: str, keep: object, max_samples: object, communicator: Communicator) -> None:
    if method not in get_args(Method):
        raise ArgumentError(f"method is {method!r}; choose from {', '.join(get_args(Method))}")
    if keep not in (None, "auto") and not (isinstance(keep, Real) and 0 <= float(keep) <= 1):
        raise ArgumentError(f"keep is {keep!r}; give a share from 0 to 1, or 'auto'")
    if method == "ema" and max_samples == "auto":
        raise ArgumentError(
            "ema forgets the old statistics only slowly, so max_samples auto would stop it too soon; "
            "give a number, or choose another method"
        )
    if method == "ema" and communicator.size > 1:
        raise ArgumentError("ema depends on the order of batches, which ranks do not share; choose another method")


def _caveats(best: Candidate, model: nn.Module, repeatable: bool) -> list[str]:
    notes = []
    if best.sweep.waves > 1:
        notes.append(
            f"The activations did not fit in memory, so {best.sweep.waves} waves were pooled; method exact avoids that."
        )
    if not repeatable:
        notes.append(
            "The data differed from one pass to the next; a list avoids that, "
            "as does a loader with no generator or persistent workers of its own."
        )
    measured = {norm.module for norm in best.values} if any(map(exported_graph, model.modules())) else set()
    if any(node.training for node in graph_norms(model) if node.module in measured):
        notes.append(
            "The graph was exported in training mode. Its BatchNorm and dropout operators ran as torchao's "
            "move_exported_model_to_eval makes them, and everything else as it was exported."
        )
    return [*notes, *best.caveats]
