"""Finalize every site on one set of batches, so that each sees what the finished model would give it."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Protocol

from normtools.data.batches import Batch
from normtools.engine import self_check
from normtools.engine.communicator import Communicator, ShortcutFailed
from normtools.engine.executors import ObservedModel, Run, run_in_lockstep, run_sequentially
from normtools.engine.moments import Moments, merge
from normtools.engine.observers import Input, MomentAccumulator, Observer, Observers
from normtools.engine.profile import ModelProfile, Profiler, dependencies
from normtools.engine.sites import Site

_QAT_ROUNDS = 3  # Further ones gain little, and need not settle.
_MOST_ROUNDS = 6
_MOST_TRACED = 16


class ExecutionMode(IntEnum):
    SEQUENTIAL = 0
    LOCKSTEP = 1
    MICRO_BATCHES = 2  # Lockstep, with channels-last weights and split batches.


class Outputs(Protocol):
    """Gets the outputs of lockstep passes, and is cleared whenever a change of statistics outdates them."""

    def add(self, batch: Batch, output: object) -> None: ...

    def clear(self) -> None: ...


@dataclass
class Setup:
    """What all the waves of a sweep share, as long as the mode holds."""

    model: ObservedModel
    observers: Observers[Observer]
    communicator: Communicator
    mode: ExecutionMode
    profiler: Profiler
    outputs: Outputs | None
    trusted: bool  # The self-check has passed on these very batches.
    outputs_agree: bool  # No replay has shown the layers behind the last site to be misled by lockstep or a shortcut.
    sampler: self_check.Sampler = field(default_factory=self_check.Sampler)
    shortcuts_work: bool = False  # A pass has taken micro-batches and channels-last weights, and was not faulted.

    @property
    def profile(self) -> ModelProfile:
        return self.profiler.first

    @property
    def may_take_shortcuts(self) -> bool:
        """In a pass whose outputs count."""
        return self.shortcuts_work and self.outputs_agree

    def split(self, batch: Batch) -> list[Batch]:
        allowed = self.mode == ExecutionMode.MICRO_BATCHES and self.sampler.may_split(batch)
        return batch.split(self.profile.piece_size(batch) if allowed else None)


class Wave:
    """One attempt. The observers' totals change only at `commit`, so a failed attempt can be dropped.

    Args:
        fits: Whether lockstep can take the batches through these sites within the memory budget.
        advance: Moves the progress bar on by so many samples.

    Attributes:
        late: Sites that a lockstep pass called again after it had finalized them.
        gaps: If a plain pass has checked all batches, how far each site was from what it then received.
    """

    def __init__(
        self,
        setup: Setup,
        batches: Iterable[Batch],
        fits: Callable[[list[Site]], bool],
        advance: Callable[[float], object],
    ) -> None:
        self._setup, self._batches, self._fits, self._advance = setup, batches, fits, advance
        self._model, self._observers, self._communicator = setup.model, setup.observers, setup.communicator
        self._order = self._communicator.union(setup.profile.calls)
        self._calls = max(setup.profile.calls.total(), 1)
        self._final: set[Site] = set()
        self._written: set[Site] = set()
        self._moments: dict[Site, Moments] = {}
        self._examples: dict[int, Batch] = {}  # A batch for each path through the model.
        self._needs_proof = self._reads_ahead = False
        self.late: set[Site] = set()
        self.gaps: dict[Site, float] | None = None
        self.passes = 0

    def solve(self, *, exact: bool, prove: bool) -> None:
        """With `exact`, a site that is called twice gets a pass of its own; otherwise its calls are pooled.

        One lockstep pass in which no site is late needs only its self-check. With `prove`, anything else is
        checked on all batches, and repeated while that may help.
        """
        repeated = [site for site, calls in self._setup.profile.calls.items() if calls > 1]
        alone = set(self._communicator.union(repeated)) if exact else set()
        rounds: list[tuple[dict[Site, float], dict[Site, Moments]]] = []
        while True:
            order = list(self._order)
            self._finalize_once(alone, pool=not exact)
            if not (prove and (self._needs_proof or self._reads_ahead or (exact and self.late))):
                return
            self.gaps = self._check_all()
            if _worst(self.gaps) <= self_check.tolerance(self._model):
                return
            rounds.append((self.gaps, dict(self._moments)))
            self._reorder()
            if len(rounds) >= self._most_rounds(learned=self._order != order or (exact and not self.late <= alone)):
                break
            alone |= self.late if exact else set()
            self._reopen(self._order)
        self.gaps, best = min(rounds, key=lambda each: _worst(each[0]))
        self._moments.clear()
        for site, moments in best.items():
            self._act(site, moments)

    def commit(self) -> None:
        for site in self._moments:
            self._observers[site].commit(self._total(site))

    def _finalize_once(self, alone: set[Site], pool: bool) -> None:
        self._finalize_all(alone)
        if self.late and pool:  # Pooling moved those sites after the others had been measured behind them.
            self._reopen(set(self._order) - self.late)
            self._finalize_all(alone)

    def _most_rounds(self, learned: bool) -> int:
        """A further round helps if the last one showed a better order, or if statistics feed their own input."""
        if learned:
            return _MOST_ROUNDS
        return _QAT_ROUNDS if self._reads_ahead else 0

    def _finalize_all(self, alone: set[Site]) -> None:
        """In lockstep where that is possible, and otherwise one site in each pass."""
        while (pending := self._pending()) or not self.passes:
            together = list(itertools.takewhile(lambda site: site not in alone, pending))
            possible = self._setup.mode > ExecutionMode.SEQUENTIAL and (together or not pending)
            if all(self._communicator.exchange(bool(possible) and self._fits(together))):
                self._lockstep_pass(set(pending) - set(together))
            else:
                self._sequential_pass(pending[0] if pending else None)
            self.passes += 1

    def _pending(self) -> list[Site]:
        return [site for site in self._order if site not in self._final]

    def _sequential_pass(self, target: Site | None) -> None:
        gathered, sequences = MomentAccumulator(), set[tuple[Site, ...]]()

        def visit(run: Run, site: Site, given: Input) -> None:
            if site == target:
                gathered.add(run.batch.index, self._observe(site, given))

        run_sequentially(self._model, self._batches, visit, lambda run, _: sequences.add(tuple(run.watch.calls)))
        self._extend_order(sequences)
        self._needs_proof = True
        if target is not None and self._pending()[0] == target:
            self._finalize(target, gathered)
        elif target is not None:  # The pass met a new site ahead of it.
            self._reopen([target])

    def _lockstep_pass(self, postponed: set[Site]) -> None:
        batches, ignored, setup = list(self._batches), self._final | postponed, self._setup
        gathered: dict[Site, MomentAccumulator] = defaultdict(MomentAccumulator)
        traces: dict[int, self_check.Trace] = defaultdict(self_check.Trace)
        late, sequences = set[Site](), set[tuple[Site, ...]]()

        def visit(run: Run, site: Site, given: Input) -> bool:
            if site in ignored:
                return False
            moments = self._observe(site, given)
            gathered[site].add(run.batch.index, moments)
            traces[run.batch.index].moments[site].append(moments)
            if site in self._final:
                late.add(site)
            elif site not in self._order:
                sequences.add((*run.watch.calls, site))
            return site not in self._final

        def release(waiting: list[Site]) -> Site | None:
            site = min(self._extend_order(sequences, waiting), key=self._order.index, default=None)
            sequences.clear()
            if site is not None:
                self._finalize(site, gathered[site])
            return site

        def done(run: Run, output: object) -> None:
            traces[run.batch.index].end(run, None if setup.trusted else output)
            if setup.outputs and setup.outputs_agree:
                setup.outputs.add(run.batch, output)

        fastest = setup.mode == ExecutionMode.MICRO_BATCHES
        pieces = [piece for batch in batches for piece in setup.split(batch)]
        run_in_lockstep(self._model, pieces, visit, done, release, setup.profile.locks, channels_last=fastest)
        self._final |= set(self._order) - postponed  # Also those that no batch reached.
        reads_ahead = any(run.watch.reads_ahead for trace in traces.values() for run in trace.runs)
        self._reads_ahead |= any(self._communicator.exchange(reads_ahead))
        # If statistics are read ahead, a replay must differ, and `_check_all` says by how much.
        if not setup.trusted and (fastest or not self._reads_ahead):
            self._self_check(batches, traces)
        setup.shortcuts_work |= fastest
        for site in self._communicator.union(late):
            self.late.add(site)
            self._finalize(site, gathered[site])

    def _self_check(self, batches: list[Batch], traces: dict[int, self_check.Trace]) -> None:
        setup, totals = self._setup, {site: self._total(site) for site in self._moments}
        chosen = setup.sampler.choose(batches, traces, setup.profile.stateful)
        sites_agree, outputs_agree = self_check.replay(self._model, self._observers, chosen, traces, totals)
        if not sites_agree:
            raise ShortcutFailed("a plain replay gave other activations")
        setup.outputs_agree &= outputs_agree
        if setup.outputs and not outputs_agree:
            setup.outputs.clear()

    def _check_all(self) -> dict[Site, float]:
        """Run the finished model plainly, and compare what each site receives with what it was finalized on."""
        gathered: dict[Site, MomentAccumulator] = defaultdict(MomentAccumulator)

        def visit(run: Run, site: Site, given: Input) -> None:
            gathered[site].add(run.batch.index, self._observers[site].measure(given))

        def done(run: Run, output: object) -> None:
            self._reads_ahead |= run.watch.reads_ahead
            if len(self._examples) < _MOST_TRACED:
                self._examples.setdefault(run.watch.path, run.batch)

        run_sequentially(self._model, self._batches, visit, done)
        self._reads_ahead = any(self._communicator.exchange(self._reads_ahead))
        self._extend_order([tuple(gathered)])
        found = {site: self._merged(site, gathered[site]) for site in self._order}
        layers = {site.layer for site in self._moments}
        return {
            site: self_check.gap(self._moments[site], moments) if moments and site in self._moments else math.inf
            for site, moments in found.items()
            # A site that its layer no longer uses has still been written to, and the finished model will lack that.
            if moments or site in self._moments or (site in self._written and site.layer in layers)
        }

    def _reorder(self) -> None:
        """Put each site behind those that it depends on, as far as no cycle forbids."""
        edges = set(self._communicator.union(e for b in self._examples.values() for e in dependencies(self._model, b)))
        rest, self._order = self._order, []
        while rest:
            ready = (site for site in rest if not any((site, other.layer) in edges for other in rest))
            self._order.append(next(ready, rest[0]))
            rest.remove(self._order[-1])

    def _extend_order(self, sequences: Iterable[tuple[Site, ...]], waiting: Collection[Site] = ()) -> list[Site]:
        """Put each new site right behind the one that came before it. Returns the `waiting` sites of all ranks."""
        messages = self._communicator.exchange((sorted(sequences, key=repr), waiting))
        for sequence in (sequence for own, _ in messages for sequence in own):
            for previous, site in itertools.pairwise((None, *sequence)):
                if site is not None and site not in self._order:
                    self._order.insert(0 if previous is None else self._order.index(previous) + 1, site)
        return [site for _, own in messages for site in own]

    def _observe(self, site: Site, given: Input) -> Moments:
        self._advance(given.samples / self._calls)
        return self._observers[site].observe(given)

    def _merged(self, site: Site, gathered: MomentAccumulator) -> Moments | None:
        return self._communicator.merged(gathered.merged(partial(self._observers.non_finite, site)))

    def _finalize(self, site: Site, gathered: MomentAccumulator) -> None:
        self._final.add(site)
        if moments := self._merged(site, gathered):
            self._act(site, moments)

    def _act(self, site: Site, moments: Moments) -> None:
        self._moments[site] = moments
        self._written.add(site)
        self._observers[site].finalize(self._total(site))
        if self._setup.outputs:
            self._setup.outputs.clear()

    def _total(self, site: Site) -> Moments:
        """With the earlier waves."""
        return merge([part for part in (self._observers[site].total, self._moments[site]) if part is not None])

    def _reopen(self, sites: Iterable[Site]) -> None:
        for site in sites:
            self._final.discard(site)
            self._moments.pop(site, None)
            self._observers[site].reset()


def _worst(gaps: dict[Site, float]) -> float:
    return max(gaps.values(), default=0.0)
