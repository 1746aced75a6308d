"""Read the state dict in a checkpoint, and match its keys to a model's."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from normtools.data.file_tensors import read_tensor
from normtools.errors import CheckpointError, ModelError, brief, printable, some
from normtools.formats.checkpoint import Checkpoint
from normtools.formats.keys import COUNTER, STATISTICS, canonical, join, unwrapped, wrapper_prefixes
from normtools.formats.stamps import Stamps, require_unchanged
from normtools.formats.storage import StoredTensor
from normtools.formats.weight_sets import Weights
from normtools.layers.walk import wrapped_child

State = dict[str, Tensor]
EXTRA_STATE = "_extra_state"  # The key of whatever a module's get_extra_state() returns.
IF_EDITED = "if its norms were swapped or folded, give the file that normtools saved then as --edits (edits= in Python)"


class FileState(dict[str, Tensor]):
    """A state dict, with the stamps of the files that it was read from."""

    def __init__(self, tensors: State, stamps: Stamps) -> None:
        super().__init__(tensors)
        self.stamps = stamps


class SeveralCopiesError(CheckpointError):
    """A state dict holds the model under several prefixes. Its one argument lists them."""

    def __str__(self) -> str:
        return printable(
            f"the checkpoint holds the model more than once, under {some(self.args[0], 8)}; "
            "give one of those, with its dot, as --weights (weights= in Python)"
        )


def read_state(checkpoint: Checkpoint, weights: Weights) -> FileState:
    try:
        return FileState(_read_tensors(checkpoint, weights), checkpoint.stamps)
    finally:  # Also after an error, whose true cause this would be.
        require_unchanged(checkpoint.stamps)


def _read_tensors(checkpoint: Checkpoint, weights: Weights) -> State:
    if checkpoint.is_torch:
        return {key: read_tensor(tensor, f"{key} in {checkpoint.path}") for key, tensor in weights.tensors.items()}
    state: State = {}
    for file in checkpoint.files:
        try:
            state.update(load_file(file))  # It maps the file, so large weights are not held twice.
        except SafetensorError as error:
            raise CheckpointError(
                f"{file} is not valid safetensors ({brief(error)}); download or save it again"
            ) from None
    return state


def plain_state(model: nn.Module) -> State:
    """Return the model's state dict, holding its own tensors and not copies, under `plain_keys`."""
    state = model.state_dict(keep_vars=True)
    return {name: state[key] for key, name in plain_keys(model, state).items()}


def cast_for_file(key: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a contiguous CPU copy in this dtype. safetensors takes neither channels-last nor tied tensors."""
    copy = tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    if dtype != tensor.dtype and (copy.double().isfinite() != tensor.isfinite().cpu()).any():
        raise ModelError(
            f"{key} reaches {float(tensor.detach().abs().max()):.3g}, which overflows the checkpoint's {dtype}; "
            "convert it to float32 first"
        )
    return copy


def plain_keys(model: nn.Module, keys: Collection[str]) -> dict[str, str]:
    """Map each of the model's keys to the key without wrapper segments. A real child called `module` stays."""
    modules = model.named_modules(remove_duplicate=False)
    real = {join(path, child) for path, module in modules if (child := wrapped_child(module))}
    return {key: unwrapped(key, real) for key in keys}


def match_keys(state: Collection[str], wanted: Collection[str]) -> dict[str, str]:
    """Map each wanted key that the file has to the file's key, which may differ by wrappers and a prefix."""
    # Whole-model wrappers first, since only that can tell them from a real child called `module`.
    for wrapper in wrapper_prefixes(state):
        if all(wrapper + key in state for key in wanted if not key.endswith(COUNTER)):
            return {key: wrapper + key for key in wanted if wrapper + key in state}
    spellings: dict[str, list[str]] = {}
    for key in state:
        spellings.setdefault(canonical(key), []).append(key)
    targets = Counter(map(canonical, wanted))
    prefix, matches = _likeliest_prefix(spellings, targets), {}
    for key in wanted:
        found = spellings.get(prefix + canonical(key), [])
        if len(found) == 1 and targets[canonical(key)] == 1:
            matches[key] = found[0]
        elif prefix + key in found:
            matches[key] = prefix + key
    return matches


def _likeliest_prefix(keys: Collection[str], targets: Counter[str]) -> str:
    """Return the prefix under which the file has the most of the target keys."""
    prefixes = Counter(
        key[:cut] for key in keys for cut in (0, *(m.end() for m in re.finditer(r"\.", key))) if key[cut:] in targets
    )
    ranking = sorted(prefixes, key=lambda prefix: (-prefixes[prefix], len(prefix)))
    best = ranking[0] if ranking else ""
    rivals = [prefix for prefix in ranking if prefixes[prefix] == prefixes[best] and not prefix.startswith(best)]
    if rivals and prefixes[best] >= targets.total() / 2:
        raise SeveralCopiesError([best, *rivals])
    return best


def prefix_of(keys: Mapping[str, str]) -> str:
    """Return the file's prefix, without wrapper segments, from the result of `match_keys`."""
    return next((canonical(key).removesuffix(canonical(name)) for name, key in keys.items()), "")


class Fit(NamedTuple):
    """How a file's keys match a model's.

    Attributes:
        keys: The file's key for each of the model's.
        missing: The model's keys that the file lacks.
        unused: The file's keys outside the model's prefix.
    """

    keys: dict[str, str]
    missing: list[str]
    unused: list[str]


def fit_keys(stored: Mapping[str, Tensor | StoredTensor], own: Mapping[str, Any], source: object, remedy: str) -> Fit:
    """Match a file's tensors to a model's `plain_state`. Wrong shapes and spare tensors are errors."""
    own = {name: value for name, value in own.items() if isinstance(value, Tensor) or not name.endswith(EXTRA_STATE)}
    keys = match_keys(stored, list(own))
    for name, key in keys.items():
        if problem := _misshapen(name, stored[key], own[name]):
            raise CheckpointError(f"{source} does not fit the model: {problem}; {remedy}")
    prefix = prefix_of(keys)
    by_tensor = {id(own[name]): key for name, key in keys.items()}  # Savers may drop tied aliases.
    keys |= {name: by_tensor[id(t)] for name, t in own.items() if name not in keys and id(t) in by_tensor}
    missing = [name for name in own if name not in keys and not name.endswith(COUNTER)]
    used = set(keys.values())
    unused = [key for key in stored if key not in used and not key.endswith((COUNTER, "n_averaged"))]
    if extra := [key for key in unused if canonical(key).startswith(prefix)]:
        lacks = f", and lacks {some(missing)}" if missing else ""
        raise CheckpointError(
            f"{source} does not fit the model: it has {some(extra)} to spare{lacks}; {remedy_for(missing, remedy)}"
        )
    return Fit(keys, missing, unused)


def _misshapen(name: str, stored: Tensor | StoredTensor, own: Tensor) -> str | None:
    if name.endswith(COUNTER) or nn.parameter.is_lazy(own) or tuple(own.shape) == tuple(stored.shape):
        return None
    return f"{name} is {tuple(stored.shape)} in the file and {tuple(own.shape)} in the model"


def remedy_for(missing: Collection[str], otherwise: str) -> str:
    return f"{IF_EDITED}. Otherwise {otherwise}" if any(key.endswith(STATISTICS) for key in missing) else otherwise
