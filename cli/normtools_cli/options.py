"""Options that several commands share. Each group reaches its command as one object."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import click

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]


class Numbers(click.ParamType):  # type: ignore[type-arg]
    """One number, or several separated by commas or x."""

    def __init__(self, kind: type[int] | type[float]) -> None:
        self.name, self._kind = "N[,N...]", kind

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[Any, ...]:
        try:
            numbers = (
                tuple(map(self._kind, re.split(r"[,x\s]+", value.strip("()[] ")))) if isinstance(value, str) else value
            )
        except ValueError:
            self.fail(
                f"{value!r} is not a list of numbers such as {'3,224,224' if self._kind is int else '0.5,0.5,0.5'}",
                param,
                ctx,
            )
        if self._kind is int and min(numbers) < 1:
            self.fail(f"{value!r} must hold positive sizes", param, ctx)
        return numbers


class Bytes(click.ParamType):  # type: ignore[type-arg]
    name = "SIZE"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        match = re.fullmatch(r"(\d+\.?\d*(?:e\d\d?)?)\s*([KMGT]?)(?:I?B)?", str(value), re.IGNORECASE)
        size = int(float(match[1]) * 1024 ** "_KMGT".index(match[2].upper() or "_")) if match else 0
        return size or self.fail(f"{value!r} is not a size such as 500M or 4G", param, ctx)


class OrAuto(click.ParamType):  # type: ignore[type-arg]
    """A number of the given type, or the word auto."""

    def __init__(self, name: str, number: Any) -> None:
        self.name, self._number = name, number

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value if value == "auto" else self._number.convert(value, param, ctx)


def _group(name: str, record: Any, *options: Decorator) -> Decorator:
    def decorate(function: Command) -> Command:
        @functools.wraps(function)
        def collect(**values: Any) -> Any:
            given = {field.name: values.pop(field.name) for field in fields(record) if field.name in values}
            return function(**values, **{name: record(**given)})

        wrapped: Command = collect
        for option in reversed(options):
            wrapped = option(wrapped)
        return wrapped

    return decorate


@dataclass(frozen=True)
class ModelOptions:
    model: str
    arch: str | None
    factory: str | None
    weights: str | None
    factory_arg: tuple[str, ...]
    trust_pickle: bool
    edits: str | None

    @property
    def needs_model(self) -> bool:
        """True if these options ask for more than the file can show without building the model."""
        return bool(self.arch or self.factory or self.factory_arg or self.trust_pickle or self.edits)


@dataclass(frozen=True)
class DataOptions:
    data: tuple[str, ...]
    max_samples: int | Literal["auto"] | None
    batch_size: int
    seed: int
    input_size: tuple[int, ...] | None
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    interpolation: str | None
    crop_pct: float | None
    crop_mode: str | None
    pixel_max: float | None
    label_order: str | None
    tokenizer: str | None
    no_mask: bool
    device: str
    memory: int | None
    progress: bool | None


@dataclass(frozen=True)
class OutputOptions:
    all_layers: bool
    as_json: bool
    force: bool
    html: Path | None
    output: str | None = None
    keep_format: bool = False


weights_option = click.option(
    "--weights", metavar="NAME", help="State dict to take from a training checkpoint: ema, model or its key."
)
device_option = click.option("--device", default="cpu", show_default=True, help="cpu, cuda, cuda:N or mps.")
layers_option = click.option(
    "--layers",
    metavar="GLOB",
    multiple=True,
    callback=lambda _, __, value: value or None,
    help="Only these layers, as in 'layer4.*'. Repeatable.",
)
check_option = click.option(
    "--check", is_flag=True, help="Unless the outcome is better or same, write nothing and exit with 3."
)
metric_option = click.option(
    "--metric",
    metavar="NAME|MODULE:FUNCTION",
    help="For --validate: top1, knn, mse, auroc, map, dice, iou, or your function of outputs and labels. "
    "Default: the one that suits them.",
)
input_shape_option = click.option(
    "--input-shape", type=Numbers(int), help="Shape of one sample, as in 3,224,224, if the model does not declare it."
)

model_options = _group(
    "source",
    ModelOptions,
    click.argument("model", type=click.Path(readable=False)),
    click.option("--arch", metavar="NAME", help="timm name or torchvision:NAME, for a file that names none."),
    click.option("--factory", metavar="MODULE:CALLABLE", help="Your function that builds the model."),
    click.option("--factory-arg", metavar="KEY=VALUE", multiple=True, help="An argument for --factory. Repeatable."),
    weights_option,
    click.option(
        "--trust-pickle",
        is_flag=True,
        help="Unpickle a model that was saved whole. This runs any code that the file names, with your rights.",
    ),
    click.option(
        "--edits",
        metavar="FILE",
        type=click.Path(readable=False),
        help="The file that swap or fold wrote, for a checkpoint from later training.",
    ),
)


def data_options(required: bool = True, auto: bool = True, batch_size: int = 32) -> Decorator:
    """Return a decorator that adds the data options. With `auto`, --max-samples also takes that word."""
    positive = click.IntRange(min=1)
    max_samples = click.option(
        "--max-samples",
        type=OrAuto("N|auto", positive) if auto else positive,
        metavar="N|auto" if auto else "N",
        help="Take this many samples, at random." + (" auto stops once more would change little." if auto else ""),
    )
    return _group(
        "data",
        DataOptions,
        click.option(
            "--data",
            type=click.Path(readable=False),
            multiple=True,
            required=required,
            help="Image folder, tar shards, list or CSV of paths, array file, .npy folder, or for a text model a "
            ".txt with one text on each line. Repeatable for images.",
        ),
        max_samples,
        click.option("--batch-size", type=positive, metavar="N", default=batch_size, help=f"Default: {batch_size}."),
        click.option("--seed", default=0, help="For the choice and order of samples. Default: 0."),
        click.option("--input-size", type=Numbers(int), help="Image size, instead of the model's: 224, H,W or C,H,W."),
        click.option("--mean", type=Numbers(float), help="Image mean, instead of the model's."),
        click.option("--std", type=Numbers(float), help="Image deviation, instead of the model's."),
        click.option("--interpolation", metavar="NAME", help="Such as bicubic or bilinear, instead of the model's."),
        click.option("--crop-pct", type=float, help="Share of the resized image to keep, instead of the model's."),
        click.option("--crop-mode", type=click.Choice(["center", "squash", "border"]), help="Instead of the model's."),
        click.option("--pixel-max", type=float, metavar="N", help="White in float and 16-bit pixels, as in 4095."),
        click.option(
            "--label-order",
            type=click.Choice(["numeric", "from-1", "text"]),
            help="How numbered class folders map to outputs: 0 first, 1 first, or 10 before 2 as in ImageFolder.",
        ),
        click.option("--tokenizer", metavar="NAME", help="For texts: a folder or hub id, instead of the model's."),
        click.option("--no-mask", is_flag=True, help="Let padding count, despite a mask or lengths."),
        device_option,
        click.option("--memory", type=Bytes(), help="For activations, as in 4G. Default: half of what is free."),
        click.option("--progress/--no-progress", default=None, help="Default: shown on a terminal."),
    )


def output_options(saves: bool = False, required: bool = True, keeps_format: bool = False) -> Decorator:
    """Return a decorator that adds the output options. Any that `saves` has --keep-format, if only to refuse it."""
    output = click.option(
        "-o", "--output", type=click.Path(readable=False), required=required, help="File or folder/ to write."
    )
    keep_format = click.option(
        "--keep-format",
        is_flag=True,
        hidden=not keeps_format,
        help="Write a copy of MODEL in which only the changed tensors differ.",
    )
    return _group(
        "out",
        OutputOptions,
        *([output, keep_format] if saves else []),
        click.option("--all", "all_layers", is_flag=True, help="List every layer, and not only those that matter."),
        click.option("--json", "as_json", is_flag=True, help="Print the report as JSON."),
        click.option(
            "--html", type=click.Path(dir_okay=False, path_type=Path), help="Also write the report as a page."
        ),
        click.option("--force", is_flag=True, help="Replace existing outputs."),
    )
