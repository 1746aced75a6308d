"""Swap one kind of norm for another."""

from dataclasses import replace
from typing import Any, Literal, get_args

import torch
from torch import nn

from normtools.data.runner import Forward, Mask
from normtools.data.samples import require_positive
from normtools.engine.confirming import confirm_guesses
from normtools.engine.engine import engine_for
from normtools.errors import ArgumentError, ModelError, some, warn
from normtools.formats.classes import PER_POSITION_KINDS, PER_SAMPLE_KINDS
from normtools.formats.manifest import Edit, Target
from normtools.layers.catalog import running_statistics
from normtools.layers.walk import Patterns, nothing_to_do
from normtools.reports.inspection import Kind
from normtools.reports.surgery import SurgeryReport
from normtools.running.devices import Device, resolve_device
from normtools.running.undo import interruptible
from normtools.scoring.tasks import MetricOption, require_metric
from normtools.scoring.validation import Validate, validator_for
from normtools.surgery.deriving import has_seen_data
from normtools.surgery.eligibility import replaceable
from normtools.surgery.replace import can_edit
from normtools.surgery.swap_job import SwapJob

_USUAL_GROUPS, _USUAL_STEPS = 32, 200
_SOURCES: tuple[Kind, ...] = ("batch", "layer", "rms", "group", "instance")
_UNTRACKED = (
    "these layers keep no statistics to derive new values from, so their weights and biases were only copied: {}; "
    "if the model is trained, give about a hundred unlabelled samples with --data (data= in Python)"
)


@interruptible
def swap(
    model: nn.Module,
    to: Target = "group",
    *,
    source: Kind | None = None,
    groups: int | Literal["auto"] | None = None,
    data: Any = None,
    distill: int | None = None,
    validate: Validate | None = None,
    metric: MetricOption = None,
    rebalance: bool | None = None,
    layers: Patterns = None,
    example: Any = None,
    dry_run: bool = False,
    keep_inplace: bool = False,
    forward: Forward | None = None,
    mask: Mask = None,
    max_samples: int | None = None,
    device: Device = None,
    memory: float | None = None,
    progress: bool = False,
) -> SurgeryReport:
    """Replace BatchNorm layers, frozen ones too, by `group`, `layer`, `instance` or `rms` norms, in place.

    `batch` goes the other way: it gives fixed statistics to instance, group and untracked BatchNorm layers.
    The report's `outcome` says what the swap cost, and `worse` is also a warning.

    Args:
        source: The kind of norm to replace instead. `layer` can become `rms`, which is exact in a pre-norm network and
            otherwise needs data. `layer` and `rms` can become `batch`.
        groups: An upper bound. Each layer gets the largest divisor of its channels that leaves enough values.
            By default, and with `auto`, it is chosen by trials on `data`. Without data it is 1, which keeps most,
            or 32 for an untrained model.
        data: Unlabelled samples, as for `recalibrate`. Weights and biases are fitted on them, and about a fifth is
            held out to judge the result. Without data, they are derived from the stored statistics.
        distill: After the fit, the original teaches the swapped model for so many steps on `data`. That changes the
            weights of convolutions and linear layers too. The state that is best on the held-out samples is kept.
        validate: Labelled data, or a function from the model to a score. It judges the swap, and never undoes it.
        rebalance: First standardise each channel inside the layer that feeds the norm, which may give that layer a
            bias. It is the default for `group`, `layer` and `rms`. From `layer`, it centres what writes to the norm.
        example: Without data, one batch that shows each layer's input size and what feeds it.
        dry_run: Only report the plan.
        keep_inplace: Leave in-place activations alone, even where only they would keep Opacus from working.

    The other options are those of `recalibrate`.

    Example:
        >>> report = nt.swap(model, data=loader)
    """
    _check(to, source, groups, rebalance, data)
    _check_distilling(model, distill, data)
    require_positive("max_samples", max_samples)
    require_metric(metric, validate)
    norms, skipped = replaceable(model, layers, "swap", lambda _: None, _without_statistics(source, to))
    if groups in (None, "auto") and (data is None or to != "group"):
        groups = 1 if any(map(has_seen_data, norms)) else _USUAL_GROUPS
    rebalance = to not in ("instance", "batch") if rebalance is None else rebalance
    job = SwapJob(model, norms, to, groups or "auto", rebalance, distill, dry_run)
    if data is None:
        job.plan_without_data(example, forward)
    if data is not None or (validate is not None and not dry_run):
        home = None if device is None else resolve_device(None, model)
        options: dict[str, Any] = {"forward": forward, "mask": mask, "max_samples": max_samples, "device": device}
        with engine_for(model, () if data is None else data, memory=memory, progress=progress, **options) as engine:
            engine.allow_rereading()
            confirm_guesses(engine)
            validator = None if validate is None else validator_for(engine, validate, metric, data, home)
            job.work_out(engine, validator, with_data=data is not None)
            job.notes += [*engine.source.notes, *engine.notes, *(validator.notes() if validator else ())]
    skipped += job.proposal.skipped
    if source in PER_POSITION_KINDS and not (job.proposal.steps or dry_run):
        raise nothing_to_do("swap", skipped)
    # Before the edit, so that the model stays as it was if warnings are errors.
    if job.verdict and job.verdict.outcome == "worse":
        warn(f"the swap made the model worse. {job.verdict.evidence.reason} {_advice(job)[1]}")
    untracked = [step.norm.name for step in job.proposal.steps if running_statistics(step.norm.module) is None]
    if untracked and data is None and not dry_run and source != "layer":
        warn(_UNTRACKED.format(some(untracked)))
    report = job.commit(keep_inplace, None if data is None or device is None else resolve_device(device))
    if job.verdict:
        outcome, evidence = job.verdict
        report = replace(report, outcome=outcome, evidence=evidence, suggestion=_advice(job)[0])
    return replace(report, skipped=tuple(skipped))


def _check(to: Target, source: Kind | None, groups: Any, rebalance: bool | None, data: object) -> None:
    if to not in get_args(Target):
        raise ArgumentError(f"to is {to!r}; choose from {', '.join(get_args(Target))}")
    if source is not None and source not in _SOURCES:
        raise ArgumentError(f"source is {source!r}; choose from {', '.join(_SOURCES)}")
    if source is not None and not can_edit(source, Edit("swap", to=to)):
        targets = [target for target in get_args(Target) if can_edit(source, Edit("swap", to=target))]
        raise ArgumentError(f"{source} norms cannot become {to} norms; swap them to {' or '.join(targets)}")
    if groups != "auto":
        require_positive("groups", groups)
    elif to != "group":
        raise ArgumentError(f"groups auto chooses among group norms, but to is {to!r}; leave one of them out")
    if rebalance and to == "batch":
        raise ArgumentError("BatchNorm standardises each channel by itself; leave rebalance out")
    if data is None and to == "batch":
        raise ArgumentError("a swap to batch needs data to measure the channels; give --data (data= in Python)")


def _check_distilling(model: nn.Module, steps: int | None, data: object) -> None:
    require_positive("distill", steps)
    if steps and data is None:
        raise ArgumentError("distilling needs unlabelled samples to learn from; give --data (data= in Python)")
    parameters = model.parameters() if steps and isinstance(model, nn.Module) else ()
    if any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in parameters):
        raise ModelError("the steps of a distillation get lost in half precision; call model.float() first")


def _without_statistics(source: Kind | None, to: Target) -> tuple[Kind, ...]:
    """Return the kinds of norm to replace, or none for the usual BatchNorm layers."""
    if source is None:
        return PER_SAMPLE_KINDS if to == "batch" else ()
    return () if source == "batch" and to != "batch" else (source,)


def _advice(job: SwapJob) -> tuple[dict[str, str | int], str]:
    """Return the options to try next, and the same in words."""
    if job.verdict is None or job.verdict.outcome in ("better", "same"):
        return {}, ""
    if not job.report.fitted:
        return {"data": "DATA"}, "Give data to fit it on."
    options: dict[str, str | int] = {}
    if job.verdict.outcome == "worse":
        best = max(job.report.trials, key=lambda trial: (trial.gain, -trial.groups), default=None)
        if best and not best.chosen:
            options = {"groups": best.groups}
        elif not best and job.to == "group" and job.groups != 1:
            options = {"groups": "auto"}
        elif job.distill and job.to not in ("group", "batch") and not job.proposal.centring.inexact:
            options = {"to": "group", "groups": "auto"}
        options |= {} if job.distill else {"distill": _USUAL_STEPS}
    if options:
        return options, f"On the original, try {' '.join(f'--{name} {value}' for name, value in options.items())}."
    return {"validate": "LABELLED_DATA"} if job.needs_labels else {}, "Fine-tune it, or keep the original."
