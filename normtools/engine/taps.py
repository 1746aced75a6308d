"""Hooks that show the engine what each station receives, and the one way in which batches are run."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from greenlet import getcurrent
from torch import Tensor, nn

from normtools.data.batches import Batch, Caller
from normtools.engine.masks import WINDOWED, Masks
from normtools.engine.moments import Moments
from normtools.engine.stations import Station
from normtools.engine.thrift import Thrift, discard, normalise_in_place
from normtools.layers.channel_axis import channel_axis
from normtools.layers.trees import tensors
from normtools.reports.base import label

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class Enough(BaseException):
    """Ends a forward pass early. Not an Exception, so that the model's own handlers let it by."""


@dataclass(eq=False)
class Run:
    """One forward pass in progress."""

    batch: Batch
    masks: Masks
    visitor: "Visitor"
    thrifty: bool
    visited: set[int] = field(default_factory=set)
    inputs: dict[nn.Module, "weakref.ref[Tensor]"] = field(default_factory=dict)


# Gets the pass, the station's index, and a function that measures the station's input.
Visitor = Callable[[Run, int, Callable[[], Moments]], None]


class Taps:
    """Use `tapped` to make one."""

    def __init__(self, caller: Caller, stations: Sequence[Station], thrift: Thrift, stack: ExitStack) -> None:
        self._caller, self._stations, self._thrift, self._stack = caller, stations, thrift, stack
        self._runs: dict[Any, Run] = {}
        self._axes: dict[tuple[int, int], int | None] = {}
        self._carrying = False
        for module in {module for modules in thrift.release.values() for module in modules}:
            self._before(module, self._note_input)
        for index, station in enumerate(stations):
            self._before(station.module, partial(self._at_layer, index))
            own = vars(station.module)
            if index in thrift.overwrite and "forward" not in own and station.norm.entry.trusted:
                own["forward"] = partial(self._forward, station, station.module.forward)
                stack.callback(own.pop, "forward")
            if index in thrift.early:
                self._before(thrift.early[index], partial(self._at_feeder, index))

    def run(self, batch: Batch, visitor: Visitor, thrifty: bool = False) -> Any:
        """The model's output, or None if the visitor had enough."""
        if batch.masks and not self._carrying:
            self._carrying = True
            for module in self._caller.model.modules():
                if isinstance(module, WINDOWED):
                    self._stack.enter_context(module.register_forward_hook(self._carry))
        thrifty = thrifty and not batch.masks
        self._runs[getcurrent()] = Run(batch, Masks(batch.masks, self._caller.device), visitor, thrifty)
        try:
            return self._caller(batch, copy=not (thrifty and self._thrift.shares_input))
        except Enough:
            return None
        finally:
            del self._runs[getcurrent()]

    def _before(self, module: nn.Module, action: Callable[[Run, nn.Module, Arguments, Keywords], None]) -> None:
        def hook(module: nn.Module, args: Arguments, kwargs: Keywords) -> None:
            if run := self._runs.get(getcurrent()):
                action(run, module, args, kwargs)

        self._stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))

    def _carry(self, module: nn.Module, args: Arguments, output: object) -> None:
        if (run := self._runs.get(getcurrent())) and args and isinstance(output, Tensor):
            run.masks.carry(module, args[0].shape[2:], output.shape[2:])

    def _forward(self, station: Station, usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        run = self._runs.get(getcurrent())
        if run and run.thrifty and len(args) == 1 and args[0].dtype == station.norm.statistics[0].dtype:
            return normalise_in_place(station.norm, args[0])
        return usual(*args, **kwargs)

    def _note_input(self, run: Run, module: nn.Module, args: Arguments, kwargs: Keywords) -> None:
        if run.thrifty and args and isinstance(args[0], Tensor):
            run.inputs[module] = weakref.ref(args[0])

    def _at_feeder(self, index: int, run: Run, module: nn.Module, args: Arguments, kwargs: Keywords) -> None:
        if run.thrifty:
            self._visit(run, index, lambda: module.forward(*args, **kwargs))

    def _at_layer(self, index: int, run: Run, module: nn.Module, args: Arguments, kwargs: Keywords) -> None:
        if run.thrifty and index in self._thrift.early and index in run.visited:
            return
        station = self._stations[index]
        x = args[0] if args and isinstance(args[0], Tensor) else tensors((args, kwargs))[0]
        if not x.numel():  # An expert or a detection head that was given nothing.
            return
        if (index, x.ndim) not in self._axes:
            self._axes[index, x.ndim] = channel_axis(station.norm, x, (args, kwargs))
        axis = self._axes[index, x.ndim]
        if axis is None:
            station.unmatched = True
        elif x.ndim > 1 and x.shape[axis] == station.norm.channels:  # Or the layer raises its usual error.
            self._visit(run, index, lambda: x if axis == 1 else x.movedim(axis, 1))

    def _visit(self, run: Run, index: int, get_input: Callable[[], Tensor]) -> None:
        station = self._stations[index]
        for module in self._thrift.release.get(index, ()):
            if module in run.inputs and (spent := run.inputs.pop(module)()) is not None:
                discard(spent)

        def measure() -> Moments:
            x = get_input()
            return station.measure(x, run.masks.match(x, label(station.norm.name)), run.batch.samples)

        run.visitor(run, index, measure)
        run.visited.add(index)


@contextmanager
def tapped(caller: Caller, stations: Sequence[Station], thrift: Thrift | None = None) -> Iterator[Taps]:
    with ExitStack() as stack:
        yield Taps(caller, stations, thrift or Thrift(), stack)
