"""Find a timm or torchvision backbone among a file's keys: without its classifier, or with numbered children."""

from collections.abc import Collection, Iterable, Mapping

from torch import Tensor, nn

from normtools.checkpoints.weights import State, match_keys, plain_state, prefix_of
from normtools.data.model_info import timm_config
from normtools.formats.keys import canonical
from normtools.formats.storage import StoredTensor
from normtools.layers.walk import unwrap, walk

_TORCHVISION_HEADS = ("fc", "classifier", "head", "heads")


def as_saved(model: nn.Module, stored: Collection[str]) -> nn.Module:
    """Return the model or, if the file has its keys that way, `nn.Sequential(*model.children())`, as lightly uses."""
    if _library(model) not in ("timm", "torchvision"):
        return model
    numbered = nn.Sequential(*unwrap(model).children())
    names, numbers = plain_state(model), plain_state(numbered)
    if len(names) != len(numbers) or 2 * len(match_keys(stored, names)) > len(names):
        return model
    return numbered if 2 * len(match_keys(stored, numbers)) > len(numbers) else model


def own_tensors(model: nn.Module, state: State) -> State:
    """Return the file's tensor for each of the model's keys that it has, whatever its shape."""
    names = dict(zip(plain_state(as_saved(model, state)), plain_state(model), strict=True))
    return {names[name]: state[key] for name, key in match_keys(state, names).items()}


def projection_head(model: nn.Module, stored: Mapping[str, Tensor | StoredTensor]) -> list[str]:
    """Return the keys of an MLP that the file has in the place of the model's removed classifier.

    The MLP cannot be rebuilt, since its keys do not show its activations.
    """
    modules = dict(walk(model))
    places = [path for path in _classifiers(model) if isinstance(modules.get(path), nn.Identity)]
    keys = [key for path in places for key in _keys_under(model, path, stored).values()]
    return keys if sum(len(stored[key].shape) > 1 for key in keys) > 1 else []


def remove_absent_classifier(model: nn.Module, state: State) -> None:
    """Replace a torchvision classifier by nn.Identity if the file lacks it, or has other layers in its place."""
    head = list(dict(model.named_children()))[-1]
    layers = _owners(key for key in plain_state(model) if key.startswith(f"{head}."))
    found = own_tensors(model, state)
    spare = set(_owners(_keys_under(model, head, state))) - set(layers)
    *hidden, last = layers
    if f"{last}.weight" in found and found[f"{last}.weight"].ndim > 1 and not spare:
        return
    # VGG and MobileNetV3 have hidden layers in their classifier, which people often keep.
    keeps_hidden = hidden and not spare and set(hidden) <= set(_owners(found))
    model.set_submodule(last if keeps_hidden else head, nn.Identity())
    vars(model)["num_classes"] = 0  # As timm marks a model without a classifier.


def timm_layers(model: nn.Module, part: str) -> list[str]:
    """Return the paths of the layers that timm's config names as `part`."""
    value = timm_config(model).get(part)
    return [value] if isinstance(value, str) else list(value) if isinstance(value, (list, tuple)) else []


def _library(model: nn.Module) -> str:
    return type(unwrap(model)).__module__.partition(".")[0]


def _classifiers(model: nn.Module) -> Collection[str]:
    return _TORCHVISION_HEADS if _library(model) == "torchvision" else timm_layers(model, "classifier")


def _keys_under(model: nn.Module, path: str, stored: Collection[str]) -> dict[str, str]:
    """Return the file's keys inside the model's module at `path`, by the name that each would have in the model."""
    prefix = prefix_of(match_keys(stored, plain_state(model)))
    return {canonical(key).removeprefix(prefix): key for key in stored if canonical(key).startswith(f"{prefix}{path}.")}


def _owners(keys: Iterable[str]) -> list[str]:
    """Return the paths of the modules that hold these tensors, in order."""
    return list(dict.fromkeys(key.rpartition(".")[0] for key in keys))
