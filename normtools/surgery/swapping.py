"""Swap BatchNorm for a norm that does not depend on the batch."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from torch import nn

from normtools.data.batches import Forward, Mask, example_call
from normtools.data.samples import require_positive
from normtools.data.traits import declared_example
from normtools.engine.plan import engine_for
from normtools.errors import ArgumentError, ModelError, count, warn
from normtools.formats.manifest import Target
from normtools.layers.devices import Device, resolve_device
from normtools.layers.state import Transaction, transaction
from normtools.layers.walk import Norm, Patterns
from normtools.reports.base import Skipped
from normtools.reports.surgery import LayerEdit, SurgeryReport
from normtools.surgery.editing import edited
from normtools.surgery.eligibility import replaceable
from normtools.surgery.feeders import Wiring, absorb, wiring
from normtools.surgery.fitting import Fitted, fit
from normtools.surgery.holdout import Holdout
from normtools.surgery.inplace import overwriting_activations, switch_off
from normtools.surgery.planning import Step, plan
from normtools.surgery.replace import apply_edit, blank

_UNFITTED = (
    "without data, a swap only copies each weight and bias, and a pretrained model loses nearly all its accuracy; "
    "give about a hundred unlabelled samples with --data (data= in Python), or retrain"
)
_UNSEEN = {"group": "groups were chosen cautiously", "instance": "an instance norm that meets a 1×1 map will fail"}


def swap(
    model: nn.Module,
    to: Target = "group",
    *,
    groups: int = 32,
    data: Any = None,
    rebalance: bool = False,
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

    Args:
        groups: An upper bound. Each layer gets the largest divisor of its channels that leaves enough values.
        data: Unlabelled samples, as for `recalibrate`. Weights and biases are then fitted so that the model
            keeps most of what it learned. About a fifth is held out to judge the result.
        rebalance: First standardise each channel inside the layer that feeds the norm. Needs `data`.
        example: Without data, one batch that shows each layer's input size.
        dry_run: Only report the plan.
        keep_inplace: Leave in-place activations alone, even where only they would keep Opacus from working.

    The other options are those of `recalibrate`.

    Example:
        >>> report = nt.swap(model, "group", groups=4, data=loader, rebalance=True)
    """
    if to not in get_args(Target):
        raise ArgumentError(f"to is {to!r}; choose from {', '.join(get_args(Target))}")
    require_positive("groups", groups or 0)
    if rebalance and data is None:
        raise ArgumentError("rebalance needs data to measure the channels; give --data (data= in Python)")
    norms, skipped = replaceable(model, layers, "swap", lambda _: None)
    report = SurgeryReport("swap", (), (), dry_run=dry_run)
    results: Sequence[Fitted | None] = ()
    if data is None:
        seen = _look_without_data(model, norms, example, forward)
        steps = _steps(norms, to, groups, seen, skipped)
        notes = [f"Note that {_UNFITTED}."]
        if not seen.wires and to in _UNSEEN:
            notes.append(f"Input sizes were not seen, so {_UNSEEN[to]}; data or an example shows them.")
        if steps and not dry_run:
            warn(_UNFITTED)
    else:
        options: dict[str, Any] = {"forward": forward, "mask": mask, "max_samples": max_samples, "device": device}
        with engine_for(model, data, memory=memory, progress=progress, **options) as engine:
            engine.allow_rereading()
            holdout = Holdout(engine)
            seen = _look(model, norms, lambda: engine.runner(holdout.first))
            steps = _steps(norms, to, groups, seen, skipped)
            if steps and not dry_run:
                results, agreement = fit(engine, holdout, steps, rebalance)
                report = replace(report, fitted=True, samples=holdout.samples, agreement=agreement)
        notes = [*engine.source.notes, *engine.notes]

    done = []
    with transaction(model) as changes:
        for step, result in zip(steps, results or [None] * len(steps), strict=True):
            new = blank(step.norm, step.edit) if dry_run else apply_edit(changes, model, step.norm, step.edit)
            if result is not None:
                _write(changes, step, new, result)
            done.append(_line(step, new, result, report.fitted, seen.wires[step.norm].reason if rebalance else ""))
        if steps and seen.overwriting and not keep_inplace:
            notes.append(
                f"inplace is switched off in {count(len(seen.overwriting), 'activation')}, as Opacus needs; "
                "outputs stay the same."
            )
            for module in () if dry_run else seen.overwriting:
                switch_off(module)
    shifts = tuple(result.shift for result in results if result and result.shift)
    return replace(report, layers=tuple(done), skipped=tuple(skipped), notes=tuple(notes), _shifts=shifts)


class _Seen(NamedTuple):
    """What running the model showed."""

    wires: dict[Norm, Wiring]
    overwriting: list[nn.Module]


def _look(model: nn.Module, norms: Sequence[Norm], run: Callable[[], object]) -> _Seen:
    return _Seen(wiring(model, norms, run), overwriting_activations(model, run))


def _look_without_data(model: nn.Module, norms: Sequence[Norm], example: Any, forward: Forward | None) -> _Seen:
    device = resolve_device(None, model)
    if example is not None:
        return _look(model, norms, example_call(model, example, device, forward))
    with suppress(Exception):  # This input is our guess, and the swap works without it.
        if (declared := declared_example(model)) is not None:
            return _look(model, norms, example_call(model, declared, device, None))
    return _Seen({}, [])


def _steps(norms: Sequence[Norm], to: Target, groups: int, seen: _Seen, skipped: list[Skipped]) -> list[Step]:
    planned = [plan(norm, to, groups, seen.wires.get(norm)) for norm in norms]
    skipped += [item for item in planned if isinstance(item, Skipped)]
    return [item for item in planned if isinstance(item, Step)]


def _write(changes: Transaction, step: Step, new: Any, result: Fitted) -> None:
    written = []
    for tensor, value in ((new.weight, result.weight), (new.bias, result.bias)):
        if value is not None:
            changes.write(tensor, value)
            written.append(tensor)
    if result.balance and step.feeder is not None:
        absorb(changes, step.feeder, *result.balance)
        written += step.feeder.parameters(recurse=False)
    if not all(tensor.isfinite().all() for tensor in written):
        raise ModelError(
            f"the fitted values of {step.norm.name} overflow {written[0].dtype}; convert the model to float32 first"
        )


def _line(step: Step, new: nn.Module, result: Fitted | None, fitted: bool, not_rebalanced: str) -> LayerEdit:
    notes = [step.note] if step.note else []
    if fitted and result is None:
        notes.append("not reached by the data, so its weight and bias were only copied")
    elif not_rebalanced:
        notes.append(f"not rebalanced, because {not_rebalanced}")
    if result is not None and (result.weight is None or result.bias is None):
        notes.append("only partly fitted, because it has no weight or no bias")
    return replace(edited(step.norm, new), error=result.error if result else None, note="; ".join(notes) or None)
