"""Re-estimate running statistics on new data."""

import math
from dataclasses import replace
from numbers import Real
from typing import Any, Literal, get_args

from torch import nn

from normtools.calibration.candidates import BATCHWISE, Calibrator, Candidate, Method, NewStatistics
from normtools.calibration.commit import commit, overlapping, shifts
from normtools.calibration.decision import UNCHANGED, Decision, Judge
from normtools.calibration.sample_size import stop_when_enough
from normtools.calibration.with_labels import ByValidation
from normtools.calibration.without_labels import ByPredictions
from normtools.data.runner import Forward, Mask
from normtools.data.source import MaxSamples
from normtools.engine.communicator import Communicator
from normtools.engine.confirming import confirm_guesses
from normtools.engine.engine import Engine, engine_for
from normtools.errors import ArgumentError, some, warn
from normtools.layers.graphs import exported_graph, graph_norms
from normtools.layers.walk import Norm, Patterns, nothing_to_do, require_module, with_statistics
from normtools.reports.base import label
from normtools.reports.calibration import LARGE_ERROR, CalibrationReport, LayerMove
from normtools.running.devices import Device, resolve_device
from normtools.running.modes import watch_mode_switch
from normtools.running.undo import interruptible
from normtools.scoring.tasks import MetricOption, require_metric
from normtools.scoring.validation import Validate, validator_for

Keep = float | Literal["auto"] | None
_STILL_TRAINING = "The model's eval() leaves these in training mode, but they ran in eval mode: {}."
_OVERLAPPING = "These hold parts of the same buffers, so one's statistics overwrite another's: {}."
_REPAIRED = "Stored values that were NaN, infinite or negative were replaced, not kept: {}."
_TRAINING_GRAPH = (
    "The graph was exported in training mode. Its BatchNorm and dropout operators ran as torchao's "
    "move_exported_model_to_eval makes them, and everything else as it was exported."
)


@interruptible
def recalibrate(
    model: nn.Module,
    data: Any,
    *,
    method: Method = "auto",
    keep: Keep = None,
    validate: Validate | None = None,
    metric: MetricOption = None,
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
    """Move each BatchNorm's running statistics towards those of what it receives from `data` in eval mode.

    Only running means and variances change (and, with `ema`, batch counters). After any error, nothing has.
    The report's `outcome` says whether it helped, and `worse` is also a warning.

    Args:
        data: An iterable of tensors, `(x, y)` pairs or mappings, or a Dataset.
        method: `auto` streams the data in one pass. `exact` takes as many passes as an exact result needs.
            `pooled`, `average` and `ema` go batch by batch, as training does.
        keep: The share of the stored statistics that stays; 0 replaces them whole. With `auto`, each layer moves
            only as far as is safe on data of few classes, and a result that looks worse is dropped. That is the
            default, except that a named `method` without `validate` has a default of 0.
        validate: Labelled data, or a function from the model to a score (higher is better). It chooses `keep`, and
            the model changes only if that improves the score.
        metric: How labelled data is scored: `top1`, `knn`, `mse`, `auroc`, `map`, `dice`, `iou`, or a function of all
            the outputs and labels. By default it is the only one that suits them.
        forward: `forward(model, batch)` replaces the usual call.
        mask: `mask(batch)` gives a boolean (N, L) or (N, H, W) tensor, true for real positions. By default a
            mapping's `attention_mask`, `decoder_attention_mask` and `pixel_mask` are used; False turns that off.
        layers: Glob patterns over dotted paths.
        frozen: Include frozen BatchNorm layers. Selecting them with `layers` does so too.
        max_samples: Read at most this many samples (on each rank). `auto` stops once the sampling error of every
            layer is small, and needs data in random order.
        device: Where to compute. The model itself stays where it is.
        memory: Bytes for batches and activations. Default: half of what is free.
        distributed: Merge the statistics of all ranks. Every rank must make this call.

    Example:
        >>> report = nt.recalibrate(model, loader)
        >>> kept = {layer.name: layer.keep for layer in report.layers}
    """
    communicator = Communicator(distributed)
    with communicator.together():
        require_module(model)
        home = None if device is None else resolve_device(None, model)
        communicator.device = resolve_device(device, model)
        _check(method, keep, max_samples, communicator)
        require_metric(metric, validate)
        share = _stated_share(method, keep, validate)
        norms, skipped = with_statistics(model, layers, frozen, "recalibrate")
        overlaps = overlapping(norms)  # Only the real buffers show it.
        options: dict[str, Any] = {"forward": forward, "mask": mask, "max_samples": max_samples, "device": device}
        options |= {"memory": memory, "progress": progress, "reorder": method not in BATCHWISE}

        with engine_for(model, data, communicator=communicator, **options) as engine:
            engine.require_data()
            confirm_guesses(engine)
            switch = watch_mode_switch(model, norms)
            calibrator = Calibrator(engine, switch.usable, method)
            if max_samples == "auto":
                stop_when_enough(engine, calibrator)
            judge: Judge
            if validate is None:
                judge = ByPredictions(engine, calibrator, share)
            else:
                engine.allow_rereading()
                judge = ByValidation(engine, calibrator, validator_for(engine, validate, metric, data, home), share)
            candidate = calibrator.measure(judge.choose())
            decision = judge.decide(candidate)
            if not candidate.layers or (candidate.keep == 1 and decision.accepted):
                decision = decision._replace(accepted=False, verdict=UNCHANGED)
            candidate.skipped[:0] = [*skipped, *switch.skipped]
            candidate.caveats += _naming(_STILL_TRAINING, switch.still_training)
            candidate.caveats += _naming(_OVERLAPPING, [norm.name for norm in overlaps if norm in candidate.layers])
            repaired = [x.norm.name for x in calibrator.stored if x.invalid and x.norm in candidate.layers]
            report = _report(engine, method, candidate, decision, repaired)

    guarded = share is None and validate is None  # Then the report shows each layer's keep even if all stay.
    report = _with_layers(report, candidate, listed=decision.accepted or guarded)
    # Warnings come before the commit, so that the model stays as it was if they are errors.
    if not candidate.layers:
        warn(str(nothing_to_do("recalibrate", candidate.skipped)))
    if report.outcome == "worse":
        reason = decision.verdict.evidence.reason
        warn(f'recalibrating made the model worse. {reason} On the original, try --keep auto (keep="auto").')
    _write(model, candidate.layers if decision.accepted else {}, method)
    return report


def _write(model: nn.Module, new: dict[Norm, NewStatistics], method: Method) -> None:
    """Commit the statistics. Layers that keep nothing old also record how many values they saw, for pooling."""
    fresh = {norm: (x.size, None) for norm, x in new.items() if x.keep == 0 and method != "ema"}
    steps = {norm: x.steps for norm, x in new.items() if x.steps}
    commit(model, {norm: x.values for norm, x in new.items()}, fresh=fresh, steps=steps, counts=fresh)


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


def _stated_share(method: Method, keep: Keep, validate: object) -> float | None:
    """Return the share to keep if the user has stated one, by a number or by naming a method."""
    if keep is None:
        return 0.0 if method != "auto" and validate is None else None
    return None if keep == "auto" else float(keep)


def _naming(text: str, names: list[str]) -> list[str]:
    return [text.format(some(list(map(label, names))))] if names else []


def _report(
    engine: Engine, method: Method, candidate: Candidate, decision: Decision, repaired: list[str]
) -> CalibrationReport:
    """Return the report without its layers, whose moves show only once the sandbox has ended."""
    communicator, measurement, model = engine.communicator, candidate.measurement, engine.runner.model
    samples, batches = engine.totals()
    notes = [*decision.notes, *communicator.union([*engine.source.notes, *engine.notes]), *candidate.caveats]
    notes += _naming(_REPAIRED, repaired if decision.accepted and candidate.keep else [])
    if any(map(exported_graph, model.modules())) and any(node.training for node in graph_norms(model)):
        notes.append(_TRAINING_GRAPH)
    errors = [layer.error for layer in candidate.layers.values()]
    return CalibrationReport(
        method=method if method != "auto" else "exact" if candidate.exact else "streaming",
        exact=candidate.exact,
        changed=decision.accepted,
        keep=candidate.keep if decision.accepted else 1.0 if candidate.layers else 0.0,
        samples=samples,
        batches=batches,
        waves=measurement.steps,
        passes=measurement.passes,
        layers=(),
        skipped=tuple(candidate.skipped),
        mask=" and ".join(sorted(communicator.union(engine.source.masks))) or None,
        ranks=communicator.size,
        validation=decision.validation,
        predictions_changed=decision.changed and decision.changed[0],
        predictions_compared=decision.changed and decision.changed[1],
        notes=tuple(dict.fromkeys(notes)),
        remaining_error=max((measurement.gaps or {}).values(), default=None),
        sampling_error=max((error for error in errors if error is not None), default=None),
        too_few_samples=any((math.inf if error is None else error) > LARGE_ERROR for error in errors),
        outcome=decision.verdict.outcome,
        evidence=decision.verdict.evidence,
        suggestion=decision.suggestion or {},
    )


def _with_layers(report: CalibrationReport, candidate: Candidate, listed: bool) -> CalibrationReport:
    """Add each layer's move from what the real model holds. A layer that stays has moved by nothing."""
    layers = candidate.layers if listed else {}
    values: dict[Norm, Any] = {norm: x.values if report.changed else norm.statistics for norm, x in layers.items()}
    moves = shifts(values, {norm: x.used for norm, x in layers.items()})
    lines = (
        LayerMove(norm.name, *move.summary(), x.size, x.error, x.keep if report.changed else 1.0)
        for (norm, x), move in zip(layers.items(), moves, strict=True)
    )
    return replace(report, layers=tuple(lines), _shifts=tuple(moves))
