import click

import normtools as nt
from normtools_cli.options import (
    ModelOptions,
    OutputOptions,
    device_option,
    input_shape_option,
    model_options,
    output_options,
)
from normtools_cli.outputs import check_outputs
from normtools_cli.results import deliver

FOUND_AN_ERROR = 3


@click.command("inspect")
@model_options
@click.option("--deep", is_flag=True, help="Run the model once, and probe what each norm really does.")
@input_shape_option
@click.option("--batch-size", type=click.IntRange(min=1), metavar="N", default=8, help="For --deep. Default: 8.")
@device_option
@click.option("--check", is_flag=True, help="Exit with status 3 if a finding is an error.")
@output_options()
def command(
    source: ModelOptions,
    deep: bool,
    input_shape: tuple[int, ...] | None,
    batch_size: int,
    device: str,
    check: bool,
    out: OutputOptions,
) -> None:
    """List a model's norm layers and what is wrong with them.

    \b
    Example:
      normtools inspect model.safetensors --check
      normtools inspect timm/resnet18.a1_in1k --deep
    """
    check_outputs(out, source)
    deep = deep or input_shape is not None
    if deep or source.needs_model:
        from normtools.inspection.inspecting import inspect_opened
        from normtools_cli import inputs

        loaded = inputs.load(source, device, inspecting=True)
        example = inputs.example(loaded, input_shape, batch_size) if deep else None
        report = inspect_opened(source.model, loaded.opened, example, None, device)
    else:
        report = nt.inspect(source.model, weights=source.weights)
    deliver(report, out)
    if check and not report.ok:
        raise click.exceptions.Exit(FOUND_AN_ERROR)
