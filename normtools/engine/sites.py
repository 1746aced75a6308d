"""Find where stored statistics are used, and hand over what each use receives.

A site is a use of statistics, not a module: supernets, sparse tensors and exported graphs all reach the
batch_norm operator without a plain call of a BatchNorm module. So the operator is watched, and its running
mean tells the layer and the slice. Hand-written layers never reach it, and are watched by module hooks.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import wrap_torch_function

from normtools.engine.channel_axis import Arguments, channel_axis, reaches_operator
from normtools.engine.selections import Selections
from normtools.layers.catalog import statistics_keys
from normtools.layers.operators import BatchNormCall, batch_norm_call, operator_name, storage_of, used_channels
from normtools.layers.walk import Norm
from normtools.running.trees import tensors
from normtools.running.undo import FunctionMode


class Site(NamedTuple):
    """Some channels of one layer's statistics. `layer` is its position among the watched norms."""

    layer: int
    channels: Sequence[int]  # A range, unless a mask or an index picks them.


Visit = Callable[[Site, Tensor], None]  # Gets a site's input, with the channels on axis 1.


class Sites:
    """Finds the sites of some layers: `with sites.attached(model), sites.watching(visit): model(x)`.

    Args:
        by_module: Watch the modules' inputs, whatever their forward does. A module may then be listed twice.

    Attributes:
        statistics: Each layer's running mean and variance.
        unmeasured: For each layer that was used in a way that cannot be measured, how.
        unknown: Buffers that batch_norm used as a running mean, though they belong to no layer that we know.
    """

    def __init__(self, norms: Sequence[Norm], by_module: bool = False) -> None:
        self.norms, self._by_module = norms, by_module
        self.statistics = [] if by_module else [norm.statistics for norm in norms]
        self.unmeasured: dict[int, str] = {}
        self.unknown: set[str] = set()
        self._owners = {storage_of(t): layer for layer, pair in list(enumerate(self.statistics))[::-1] for t in pair}
        self._selections = Selections([t for pair in self.statistics for t in pair])
        self._other_buffers: dict[object, str] = {}
        self._unseen_calls: Counter[int] = Counter()  # Of plain layers, that the operator has not shown.
        self._inside: set[int] = set()  # Hand-written layers that are running.
        self._reach_operator: dict[int, bool] = {}
        self._axes: dict[tuple[int, int], int | None] = {}

    def owner(self, layer: int) -> int:
        """Return the first of the layers that share this one's statistics."""
        return layer if self._by_module else self._owners[storage_of(self.statistics[layer][0])]

    @contextmanager
    def attached(self, model: nn.Module) -> Iterator[None]:
        """Hook the layers for one pass over the data."""
        buffers = dict(model.named_buffers())
        statistics = statistics_keys(model, buffers)
        self._other_buffers = {storage_of(t): name for name, t in buffers.items() if name not in statistics}
        self._unseen_calls.clear()
        with ExitStack() as stack:
            for layer, norm in enumerate(self.norms):
                module = norm.module
                if norm.is_plain_batch_norm and not self._by_module:
                    stack.enter_context(module.register_forward_pre_hook(partial(self._count_call, layer)))
                else:
                    stack.enter_context(module.register_forward_pre_hook(partial(_enter, layer), with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(partial(_leave, layer)))
            watched = {norm.module for norm in self.norms}
            for module in model.modules():
                # If it saw the mode, it would leave its fast path, which gives other values at padded positions.
                opaque = isinstance(module, nn.TransformerEncoder) and watched.isdisjoint(module.modules())
                if opaque and "forward" not in vars(module):
                    vars(module)["forward"] = _as_operator(module.forward)
                    stack.callback(vars(module).pop, "forward")
            yield
        for layer in +self._unseen_calls:
            self.unmeasured[layer] = "the model calls it where it cannot be watched, as in torch.cond or another thread"
        for layer, (mean, _) in enumerate(self.statistics):
            replaced = storage_of(self.norms[layer].statistics[0]) is not storage_of(mean)
            if replaced and self._reach_operator.get(layer, True):
                self.unmeasured[layer] = "the forward replaces its buffers, which hides their later uses"

    def watching(self, visit: Visit) -> FunctionMode:
        """Return a context for one forward, which calls `visit` at each site before the layer runs."""
        self._inside.clear()
        return _Intercept(partial(self._at_operation, visit))

    def _count_call(self, layer: int, module: nn.Module, args: Any) -> None:
        self._unseen_calls[self.owner(layer)] += 1

    def _at_operation(self, visit: Visit, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is _enter:
            return self._at_module(visit, args[0], args[2:])
        if func is _leave:
            return self._inside.discard(self.owner(args[0]))
        if call := batch_norm_call(func, args, kwargs):
            self._at_batch_norm(visit, call)
        result = func(*args, **kwargs)
        self._selections.follow(func, operator_name(func), args, kwargs, result)
        return result

    def _at_batch_norm(self, visit: Visit, call: BatchNormCall) -> None:
        source = self._selections.source(call.mean)
        layer = self._owners.get(storage_of(call.mean if source is None else source))
        if layer is None and (name := self._other_buffers.get(storage_of(call.mean))):
            self.unknown.add(name)
        if layer is None or layer in self._inside:
            return
        self._unseen_calls[layer] -= 1
        mean, var = self.statistics[layer]
        channels = self._selections.channels(call, (mean, var)) or used_channels(call.mean, mean)
        if channels is None or (source is None and channels != used_channels(call.var, var)):
            return
        if call.training:
            self.unmeasured[layer] = "it normalises with each batch's own statistics in eval mode too"
        elif call.input.shape[1:2] == (len(channels),) and self._has_values(layer, call.input):
            visit(Site(layer, channels), call.input.detach())  # The forward may be recording a graph.
            if source is not None:  # The copies were made before `visit` wrote new statistics.
                call.mean.copy_(mean.view(-1)[list(channels)])
                call.var.copy_(var.view(-1)[list(channels)])

    def _at_module(self, visit: Visit, layer: int, arguments: Arguments) -> None:
        norm, x = self.norms[layer], next((t for t in tensors(arguments) if t.is_floating_point()), None)
        if x is None or not self._has_values(layer, x):
            return
        if layer not in self._reach_operator:
            self._reach_operator[layer] = not self._by_module and reaches_operator(norm, arguments)
        if self._reach_operator[layer]:
            return
        if (layer, x.ndim) not in self._axes:
            self._axes[layer, x.ndim] = channel_axis(norm, x, arguments)
        axis = self._axes[layer, x.ndim]
        if axis is None or axis >= x.ndim or x.shape[axis] != norm.size:
            self.unmeasured[layer] = "probing found no axis of its input that it normalises with the stored values"
            return
        self._inside.add(self.owner(layer))
        visit(Site(self.owner(layer), range(norm.size)), x.detach().movedim(axis, 1))

    def _has_values(self, layer: int, x: Tensor) -> bool:
        """Return False for an empty input, as an idle expert gets, and for one whose values are out of reach."""
        if storage_of(x) is None:
            self.unmeasured[layer] = "it is called under vmap or another transform that hides its input"
            return False
        return x.numel() > 0


class _Intercept(FunctionMode):
    def __init__(self, handle: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})


# torch hands a call of such a function to the innermost mode, and runs that mode's own operations unwatched.
_as_operator = wrap_torch_function(lambda *args, **kwargs: (None,))


@_as_operator
def _enter(layer: int, module: nn.Module, args: Any, kwargs: Any) -> None:
    """Mark that a call of a watched module begins."""


@_as_operator
def _leave(layer: int, module: nn.Module, args: Any, output: Any) -> None:
    """Mark that a call of a watched module ends."""
