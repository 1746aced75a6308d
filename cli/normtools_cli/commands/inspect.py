import click

import normtools as nt
from normtools_cli.options import (
    DataOptions,
    ModelOptions,
    OutputOptions,
    data_options,
    input_shape_option,
    model_options,
    output_options,
)
from normtools_cli.outputs import check_outputs
from normtools_cli.results import deliver

FOUND_AN_ERROR = 3


@click.command("inspect")
@model_options
@click.option("--deep", is_flag=True, help="Run made-up input, to probe each norm and check for overflow in fp16.")
@input_shape_option
@click.option("--check", is_flag=True, help="Exit with status 3 if a finding is an error.")
@data_options(required=False, batch_size=8)
@output_options()
def command(
    source: ModelOptions,
    deep: bool,
    input_shape: tuple[int, ...] | None,
    check: bool,
    data: DataOptions,
    out: OutputOptions,
) -> None:
    """List a model's norm layers and what is wrong with them.

    \b
    Example:
      normtools inspect model.safetensors --check
      normtools inspect timm/resnet18.a1_in1k --deep
      normtools inspect google-t5/t5-small --data sentences.txt
    """
    check_outputs(out, source, data.data)
    deep = deep or input_shape is not None
    if deep or data.data or source.needs_model:
        from normtools.inspection.inspecting import inspect_opened
        from normtools_cli import inputs

        loaded = inputs.load(source, data.device, inspecting=True)
        running = inputs.data_arguments(loaded, data)
        del running["mask"]  # Padding always counts.
        made_up = input_shape or (deep and not data.data)
        example = inputs.example(loaded, input_shape, data.batch_size) if made_up else None
        report = inspect_opened(source.model, loaded.opened, example=example, **running)
    else:
        report = nt.inspect(source.model, weights=source.weights)
    deliver(report, out)
    if check and not report.ok:
        raise click.exceptions.Exit(FOUND_AN_ERROR)
