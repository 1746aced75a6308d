"""What a model expects as input and gives as output, as far as it says."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from normtools.errors import DataError, brief, warn
from normtools.formats.config import label_names
from normtools.formats.manifest import ASSUMABLE, Preprocessing, from_json
from normtools.layers.history import description_of
from normtools.layers.walk import is_transformers, unwrap


def first_layer(model: nn.Module) -> nn.Module | None:
    kinds = (nn.modules.conv._ConvNd, nn.Linear, nn.Embedding)
    return next((module for module in model.modules() if isinstance(module, kinds)), None)


def image_channels(model: nn.Module) -> int | None:
    """Return the channels of the model's input images, from its first convolution or `in_chans`, or None."""
    layer = first_layer(model)
    declared = getattr(unwrap(model), "in_chans", None)
    if isinstance(layer, nn.Conv2d) and (layer.weight.shape[1] * layer.groups in (1, 2, 3, 4, declared)):
        return layer.weight.shape[1] * layer.groups
    return declared if isinstance(declared, int) else None


def head_size(model: nn.Module) -> int | None:
    core = unwrap(model)
    classifier: Any = getattr(core, "get_classifier", None)
    head = classifier() if classifier else None
    if isinstance(head, (nn.Linear, nn.Conv2d)):
        return len(head.weight)
    if isinstance(declared := getattr(core, "num_classes", None), int):
        return declared or None
    if is_transformers(core):
        return len(class_names(core) or ()) or None
    return next((len(m.weight) for m in reversed(list(core.modules())) if isinstance(m, (nn.Linear, nn.Conv2d))), None)


def class_names(model: nn.Module) -> tuple[str, ...] | None:
    core = unwrap(model)
    if is_transformers(core):
        return label_names(getattr(core.config, "id2label", None))
    return description_of(core).labels or label_names(timm_config(core).get("label_names"))


def timm_config(model: nn.Module) -> dict[str, Any]:
    config = getattr(unwrap(model), "pretrained_cfg", None)
    return config if isinstance(config, dict) else {}


def preprocessing_of(model: nn.Module) -> Preprocessing | None:
    """Return the settings from the model's checkpoint or timm config, adapted to its real channel count."""
    settings = description_of(model).preprocessing
    if settings is None and (config := timm_config(model)):
        settings = timm_preprocessing(config)
        settings = replace(settings, assumed=ASSUMABLE) if _is_timm_default(config, settings) else settings
    if settings is None or settings.input_size is None:
        return settings
    size = getattr(unwrap(model), "_model_args", {}).get("img_size") or settings.input_size[1:]
    height, width = (size, size) if isinstance(size, int) else size
    return for_channels(replace(settings, input_size=(image_channels(model) or settings.input_size[0], height, width)))


def timm_preprocessing(config: dict[str, Any]) -> Preprocessing:
    try:
        return from_json(Preprocessing, config)
    except ValueError as error:
        raise DataError(f"the model's pretrained_cfg is malformed: {error}; correct it") from None


def _is_timm_default(config: dict[str, Any], settings: Preprocessing) -> bool:
    """Return whether these are the settings that timm gives an architecture, whatever weights it gets later."""
    import timm

    if config.get("source") in ("hf-hub", "local-dir"):  # They came with the weights.
        return False
    name = ".".join(filter(None, (config.get("architecture"), config.get("tag"))))
    try:
        usual = timm.get_pretrained_cfg(name)
    except RuntimeError:  # The tag is the user's own.
        return False
    return usual is not None and timm_preprocessing(usual.to_dict()) == settings


def for_channels(settings: Preprocessing) -> Preprocessing:
    """Return the settings with a mean and deviation for each input channel, averaging those of another count."""
    channels = settings.input_size[0] if settings.input_size else 3

    def adapt(values: tuple[float, ...] | None) -> tuple[float, ...] | None:
        return values if not values or len(values) == channels else (sum(values) / len(values),) * channels

    return replace(settings, mean=adapt(settings.mean), std=adapt(settings.std))


def image_processor(model: nn.Module) -> Any:
    """A transformers model's own image processor, from the library's classes only; None if it has none."""
    if not is_transformers(model):
        return None
    settings = description_of(model).preprocessing
    if settings and settings.processor:
        return build_processor(_with_class_name(settings.processor, unwrap(model).config))
    return _pretrained_processor(str(unwrap(model).name_or_path))


def _with_class_name(settings: dict[str, Any], config: Any) -> dict[str, Any]:
    """Return a processor's settings with its class. The oldest name none, and mean the one for their model."""
    import transformers

    if settings.keys() & {"image_processor_type", "feature_extractor_type"}:
        return settings
    usual = transformers.IMAGE_PROCESSOR_MAPPING.get(type(config), {}).get("torchvision")
    return settings | {"image_processor_type": usual.__name__} if usual else settings


def build_processor(settings: dict[str, Any]) -> Any:
    import transformers

    config = {key: value for key, value in settings.items() if key != "auto_map"}
    name = str(config.get("image_processor_type") or config.get("feature_extractor_type"))
    name = name.replace("FeatureExtractor", "ImageProcessor").removesuffix("Fast")
    if not (name.endswith("ImageProcessor") and name.isidentifier() and hasattr(transformers, name)):
        return None
    try:
        return getattr(transformers, name).from_dict(config)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise DataError(f"the image processor's config is malformed ({brief(error)}); correct it") from None


def _pretrained_processor(name: str) -> Any:
    import transformers
    from huggingface_hub.errors import LocalEntryNotFoundError

    if name in ("", "None"):  # The second is what from_pretrained makes of no name.
        return None
    try:
        return transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        if isinstance(error.__cause__, LocalEntryNotFoundError):
            warn(f"the hub could not be reached, so any image processor of {name} is unknown; check the connection")
        return None


def declared_example(model: nn.Module, shape: tuple[int, ...] | None = None, samples: int = 2) -> Tensor | None:
    """Return seeded random samples of this shape, or of the one that the model declares.

    They are the model's main input. `ModelRunner` adds what the decoder of an encoder-decoder model needs.
    """
    generator, first = torch.Generator().manual_seed(0), first_layer(model)
    main_input, config = (getattr(unwrap(model), name, None) for name in ("main_input_name", "config"))
    if isinstance(first, nn.Embedding) and (shape or main_input == "input_ids"):
        # Another model's first embedding need not be that of its tokens.
        vocabulary = first.num_embeddings if main_input == "input_ids" else 2
        tokens = torch.randint(vocabulary, (samples, *(shape or (7,))), generator=generator, device="cpu")
        if isinstance(end := getattr(config, "eos_token_id", None), int) and 0 < end < vocabulary:
            tokens[tokens == end] = 0  # Classifiers such as BART's need one end token in each sample.
            tokens[..., -1] = end
        return tokens
    if shape is None and (settings := preprocessing_of(model)):
        shape = settings.input_size
    if shape is None and main_input == "pixel_values":
        size = getattr(config, "image_size", 224)
        shape = (image_channels(model) or 3, *((size, size) if isinstance(size, int) else size))
    if shape is None and main_input == "input_features":
        shape = _spectrogram_shape(model, config)
    return None if shape is None else torch.randn((samples, *shape), generator=generator, device="cpu")


def _spectrogram_shape(model: nn.Module, config: Any) -> tuple[int, int] | None:
    """Return the mel bins, and the frames that the model's convolutions reduce to its positions."""
    if not (hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions")):
        return None
    stride = math.prod(module.stride[0] for module in model.modules() if isinstance(module, nn.Conv1d))
    return config.num_mel_bins, config.max_source_positions * stride
