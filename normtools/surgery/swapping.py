"""Swap BatchNorm for a norm that does not depend on the batch."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import torch
from torch import nn

from normtools.data.batches import Forward, Mask, example_call
from normtools.data.model_info import declared_example
from normtools.data.samples import require_positive
from normtools.engine.engine import Engine, engine_for
from normtools.errors import ArgumentError, count, warn
from normtools.formats.manifest import Target
from normtools.layers.config_edits import note_edits
from normtools.layers.devices import Device, resolve_device
from normtools.layers.state import rehearsal, transaction
from normtools.layers.walk import Norm, Patterns
from normtools.reports.outcome import Verdict
from normtools.reports.surgery import LayerEdit, SurgeryReport
from normtools.scoring.outcome import AGREEMENT, unknown
from normtools.scoring.unlabelled import NOT_LOGITS, SEARCH_SAMPLES, Predictor
from normtools.scoring.validation import Validate, Validator, validator_for
from normtools.surgery.checking import EditCheck, require_running
from normtools.surgery.editing import edited
from normtools.surgery.eligibility import replaceable
from normtools.surgery.fitting import fit, output_moments
from normtools.surgery.holdout import Holdout, LayerError, compare_layers
from normtools.surgery.inplace import overwriting_activations, switch_off
from normtools.surgery.judging import GROUP_COUNTS, Judge, choose_groups, judge_for
from normtools.surgery.planning import Step
from normtools.surgery.proposal import Proposal, propose
from normtools.surgery.replace import build_replacement
from normtools.surgery.sharing import unshare
from normtools.surgery.wiring import Wiring, wiring

_UNFITTED = (
    "without data, a swap only copies each weight and bias, and a pretrained model loses nearly all its accuracy; "
    "give about a hundred unlabelled samples with --data (data= in Python), or retrain"
)
_UNSEEN = {"group": "groups were chosen cautiously", "instance": "an instance norm that meets a 1×1 map will fail"}
_OPACUS = 'The model overwrites the outputs of layers in place, so Opacus needs grad_sample_mode="ew"'
_BEYOND_OPACUS = ", which cannot train {} norms there; swap to group for it"


def swap(
    model: nn.Module,
    to: Target = "group",
    *,
    groups: int | Literal["auto"] = 32,
    data: Any = None,
    validate: Validate | None = None,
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

    `batch` goes the other way: it gives fixed statistics to instance, group and untracked BatchNorm layers.
    The report's `outcome` says what the swap cost, and `worse` is also a warning.

    Args:
        groups: An upper bound. Each layer gets the largest divisor of its channels that leaves enough values.
            `auto` needs `data`, and tries several counts, with and without rebalancing.
        data: Unlabelled samples, as for `recalibrate`. Weights and biases are then fitted so that the model
            keeps most of what it learned. About a fifth is held out to judge the result.
        validate: Labelled data, or a function from the model to a score. It judges the swap, and never undoes it.
        rebalance: First standardise each channel inside the layer that feeds the norm. Needs `data`.
        example: Without data, one batch that shows each layer's input size.
        dry_run: Only report the plan.
        keep_inplace: Leave in-place activations alone, even where only they would keep Opacus from working.

    The other options are those of `recalibrate`.

    Example:
        >>> report = nt.swap(model, "group", groups=4, data=loader, rebalance=True)
    """
    _check(to, groups, rebalance, data)
    require_positive("max_samples", max_samples)
    norms, skipped = replaceable(model, layers, "swap", lambda _: None, to_batch=to == "batch")
    job = _Swap(model, norms, to, groups, rebalance, dry_run)
    if data is None:
        job.plan_without_data(example, forward)
    if data is not None or (validate is not None and not dry_run):
        home = None if device is None else resolve_device(None, model)
        options: dict[str, Any] = {"forward": forward, "mask": mask, "max_samples": max_samples, "device": device}
        with engine_for(model, () if data is None else data, memory=memory, progress=progress, **options) as engine:
            engine.allow_rereading()
            validator = None if validate is None else validator_for(engine, validate, data, home)
            job.work_out(engine, validator, with_data=data is not None)
        job.notes += [*engine.source.notes, *engine.notes, *(validator.notes if validator else ())]
    # Before the edit, so that the model stays as it was if warnings are errors.
    if job.verdict and job.verdict.outcome == "worse":
        warn(f"the swap made the model worse. {job.verdict.evidence.reason} {_advice(job, validate)[1]}")
    elif data is None and job.proposal.steps and not dry_run:
        warn(_UNFITTED)
    report = job.commit(keep_inplace, None if data is None or device is None else resolve_device(device))
    if job.verdict:
        outcome, evidence = job.verdict
        report = replace(report, outcome=outcome, evidence=evidence, suggestion=_advice(job, validate)[0])
    return replace(report, skipped=(*skipped, *job.proposal.skipped))


def _check(to: str, groups: Any, rebalance: bool, data: object) -> None:
    if to not in get_args(Target):
        raise ArgumentError(f"to is {to!r}; choose from {', '.join(get_args(Target))}")
    if groups != "auto":
        require_positive("groups", groups or 0)
    elif to != "group":
        raise ArgumentError(f"groups auto chooses among group norms, but to is {to!r}; leave one of them out")
    if rebalance and to == "batch":
        raise ArgumentError("BatchNorm standardises each channel by itself; leave rebalance out")
    needs = {"rebalance": rebalance, "groups auto": groups == "auto", "a swap to batch": to == "batch"}
    if data is None and (what := next((name for name, asked in needs.items() if asked), None)):
        raise ArgumentError(f"{what} needs data to measure the channels; give --data (data= in Python)")


@dataclass
class _Swap:
    """One call, in its stages: look at the model, work out the new values, and commit them."""

    model: nn.Module
    norms: Sequence[Norm]
    to: Target
    groups: int | Literal["auto"]
    rebalance: bool
    dry_run: bool
    proposal: Proposal = field(default_factory=lambda: Proposal([], [], False))
    report: SurgeryReport = field(default_factory=lambda: SurgeryReport("swap", (), ()))
    verdict: Verdict | None = None
    notes: list[str] = field(default_factory=list)
    _run: Callable[[], object] | None = None
    _wires: dict[Norm, Wiring] = field(default_factory=dict)
    _overwriting: list[nn.Module] | None = field(default_factory=list)
    _errors: dict[Norm, LayerError] = field(default_factory=dict)

    def plan_without_data(self, example: Any, forward: Forward | None) -> None:
        device = resolve_device(None, self.model)
        if example is not None:
            self._look(example_call(self.model, example, device, forward))
        else:
            with suppress(Exception):  # This input is our guess, and the swap works without it.
                if (declared := declared_example(self.model)) is not None:
                    self._look(example_call(self.model, declared, device, None))
        self._plan()
        self.notes.append(f"Note that {_UNFITTED}.")
        if not self._wires and self.to in _UNSEEN:
            self.notes.append(f"Input sizes were not seen, so {_UNSEEN[self.to]}; data or an example shows them.")
        if self.proposal.steps and not self.dry_run:
            self.verdict = unknown("Without data, nothing shows what the model has kept.")

    def work_out(self, engine: Engine, validator: Validator | None, with_data: bool) -> None:
        predictor = Predictor(engine, SEARCH_SAMPLES)
        if not with_data:
            self._judge(judge_for(engine, predictor, validator))
            return
        holdout = Holdout(engine)
        self._look(lambda: engine.runner(holdout.first))
        self._plan()
        example = engine.smallest(holdout.first)
        self._run = lambda: engine.runner(example)
        if not self.proposal.steps or (self.dry_run and self.groups != "auto"):
            return
        targets, hooks = output_moments(engine, holdout, [step.norm for step in self.proposal.steps])
        self.notes += engine.mask_notes(hooks).doubts
        judge = judge_for(engine, predictor, validator)
        if self.groups == "auto":
            self._try_out()
            rebalancing = (True,) if self.rebalance else (False, True)
            trials = choose_groups(engine, judge, predictor.batches, self._propose, rebalancing)
            self.proposal = next(self._propose(trial.groups, trial.rebalance) for trial in trials if trial.chosen)
            self.report = replace(self.report, trials=trials)
        if self.dry_run:
            return
        steps = self.proposal.steps
        self.proposal.fitted, sweep = fit(engine, holdout, steps, self.proposal.rebalance, targets)
        if sweep.waves > 1:
            self.notes.append(f"The activations did not fit in memory, so the fit pooled {sweep.waves} waves.")
        if not holdout.held:
            self.notes.append("There was too little data to hold any out, so the errors flatter the fit.")
        batches = holdout.held or [holdout.first]
        self._errors, agreement = compare_layers(engine, batches, steps, self.proposal.fitted, targets)
        agreed = agreement if holdout.held else None
        self.report = replace(self.report, fitted=True, samples=holdout.samples, agreement=agreed)
        self._judge(judge)

    def commit(self, keep_inplace: bool, device: torch.device | None) -> SurgeryReport:
        """`device` is where the example runs, if not where the model is."""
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
            layers=tuple(map(self._line, steps, made)),
            dry_run=self.dry_run,
            notes=tuple(self.notes),
            _shifts=tuple(error.shift for error in self._errors.values()),
        )

    def _look(self, run: Callable[[], object]) -> None:
        self._wires, self._overwriting = wiring(self.model, self.norms, run), overwriting_activations(self.model, run)
        self._run = run

    def _propose(self, groups: int, rebalance: bool) -> Proposal:
        return propose(self.norms, self._wires, self.to, groups, rebalance)

    def _plan(self) -> None:
        self.proposal = self._propose(max(GROUP_COUNTS) if self.groups == "auto" else self.groups, self.rebalance)

    def _try_out(self) -> None:
        """A model that cannot run once it is edited should fail the check, which says so, and not a scoring pass."""
        if self._run:
            with rehearsal(self.model) as changes:
                self.proposal.carry_out(changes)
                require_running(self._run, "the swap")

    def _judge(self, judge: Judge) -> None:
        self._try_out()
        with rehearsal(self.model) as changes:
            self.proposal.carry_out(changes)
            self.verdict = outcome, evidence = judge.verdict()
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

    def _line(self, step: Step, new: nn.Module) -> LayerEdit:
        notes, values = [step.note] if step.note else [], self.proposal.fitted.get(step.norm)
        if self.report.fitted and values is None:
            notes.append("not reached by the data, so its weight and bias were only copied")
        elif self.proposal.rebalance and step.producer is None:
            notes.append(f"not rebalanced, because {self._wires[step.norm].reason or 'several layers feed it'}")
        if values is not None and (values.weight is None or values.bias is None) and self.to != "batch":
            notes.append("only partly fitted, because it has no weight or no bias")
        error = self._errors.get(step.norm)
        return replace(edited(step.norm, new), error=error and error.distance, note="; ".join(notes) or None)


def _advice(job: _Swap, validate: object) -> tuple[dict[str, str | int], str]:
    """The options to try next, and the same in words."""
    if job.verdict is None or job.verdict.outcome in ("better", "same"):
        return {}, ""
    auto: dict[str, str | int] = {"groups": "auto"} if job.to == "group" else {"to": "group", "groups": "auto"}
    if not job.report.fitted:
        return {"data": "DATA", **auto}, "Give data to fit it on."
    if job.verdict.outcome == "worse" and job.to != "batch":
        best = max(job.report.trials, key=lambda trial: (trial.score, -trial.groups), default=None)
        if best is None:
            return auto, 'On the original, try --groups auto (groups="auto").'
        if not best.chosen:
            return {"groups": best.groups, "rebalance": best.rebalance}, "Fine-tune it, or take fewer groups."
    labels_help = validate is None and job.verdict.evidence.reason != NOT_LOGITS
    return {"validate": "LABELLED_DATA"} if labels_help else {}, "Fine-tune it, or keep the original."
