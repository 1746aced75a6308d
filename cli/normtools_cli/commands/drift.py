import shlex
from dataclasses import replace

import click

import normtools as nt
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

_MODEL_OPTIONS = ("arch", "factory", "factory_arg", "weights", "trust_pickle", "edits")
_CARRIED = ("input_size", "mean", "std", "interpolation", "crop_pct", "crop_mode", "pixel_max", "max_samples")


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
    from normtools_cli.workbench import Workbench

    bench = Workbench(source, data.device)
    bench.require_layers(layers, "measure")
    report = nt.drift(bench.model, layers=layers, **bench.data_arguments(data))
    typed = {
        "MODEL": shlex.join([source.model, *_flags(source, _MODEL_OPTIONS)]),
        "DATA": " --data ".join(map(shlex.quote, data.data)),
    }
    typed["DATA"] = " ".join([typed["DATA"], *map(shlex.quote, _flags(data, _CARRIED))])
    bench.finish(replace(report, command=" ".join(typed.get(word, word) for word in report.command.split())), out)


def _flags(options: object, names: tuple[str, ...]) -> list[str]:
    """The options that the suggested command needs too."""
    words = []
    for name in names:
        flag, value = f"--{name.replace('_', '-')}", getattr(options, name)
        if isinstance(value, bool):
            words += [flag] if value else []
        elif name == "factory_arg":
            words += [word for each in value for word in (flag, each)]
        elif value is not None:
            words += [flag, ",".join(map(str, value)) if isinstance(value, tuple) else str(value)]
    return words
