"""Hooks that show the engine what each station receives, and the one way in which batches are run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from greenlet import getcurrent
from torch import Tensor, nn

from normtools.data.batches import Batch, Caller
from normtools.engine.masks import WINDOWED, Masks
from normtools.engine.moments import Moments
from normtools.engine.stations import Station
from normtools.layers.channel_axis import channel_axis
from normtools.layers.trees import tensors
from normtools.reports.base import label


class Enough(BaseException):
    """Ends a forward pass early. Not an Exception, so that the model's own handlers let it by."""


@dataclass(eq=False)
class Run:
    """One forward pass in progress."""

    batch: Batch
    masks: Masks
    visited: set[int] = field(default_factory=set)


# Gets the pass, the station's index, and a function that measures the station's input.
Visitor = Callable[[Run, int, Callable[[], Moments]], None]


class Taps:
    def __init__(self, caller: Caller, stations: Sequence[Station]) -> None:
        self._caller, self._stations = caller, stations
        self._runs: dict[Any, tuple[Run, Visitor]] = {}
        self._axes: dict[tuple[int, int], int | None] = {}
        self._stack = ExitStack()
        self._carrying = False

    def run(self, batch: Batch, visitor: Visitor) -> Any:
        """The model's output, or None if the visitor had enough."""
        if batch.masks and not self._carrying:
            self._carrying = True
            for module in self._caller.model.modules():
                if isinstance(module, WINDOWED):
                    self._stack.enter_context(module.register_forward_hook(self._carry))
        self._runs[getcurrent()] = Run(batch, Masks(batch.masks, self._caller.device)), visitor
        try:
            return self._caller(batch)
        except Enough:
            return None
        finally:
            del self._runs[getcurrent()]

    def _carry(self, module: nn.Module, args: tuple[Any, ...], output: object) -> None:
        if (current := self._runs.get(getcurrent())) and args and isinstance(output, Tensor):
            current[0].masks.carry(module, args[0].shape[2:], output.shape[2:])

    def _hook(self, index: int) -> Callable[..., None]:
        station = self._stations[index]

        def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if (current := self._runs.get(getcurrent())) is None:
                return
            run, visitor = current
            x = args[0] if args and isinstance(args[0], Tensor) else tensors((args, kwargs))[0]
            if not x.numel():  # An expert or a detection head that was given nothing.
                return
            if (index, x.ndim) not in self._axes:
                self._axes[index, x.ndim] = channel_axis(station.norm, x, (args, kwargs))
            axis = self._axes[index, x.ndim]
            if axis is None:
                station.unmatched = True
                return
            if x.ndim < 2 or x.shape[axis] != station.norm.channels:
                return  # The layer itself is about to raise the usual error.
            x = x if axis == 1 else x.movedim(axis, 1)
            visitor(
                run,
                index,
                lambda: station.measure(x, run.masks.match(x, label(station.norm.name)), run.batch.samples),
            )
            run.visited.add(index)

        return hook


@contextmanager
def tapped(caller: Caller, stations: Sequence[Station]) -> Iterator[Taps]:
    taps = Taps(caller, stations)
    with taps._stack as stack:
        for index, station in enumerate(stations):
            stack.enter_context(station.module.register_forward_pre_hook(taps._hook(index), with_kwargs=True))
        yield taps
