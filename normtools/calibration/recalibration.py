"""Re-estimate running statistics on new data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal, get_args

from torch import Tensor, nn

from normtools.calibration.commit import commit, require_representable, shifts
from normtools.calibration.estimators import estimate
from normtools.calibration.validation import KEEP_GRID, Scorer, Validate, scorer_for
from normtools.data.batches import Forward, Mask
from normtools.engine.outputs import compare
from normtools.engine.passes import Engine, Sweep, engine_for
from normtools.engine.peers import Peers
from normtools.engine.stations import Writer, with_statistics
from normtools.errors import ArgumentError, DataError, some, warn
from normtools.layers.state import Device
from normtools.layers.walk import Norm, Patterns, nothing_to_do
from normtools.reports.base import Skipped, label
from normtools.reports.calibration import CalibrationReport, LayerMove, Trial, Validation

Method = Literal["auto", "exact", "pooled", "average", "ema"]


def recalibrate(
    model: nn.Module,
    data: Any,
    *,
    method: Method = "auto",
    keep: float | Literal["auto"] | None = None,
    validate: Validate | None = None,
    forward: Forward | None = None,
    mask: Mask = None,
    layers: Patterns = None,
    frozen: bool = False,
    max_samples: int | None = None,
    device: Device = None,
    memory: float | None = None,
    distributed: bool = False,
    progress: bool = False,
) -> CalibrationReport:
    """Set each BatchNorm's running statistics to those of what it receives from `data` in eval mode.

    Only running means and variances change (and, with `ema`, batch counters). After any error, nothing has.

    Args:
        data: An iterable of tensors, `(x, y)` pairs or mappings, or a Dataset.
        method: `auto` is exact if the activations fit in `memory` and otherwise pools waves. `exact` takes
            more passes instead. `pooled`, `average` and `ema` go batch by batch, as training does.
        keep: The share of the stored statistics that stays. Default 0, or the best one with `validate`.
            `auto` picks one without labels, for a classifier that returns logits.
        validate: Labelled data, or a function from the model to a score (higher is better). The model
            changes only if that improves the score.
        forward: `forward(model, batch)` replaces the usual call.
        mask: `mask(batch)` gives a boolean (N, L) or (N, H, W) tensor, true for real positions. By default a
            mapping's `attention_mask` or `pixel_mask` is used; False turns that off.
        layers: Glob patterns over dotted paths.
        frozen: Include frozen BatchNorm layers. Selecting them with `layers` does so too.
        max_samples: Read at most this many samples (on each rank).
        device: Where to compute. The model itself stays where it is.
        memory: Bytes for activations. Default: half of what is free.
        distributed: Merge the statistics of all ranks. Every rank must make this call.

    Example:
        >>> report = nt.recalibrate(model, loader)
        >>> report.exact
        True
    """
    peers = Peers(distributed)
    with peers.together():
        _check(method, keep, peers)
        norms, skipped = with_statistics(model, layers, frozen, "recalibrate")
        options: dict[str, Any] = {"forward": forward, "mask": mask, "max_samples": max_samples, "device": device}
        with engine_for(model, data, memory=memory, progress=progress, peers=peers, **options) as engine:
            job = _Job(engine, norms, method)
            if validate is None and keep != "auto":
                best, validation = job.measure(float(keep or 0)), None
            else:
                engine.allow_rereading()
                shares = KEEP_GRID if keep is None or keep == "auto" else (float(keep),)
                best, validation = job.search(scorer_for(engine, validate, data), shares)
            samples, batches = engine.totals()
            masks = sorted(set().union(*peers.exchange(engine.feed.masks)))
            repeatable = all(peers.exchange(engine.feed.repeatable))
        if not best.values:
            warn(str(nothing_to_do("recalibrate", [*skipped, *best.skipped])))
        new = best.values if best.keep < 1 else {}
        moves = shifts(new)
    lockstep = method in ("auto", "exact")
    report = CalibrationReport(
        method=method if not lockstep else "exact" if best.sweep.waves == 1 else "waves",
        exact=bool(best.values)
        and lockstep
        and best.sweep.waves == 1
        and not best.sweep.irregular
        and (repeatable or best.sweep.passes == 1),
        changed=bool(new),
        keep=best.keep,
        samples=samples,
        batches=batches,
        waves=best.sweep.waves,
        passes=best.sweep.passes,
        layers=tuple(LayerMove(n.name, *m.summary(), best.sizes[n]) for n, m in zip(new, moves, strict=True)),
        skipped=(*skipped, *best.skipped),
        mask=" and ".join(masks) or None,
        ranks=peers.size,
        validation=validation,
        predictions_changed=best.changed,
        predictions_compared=best.compared,
        notes=(*engine.feed.notes, *engine.notes, *job.notes, *_caveats(best.sweep, norms, repeatable)),
        _shifts=tuple(moves),
    )
    commit(model, new, fresh=method != "ema" and best.keep == 0, steps=best.steps)
    return report


def _check(method: str, keep: object, peers: Peers) -> None:
    if method not in get_args(Method):
        raise ArgumentError(f"method is {method!r}; choose from {', '.join(get_args(Method))}")
    if keep not in (None, "auto") and not (isinstance(keep, Real) and 0 <= float(keep) <= 1):
        raise ArgumentError(f"keep is {keep!r}; give a share from 0 to 1, or 'auto'")
    if method == "ema" and peers.size > 1:
        raise ArgumentError("ema depends on the order of batches, which ranks do not share; choose another method")


def _caveats(sweep: Sweep, norms: Sequence[Norm], repeatable: bool) -> list[str]:
    notes = []
    if sweep.waves > 1:
        notes.append(
            f"The activations did not fit in memory, so {sweep.waves} waves were pooled; method exact avoids that."
        )
    if sweep.irregular:
        names = some([label(norms[index].name) for index in sorted(sweep.irregular)])
        notes.append(f"Called twice in a pass or in a varying order, and so pooled over their calls: {names}.")
    if not repeatable:
        notes.append("The data differed from one pass to the next; a seeded loader or a list avoids that.")
    return notes


@dataclass
class _Candidate:
    """The statistics for one value of `keep`."""

    keep: float
    sweep: Sweep
    values: dict[Norm, list[Tensor]] = field(default_factory=dict)
    sizes: dict[Norm, int] = field(default_factory=dict)
    steps: dict[Norm, int] = field(default_factory=dict)
    skipped: list[Skipped] = field(default_factory=list)
    score: float = 0.0
    changed: int | None = None
    compared: int | None = None


class _Job:
    """Measures candidates in the sandbox, and leaves the stored statistics in place after each."""

    def __init__(self, engine: Engine, norms: Sequence[Norm], method: Method) -> None:
        self._engine, self._norms, self._method = engine, norms, method
        self.notes: list[str] = []
        if method == "exact":
            engine.allow_rereading()

    def search(self, scorer: Scorer, shares: Sequence[float]) -> tuple[_Candidate, Validation]:
        self.notes += scorer.notes
        stored = scorer()
        candidates = [self.measure(share, scorer) for share in shares]
        trials = (Trial(1.0, stored), *(Trial(c.keep, c.score) for c in candidates))
        best = max(candidates, key=lambda candidate: candidate.score)  # Ties go to the smaller change.
        if best.score <= stored:
            best.keep = 1.0
        return best, Validation(scorer.metric, scorer.samples, trials)

    def measure(self, keep: float, scorer: Scorer | None = None) -> _Candidate:
        """With a scorer the candidate is scored; without, its predictions are compared with the old ones."""
        engine, writers = self._engine, [Writer(norm, keep) for norm in self._norms]
        if self._method in ("auto", "exact"):
            title = "Recalibrating" if scorer is None else f"Trying keep {keep:g}"
            sweep = engine.sweep(writers, exact=self._method == "exact", before=scorer is None, title=title)
            found = _Candidate(keep, sweep)
            results = [
                w.total and ([w.total.mean, w.total.unbiased_var] if w.total.size > 1 else None) for w in writers
            ]
        else:
            found = _Candidate(keep, Sweep(passes=1))
            estimates = estimate(engine, writers, self._method, found.sweep)
            results = [each.result(engine) for each in estimates]
            found.steps = {e.writer.norm: int(e.steps) for e in estimates if self._method == "ema"}
        for writer, result in zip(writers, results, strict=True):
            self._accept(found, writer, result)
        if scorer is None:
            self._compare(found)
        else:
            found.score = scorer()
        for writer in writers:
            writer.restore()
        return found

    def _accept(self, found: _Candidate, writer: Writer, result: list[Tensor] | None) -> None:
        if reason := writer.skipped():
            found.skipped.append(reason)
            writer.restore()
        elif result is None or writer.total is None:
            scope = "in each batch" if self._method in ("average", "ema") else "in all the data"
            remedy = "use larger batches or method auto" if self._method in ("average", "ema") else "give more samples"
            raise DataError(
                f"{label(writer.norm.name)} got one value per channel {scope}, too few for a variance; {remedy}"
            )
        else:
            values = found.values[writer.norm] = writer.blend(*result)
            found.sizes[writer.norm] = int(writer.total.size)
            require_representable(writer.norm, values)
            writer.write(values)

    def _compare(self, found: _Candidate) -> None:
        sweep = found.sweep
        samples = sum(batch.samples for batch in sweep.preview)
        after = self._engine.predict(sweep.preview) if sweep.after is None else sweep.after
        share = compare(sweep.before or [], after, samples).top1
        counts = self._engine.peers.exchange((0, 0) if share is None else (round((1 - share) * samples), samples))
        if compared := sum(size for _, size in counts):
            found.changed, found.compared = sum(changed for changed, _ in counts), compared
