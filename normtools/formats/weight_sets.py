"""The sets of weights in a checkpoint, such as a model and its average, and the choice among them."""

import re
from collections.abc import Mapping
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

from normtools.errors import CheckpointError, some, warn
from normtools.formats.keys import canonical, join, unwrapped
from normtools.formats.storage import StoredTensor

if TYPE_CHECKING:
    from normtools.formats.unpickling import Global

# The keys under which trainers put the model, as opposed to a loss or a discriminator.
PREFERRED = ("state_dict_ema", "model_ema", "ema_state_dict", "ema", "state_dict", "model_state_dict", "model", "net")
_AVERAGED = re.compile(r"(?<![a-z])ema|ema(?![a-z])", re.IGNORECASE)


class PickledModule(NamedTuple):
    """One module as a pickle describes it. `tensors` includes the buffers that a state dict leaves out."""

    cls: "Global"
    settings: dict[str, Any]
    tensors: dict[str, StoredTensor]
    parameters: set[str]
    children: dict[str, "Global | None"]
    identity: int


class Weights(NamedTuple):
    """One model's tensors.

    Attributes:
        route: The keys, positions and attributes that lead to it from the top of the file.
        modules: For a pickled module, each part by its path. Empty for a state dict.
        prefix: If it is only a part of a state dict, how its keys begin.
    """

    route: tuple[str | int, ...]
    tensors: dict[str, StoredTensor]
    modules: Mapping[str, PickledModule] = {}
    prefix: str = ""

    @property
    def place(self) -> str:
        """The name of the whole state dict."""
        return join(*map(str, self.route)) or "model"

    @property
    def name(self) -> str:
        return self.prefix or self.place


class _QualifiedPart(Weights):
    """A part whose prefix needs the name of its state dict too, since another may have the same."""

    @property
    def name(self) -> str:
        return f"{self.place}.{self.prefix}"


def choose(found: list[Weights], name: str | None, source: object) -> Weights:
    """Return the set with this name or key prefix. A name is needed unless only one set can be the model."""
    names = [each.name for each in found]
    if name is not None:
        averaged = [each for each in found if _AVERAGED.search(each.name)]
        short = {"ema": averaged, "model": [each for each in found if not _AVERAGED.search(each.name)]}
        matches = [each for each in found if each.name == (name or "model")] or short.get(name)
        matches = matches or _under_prefix(found, name.removesuffix(".") + ".", source)
        if not matches:
            raise CheckpointError(f"{source} has no weights called {name}; it holds {some(names, 8)}")
        return matches[0]
    if len(found) > 1:
        if names[0] not in PREFERRED or any(_are_rivals(found[0], other) for other in found[1:]):
            raise CheckpointError(
                f"{source} holds several state dicts ({some(names, 8)}); choose one with --weights or weights="
            )
        warn(
            f"took {names[0]} from {source}, which also holds {some(names[1:])}; --weights (weights= in Python) chooses"
        )
    return found[0]


def _are_rivals(first: Weights, other: Weights) -> bool:
    """Return True if the other set may be another version of the first, as a model is of its average."""
    if [t.place for t in first.tensors.values()] == [t.place for t in other.tensors.values()]:
        return False  # The same tensors under two names.
    own, theirs = ({(canonical(key), t.shape) for key, t in each.tensors.items()} for each in (first, other))
    return other.name in PREFERRED or bool(_AVERAGED.search(other.name)) or 2 * len(own & theirs) > len(own)


def _under_prefix(found: list[Weights], prefix: str, source: object) -> list[Weights]:
    """Return each set's tensors under a key prefix, as when one state dict holds a network and its average.

    The prefix may begin with the name of its set, as `teacher.backbone.` does.
    """
    inside = [(each, prefix.removeprefix(f"{each.place}.")) for each in found if prefix.startswith(f"{each.place}.")]
    parts = [part for each in found if (part := _part(each, prefix))]
    parts = parts or [_QualifiedPart(*part) for each, rest in inside if (part := _part(each, rest))]
    if any(_are_rivals(parts[0], other) for other in parts[1:]):
        choices = [f"{each.place}.{prefix}" for each in parts]
        raise CheckpointError(
            f"{source} has {prefix} in several state dicts; choose among {some(choices, 8)} with --weights or weights="
        )
    return parts


def _part(weights: Weights, prefix: str) -> Weights | None:
    """Return the tensors under a prefix, which may leave out the segments that wrappers add. None if there are none."""
    tensors = {key: tensor for key, tensor in weights.tensors.items() if key.startswith(prefix)}
    if tensors:
        return weights._replace(tensors=tensors, prefix=prefix)
    tensors = {key: tensor for key, tensor in weights.tensors.items() if unwrapped(key).startswith(prefix)}
    if not tensors:
        return None
    beginnings = accumulate(f"{segment}." for segment in next(iter(tensors)).split("."))
    return weights._replace(tensors=tensors, prefix=next(each for each in beginnings if unwrapped(each) == prefix))
