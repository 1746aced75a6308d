"""Open what a command works on. Importing this imports torch, so commands do it late."""

import ast
import inspect
import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click
import torch
import torch.distributed as dist

import normtools as nt
from normtools.checkpoints.loading import open_model
from normtools.checkpoints.saving import widen, write
from normtools.data.array_files import holds_arrays
from normtools.data.model_info import declared_example
from normtools.data.samples import Samples
from normtools.errors import ArgumentError, brief, warn
from normtools.layers.devices import resolve_device
from normtools.layers.history import description_of, set_description
from normtools.layers.walk import Patterns, nothing_to_do, with_statistics
from normtools.reports.base import Report
from normtools_cli.options import DataOptions, ModelOptions, OutputOptions
from normtools_cli.results import deliver

_IMAGE_OPTIONS = ("input_size", "interpolation", "crop_pct", "crop_mode")


class LoadedModel:
    """Half-precision checkpoints are worked on in float32 and saved as they came."""

    def __init__(self, source: ModelOptions, device: str = "cpu", *, inspecting: bool = False) -> None:
        if source.arch and source.factory:
            raise click.UsageError("--arch and --factory both say what the network is; give one of them")
        resolve_device(device)
        if source.factory_arg and not source.factory:
            raise click.UsageError("--factory-arg needs --factory")
        if (source.factory or source.trust_pickle) and os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # For the user's own modules.
        factory = _factory(source.factory, source.factory_arg) if source.factory else None
        self._source = source.model
        self.opened = open_model(
            source.model,
            arch=source.arch,
            model=None,
            factory=factory,
            weights=source.weights,
            trust_pickle=source.trust_pickle,
            edits=source.edits,
            lenient=inspecting,
        )
        self.model = self.opened.model
        self._saved_settings = None if source.arch else description_of(self.model).preprocessing
        self._dtypes = {} if inspecting else widen(self.model)

    def dataset(self, options: DataOptions, paths: tuple[str, ...], max_samples: int | None) -> Samples:
        shard = (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
        given = asdict(options)
        common: dict[str, Any] = {name: given[name] for name in ("seed", "batch_size", "mean", "std", "pixel_max")} | {
            "shard": shard,
            "max_samples": max_samples,
        }
        geometry = {name: given[name] for name in _IMAGE_OPTIONS if given[name] is not None}
        if any(holds_arrays(Path(path).expanduser()) for path in paths):
            if len(paths) > 1 or geometry:
                raise click.UsageError(
                    "an array file stands alone and is not resized; leave out other data and the image size options"
                )
            return nt.arrays(paths[0], self.model, **common)
        dataset = nt.images(paths, self.model, progress=_progress(options), lazy=True, **common, **geometry)
        if geometry or options.mean or options.std:  # The saved statistics belong to these settings.
            old, settings = description_of(self.model), dataset.preprocessing
            if old.preprocessing and not settings.processor:  # Saving adapts it.
                settings = replace(settings, processor=old.preprocessing.processor)
            set_description(self.model, old._replace(preprocessing=settings))
        return dataset

    def require_layers(self, layers: Patterns, verb: str, frozen: bool = True) -> None:
        """Listing a large folder takes a while, so first see that there is something to work on."""
        usable, skipped = with_statistics(self.model, layers, frozen, verb)
        if not usable and verb != "swap":  # A swap also takes layers that have no statistics.
            raise nothing_to_do(verb, skipped)

    def data_arguments(self, options: DataOptions) -> dict[str, Any]:
        number = None if options.max_samples == "auto" else options.max_samples
        return {
            "data": self.dataset(options, options.data, number) if options.data else None,
            "max_samples": "auto" if options.max_samples == "auto" else None,
            "mask": False if options.no_mask else None,
            "device": options.device,
            "memory": options.memory,
            "progress": _progress(options),
        }

    def example(self, shape: tuple[int, ...] | None, samples: int = 2) -> torch.Tensor:
        example = declared_example(self.model, shape, samples)
        if example is None:
            raise ArgumentError(
                "the model does not declare its input; give the shape of one sample, as in --input-shape 3,224,224"
            )
        return example

    def deep_options(self, dataset: Samples) -> dict[str, Any]:
        """What `inspect` needs to run the model. Nothing if it takes several inputs, for which there is no option."""
        if declared_example(self.model) is not None:
            return {"deep": True}
        inputs = next(iter(dataset.batches(limit=1)))[0]
        return {"deep": True, "input_shape": tuple(inputs.shape[1:])} if isinstance(inputs, torch.Tensor) else {}

    def finish(self, report: Report, out: OutputOptions, stats_only: bool = False) -> None:
        saved = None
        if out.output is not None and out.keep_format:
            saved = nt.save(self.model, out.output, like=self._source, weights=self.opened.weights)
            if self._saved_settings not in (None, description_of(self.model).preprocessing):
                warn(f"{out.output} keeps the source's preprocessing settings; use the ones that you gave with it")
        elif out.output is not None:
            write(self.model, out.output, stats_only, self._dtypes)
        deliver(report, out, saved)


def _progress(options: DataOptions) -> bool:
    shown = sys.stderr.isatty() if options.progress is None else options.progress
    return shown and os.environ.get("RANK", "0") == "0"


def _factory(spec: str, arguments: tuple[str, ...]) -> Any:
    try:
        factory = pkgutil.resolve_name(spec)
    except (ImportError, AttributeError, ValueError) as error:
        raise ArgumentError(f"cannot import {spec} ({brief(error)}); write --factory package.module:callable") from None
    if not callable(factory):
        raise ArgumentError(f"{spec} is not callable; write --factory package.module:callable")
    values = dict(map(_argument, arguments))
    try:
        inspect.signature(factory).bind(**values)
    except TypeError as error:
        raise ArgumentError(f"cannot call {spec}: {error}; give its arguments as --factory-arg KEY=VALUE") from None
    except ValueError:  # It has no signature to check against.
        pass

    def build() -> Any:
        try:
            return factory(**values)
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"{spec} failed ({brief(error)}); check it, and any --factory-arg") from error

    return build


def _argument(text: str) -> tuple[str, object]:
    """The value is a Python literal, JSON's true, false or null, or else text."""
    key, equals, value = text.partition("=")
    if not (equals and key.strip().isidentifier()):
        raise click.UsageError(f"--factory-arg {text} is not KEY=VALUE, as in num_classes=10")
    try:
        return key.strip(), ast.literal_eval(value.strip())
    except (ValueError, SyntaxError, TypeError):
        return key.strip(), {"true": True, "false": False, "null": None}.get(value, value)


@contextmanager
def process_group(device: str) -> Iterator[bool]:
    """Join the other processes if torchrun started this one. Yields whether it did."""
    if int(os.environ.get("WORLD_SIZE", 1)) < 2 or "LOCAL_RANK" not in os.environ:
        yield False
        return
    if device == "cuda" and resolve_device(device):
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo")  # Only moments are exchanged, and those go through the host.
    try:
        yield True
    finally:
        dist.destroy_process_group()
