"""Open the model and the data that a command works on. Importing this imports torch, so commands do it late."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import torch
import torch.distributed as dist
from torch import nn

import normtools as nt
from normtools.checkpoints.loaded_model import LoadedModel
from normtools.data.array_files import holds_arrays
from normtools_cli.factory import factory_from, imported
from normtools_cli.options import DataOptions, ModelOptions

_PIXEL_OPTIONS = ("input_size", "mean", "std", "pixel_max")
_COMMON_OPTIONS = ("seed", "batch_size", "label_order", *_PIXEL_OPTIONS)
_IMAGE_OPTIONS = ("interpolation", "crop_pct", "crop_mode")


def load(source: ModelOptions, device: str = "cpu", *, inspecting: bool = False) -> LoadedModel:
    if source.arch and source.factory:
        raise click.UsageError("--arch and --factory both say what the network is; give one of them")
    if source.factory_arg and not source.factory:
        raise click.UsageError("--factory-arg needs --factory")
    if source.factory or source.trust_pickle:
        _find_own_modules()
    return LoadedModel(
        source.model,
        device,
        inspecting=inspecting,
        arch=source.arch,
        factory=factory_from(source.factory, source.factory_arg) if source.factory else None,
        weights=source.weights,
        trust_pickle=source.trust_pickle,
        edits=source.edits,
    )


def metric(spec: str | None) -> Any:
    """Return a metric's name as it is, or the function that module:function names."""
    if spec is None or ":" not in spec:
        return spec
    _find_own_modules()
    found = imported(spec, "--metric")
    return found() if isinstance(found, type) else found


def _find_own_modules() -> None:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def dataset(loaded: LoadedModel, options: DataOptions, paths: tuple[str, ...], max_samples: int | None = None) -> Any:
    given = asdict(options)
    common = {name: given[name] for name in _COMMON_OPTIONS}
    common |= {"shard": _shard(), "max_samples": max_samples}
    geometry = {name: given[name] for name in _IMAGE_OPTIONS if given[name] is not None}
    if any(path.lower().endswith(".txt") for path in paths) and (options.tokenizer or _takes_tokens(loaded.model)):
        if len(paths) > 1:
            raise click.UsageError("a text file stands alone; join the texts into one file")
        chosen = {name: common[name] for name in ("seed", "batch_size", "shard", "max_samples")}
        return nt.texts(paths[0], loaded.model, tokenizer=options.tokenizer or _model_folder(), **chosen)
    if any(holds_arrays(Path(path).expanduser()) for path in paths):
        if len(paths) > 1 or geometry:
            raise click.UsageError(
                "an array file stands alone and is not resized; leave out other data and the options for cropping"
            )
        return nt.arrays(paths[0], loaded.model, **common)
    return nt.images(paths, loaded.model, progress=_progress(options), lazy=True, **common, **geometry)


def _takes_tokens(model: nn.Module) -> bool:
    """Return True for a model with embeddings that cannot take images. For any other, a .txt lists image files."""
    modules = list(model.modules())
    images = getattr(model, "main_input_name", "") == "pixel_values" or any(isinstance(m, nn.Conv2d) for m in modules)
    return not images and any(isinstance(module, nn.Embedding) for module in modules)


def _model_folder() -> str:
    """Return the folder or hub id that the running command's model came from."""
    source: str = click.get_current_context().params["model"]
    path = Path(source).expanduser()
    return str(path.parent) if path.is_file() else source


def data_arguments(loaded: LoadedModel, options: DataOptions) -> dict[str, Any]:
    """Return the data and the keyword arguments that the commands with --data share."""
    number = None if options.max_samples == "auto" else options.max_samples
    data = dataset(loaded, options, options.data, number) if options.data else None
    loaded.adopt_preprocessing({name: getattr(options, name) for name in (*_PIXEL_OPTIONS, *_IMAGE_OPTIONS)})
    return {
        "data": data,
        "max_samples": "auto" if options.max_samples == "auto" else None,
        "mask": False if options.no_mask else None,
        "device": options.device,
        "memory": options.memory,
        "progress": _progress(options),
    }


def example(loaded: LoadedModel, shape: tuple[int, ...] | None, samples: int = 2) -> torch.Tensor:
    found = loaded.example(shape, samples)
    if found is None:
        raise nt.ArgumentError(
            "the model does not declare its input; give the shape of one sample, as in --input-shape 3,224,224"
        )
    return found


def _progress(options: DataOptions) -> bool:
    shown = sys.stderr.isatty() if options.progress is None else options.progress
    return shown and os.environ.get("RANK", "0") == "0"


def _shard() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


@contextmanager
def process_group(device: str) -> Iterator[bool]:
    """Join the other processes if torchrun started this one. Yields whether it did."""
    if int(os.environ.get("WORLD_SIZE", 1)) < 2 or "LOCAL_RANK" not in os.environ:
        yield False
        return
    if device == "cuda" and torch.cuda.is_available():  # Otherwise loading says what is missing.
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo")  # Only moments are exchanged, and those go through the host.
    try:
        yield True
    finally:
        dist.destroy_process_group()
