"""Swap BatchNorm for a norm that does not depend on the batch."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import nn

from normtools.data.model_info import declared_example, image_channels
from normtools.data.runner import Forward, Mask, example_call
from normtools.data.samples import require_positive
from normtools.engine.confirming import confirm_guesses
from normtools.engine.engine import Engine, engine_for
from normtools.errors import ArgumentError, count, some, warn
from normtools.formats.manifest import Target
from normtools.layers.catalog import running_statistics
from normtools.layers.config_edits import note_edits
from normtools.layers.walk import Norm, Patterns
from normtools.reports.outcome import Verdict
from normtools.reports.surgery import LayerEdit, SurgeryReport
from normtools.running.devices import Device, resolve_device
from normtools.running.transaction import rehearsal, transaction
from normtools.running.undo import interruptible
from normtools.scoring.outcome import AGREEMENT, unknown
from normtools.scoring.tasks import MetricOption, require_metric
from normtools.scoring.unlabelled import SEARCH_SAMPLES, Predictor
from normtools.scoring.validation import Validate, validator_for
from normtools.scoring.validator import Validator
from normtools.surgery.checking import EditCheck, require_running
from normtools.surgery.deriving import derive, has_seen_data
from normtools.surgery.eligibility import replaceable
from normtools.surgery.fitting import fit, measure_original
from normtools.surgery.freezing import edited
from normtools.surgery.holdout import Holdout, LayerError, compare_layers
from normtools.surgery.inplace import overwriting_activations, switch_off
from normtools.surgery.judging import Judge, choose_groups
from normtools.surgery.planning import Step
from normtools.surgery.proposal import Proposal, propose
from normtools.surgery.replace import build_replacement
from normtools.surgery.sharing import unshare
from normtools.surgery.stand_in import Fitted
from normtools.surgery.wiring import Wiring, wiring

_USUAL_GROUPS, _TRIED_SIDE = 32, 224
_DERIVED = "The new values were derived from the stored statistics. Data (--data) lets them be fitted and judged."
_UNWIRED = "No layer was rebalanced, which costs accuracy; give the input's shape (--input-shape, or example=)."
_UNTRACKED = (
    "these layers keep no statistics to derive new values from, so their weights and biases were only copied: {}; "
    "if the model is trained, give about a hundred unlabelled samples with --data (data= in Python)"
)
_UNSEEN = {"group": "groups were chosen cautiously", "instance": "an instance norm that meets a 1×1 map will fail"}
_OPACUS = 'The model overwrites the outputs of layers in place, so Opacus needs grad_sample_mode="ew"'
_BEYOND_OPACUS = ", which cannot train {} norms there; swap to group for it"


@interruptible
def swap(
    model: nn.Module,
    to: Target = "group",
    *,
    groups: int | Literal["auto"] | None = None,
    data: Any = None,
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
        groups: An upper bound. Each layer gets the largest divisor of its channels that leaves enough values.
            By default, and with `auto`, it is chosen by trials on `data`. Without data it is 1, which keeps most,
            or 32 for an untrained model.
        data: Unlabelled samples, as for `recalibrate`. Weights and biases are fitted on them, and about a fifth is
            held out to judge the result. Without data, they are derived from the stored statistics.
        validate: Labelled data, or a function from the model to a score. It judges the swap, and never undoes it.
        rebalance: First standardise each channel inside the layer that feeds the norm, which may give that layer a
            bias. It is the default for `group`, `layer` and `rms`.
        example: Without data, one batch that shows each layer's input size and what feeds it.
        dry_run: Only report the plan.
        keep_inplace: Leave in-place activations alone, even where only they would keep Opacus from working.

    The other options are those of `recalibrate`.

    Example:
        >>> report = nt.swap(model, data=loader)
    """
    _check(to, groups, rebalance, data)
    require_positive("max_samples", max_samples)
    require_metric(metric, validate)
    norms, skipped = replaceable(model, layers, "swap", lambda _: None, to_batch=to == "batch")
    if groups in (None, "auto") and (data is None or to != "group"):
        groups = 1 if any(map(has_seen_data, norms)) else _USUAL_GROUPS
    rebalance = to not in ("instance", "batch") if rebalance is None else rebalance
    job = _Swap(model, norms, to, groups or "auto", rebalance, dry_run)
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
    # Before the edit, so that the model stays as it was if warnings are errors.
    if job.verdict and job.verdict.outcome == "worse":
        warn(f"the swap made the model worse. {job.verdict.evidence.reason} {_advice(job)[1]}")
    untracked = [step.norm.name for step in job.proposal.steps if running_statistics(step.norm.module) is None]
    if untracked and data is None and not dry_run:
        warn(_UNTRACKED.format(some(untracked)))
    report = job.commit(keep_inplace, None if data is None or device is None else resolve_device(device))
    if job.verdict:
        outcome, evidence = job.verdict
        report = replace(report, outcome=outcome, evidence=evidence, suggestion=_advice(job)[0])
    return replace(report, skipped=(*skipped, *job.proposal.skipped))


def _check(to: str, groups: Any, rebalance: bool | None, data: object) -> None:
    if to not in get_args(Target):
        raise ArgumentError(f"to is {to!r}; choose from {', '.join(get_args(Target))}")
    if groups != "auto":
        require_positive("groups", groups)
    elif to != "group":
        raise ArgumentError(f"groups auto chooses among group norms, but to is {to!r}; leave one of them out")
    if rebalance and to == "batch":
        raise ArgumentError("BatchNorm standardises each channel by itself; leave rebalance out")
    if data is None and to == "batch":
        raise ArgumentError("a swap to batch needs data to measure the channels; give --data (data= in Python)")


@dataclass
class _Swap:
    """The state of one call of `swap`, which looks at the model, works out the new values, and commits them."""

    model: nn.Module
    norms: Sequence[Norm]
    to: Target
    groups: int | Literal["auto"]
    rebalance: bool
    dry_run: bool
    proposal: Proposal = field(default_factory=lambda: Proposal([], [], False))
    report: SurgeryReport = field(default_factory=lambda: SurgeryReport("swap", (), ()))
    verdict: Verdict | None = None
    needs_labels: bool = False
    notes: list[str] = field(default_factory=list)
    _run: Callable[[], object] | None = None
    _wires: dict[Norm, Wiring] = field(default_factory=dict)
    _overwriting: list[nn.Module] | None = field(default_factory=list)
    _unreached: set[Norm] = field(default_factory=set)
    _errors: dict[Norm, LayerError] = field(default_factory=dict)

    def plan_without_data(self, example: Any, forward: Forward | None) -> None:
        """Plan the swap, and derive the new values from the stored statistics."""
        device = resolve_device(None, self.model)
        if example is not None:
            self._look(example_call(self.model, example, device, forward))
        else:
            with suppress(Exception):  # This input is ours, and the swap works without it.
                self._look_unaided(device)
        self._plan()
        self.proposal.fitted = self._derived(self.proposal.steps)
        if self.proposal.fitted:
            self.notes += [_DERIVED, _UNWIRED] if self.rebalance and not self._wires else [_DERIVED]
        if not any(wire.shapes for wire in self._wires.values()) and self.to in _UNSEEN and self.groups != 1:
            self.notes.append(f"Input sizes were not seen, so {_UNSEEN[self.to]}; data or an example shows them.")
        if self.proposal.steps and not self.dry_run:
            self.verdict = unknown("Without data, nothing shows what the model has kept.")

    def work_out(self, engine: Engine, validator: Validator | None, with_data: bool) -> None:
        """Judge the result, after planning and fitting it if there is data. The real model stays as it is."""
        predictor = Predictor(engine, SEARCH_SAMPLES)
        if not with_data:
            self._judge(Judge(engine, predictor, validator))
            return
        engine.require_data()
        if example := engine.example:
            self._look(partial(engine.runner, example))
        self._plan()
        if not self.proposal.steps or (self.dry_run and self.groups != "auto"):
            return
        holdout = Holdout(engine)
        targets = measure_original(engine, holdout, self.proposal.steps)
        judge = Judge(engine, predictor, validator)
        if self.groups == "auto":
            self._try_out()
            trials = choose_groups(engine, judge, predictor.batches, self._propose, targets)
            self.proposal = next(self._propose(trial.groups) for trial in trials if trial.chosen)
            self.report = replace(self.report, trials=trials)
        if self.dry_run:
            return
        steps = self.proposal.steps
        self._unreached = {step.norm for step in steps if step.norm not in targets}
        self.proposal.fitted = self._derived([step for step in steps if step.norm in self._unreached])
        self.proposal.fitted |= fit(engine, holdout, steps, self.rebalance, targets)
        if not holdout.held:
            self.notes.append("There was too little data to hold any out, so the errors flatter the fit.")
        batches = holdout.held or predictor.batches[:1]
        self._errors, agreement = compare_layers(engine, batches, steps, self.proposal.fitted, targets)
        agreed = agreement if holdout.held else None
        self.report = replace(self.report, fitted=True, samples=holdout.samples, agreement=agreed)
        self._judge(judge)

    def commit(self, keep_inplace: bool, device: torch.device | None) -> SurgeryReport:
        """Edit the real model. `device` is where the example runs, if not where the model is."""
        steps, switched = self.proposal.steps, [] if keep_inplace or self.to == "batch" else self._overwriting or []
        if self.dry_run or not steps:
            made = [build_replacement(step.norm, step.edit) for step in steps]
        else:
            made = self._edit(switched, device)
        if steps and switched:
            self.notes.append(
                f"inplace is switched off in {count(len(switched), 'activation')}, as Opacus needs; "
                "outputs stay the same."
            )
        elif steps and self._overwriting != [] and self.to != "batch":
            self.notes.append(f"{_OPACUS}{'' if self.to == 'group' else _BEYOND_OPACUS.format(self.to)}.")
        return replace(
            self.report,
            layers=tuple(map(self._report_row, steps, made)),
            dry_run=self.dry_run,
            notes=tuple(dict.fromkeys(self.notes)),
            _shifts=tuple(error.shift for error in self._errors.values()),
        )

    def _look(self, run: Callable[[], object]) -> None:
        """Trace the model, to learn each norm's wiring and which activations write in place."""
        self._wires, self._overwriting = wiring(self.model, self.norms, run), overwriting_activations(self.model, run)
        self._run = run

    def _look_unaided(self, device: torch.device) -> None:
        """Run the input that the model declares, or else a picture, which shows the wiring but not the real sizes."""
        if (declared := declared_example(self.model)) is not None:
            self._look(example_call(self.model, declared, device, None))
        elif channels := image_channels(self.model):
            picture = declared_example(self.model, (channels, _TRIED_SIDE, _TRIED_SIDE))
            self._look(example_call(self.model, picture, device, None))
            self._wires = {norm: wire._replace(shapes=[]) for norm, wire in self._wires.items()}

    def _derived(self, steps: list[Step]) -> dict[Norm, Fitted]:
        return {step.norm: derive(step, self.rebalance) for step in steps if has_seen_data(step.norm)}

    def _propose(self, groups: int) -> Proposal:
        return propose(self.norms, self._wires, self.to, groups, self.rebalance)

    def _plan(self) -> None:
        self.proposal = self._propose(1 if self.groups == "auto" else self.groups)

    def _try_out(self) -> None:
        """Run the edited model once, so that a failure gets the check's message and not a scoring pass's."""
        if self._run:
            with rehearsal(self.model) as changes:
                self.proposal.carry_out(changes)
                require_running(self._run, "the swap")

    def _judge(self, judge: Judge) -> None:
        self._try_out()
        with rehearsal(self.model) as changes:
            self.proposal.carry_out(changes)
            self.verdict = outcome, evidence = judge.verdict()
        self.needs_labels = judge.needs_labels
        untracked = self.to == "batch" and any(norm.entry.kind == "batch" for norm in self.norms)
        if untracked and outcome == "worse" and evidence.metric == AGREEMENT:
            reason = f"{evidence.reason} But the original's depend on the batch, so they may be the wrong ones."
            self.verdict = Verdict("unknown", replace(evidence, reason=reason))

    def _edit(self, switched: list[nn.Module], device: torch.device | None) -> list[nn.Module]:
        old = [step.norm.module for step in self.proposal.steps]
        check = self._run and EditCheck(self.model, self._run, device, self.proposal.stand_in, old)
        with transaction(self.model) as changes:
            shared = unshare(changes, self.model, self.proposal.units())
            made = self.proposal.carry_out(changes, shared)
            for module in switched:
                switch_off(module)
            if check:
                check.verify("the swap", [step.norm for step in self.proposal.steps], made)
            note_edits(self.model)
        self.notes += [*shared.notes, *(check.notes if check else ())]
        return made

    def _report_row(self, step: Step, new: nn.Module) -> LayerEdit:
        notes, values = [step.note] if step.note else [], self.proposal.fitted.get(step.norm)
        if step.norm in self._unreached:
            how = "only copied" if values is None else "derived from its statistics"
            notes.append(f"not reached by the data, so its weight and bias were {how}")
        elif values is not None and self.rebalance and step.producer is None and self._wires:
            notes.append(f"not rebalanced, because {self._wires[step.norm].reason or 'several layers feed it'}")
        if values is not None and (values.weight is None or values.bias is None) and self.to != "batch":
            notes.append("only partly matched, because it has no weight or no bias")
        error = self._errors.get(step.norm)
        return replace(edited(step.norm, new), error=error and error.distance, note="; ".join(notes) or None)


def _advice(job: _Swap) -> tuple[dict[str, str | int], str]:
    """Return the options to try next, and the same in words."""
    if job.verdict is None or job.verdict.outcome in ("better", "same"):
        return {}, ""
    if not job.report.fitted:
        return {"data": "DATA"}, "Give data to fit it on."
    if job.verdict.outcome == "worse" and job.to != "batch":
        best = max(job.report.trials, key=lambda trial: (trial.gain, -trial.groups), default=None)
        if best is None and (job.to, job.groups) != ("group", 1):
            auto: dict[str, str | int] = {"groups": "auto"} if job.to == "group" else {"to": "group", "groups": "auto"}
            return auto, 'On the original, try --groups auto (groups="auto").'
        if best and not best.chosen:
            return {"groups": best.groups}, "Fine-tune it, or take fewer groups."
    return {"validate": "LABELLED_DATA"} if job.needs_labels else {}, "Fine-tune it, or keep the original."
