import itertools
import os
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
from normtools_cli.results import command_line, finish, typed_values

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
    from normtools_cli import inputs

    loaded = inputs.load(source, data.device)
    loaded.require_layers(layers, "measure")
    arguments = inputs.data_arguments(loaded, data)
    report = nt.drift(loaded.model, layers=layers, **arguments)
    values = {name: value for name, value in typed_values().items() if name not in _FOR_THIS_REPORT}
    if report.suggestion:
        options = {name: value for name, value in report.suggestion.items() if value != "auto"}  # That is the default.
        following = command_line(recalibrate.command, values | options | {"output": _free_name()})
    else:
        following = command_line(inspect.command, values)
    finish(loaded, replace(report, command=following), out)


def _free_name() -> str:
    names = (f"recalibrated{f'-{n}' if n > 1 else ''}.safetensors" for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
