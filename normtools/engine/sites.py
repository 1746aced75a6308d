"""Find where stored statistics are used, and hand over what each use receives.

A site is a use of statistics, not a module: supernets, sparse tensors and exported graphs all reach the
batch_norm operator without a plain call of a BatchNorm module. So the operator is watched, and its running
mean tells the layer and the slice. Hand-written layers never reach it, and are watched by module hooks.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, wrap_torch_function

from normtools.engine.masking.log import MaskLog
from normtools.formats.keys import STATISTICS
from normtools.layers import operators
from normtools.layers.channel_axis import Arguments, channel_axis, reaches_operator
from normtools.layers.operators import FIRST_ARGUMENT_ONLY, BatchNormCall, storage_of, used_channels
from normtools.layers.selections import Selections
from normtools.layers.trees import tensors
from normtools.layers.walk import Norm
from normtools.reports.base import Skipped, label

_READ_ELSEWHERE = "its buffers are read by other code than the layer or batch_norm, so their input is unknown"
_BACKWARD = ("grad", "backward")  # Behind a checkpoint they repeat calls that have been watched.
_FILLING = {"setitem", "copy", "cat", "where"}
_TO_PYTHON = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "equal", "allclose"}


class Site(NamedTuple):
    """Some channels of one layer's statistics. `layer` is its position among the watched norms."""

    layer: int
    channels: Sequence[int]  # A range, unless a mask or an index picks them.


class _Mean(NamedTuple):
    """A layer's running mean, as a copy or a vector computed from it holds it."""

    layer: int
    negated: bool


class ObserverHooks:
    """Watches some layers in any forward pass: `with hooks.attached(model), Watch(hooks, visit): model(x)`.

    Args:
        by_module: Watch the modules' inputs, whatever their forward does. A module may then be listed twice.

    Attributes:
        owners: The layer that each storage of statistics belongs to. Of layers that share one, the first.
        unmeasured: For each layer that was used in a way that cannot be measured, how.
        read_directly: Layers whose statistics took part in other arithmetic.
        from_means: Vectors computed from running means, by their storage. A model may keep one for its later forwards.
        tried: Layers that no pass has shown to be used, and whose influence on the output has been tried.
        called: Layers whose modules have been called since a Watch last cleared this.
        unknown: Buffers that batch_norm used as a running mean, though they belong to no layer that we know.
    """

    def __init__(self, norms: Sequence[Norm], by_module: bool = False) -> None:
        self.norms, self._by_module = norms, by_module
        self.statistics = [] if by_module else [norm.statistics for norm in norms]
        self.owners = {storage_of(t): layer for layer, pair in list(enumerate(self.statistics))[::-1] for t in pair}
        self.unmeasured: dict[int, str] = {}
        self.read_directly: set[int] = set()
        self.from_means: WeakKeyDictionary[Any, _Mean] = WeakKeyDictionary()
        self.tried: set[int] = set()
        self.called: set[int] = set()
        self.mask_log = MaskLog()
        self.unknown: set[str] = set()
        self.other_buffers: dict[object, str] = {}
        self._buffers: list[tuple[str, Tensor]] = []
        self._reach_operator: dict[int, bool] = {}
        self._axes: dict[tuple[int, int], int | None] = {}

    @contextmanager
    def attached(self, model: nn.Module) -> Iterator[None]:
        self._buffers = [(name, t) for name, t in model.named_buffers() if storage_of(t) not in self.owners]
        self.other_buffers = {storage_of(t): n for n, t in self._buffers if n.rpartition(".")[2] != "running_mean"}
        with ExitStack() as stack:
            for layer, norm in enumerate(self.norms):
                notice = partial(self._notice_call, layer, threading.get_ident())
                stack.enter_context(norm.module.register_forward_pre_hook(notice))
                if self._by_module or not norm.is_plain_batch_norm:
                    module = norm.module
                    stack.enter_context(module.register_forward_pre_hook(partial(_enter, layer), with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(partial(_leave, layer)))
            watched = {norm.module for norm in self.norms}
            for module in model.modules():
                # If it saw the Watch, it would leave its fast path, which gives other values at padded positions.
                opaque = isinstance(module, nn.TransformerEncoder) and watched.isdisjoint(module.modules())
                if opaque and "forward" not in vars(module):
                    vars(module)["forward"] = _as_operator(module.forward)
                    stack.callback(vars(module).pop, "forward")
            yield
        for layer, (mean, _) in enumerate(self.statistics):
            replaced = storage_of(self.norms[layer].statistics[0]) is not storage_of(mean)
            if replaced and self._reach_operator.get(layer, True):
                self.unmeasured[layer] = "the forward replaces its buffers, which hides their later uses"

    def _notice_call(self, layer: int, thread: int, module: nn.Module, args: Any) -> None:
        if threading.get_ident() != thread:
            self.unmeasured[layer] = "the model calls it in another thread, where it cannot be watched"
        else:
            self.called.add(layer)

    def owner(self, layer: int) -> int:
        return layer if self._by_module else self.owners[storage_of(self.statistics[layer][0])]

    def invalid_elsewhere(self) -> list[str]:
        """The running statistics of other layers that are not finite."""
        return [name for name, t in self._buffers if name.endswith(STATISTICS) and not t.isfinite().all()]

    def is_used(self, layer: int) -> bool:
        """Though no site has measured it."""
        return layer in self.unmeasured or layer in self.read_directly or self.mask_log.has_met(layer)

    def skipped(self, layers: Iterable[int]) -> list[Skipped]:
        """For the layers that were not measured."""
        unknown = "batch_norm uses it, but only buffers named running_mean and running_var can be changed"
        known = [Skipped(self.norms[layer].name, self._why_unmeasured(layer)) for layer in layers]
        return [*known, *(Skipped(name, unknown) for name in sorted(self.unknown))]

    def _why_unmeasured(self, layer: int) -> str:
        if self.owner(layer) != layer:
            return f"it shares the statistics of {label(self.norms[self.owner(layer)].name)}"
        if layer in self.read_directly and layer not in self.unmeasured:
            return _READ_ELSEWHERE
        if layer not in self.unmeasured and self.mask_log.has_met(layer):
            return "the mask leaves none of its positions"
        return self.unmeasured.get(layer, "not reached by the data in eval mode")

    def is_hidden(self, layer: int, x: Tensor) -> bool:
        """Whether the values of this input are out of reach, which is then noted."""
        if hidden := storage_of(x) is None:
            self.unmeasured[layer] = "it is called under vmap or another transform that hides its input"
        return hidden

    def module_input(self, layer: int, arguments: Arguments) -> Tensor | None:
        """What a hand-written layer is about to normalise. None if the operator will show that instead."""
        norm, x = self.norms[layer], next((t for t in tensors(arguments) if t.is_floating_point()), None)
        if x is None or not x.numel() or self.is_hidden(layer, x):
            return None
        if layer not in self._reach_operator:
            self._reach_operator[layer] = not self._by_module and reaches_operator(norm, arguments)
        if self._reach_operator[layer]:
            return None
        if (layer, x.ndim) not in self._axes:
            self._axes[layer, x.ndim] = channel_axis(norm, x, arguments)
        axis = self._axes[layer, x.ndim]
        if axis is None or axis >= x.ndim or x.shape[axis] != norm.size:
            self.unmeasured[layer] = "probing found no axis of its input that it normalises with the stored values"
            return None
        return x.movedim(axis, 1)


class Watch(TorchFunctionMode):
    """Follows one forward pass, and calls `visit` with each site's input, whose channels are on axis 1.

    Args:
        samples: In the batch, if known.

    Attributes:
        calls: The sites met, in order.
        path: A hash of the operations up to the latest site.
        branches: Up to there, a tensor was reduced to one number or over its samples, so the whole batch may count.
        reads_ahead: Statistics were read before their site, as by a convolution fused for QAT.
        in_aten: The site in hand is a call of torch.ops.aten.
    """

    def __init__(self, hooks: ObserverHooks, visit: Callable[["Watch", Site, Tensor], None], samples: int = 0) -> None:
        super().__init__()
        self._hooks, self._visit, self._samples = hooks, visit, samples
        self.calls: list[Site] = []
        self.path = self._path = 0
        self.branches = self._branches = self.reads_ahead = self.in_aten = False
        self._inside: set[int] = set()  # Hand-written layers that are running, and may read their own statistics.
        self._read: set[int] = set()
        self._selections = Selections()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operators.operator_name(func)
        if func is _enter:
            return self._at_module(args[0], args[2:])
        if func is _leave:
            return self._inside.discard(self._hooks.owner(args[0]))
        if name in operators.METADATA:
            return func(*args, **kwargs)
        self._path = hash((self._path, name))
        call = operators.batch_norm_call(func, args, kwargs)
        if call and self._at_operator(call, operators.is_aten(func)):
            return func(*args, **kwargs)
        self._hooks.called.clear()
        result = func(*args, **kwargs)
        for layer in () if name in _BACKWARD else self._hooks.called:
            self._hooks.unmeasured[layer] = "the model calls it where it cannot be watched, as inside torch.cond"
        if self._samples and operators.reduces_first_axis(name, args, kwargs):
            self._branches |= args[0].size(0) % self._samples == 0
        given = operators.operands(args[:1], {}) if name in FIRST_ARGUMENT_ONLY else operators.operands(args, kwargs)
        source = self._statistic(args[0]) if given and args and given[0] is args[0] else None
        picked = source is not None and self._selections.follow(func, name, args, kwargs, result, source)
        self._follow_means(name, given, result)
        self._note(name, given[1:] if picked else given, result)
        return result

    def end(self) -> None:
        """The visitor may keep this watch, and that cycle would hold its batches until the next collection."""
        del self._visit

    def _owner(self, tensor: Tensor) -> tuple[int | None, bool]:
        """The layer whose statistics this holds, and whether it is a copy of them."""
        source = self._selections.source(tensor)
        return self._hooks.owners.get(storage_of(tensor if source is None else source)), source is not None

    def _statistic(self, tensor: Tensor) -> Tensor | None:
        """The watched mean or variance that this is a view or a selection of."""
        if (layer := self._hooks.owners.get(storage := storage_of(tensor))) is None:
            return self._selections.source(tensor)
        return next(t for t in self._hooks.statistics[layer] if storage_of(t) is storage)

    def _at_module(self, layer: int, arguments: Arguments) -> None:
        if (x := self._hooks.module_input(layer, arguments)) is not None:
            self._inside.add(self._hooks.owner(layer))
            self._at_site(Site(self._hooks.owner(layer), range(x.shape[1])), x, False)

    def _at_operator(self, call: BatchNormCall, in_aten: bool) -> bool:
        """Returns whether the call is a use of watched statistics."""
        layer, copied = self._owner(call.mean)
        if layer is None and (name := self._hooks.other_buffers.get(storage_of(call.mean))):
            self._hooks.unknown.add(name)
        if layer is None or layer in self._inside:
            return False
        mean, var = self._hooks.statistics[layer]
        channels = self._selections.channels(call, (mean, var)) or used_channels(call.mean, mean)
        if channels is None or (not copied and channels != used_channels(call.var, var)):
            return False
        if call.training:
            self._hooks.unmeasured[layer] = "it normalises with each batch's own statistics in eval mode too"
        # An expert may be given nothing. For a wrong shape, the operator raises its usual error.
        elif (
            call.input.numel()
            and call.input.shape[1:2] == (len(channels),)
            and not self._hooks.is_hidden(layer, call.input)
        ):
            self._at_site(Site(layer, channels), call.input, in_aten)
            if copied:  # The copies were made before the observer acted.
                call.mean.copy_(mean.view(-1)[list(channels)])
                call.var.copy_(var.view(-1)[list(channels)])
        return True

    def _at_site(self, site: Site, x: Tensor, in_aten: bool) -> None:
        self.path, self.branches, self.in_aten = self._path, self._branches, in_aten
        self.reads_ahead |= site.layer in self._read
        self._visit(self, site, x.detach())  # The forward may be recording a graph.
        self.calls.append(site)

    def _follow_means(self, name: str, given: list[Tensor], result: object) -> None:
        """A mean that meets an activation away from a site normalises it, unless it is added back or fills a border."""
        sources = [self._mean_behind(tensor) for tensor in given]
        if not (means := [mean for mean in sources if mean and mean.layer not in self._inside]):
            return
        negated = name.strip("_") in ("sub", "rsub", "subtract", "neg") or any(mean.negated for mean in means)
        if name.strip("_") in ("add", "addcmul") and not negated and len(means) < len(given):
            return
        channels = self._hooks.statistics[means[0].layer][0].numel()
        others = (tensor for mean, tensor in zip(sources, given, strict=True) if mean is None)
        if any(t.is_nested or t.numel() > min(channels, max(t.shape, default=1)) for t in others):  # No mere vector.
            for mean in () if name.strip("_") in _FILLING else means:
                self._hooks.unmeasured.setdefault(mean.layer, _READ_ELSEWHERE)
        elif isinstance(result, Tensor) and result.ndim and (storage := storage_of(result)) is not None:
            self._hooks.from_means[storage] = _Mean(means[0].layer, negated)

    def _mean_behind(self, tensor: Tensor) -> _Mean | None:
        if (storage := storage_of(tensor)) is None:
            return None
        if (layer := self._hooks.owners.get(storage)) is None:
            return self._hooks.from_means.get(storage)
        return _Mean(layer, False) if storage is storage_of(self._hooks.statistics[layer][0]) else None

    def _note(self, name: str, given: list[Tensor], result: object) -> None:
        made = result if isinstance(result, Tensor) else None
        self._branches |= name in _TO_PYTHON or (made is not None and not made.ndim and any(t.ndim for t in given))
        for tensor in given:
            layer, copied = self._owner(tensor)
            if layer is None or layer in self._inside:
                continue
            changed = copied and name.endswith("_") and not name.endswith("__")
            if changed or made is None or storage_of(made) is not storage_of(tensor):
                self._selections.forget(tensor)
                self._read.add(layer)
                self._hooks.read_directly.add(layer)


# torch hands a call of such a function to the innermost mode, which is the Watch of the pass in hand.
_as_operator = wrap_torch_function(lambda *args, **kwargs: (None,))


@_as_operator
def _enter(layer: int, module: nn.Module, args: Any, kwargs: Any) -> None:
    """A call of a watched module begins."""


@_as_operator
def _leave(layer: int, module: nn.Module, args: Any, output: Any) -> None:
    """It ends."""
