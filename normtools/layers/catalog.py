"""Look a module up among the known and the registered norm classes."""

import inspect
from collections.abc import Iterable
from dataclasses import replace
from typing import get_args

from torch import Tensor, nn

from normtools.errors import ArgumentError, ModelError, some
from normtools.formats.classes import USUAL, Entry, Reduces, built_in, declared_channels
from normtools.formats.keys import STATISTICS, join
from normtools.reports.inspection import Kind

_registered: dict[type, Entry] = {}


def register(
    cls: type[nn.Module],
    kind: Kind = "batch",
    *,
    reduces: Reduces | None = None,
    centered: bool | None = None,
    rank: int | None = None,
    eps: str | float | None = None,
    groups: str | None = None,
    fused: bool = False,
    statistics: tuple[str, str] = STATISTICS,
) -> None:
    """Teach the catalog a norm class and its subclasses.

    A class registered as `batch` or `frozen_batch` can be swapped, frozen and folded, once its outputs
    have been checked against torch's BatchNorm.

    Args:
        kind: `batch`, `frozen_batch`, `layer`, `rms`, `group`, `instance` or `other`.
        reduces: `all but C`, `all but last`, `C`, `last`, `spatial`, `group` or `none`. Default: as the kind.
        centered: Whether it subtracts a mean. Default: the usual for the kind.
        rank: The rank of its input, if it takes only one.
        eps: The name of the attribute that holds eps, or eps itself.
        groups: The name of the attribute that holds the number of groups.
        fused: It applies its child modules `drop` and `act` after normalising.
        statistics: The names of the attributes that hold its running mean and its running variance, in that order.

    Example:
        >>> class Scale(torch.nn.Module): ...
        >>> nt.register(Scale, "rms", eps=1e-6)
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise ArgumentError(f"register takes a subclass of torch.nn.Module, not {cls!r}; pass the class itself")
    if kind not in USUAL:
        raise ArgumentError(f"kind is {kind!r}; choose from {', '.join(USUAL)}")
    if reduces not in (None, *get_args(Reduces)):
        raise ArgumentError(f"reduces is {reduces!r}; choose from {', '.join(get_args(Reduces))}")
    if not _are_two_names(statistics):
        raise ArgumentError(f"statistics is {statistics!r}; name the mean and the variance, as in ('mean', 'var')")
    usual = USUAL[kind]
    centered = usual.centered if centered is None else centered
    entry = Entry(kind, reduces or usual.reduces, centered, rank, eps, groups or usual.groups, fused)
    _registered[cls] = replace(entry, statistics=(statistics[0], statistics[1]))


def _are_two_names(names: object) -> bool:
    match names:
        case [str() as first, str() as second]:
            return first != second
    return False


def lookup(module: nn.Module) -> Entry | None:
    """Return the entry of the most specific known class, or a tentative one for a module with statistics."""
    overridden = has_own_forward(module)
    for cls in type(module).__mro__:
        if entry := _registered.get(cls) or built_in(cls.__module__, cls.__name__):
            _require_statistics(module, entry)
            # A base class proves nothing about a new forward: LayerNorm2d reduces C, not the last axis.
            return replace(entry, reduces=None, centered=None, rank=None, trusted=False) if overridden else entry
        overridden |= "forward" in vars(cls)
    if running_statistics(module):
        return Entry("frozen_batch" if "weight" in module._buffers else "batch", trusted=False)
    return None


def _require_statistics(module: nn.Module, entry: Entry) -> None:
    """Raise ModelError for a misspelt name, since the layer would pass as one without statistics."""
    if entry.statistics != STATISTICS and (absent := [name for name in entry.statistics if not hasattr(module, name)]):
        held = some([*module._buffers, *module._parameters]) or "no tensors"
        raise ModelError(
            f"{type(module).__name__} has no {some(absent)}, but holds {held}; correct statistics= in nt.register"
        )


def statistics_names(module: nn.Module) -> tuple[str, str]:
    """Return the names under which the module would keep a running mean and variance."""
    return next((_registered[cls].statistics for cls in type(module).__mro__ if cls in _registered), STATISTICS)


def statistics_keys(model: nn.Module, keys: Iterable[str]) -> set[str]:
    """Return those of the model's state dict keys that name running statistics."""
    modules = model.named_modules(remove_duplicate=False)
    named = {join(path, name) for path, module in modules for name in statistics_names(module)}
    return {key for key in keys if key in named or key.endswith(STATISTICS)}


def accelerate_hook(module: nn.Module) -> object:
    hook = vars(module).get("_hf_hook")
    return hook if type(hook).__module__.startswith("accelerate.") else None


def has_own_forward(module: nn.Module) -> bool:
    """Return True if the instance overrides its class's forward, other than by accelerate's placing or casting."""
    forward = vars(module).get("forward")
    if accelerate_hook(module):
        forward = vars(module).get("_old_forward")
    if forward is not None and forward is vars(module).get("forward"):
        forward = vars(module).get("_original_forward", forward)
    original = inspect.getattr_static(type(module), "forward")
    return forward is not None and getattr(forward, "__func__", None) is not original


def own_tensor(module: nn.Module, *names: str) -> Tensor | None:
    """Return the first named tensor that the module itself holds. Wrappers that forward attributes hold none.

    `running_mean` and `running_var` stand for the module's statistics, under whatever names they were registered.
    """
    registered = dict(zip(STATISTICS, statistics_names(module), strict=True))
    for name in (registered.get(name, name) for name in names):
        for store in (module._parameters, module._buffers, vars(module), vars(type(module))):
            if name in store and isinstance(value := getattr(module, name, None), Tensor):
                return value
    return None


def running_statistics(module: nn.Module) -> tuple[Tensor, Tensor] | None:
    mean, var = own_tensor(module, "running_mean"), own_tensor(module, "running_var")
    return None if mean is None or var is None else (mean, var)


def channels_of(module: nn.Module) -> int | None:
    if (size := declared_channels(module)) is not None:
        return size or None  # A lazy layer has 0 until it has run.
    vector = own_tensor(module, "running_var", "weight", "gamma")
    return None if vector is None else vector.numel()
