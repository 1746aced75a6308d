import os
from typing import Any

import click

import normtools as nt
from normtools_cli.options import (
    DataOptions,
    ModelOptions,
    OrAuto,
    OutputOptions,
    check_option,
    data_options,
    layers_option,
    metric_option,
    model_options,
    output_options,
)
from normtools_cli.outputs import check_outputs, check_saving
from normtools_cli.results import finish, stop_if_refused, with_command


@click.command("recalibrate")
@model_options
@click.option(
    "--validate",
    type=click.Path(readable=False),
    help="Labelled data. Searches for the best --keep, and changes nothing if nothing helps.",
)
@click.option(
    "--keep",
    type=OrAuto("K|auto", click.FloatRange(0, 1)),
    metavar="K|auto",
    help="Share of the stored statistics that stays, 0 to 1. Default: auto, which moves only as far as is safe.",
)
@click.option(
    "--method",
    type=click.Choice(["auto", "exact", "pooled", "average", "ema"]),
    default="auto",
    help="Default: auto, which streams. Naming another makes 0 the default of --keep.",
)
@metric_option
@layers_option
@click.option("--frozen", is_flag=True, help="Include frozen layers.")
@click.option("--stats-only", is_flag=True, help="Write only the statistics, for 'normtools apply'.")
@check_option
@data_options()
@output_options(saves=True, keeps_format=True)
def command(
    source: ModelOptions,
    validate: str | None,
    stats_only: bool,
    check: bool,
    data: DataOptions,
    out: OutputOptions,
    **options: Any,
) -> None:
    """Measure BatchNorm statistics afresh on your data.

    Under torchrun, the processes share the files and the first writes the result.

    \b
    Example:
      normtools recalibrate timm/resnet18.a1_in1k --data photos/ -o tuned.safetensors
    """
    leader = os.environ.get("RANK", "0") == "0" or "LOCAL_RANK" not in os.environ
    if leader:
        check_outputs(out, source, (*data.data, validate), stats_only)
    from normtools_cli import inputs

    options["metric"] = inputs.metric(options["metric"])
    with inputs.process_group(data.device) as distributed:
        loaded = inputs.load(source, data.device)
        check_saving(loaded, out, stats_only)
        loaded.require_layers(options["layers"], "recalibrate", options["frozen"])
        options |= inputs.data_arguments(loaded, data)
        labelled = inputs.dataset(loaded, data, (validate,)) if validate else None
        report = nt.recalibrate(loaded.model, validate=labelled, distributed=distributed, **options)
    report = with_command(report)
    stop_if_refused(report, out, leader)
    if leader:
        finish(loaded, report, out, stats_only)
