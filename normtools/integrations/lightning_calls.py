"""Find the call of a LightningModule that gives its norms what its training step gives them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from normtools.data.runner import Forward, ModelRunner
from normtools.engine.moments import Moments, measure, merge
from normtools.engine.self_check import gap
from normtools.errors import ModelError, brief
from normtools.integrations.lightning_steps import ACTIONS, disarm, step_for_norms, training_step
from normtools.integrations.recalibrator import weights_digest
from normtools.integrations.uses import watching_uses
from normtools.layers.catalog import running_statistics
from normtools.layers.state import isolated, sandbox
from normtools.layers.trees import map_tensors, tensors

_DRAWS = range(1, 9)
_ALIKE, _AUGMENTED = 1e-3, 1.5
_BY_STEP = "The module was run through its training_step, since no plain call gives its norms the same inputs."
_AUGMENTING = (
    "The module's training_step changes its input at random, so a plain call stood in for it. "
    "If the step also prepares its input, give the callback forward=."
)
_DIFFERENT = (
    "The module's training_step gives its norms other inputs than the plain call that stood in for it. "
    "To follow it, give the callback forward=."
)
UNCHECKED = (
    "The module's training_step could not be tried, so a plain call stood in for it. "
    "If the step prepares its input, give the callback forward=."
)
Received = list[tuple[nn.Module, Moments]]


class Call(NamedTuple):
    """How to run the module, and what a report should say of that.

    Attributes:
        by_step: Batches come with their number.
        faithful: The norms get what training gives them, as far as is known.
    """

    forward: Forward | None = None
    by_step: bool = False
    note: str | None = None
    faithful: bool = True

    def as_stand_in(self) -> "Call":
        return self._replace(note=_DIFFERENT, faithful=False)


class _Run(NamedTuple):
    received: Received
    error: Exception | None = None


def choose_call(module: LightningModule, batch: Any, is_training_batch: bool, needs_outputs: bool) -> Call:
    """The simplest call that gives the norms what `training_step` gives them, or else that step itself.

    A plain call is preferred since it can be split, and its outputs can be scored.
    """
    with sandbox(module):
        trials = _Trials(module, batch)
        if not is_training_batch:
            return trials.unchecked(None)
        weights = weights_digest(module.state_dict())  # Before any step, since clipping twice changes nothing more.
        if not (start := trials.step(calls=1).received):
            return trials.unchecked(UNCHECKED)
        return trials.matching() or trials.without_augmentation(start) or trials.last_resort(weights, needs_outputs)


class _Trials:
    """Runs of one batch, inside a sandbox.

    Attributes:
        working: The plain calls that run and reach a norm, with what the norms then receive.
        complete: Those of them that reach all norms.
    """

    def __init__(self, module: LightningModule, batch: Any) -> None:
        self._module, self._batch = module, batch
        self._norms = {each for each in module.modules() if running_statistics(each)}
        self._calls = [Call()] if type(module).forward is not LightningModule.forward else []
        self._calls += [Call(_through(n)) for n, child in module.named_children() if self._norms & set(child.modules())]
        runs = [(call, self.plain(call, batch)) for call in self._calls]
        self.working = [(call, run.received) for call, run in runs if run.error is None and run.received]
        self.complete = [(call, got) for call, got in self.working if {norm for norm, _ in got} == self._norms]

    def matching(self) -> Call | None:
        """The rest of a step may do anything, so it ends where it first logs or optimises."""
        for call, received in self.complete:
            if _alike(received, self.step(acts_after=len(received)).received):
                return call
        return None

    def without_augmentation(self, start: Received) -> Call | None:
        """Statistics are for eval, where random changes such as mixup are off. A mild fixed one could hide in them."""
        draws = [self.step(number, calls=1).received for number in _DRAWS if self.complete]
        if all(_alike(draw, start) for draw in draws):
            return None
        for call, received in self.complete:
            near = (n for n, draw in zip(_DRAWS, draws, strict=True) if _alike(received[:1], draw, _AUGMENTED))
            if any(_alike(received, self.step(n, len(received)).received, _AUGMENTED) for n in near):
                return call._replace(note=_AUGMENTING, faithful=False)
        return None

    def last_resort(self, weights: str, needs_outputs: bool) -> Call:
        """Run the whole step. Take a call that does the same, the step itself, or a call that begins alike."""
        whole = self.step()
        steady = weights == weights_digest(self._module.state_dict())  # Not so if it updates a momentum teacher.
        for call, received in self.working:
            if _alike(received, whole.received if whole.error is None else whole.received[: len(received)]):
                return call
        similar = [(call, got) for call, got in self.working if _alike(got[:1], whole.received[:1])]
        by_step = partial(step_for_norms, calls=len(whole.received))
        reaches_all = {norm for norm, _ in whole.received} == self._norms
        runs_through = whole.error is None or (reaches_all and self._survives(by_step))
        if runs_through and steady and not (needs_outputs and similar) and not _lacks_gradients(whole.error):
            return Call(by_step, True, _BY_STEP)
        for call, received in similar:  # The report names the norms that it does not reach.
            reached = {norm for norm, _ in received}
            return call if _alike(received, [r for r in whole.received if r[0] in reached]) else call.as_stand_in()
        raise _no_call(whole.error)

    def unchecked(self, note: str | None) -> Call:
        """A part of the module will only do if it is all that has norms."""
        for call in self._calls:
            if call.forward is None or len(self._calls) == 1:
                return call._replace(note=note, faithful=note is None)
        raise _no_call(None)

    def plain(self, call: Call, batch: Any, calls: int | None = None) -> _Run:
        def run(found: Received) -> None:
            runner = ModelRunner(self._module, self._module.device, call.forward, False)
            runner(runner.adapt(0, batch))

        return self._watch(run, calls)

    def step(self, number: int = 1, calls: int | None = None, acts_after: int | None = None) -> _Run:
        """It ends after so many `calls` of norms, or at its first action after `acts_after` of them."""

        def run(found: Received) -> None:
            def act(*args: object, **kwargs: object) -> None:
                if acts_after is not None and len(found) >= acts_after:
                    raise _Enough

            disarm(self._module)
            for name in ACTIONS:
                getattr(self._module, name).side_effect = act
            training_step(self._module, map_tensors(torch.clone, self._batch), number)

        return self._watch(run, calls if acts_after is None else acts_after + 1)

    def _survives(self, by_step: Forward) -> bool:
        """It forgives a late error only behind calls of modules, which a supernet does not make."""
        numbered = map_tensors(torch.clone, self._batch), 1
        return self._watch(lambda _: by_step(self._module, numbered), None).error is None

    def _watch(self, run: Callable[[Received], None], calls: int | None) -> _Run:
        found: Received = []

        def note(norm: nn.Module, x: object) -> None:
            if isinstance(x, Tensor) and x.ndim > 1:
                found.append((norm, merge([measure(x)])))
                if len(found) == calls:
                    raise _Enough

        with isolated(self._module), watching_uses(self._norms, note):
            try:
                run(found)
            except _Enough:
                pass
            except Exception as error:  # The module's own code, on a batch that may not suit this call.
                return _Run(found, error)
        return _Run(found)


class _Enough(BaseException):
    """Ends a step. Not an Exception, so that the step's own handlers let it by."""


def prepares_by_itself(module: LightningModule, forward: Forward, raw: Any, transferred: Any) -> bool:
    """Whether the user's `forward` already does what the batch-transfer hooks do."""
    with sandbox(module):
        trials = _Trials(module, transferred)
        without, with_hooks = (trials.plain(Call(forward), batch, calls=1).received for batch in (raw, transferred))
        step = trials.step(calls=1).received
    if not with_hooks or not step:
        return bool(without) and not with_hooks
    return any(_alike(without, step, limit) and not _alike(with_hooks, step, limit) for limit in (_ALIKE, _AUGMENTED))


def _through(child: str) -> Forward:
    def forward(module: LightningModule, batch: Any) -> Any:
        network = module.get_submodule(child)
        runner = ModelRunner(network, tensors(batch)[0].device, None, False)
        return runner(runner.adapt(0, batch))

    return forward


def _alike(first: Received, second: Received, limit: float = _ALIKE) -> bool:
    if [(norm, m.mean.shape) for norm, m in first] != [(norm, m.mean.shape) for norm, m in second]:
        return False
    return all(
        not b.finite() or max(gap(a, b), gap(b, a)) <= limit for (_, a), (_, b) in zip(first, second, strict=True)
    )


def _lacks_gradients(error: Exception | None) -> bool:
    """Such a step may be about to make the input that it trains on, as adversarial training does."""
    return error is not None and "grad" in str(error)


def _no_call(error: Exception | None) -> ModelError:
    cause = f" ({brief(error)})" if error else ""
    return ModelError(
        f"no plain call of the module does what its training_step does, and that step fails in eval mode{cause} "
        "or changes weights; give the callback forward=lambda module, batch: ..."
    )
