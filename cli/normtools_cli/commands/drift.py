from dataclasses import replace

import click

import normtools as nt
from normtools_cli.commands import inspect, recalibrate
from normtools_cli.options import (
    DataOptions,
    ModelOptions,
    OutputOptions,
    data_options,
    layers_option,
    model_options,
    output_options,
)
from normtools_cli.outputs import check_outputs
from normtools_cli.results import command_line, typed_values

_FOR_THIS_REPORT = ("layers", "all_layers", "as_json", "html", "force")


@click.command("drift")
@model_options
@layers_option
@data_options()
@output_options()
def command(source: ModelOptions, layers: tuple[str, ...] | None, data: DataOptions, out: OutputOptions) -> None:
    """Measure how far stored statistics are from your data's.

    \b
    Example:
      normtools drift model.safetensors --data photos/ --html drift.html
    """
    check_outputs(out, source, data.data)
    from normtools_cli.loaded_model import LoadedModel

    loaded = LoadedModel(source, data.device)
    loaded.require_layers(layers, "measure")
    report = nt.drift(loaded.model, layers=layers, **loaded.data_arguments(data))
    loaded.finish(replace(report, command=_next_command(report)), out)


def _next_command(report: nt.DriftReport) -> str:
    """On the same model and data."""
    values = {name: value for name, value in typed_values().items() if name not in _FOR_THIS_REPORT}
    if report.suggestion:
        return command_line(recalibrate.command, values | report.suggestion | {"output": "recalibrated.safetensors"})
    return command_line(inspect.command, values | {"deep": True})
