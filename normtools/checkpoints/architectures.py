"""Build a network from a name in its library's own registry. Nothing from a file is imported."""

from dataclasses import replace
from importlib import import_module
from typing import Any, cast

import torch
from torch import nn

from normtools.checkpoints import torchvision_models
from normtools.checkpoints.backbones import own_tensors, remove_absent_classifier, timm_layers
from normtools.checkpoints.pruning import narrow
from normtools.checkpoints.weights import State
from normtools.data.model_info import for_channels
from normtools.errors import CheckpointError, NormToolsError, brief, some, warn
from normtools.formats.config import Description
from normtools.formats.keys import COUNTER
from normtools.formats.manifest import Architecture
from normtools.layers.config_edits import with_edits
from normtools.layers.versions import require_supported_transformers
from normtools.running.process import same_random_state

# Settings that would make a library read other files, or fetch and run code.
_UNSAFE = (
    *("pretrained", "checkpoint_path", "cache_dir", "device", "model_name", "auto_map", "custom_pipelines"),
    *("attn_implementation", "experts_implementation", "trust_remote_code", "use_pretrained", "transformers_weights"),
)


def build(description: Description, architecture: Architecture) -> nn.Module:
    """Build the network, with random weights."""
    try:
        with same_random_state():
            if architecture.library == "timm":
                return _build_timm(description, architecture)
            if architecture.library == "torchvision":
                return torchvision_models.build_torchvision(architecture)
            cls, config = _transformers_parts(architecture)
            model: nn.Module = cls.from_config(config) if architecture.name == "AutoModel" else cls(config)
            return _with_generation_config(model, architecture)
    except NormToolsError:
        raise
    except Exception as error:  # Constructors reject odd arguments in many ways.
        raise CheckpointError(
            f"cannot build {architecture.name} ({brief(error)}); build it yourself for model= or --factory"
        ) from None


def _build_timm(description: Description, architecture: Architecture) -> nn.Module:
    import timm

    name = architecture.name
    if not timm.is_model(name) or ":" in name or "/" in name:
        raise CheckpointError(f"timm has no architecture called {name}; {_suggestion(name)}")
    overlay = description.preprocessing.for_timm() if description.preprocessing else {}
    model: nn.Module = timm.create_model(name, pretrained_cfg_overlay=overlay, **_safe(architecture.args))
    return model


def named(arch: str) -> Description:
    """Return the description for `arch=`, which is a timm name or `torchvision:NAME`."""
    if not arch.startswith(torchvision_models.PREFIX):
        return Description(Architecture("timm", arch))
    name = arch.removeprefix(torchvision_models.PREFIX).lower()
    return Description(Architecture("torchvision", name), torchvision_models.preprocessing(name))


def _suggestion(name: str) -> str:
    import difflib

    import timm

    close = difflib.get_close_matches(name, timm.list_models())
    return f"did you mean {some(close)}?" if close else "check the name, upgrade timm, or use --factory or model="


def timm_pretrained(name: str) -> nn.Module:
    import timm

    if not timm.is_model(name):
        raise CheckpointError(f"{name} is not a file, a folder or a timm model; {_suggestion(name)}")
    try:
        with same_random_state():
            model: nn.Module = timm.create_model(name, pretrained=True)
    except Exception as error:  # Network and loading errors share no base class.
        raise CheckpointError(
            f"cannot get pretrained weights for {name} ({brief(error)}); give a checkpoint file with --arch"
        ) from None
    return model


def sized_for(description: Description, architecture: Architecture, state: State) -> tuple[Architecture, Description]:
    """Take the head size from the weights, and a timm model's input channels too."""
    if architecture.library == "torchvision":
        try:
            with same_random_state():
                architecture = torchvision_models.fitted_to(architecture, state)
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"cannot build {architecture.name} ({brief(error)}); use --factory") from None
    if architecture.library != "timm":
        return architecture, description._replace(architecture=architecture)
    args = {key: value for key, value in architecture.args.items() if key != "in_chans"}
    default = skeleton(Description(), replace(architecture, args={k: v for k, v in args.items() if k != "num_classes"}))
    state = own_tensors(default, state)
    args, settings = _with_head_size(args, default, state), description.preprocessing
    if channels := _input_channels(default, state, architecture.args.get("in_chans")):
        args["in_chans"] = channels
        if settings and settings.input_size:
            settings = for_channels(replace(settings, input_size=(channels, *settings.input_size[1:])))
    architecture = replace(architecture, args=args)
    return architecture, description._replace(architecture=architecture, preprocessing=settings)


def reshape(model: nn.Module, architecture: Architecture, state: State) -> list[str]:
    """Make the changes to a new model that the file shows and no argument can. Return the pruned layers' paths."""
    if architecture.library == "transformers":
        return []
    if architecture.library == "torchvision" and torchvision_models.is_classifier(architecture.name):
        remove_absent_classifier(model, state)
    return narrow(model, state)


def _with_head_size(args: dict[str, Any], default: nn.Module, state: State) -> dict[str, Any]:
    """Add `num_classes` to the arguments, from the classifier's weights. It is 0 if the file has none."""
    key = _weight_key(default, "classifier")
    if key and (head := state.get(key)) is not None and head.ndim:
        return args | {"num_classes": len(head)}
    return {"num_classes": 0} | args if key in default.state_dict() else args


def _input_channels(default: nn.Module, state: State, declared: int | None) -> int | None:
    """Return the input channels that the first convolution's weights imply, or None for the usual number.

    That convolution may see a multiple of them, as it does behind a space-to-depth stem.
    """
    key = _weight_key(default, "first_conv")
    own = default.state_dict().get(key)
    if own is None or (stem := state.get(key)) is None or stem.ndim < 2:
        return declared
    usual: int = getattr(default, "in_chans", 3)
    return None if stem.shape[1] == own.shape[1] else int(usual * stem.shape[1] // own.shape[1])


def _weight_key(model: nn.Module, part: str) -> str:
    """Return the weight key of the layer that timm's config names as `part`, or an empty string."""
    names = timm_layers(model, part)
    return f"{names[0]}.weight" if names else ""


def skeleton(description: Description, architecture: Architecture) -> nn.Module:
    """Build the network on the meta device, or with real weights if its constructor needs them."""
    import_module("torch._dynamo")  # The libraries import it, which in torch 2.6 fails for good on the meta device.
    try:
        with torch.device("meta"):
            return build(description, architecture)
    except CheckpointError:
        return build(description, architecture)


def load_with_transformers(architecture: Architecture, state: State, source: object) -> tuple[nn.Module, list[str]]:
    """Load the tensors with `from_pretrained`, which renames keys. Return the model and its missing keys."""
    cls, config = _transformers_parts(architecture)
    import transformers

    if architecture.name == "AutoModel":
        cls = type(skeleton(Description(), architecture))
    log = transformers.logging
    verbosity, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    dtypes = [tensor.dtype for tensor in state.values() if tensor.is_floating_point()]
    try:
        with same_random_state():
            copies = {key: tensor.clone() for key, tensor in state.items()}  # The originals map the file.
            model, info = cls.from_pretrained(
                None,
                config=config,
                state_dict=copies,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                dtype=max(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32),
            )
    except (RuntimeError, ValueError, TypeError, OSError) as error:
        raise CheckpointError(f"transformers cannot load {source} ({brief(error)}); check its config.json") from None
    finally:
        log.set_verbosity(verbosity)
        if bars:
            log.enable_progress_bar()
    model.name_or_path = model.config.name_or_path = ""  # Not "None", which would be looked up on the hub.
    if wrong := sorted(entry[0] for entry in info["mismatched_keys"]):
        raise CheckpointError(
            f"{source} does not fit its config.json: {some(wrong)} have other shapes; use the matching config"
        )
    if unused := sorted(key for key in info["unexpected_keys"] if not key.endswith(COUNTER)):
        warn(f"{architecture.name} does not use {some(unused)} from {source}, so saving it leaves them out")
    missing = sorted(key for key in info["missing_keys"] if not key.endswith(COUNTER))
    return _with_generation_config(model, architecture), missing


def _with_generation_config(model: Any, architecture: Architecture) -> nn.Module:
    """Give a transformers model the saved settings for `generate`, without which Whisper knows no languages."""
    if architecture.generation and model.can_generate():
        try:
            model.generation_config = type(model.generation_config).from_dict(_safe(architecture.generation))
        except (ValueError, TypeError) as error:
            raise CheckpointError(f"the generation config is malformed ({brief(error)}); repair it") from None
    return cast(nn.Module, model)


def _transformers_parts(architecture: Architecture) -> tuple[Any, Any]:
    try:
        import transformers
    except ImportError:
        raise CheckpointError("this is a transformers model; install that library: pip install transformers") from None
    require_supported_transformers()
    args = _safe(with_edits(architecture.args, None))
    cls = getattr(transformers, architecture.name, None) if architecture.name.isidentifier() else None
    known = architecture.name == "AutoModel" or (
        isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)
    )
    if not known or str(args.get("model_type")) not in transformers.CONFIG_MAPPING or args.get("quantization_config"):
        raise CheckpointError(
            f"{architecture.name} is quantised or not part of transformers, and remote code is never run; "
            "upgrade transformers, or build the model yourself for model= or --factory"
        )
    try:
        return cls, transformers.CONFIG_MAPPING[args["model_type"]].from_dict(args)
    except Exception as error:  # Its validation errors share no base class.
        raise CheckpointError(f"the config of {architecture.name} is malformed ({brief(error)}); repair it") from None


def _safe(args: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments without those that would make a library read other files or run code."""
    kept = {key: value for key, value in args.items() if not _unsafe(key)}
    return {
        key: _safe(value) if isinstance(value, dict) and key != "label2id" else value for key, value in kept.items()
    }


def _unsafe(key: object) -> bool:
    name = str(key).lstrip("_")
    return name.startswith(_UNSAFE) and not name.startswith("pretrained_window")
