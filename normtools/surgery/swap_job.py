"""The stages of one swap: look at the model, work out the new values, judge them, and commit them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from normtools.data.runner import Forward
from normtools.engine.engine import Engine
from normtools.errors import DataError, count
from normtools.formats.classes import BATCH_KINDS
from normtools.formats.manifest import Target
from normtools.layers.config_edits import note_edits
from normtools.layers.walk import Norm
from normtools.reports.outcome import Evidence, Verdict
from normtools.reports.surgery import LayerEdit, SurgeryReport
from normtools.running.transaction import rehearsal, transaction
from normtools.scoring.comparison import Comparison
from normtools.scoring.outcome import AGREEMENT, unknown
from normtools.scoring.unlabelled import SEARCH_SAMPLES, Predictor
from normtools.scoring.validator import Validator
from normtools.surgery.checking import EditCheck, require_running
from normtools.surgery.deriving import derive, has_seen_data
from normtools.surgery.distilling import Distilled, distil
from normtools.surgery.fitting import fit, measure_original
from normtools.surgery.freezing import edited
from normtools.surgery.holdout import Holdout
from normtools.surgery.inplace import switch_off
from normtools.surgery.judging import Judge, choose_groups
from normtools.surgery.planning import Step
from normtools.surgery.proposal import Proposal, propose
from normtools.surgery.replace import build_replacement
from normtools.surgery.sharing import unshare
from normtools.surgery.side_by_side import LayerError, side_by_side
from normtools.surgery.stand_in import Fitted
from normtools.surgery.survey import Survey, survey, survey_without_data

_DERIVED = "The new values were derived from the stored statistics. Data (--data) lets them be fitted and judged."
_UNWIRED = "No layer was rebalanced, which costs accuracy; give the input's shape (--input-shape, or example=)."
_UNSEEN = {"group": "groups were chosen cautiously", "instance": "an instance norm that meets a 1×1 map will fail"}
_OPACUS = 'The model overwrites the outputs of layers in place, so Opacus needs grad_sample_mode="ew"'
_BEYOND_OPACUS = ", which cannot train {} norms there; swap to group for it"
_UNRELATED = 0.9  # Outputs this far from the original's, beside their size, are hardly closer than zeros are.
_HELD_OUT = "After distilling, only the fifth of the data that was held out counts."
_EXACT = "Nothing was left for the LayerNorms to subtract, so the swap is exact in eval mode."


@dataclass
class SwapJob:
    """The state of one call of `swap`."""

    model: nn.Module
    norms: Sequence[Norm]
    to: Target
    groups: int | Literal["auto"]
    rebalance: bool
    distill: int | None
    dry_run: bool
    proposal: Proposal = field(default_factory=lambda: Proposal([], [], False))
    report: SurgeryReport = field(default_factory=lambda: SurgeryReport("swap", (), ()))
    verdict: Verdict | None = None
    needs_labels: bool = False
    notes: list[str] = field(default_factory=list)
    _survey: Survey = field(default_factory=Survey)
    _unreached: set[Norm] = field(default_factory=set)
    _errors: dict[Norm, LayerError] = field(default_factory=dict)

    def plan_without_data(self, example: Any, forward: Forward | None) -> None:
        """Plan the swap, and derive the new values from the stored statistics."""
        self._survey = survey_without_data(self.model, example, forward, self.norms, self.to)
        self._plan(only_exact=True)
        self.proposal.fitted = self._derived(self.proposal.steps)
        if self.proposal.fitted:
            self.notes += [_DERIVED, _UNWIRED] if self.rebalance and not self._survey.wires else [_DERIVED]
        if not any(wire.shapes for wire in self._survey.wires.values()) and self.to in _UNSEEN and self.groups != 1:
            self.notes.append(f"Input sizes were not seen, so {_UNSEEN[self.to]}; data or an example shows them.")
        if self.proposal.inexact and not self.dry_run:
            self.verdict = unknown("Without data, nothing shows what the model has kept.")

    def work_out(self, engine: Engine, validator: Validator | None, with_data: bool) -> None:
        """Judge the result, after planning and fitting it if there is data. The real model stays as it is."""
        predictor = Predictor(engine, SEARCH_SAMPLES)
        if not with_data:
            self._try_out()
            self._judge(Judge(engine, predictor, validator))
            return
        engine.require_data()
        if example := engine.example:
            self._survey = survey(engine.runner, example, self.norms, self.to)
        self._plan(only_exact=False)
        if not self.proposal.steps or (self.dry_run and self.groups != "auto"):
            return
        self.proposal.prepare(self.model)
        if self.proposal.inexact:
            self._fit(engine, predictor, validator)
        elif validator:
            self._try_out()
            self._judge(Judge(engine, predictor, validator))

    def commit(self, keep_inplace: bool, device: torch.device | None) -> SurgeryReport:
        """Edit the real model. `device` is where the example runs, if not where the model is."""
        steps, switched = self.proposal.steps, [] if keep_inplace else self._survey.overwriting or []
        if self.dry_run or not steps:
            made = [build_replacement(step.norm, step.edit) for step in steps]
        else:
            made = self._edit(switched, device)
        if steps and switched:
            self.notes.append(
                f"inplace is switched off in {count(len(switched), 'activation')}, as Opacus needs; "
                "outputs stay the same."
            )
        elif steps and self._survey.overwriting != []:
            self.notes.append(f"{_OPACUS}{'' if self.to == 'group' else _BEYOND_OPACUS.format(self.to)}.")
        if steps and not (self.proposal.inexact or self.dry_run):
            left = f" But it leaves {count(len(self.proposal.skipped), 'LayerNorm')}." if self.proposal.skipped else ""
            self.verdict = self.verdict or Verdict("same", Evidence(f"{_EXACT}{left}"))
            self.notes += ["There was nothing to distil."] if self.distill else []
        return replace(
            self.report,
            layers=tuple(map(self._report_row, steps, made)),
            dry_run=self.dry_run,
            notes=tuple(dict.fromkeys([*(self.proposal.centring.notes if steps else ()), *self.notes])),
            _shifts=tuple(error.shift for error in self._errors.values()),
        )

    def _derived(self, steps: list[Step]) -> dict[Norm, Fitted]:
        return {step.norm: derive(step, self.rebalance) for step in steps if has_seen_data(step.norm)}

    def _propose(self, groups: int) -> Proposal:
        return propose(self.norms, self._survey.wires, self.to, groups, self.rebalance)

    def _plan(self, only_exact: bool) -> None:
        self.proposal = self._propose(1 if self.groups == "auto" else self.groups)
        self.proposal.centre(self.model, self._survey.run, only_exact)

    def _fit(self, engine: Engine, predictor: Predictor, validator: Validator | None) -> None:
        """Choose the groups, fit the new values, distil, and judge the result."""
        holdout = Holdout(engine)
        targets = measure_original(engine, holdout, self.proposal.inexact)
        if self.distill and not holdout.held:
            raise DataError(
                "there is too little data to hold any out, which distilling needs; give 100 samples or more, "
                "in at least 5 batches"
            )
        judge = Judge(engine, predictor, validator)
        if self.groups == "auto":
            self._try_out()
            trials = choose_groups(engine, judge, predictor.batches, self._propose, targets)
            self.proposal = next(self._propose(trial.groups) for trial in trials if trial.chosen)
            self.report = replace(self.report, trials=trials)
        if self.dry_run:
            return
        steps = self.proposal.inexact
        self._unreached = {step.norm for step in steps if step.norm not in targets}
        self.proposal.fitted = self._derived([step for step in steps if step.norm in self._unreached])
        self.proposal.fitted |= fit(engine, holdout, steps, self.rebalance, targets)
        self._try_out()
        by_held_out = None
        if self.distill:
            data = holdout.keep()
            by_held_out = Judge(engine, predictor.on(holdout.held), None)
            by_held_out.begin_search()
            with side_by_side(engine, self.proposal, targets) as pair:
                self._adopt(distil(engine, pair, self.proposal.steps, self.distill, data, holdout.held, by_held_out))
        elif not holdout.held:
            self.notes.append("There was too little data to hold any out, so the errors flatter the fit.")
        with side_by_side(engine, self.proposal, targets) as pair:
            self._errors, agreement = pair.compare(holdout.held or predictor.batches[:1])
        agreed = agreement if holdout.held else None
        self.report = replace(self.report, fitted=True, samples=holdout.samples, agreement=agreed)
        self._judge(judge, None if validator else by_held_out)

    def _adopt(self, found: Distilled) -> None:
        self.proposal.distilled = found.values
        self.report = replace(self.report, curve=tuple(found.curve), distilled=found.step)
        layers = {name.rpartition(".")[0] for name in found.values}
        if layers:
            self.notes.append(f"Distilling changed the weights of {count(len(layers), 'layer')}, not only the norms'.")
        else:
            self.notes.append("Distilling did not improve on the fit for the held-out samples, so the fit was kept.")

    def _try_out(self) -> None:
        """Run the edited model once, so that a failure gets the check's message and not a scoring pass's."""
        if self._survey.run:
            with rehearsal(self.model) as changes:
                self.proposal.carry_out(changes)
                require_running(self._survey.run, "the swap")

    def _judge(self, judge: Judge, by_held_out: Judge | None = None) -> None:
        """Set the verdict. Samples that the model was trained on flatter it, so they can show only that it is worse."""
        with rehearsal(self.model) as changes:
            self.proposal.carry_out(changes)
            self.proposal.write_distilled(changes)
            outcome, evidence = judge.verdict()
            if by_held_out and outcome != "worse" and evidence.samples:
                outcome, evidence = by_held_out.verdict()
                evidence = replace(evidence, reason=f"{evidence.reason} {_HELD_OUT}")
        gap = self.report.agreement and self.report.agreement.relative_error
        if gap and not gap < _UNRELATED and outcome == "unknown" and not evidence.samples:  # As for embeddings.
            outcome, evidence = "worse", Evidence(f"Against the original, {self.report.agreement}.")
        self.verdict = Verdict(outcome, evidence)
        self.needs_labels = judge.needs_labels
        untracked = self.to == "batch" and any(norm.entry.kind == "batch" for norm in self.norms)
        if untracked and outcome == "worse" and evidence.metric == AGREEMENT:
            reason = f"{evidence.reason} But the original's depend on the batch, so they may be the wrong ones."
            self.verdict = Verdict("unknown", replace(evidence, reason=reason))

    def _edit(self, switched: list[nn.Module], device: torch.device | None) -> list[nn.Module]:
        old = [step.norm.module for step in self.proposal.steps]
        run = self._survey.run
        check = run and EditCheck(self.model, run, device, partial(self.proposal.stand_in, self.model), old)
        with transaction(self.model) as changes:
            shared = unshare(changes, self.model, self.proposal.units(self.model))
            made = self.proposal.carry_out(changes, shared)
            for module in switched:
                switch_off(module)
            if check:
                outputs = check.verify("the swap", [step.norm for step in self.proposal.steps], made)
                if not self.proposal.inexact:
                    comparison = Comparison().add(self.proposal.centring.original, outputs, self._survey.samples)
                    self.report = replace(self.report, agreement=comparison.result())
            self.proposal.write_distilled(changes)
            note_edits(self.model)
        self.notes += [*shared.notes, *(check.notes if check else ())]
        return made

    def _report_row(self, step: Step, new: nn.Module) -> LayerEdit:
        notes, values = [step.note] if step.note else [], self.proposal.fitted.get(step.norm)
        if step.norm in self._unreached:
            how = "only copied" if values is None else "derived from its statistics"
            notes.append(f"not reached by the data, so its weight and bias were {how}")
        elif why := self.proposal.centring.inexact.get(step.norm):
            notes.append(f"fitted and not exact, because {why}")
        elif values is not None and self.rebalance and step.producer is None and self._survey.wires:
            notes.append(f"not rebalanced, because {self._survey.wires[step.norm].reason or 'several layers feed it'}")
        lacking = values is not None and (values.weight is None or values.bias is None)
        if lacking and step.norm.entry.kind in BATCH_KINDS and self.to != "batch":
            notes.append("only partly matched, because it has no weight or no bias")
        error = self._errors.get(step.norm)
        return replace(edited(step.norm, new), error=error and error.distance, note="; ".join(notes) or None)
