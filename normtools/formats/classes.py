"""What each known norm class computes. Classes are listed by name, so that a pickle can be looked up too."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from normtools.formats.keys import STATISTICS
from normtools.reports.inspection import Kind, NormRecord

Reduces = Literal["all but C", "all but last", "C", "last", "spatial", "group", "none"]
BATCH_KINDS: tuple[Kind, ...] = ("batch", "frozen_batch")
PER_SAMPLE_KINDS: tuple[Kind, ...] = ("instance", "group", "batch")  # The last, if it tracks no statistics.
PER_POSITION_KINDS: tuple[Kind, ...] = ("layer", "rms")
FUSED = ("drop", "act")
_EPS_NAMES = ("eps", "variance_epsilon", "epsilon")


@dataclass(frozen=True)
class Entry:
    """What a class computes.

    Attributes:
        rank: The rank of its input, if there is only one.
        eps: The attribute that holds eps, or its fixed value. None looks under the usual names.
        fused: It applies its children `drop` and `act` after normalising.
        trusted: The module's forward is the one that this entry describes.
        untouchable: Why no operation may change it.
        statistics: The attributes that hold its running mean and variance.
    """

    kind: Kind
    reduces: Reduces | None = None
    centered: bool | None = None
    rank: int | None = None
    eps: str | float | None = None
    groups: str | None = None
    fused: bool = False
    trusted: bool = True
    untouchable: str | None = None
    statistics: tuple[str, str] = STATISTICS


USUAL: dict[Kind, Entry] = {
    "batch": Entry("batch", "all but C", True),
    "frozen_batch": Entry("frozen_batch", "none", True),
    "layer": Entry("layer", "last", True),
    "rms": Entry("rms", "last", False),
    "group": Entry("group", "group", True, groups="num_groups"),
    "instance": Entry("instance", "spatial", True),
    "other": Entry("other"),
}
_BATCH, _FROZEN, _LAYER, _RMS, _GROUP, _INSTANCE, _OTHER = USUAL.values()
_LAYER_2D, _RMS_2D = replace(_LAYER, reduces="C", rank=4), replace(_RMS, reduces="C", rank=4)
_QUANTISED = replace(_FROZEN, untouchable="it is quantised; run this before quantising")


def _fused(entry: Entry) -> Entry:
    return replace(entry, fused=True)


# Package, then a pattern for the names of its classes.
_BUILT_IN: dict[str, dict[str, Entry]] = {
    "torch.ao": {r"_?BatchNorm(\dd)?|BNReLU\dd": _QUANTISED},
    "torch.nn": {
        "_BatchNorm|BatchNorm1d|SyncBatchNorm": _BATCH,
        "BatchNorm2d": replace(_BATCH, rank=4),
        "BatchNorm3d": replace(_BATCH, rank=5),
        "_InstanceNorm": _INSTANCE,
        "InstanceNorm1d": replace(_INSTANCE, rank=3),
        "InstanceNorm2d": replace(_INSTANCE, rank=4),
        "InstanceNorm3d": replace(_INSTANCE, rank=5),
        "GroupNorm": _GROUP,
        "LayerNorm": _LAYER,
        "RMSNorm": _RMS,
        "LocalResponseNorm|CrossMapLRN2d": Entry("other", "C", False),
    },
    "torchvision": {"FrozenBatchNorm2d": replace(_FROZEN, rank=4), "LayerNorm2d": _LAYER_2D},
    "timm": {
        "BatchNormAct2d": replace(_BATCH, rank=4, fused=True),
        "SyncBatchNormAct": _fused(_BATCH),
        "FrozenBatchNormAct2d": replace(_FROZEN, rank=4, fused=True),
        # These two do more than one plain norm, so they are described but never replaced.
        "SplitBatchNorm2d|InplaceAbn": replace(_BATCH, rank=4, trusted=False),
        "GroupNorm1?": _GROUP,
        "GroupNorm1?Act": _fused(_GROUP),
        "LayerNorm(Fp32)?": _LAYER,
        "LayerNormAct(Fp32)?": _fused(_LAYER),
        "LayerNorm(Exp)?2d(Fp32)?": _LAYER_2D,
        "LayerNormAct2d(Fp32)?": _fused(_LAYER_2D),
        "RmsNorm(Fp32)?": _RMS,
        "RmsNormAct(Fp32)?": _fused(_RMS),
        "RmsNorm2d(Fp32)?": _RMS_2D,
        "RmsNormAct2d(Fp32)?": _fused(_RMS_2D),
        "SimpleNorm(Fp32)?": Entry("other", "last", False),
        "SimpleNorm2d(Fp32)?": Entry("other", "C", False, rank=4),
        r"EvoNorm2dB\d": Entry("other", "all but C", False, rank=4),
        r"EvoNorm2dS\da?": Entry("other", "group", False, rank=4, groups="groups"),
        "FilterResponseNorm(Tlu|Act)2d": Entry("other", "spatial", False, rank=4),
        "GlobalResponseNorm": Entry("other", None, False, rank=4),
    },
    "transformers": {
        r"\w+FrozenBatchNorm2d": replace(_FROZEN, rank=4, eps=1e-5),
        "(Llama|Mamba|Gemma)RMSNorm|T5LayerNorm": _RMS,
        "(Cohere|Olmo)LayerNorm": _LAYER,
    },
    "normtools": {
        "FrozenBatchNorm": _fused(_FROZEN),
        "AnyRankBatchNorm|SyncBatchNormAct": _fused(_BATCH),
        "LastAxisBatchNorm": replace(_BATCH, reduces="all but last", fused=True),
        "BiasedRMSNorm": _fused(_RMS),
        "GroupNormAct": _fused(_GROUP),
        "InstanceNormAct": _fused(_INSTANCE),
        "ChannelLayerNorm": replace(_LAYER, reduces="C", fused=True),
        "ChannelRMSNorm": replace(_RMS, reduces="C", fused=True),
    },
}


def built_in(module: str, name: str) -> Entry | None:
    for package, entries in _BUILT_IN.items():
        if module.startswith(package + "."):
            return next((entry for names, entry in entries.items() if re.fullmatch(names, name)), None)
    return None


def eps_attribute(module: object, entry: Entry) -> str | None:
    names = (entry.eps,) if isinstance(entry.eps, str) else _EPS_NAMES
    return next((name for name in names if isinstance(getattr(module, name, None), (int, float))), None)


def eps_of(module: object, entry: Entry) -> float | None:
    if name := eps_attribute(module, entry):
        return float(getattr(module, name))
    return None if isinstance(entry.eps, str) else entry.eps


def axes_of(module: object, entry: Entry, rank: int | None, channels: int | None) -> tuple[int, ...] | None:
    """Return the axes that the layer reduces in training, for an input of this rank."""
    if entry.reduces in ("none", "C"):
        return () if entry.reduces == "none" else (1,)
    if rank is None or entry.reduces is None:
        return None
    if entry.reduces == "last":
        return tuple(range(rank - trailing_dims(module), rank))
    if entry.reduces == "all but last":
        return tuple(range(rank - 1))
    if entry.reduces == "group" and groups_of(module, entry) != channels:
        return tuple(range(1, rank))
    return ((0,) if entry.reduces == "all but C" else ()) + tuple(range(2, rank))


def trailing_dims(module: object) -> int:
    shape = getattr(module, "normalized_shape", None)
    return len(shape) if isinstance(shape, (tuple, list)) else 1


def groups_of(module: object, entry: Entry) -> int | None:
    groups = getattr(module, entry.groups, None) if entry.groups else None
    return groups if isinstance(groups, int) else None


def declared_channels(module: object) -> int | None:
    for name in ("num_features", "num_channels", "normalized_shape"):
        size = getattr(module, name, None)
        size = size[-1] if isinstance(size, (tuple, list)) and size else size
        if isinstance(size, int):
            return size
    return None


def settings_of(name: str, module: object, entry: Entry, channels: int | None, rank: int | None = None) -> NormRecord:
    """Return a norm's settings from its entry and attributes. The module may be a real or a pickled one."""
    momentum, depth = getattr(module, "momentum", None), trailing_dims(module)
    return NormRecord(
        name=name,
        kind=entry.kind,
        channels=channels,
        axes=axes_of(module, entry, rank or entry.rank, channels),
        reduces=f"last {depth}" if entry.reduces == "last" and depth > 1 else entry.reduces,
        centered=entry.centered,
        eps=eps_of(module, entry),
        groups=groups_of(module, entry),
        momentum=float(momentum) if isinstance(momentum, (int, float)) else None,
        statistics=None if entry.statistics == STATISTICS else entry.statistics,
    )
