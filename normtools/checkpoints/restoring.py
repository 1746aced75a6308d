"""Put a checkpoint's edits and tensors into a model: all of them, or none."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from normtools.checkpoints.architectures import load_with_transformers
from normtools.checkpoints.backbones import as_saved, projection_head
from normtools.checkpoints.build_manifest import transformers_architecture
from normtools.checkpoints.origins import remember_origin
from normtools.checkpoints.replaying import replay
from normtools.checkpoints.transformers_keys import with_model_keys
from normtools.checkpoints.unpickled import require_same_layers
from normtools.checkpoints.weights import (
    EXTRA_STATE,
    IF_EDITED,
    FileState,
    State,
    fit_keys,
    match_keys,
    plain_keys,
    plain_state,
    remedy_for,
)
from normtools.data.model_info import timm_config
from normtools.errors import CheckpointError, brief, some, warn
from normtools.formats.config import Description
from normtools.formats.keys import COUNTER, STATISTICS, join
from normtools.formats.locate import Source
from normtools.formats.manifest import Manifest
from normtools.formats.stamps import require_unchanged
from normtools.formats.weight_sets import Weights
from normtools.layers.history import set_measured_values
from normtools.layers.walk import is_transformers, norms, paths, unwrap, walk
from normtools.running.transaction import Transaction, transaction
from normtools.running.undo import interruptible

_CHECK = "check --arch, --factory or model="


class SavedModel(NamedTuple):
    """The tensors and records to load into a model. `weights` is None for a pretrained timm model."""

    state: State
    manifest: Manifest | None
    description: Description
    weights: Weights | None = None


@interruptible
def restore(model: nn.Module, contents: SavedModel, source: Source, *, built: bool, lenient: bool) -> list[str]:
    """Replay the saved edits on the model and load the tensors. Return the keys that the file lacks.

    Args:
        built: The model was built for this load, so it also takes the file's dtypes and momenta.
        lenient: Missing running statistics are no error.
    """
    with transaction(model) as changes:
        if contents.manifest:
            replay(changes, model, contents.manifest, momentum=built)
        state = _converted(model, contents, source)
        _size_quantisers(model, state)
        layout, head = as_saved(model, state), projection_head(model, state)
        plain = plain_state(layout)
        keys, missing, unused = fit_keys({k: t for k, t in state.items() if k not in head}, plain, source, _CHECK)
        require_complete(missing, source, lenient)
        extra_state = [name for name in plain if name.endswith(EXTRA_STATE) and name not in keys]
        _warn_of_losses(head + unused, extra_state, source)
        if contents.weights and keys:
            require_same_layers(layout, contents.weights, next(iter(keys.items())), source)
        _load(changes, layout, {name: state[key] for name, key in keys.items()}, source, built)
        stamps = contents.state.stamps if isinstance(contents.state, FileState) else {}
        require_unchanged(stamps)  # Until here, the tensors of a safetensors file were only mapped.
        sizes = contents.manifest.values if contents.manifest else {}
        for norm in norms(model):
            set_measured_values(norm.module, sizes.get(norm.name))
    remember_origin(model, stamps, contents.weights)
    return missing


def _warn_of_losses(unused: list[str], extra_state: list[str], source: Source) -> None:
    if unused:
        warn(f"took the model's tensors from {source}, and left {some(unused)}")
    if extra_state:
        warn(f"{some(extra_state)} in {source} is no tensor and was not loaded; set it yourself if the model needs it")


def _load(changes: Transaction, model: nn.Module, values: State, source: Source, built: bool) -> None:
    """Load `values`, which are keyed as `plain_keys` gives, into the model."""
    _untie(model, values)
    fitted = model.state_dict(keep_vars=True)  # It carries the versions that some layers' loading code asks for.
    names = {key: name for key, name in plain_keys(model, fitted).items() if name in values}
    own = {key: fitted[key] for key in names if not nn.parameter.is_lazy(fitted[key])}
    fitted.clear()
    fitted.update({key: values[name] for key, name in names.items()})
    if hollow := [key for key, tensor in own.items() if tensor.is_meta or fitted[key].is_meta]:
        raise CheckpointError(f"{hollow[0]} is on the meta device, which holds no values; use a real device")
    if built:
        _take_dtypes(model, own, fitted)
    else:
        for tensor in own.values():
            changes.remember(tensor)
    try:
        with torch.inference_mode(any(tensor.is_inference() for tensor in own.values())), torch.no_grad():
            model.load_state_dict(fitted, strict=False)
    except RuntimeError as error:
        raise CheckpointError(f"{source} does not fit the model ({brief(error)}); {_CHECK}") from None


def _untie(model: nn.Module, values: State) -> None:
    """Give a layer a parameter of its own where the model ties two for which the file has different values."""
    first: dict[Tensor, Tensor] = {}
    for module, names in paths(model).items():
        for name, parameter in list(module.named_parameters(recurse=False)):
            value = values.get(join(names[0], name))
            if (
                value is not None
                and first.setdefault(parameter, value) is not value
                and not first[parameter].equal(value)
            ):
                setattr(module, name, nn.Parameter(parameter.detach().clone(), parameter.requires_grad))


def _size_quantisers(model: nn.Module, state: State) -> None:
    """Resize per-channel quantisers' buffers to the file's, since they are empty until they see data."""
    owners = {
        path: m for path, m in walk(model) if type(m).__module__.startswith(("torch.ao.quantization", "torchao."))
    }
    for name, key in match_keys(state, list(plain_state(model))).items() if owners else ():
        path, _, leaf = name.rpartition(".")
        buffer = owners[path]._buffers.get(leaf) if path in owners else None
        if buffer is not None and buffer.shape != state[key].shape:
            owners[path]._buffers[leaf] = buffer.new_empty(state[key].shape)


def _converted(model: nn.Module, contents: SavedModel, source: Source) -> State:
    """Return the file's tensors under the model's keys. transformers renames, splits and joins some."""
    if not (is_transformers(model) or timm_config(model)):
        return contents.state
    own = plain_state(model)
    # Older versions of both libraries saved these too, and their own loaders drop them.
    unsaved = dict(unwrap(model).named_buffers()).keys() - own.keys()
    state = {key: tensor for key, tensor in with_model_keys(model, contents.state).items() if key not in unsaved}
    if not is_transformers(model):
        return state
    lacking = any(key not in state and not key.endswith((*STATISTICS, COUNTER)) for key in own)
    spare = any(key not in own and not key.endswith(COUNTER) for key in state)
    if not (lacking and spare) or (contents.manifest and contents.manifest.changes_tensors):
        return state
    try:
        converted, missing = load_with_transformers(transformers_architecture(unwrap(model)), contents.state, source)
    except CheckpointError:
        return state
    return state if missing else plain_state(converted)


def require_complete(missing: list[str], source: Source, lenient: bool) -> None:
    if others := [key for key in missing if not key.endswith(STATISTICS)]:
        raise CheckpointError(
            f"{source} does not fit the model: it lacks {some(others)}; {remedy_for(missing, _CHECK)}"
        )
    if missing and not lenient:
        raise CheckpointError(
            f"{source} lacks running statistics ({some(missing, 2)}); {IF_EDITED}. "
            "If only parameters were saved, save state_dict(), or load it with strict=False and recalibrate"
        )


def _take_dtypes(model: nn.Module, own: dict[str, Tensor], fitted: State) -> None:
    floats = {
        key: fitted[key].dtype for key, t in own.items() if t.is_floating_point() and fitted[key].is_floating_point()
    }
    if len(dtypes := set(floats.values())) == 1 and (dtype := dtypes.pop()) != torch.float32:
        model.to(dtype)  # Also reaches buffers that are not saved, such as blur filters.
        return
    for key, dtype in floats.items():
        own[key].data = own[key].data.to(dtype)
