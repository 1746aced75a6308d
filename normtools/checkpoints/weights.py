"""Read the state dict in a checkpoint, and match its keys to a model's."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from normtools.errors import CheckpointError, brief, some, warn
from normtools.formats.checkpoint import Checkpoint
from normtools.formats.keys import COUNTER, join, unwrapped
from normtools.layers.pickles import read_torch_file
from normtools.layers.walk import wrapped_child

State = dict[str, Tensor]
# Averaged weights first, as timm takes them.
_PREFERRED = ("state_dict_ema", "model_ema", "ema_state_dict", "ema", "state_dict", "model_state_dict", "model", "net")
_NOT_WEIGHTS = re.compile("optim|sched|scaler|rng|callbacks|loops", re.IGNORECASE)


def read_state(checkpoint: Checkpoint, weights: str | None) -> State:
    state: State = {}
    for file in checkpoint.files:
        try:
            content = read_torch_file(file) if checkpoint.tensors is None else load_file(file)
        except SafetensorError as error:
            raise CheckpointError(
                f"{file} is not valid safetensors ({brief(error)}); download or save it again"
            ) from None
        state.update(_choose(_state_dicts(content), weights, file))
    return state


def _state_dicts(content: object, path: str = "", depth: int = 0) -> dict[str, State]:
    """Every mapping of names to tensors in a training checkpoint, by its path."""
    if not isinstance(content, Mapping) or depth > 3:
        return {}
    found: dict[str, State] = {}
    for key, value in content.items():
        if isinstance(key, str) and not _NOT_WEIGHTS.search(key):
            found |= _state_dicts(value, join(path, key), depth + 1)
    own = {key: value for key, value in content.items() if isinstance(key, str) and isinstance(value, Tensor)}
    # A score or a random state beside the weights is no model.
    return {path: own} if len(own) > max(map(len, found.values()), default=0) else found


def _choose(found: dict[str, State], weights: str | None, file: object) -> State:
    if not found:
        raise CheckpointError(f"{file} holds no state dict; save model.state_dict() to it")
    ranked = [name for name in _PREFERRED if name in found] + [name for name in found if name not in _PREFERRED]
    if weights is not None:
        averaged = {name for name in ranked if "ema" in name}
        short = {"ema": [n for n in ranked if n in averaged], "model": [n for n in ranked if n not in averaged]}
        matches = [weights] if weights in found else short.get(weights, [])
        if not matches:
            raise CheckpointError(
                f"{file} has no weights called {weights}; it holds {some([n or 'model' for n in ranked], 8)}"
            )
        return found[matches[0]]
    if len(ranked) > 1:
        if ranked[0] not in _PREFERRED:
            raise CheckpointError(
                f"{file} holds several state dicts ({some(ranked, 8)}); choose one with --weights or weights="
            )
        warn(
            f"took {ranked[0]} from {file}, which also holds {some(ranked[1:])}; --weights (weights= in Python) chooses"
        )
    return found[ranked[0]]


def plain_keys(model: nn.Module, keys: Collection[str]) -> dict[str, str]:
    """Each of the model's keys without the segments of real wrappers. A child called `module` stays."""
    wrappers = [(path, child) for path, m in model.named_modules(remove_duplicate=False) if (child := wrapped_child(m))]
    names = {}
    for key in keys:
        name = key
        for path, child in reversed(wrappers):
            if name.startswith(prefix := join(path, child) + "."):
                name = join(path, name[len(prefix) :])
        names[key] = name
    return names


def match_keys(state: Collection[str], wanted: Collection[str]) -> dict[str, str]:
    """For each wanted key that the file has, the file's key: the same, or but for wrappers and a prefix."""
    # Whole-model wrappers first, since only that can tell them from a real child called `module`.
    for wrapper in ("", "module.", "_orig_mod.", "_orig_mod.module.", "module._orig_mod."):
        if all(wrapper + key in state for key in wanted if not key.endswith(COUNTER)):
            return {key: wrapper + key for key in wanted if wrapper + key in state}
    short: dict[str, list[str]] = {}
    for key in state:
        short.setdefault(unwrapped(key), []).append(key)
    targets = Counter(map(unwrapped, wanted))
    prefixes = Counter(
        key[:cut] for key in short for cut in (0, *(m.end() for m in re.finditer(r"\.", key))) if key[cut:] in targets
    )
    ranking = sorted(prefixes, key=lambda prefix: (-prefixes[prefix], len(prefix)))
    if len(ranking) > 1 and ranking[0] and prefixes[ranking[0]] == prefixes[ranking[1]] >= len(wanted) / 2:
        raise CheckpointError(
            f"the checkpoint holds the model twice, under {ranking[0]} and {ranking[1]}; save just one of them"
        )
    prefix, matches = ranking[0] if ranking else "", {}
    for key in wanted:
        found = short.get(prefix + unwrapped(key), [])
        if len(found) == 1 and targets[unwrapped(key)] == 1:
            matches[key] = found[0]
        elif prefix + key in found:
            matches[key] = prefix + key
    return matches


def find_tensor(state: State, key: str) -> Tensor | None:
    """The tensor with this key under whatever prefix the file uses."""
    found = [name for name in state if f".{unwrapped(name)}".endswith(f".{key}")]
    return state[min(found, key=len)] if found else None


def fit_state(state: State, model: nn.Module, source: object) -> tuple[State, list[str]]:
    """The file's tensors under the model's keys, and the keys that it lacks. Any other mismatch is an error."""
    own: dict[str, Any] = model.state_dict(keep_vars=True)
    names = plain_keys(model, own)
    matches = match_keys(state, list(names.values()))
    fitted = {key: state[matches[name]] for key, name in names.items() if name in matches}
    by_tensor = {id(own[key]): tensor for key, tensor in fitted.items()}  # Savers may drop tied aliases.
    fitted |= {key: by_tensor[id(t)] for key, t in own.items() if key not in fitted and id(t) in by_tensor}
    remedy = "check --arch, --factory or model="
    for key, tensor in fitted.items():
        if not nn.parameter.is_lazy(own[key]) and own[key].shape != tensor.shape and not key.endswith(COUNTER):
            raise CheckpointError(
                f"{source} does not fit the model: {names[key]} is {tuple(tensor.shape)} in the file and "
                f"{tuple(own[key].shape)} in the model; {remedy}"
            )
    missing = [names[key] for key in own if key not in fitted and not key.endswith(COUNTER)]
    used = set(matches.values())
    unused = [key for key in state if key not in used and not key.endswith((COUNTER, "n_averaged"))]
    prefix = next((unwrapped(key).removesuffix(unwrapped(name)) for name, key in matches.items()), "")
    if extra := [key for key in unused if unwrapped(key).startswith(prefix)]:
        lacks = f", and lacks {some(missing)}" if missing else ""
        raise CheckpointError(f"{source} does not fit the model: it has {some(extra)} to spare{lacks}; {remedy}")
    if unused:
        warn(f"took the tensors under {prefix} from {source}, and left {some(unused)}")
    return fitted, missing
