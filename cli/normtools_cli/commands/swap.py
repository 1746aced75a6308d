from dataclasses import replace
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
    input_shape_option,
    layers_option,
    metric_option,
    model_options,
    output_options,
)
from normtools_cli.outputs import check_outputs, check_saving, require_place_for_edits
from normtools_cli.results import finish, stop_if_refused, with_command


@click.command("swap")
@model_options
@click.option(
    "--to",
    type=click.Choice(["group", "layer", "instance", "rms", "batch"]),
    default="group",
    help="Default: group. batch gives fixed statistics to instance and group norms, or to those of --source.",
)
@click.option(
    "--source",
    "kind",
    type=click.Choice(["batch", "layer", "rms", "group", "instance"]),
    help="The kind of norm to replace. Default: batch. layer can become rms or batch, and the others batch.",
)
@click.option(
    "--distill",
    type=click.IntRange(min=1),
    metavar="STEPS",
    help="After the fit, let the original teach the swapped model on --data. Try 200.",
)
@click.option(
    "--groups",
    type=OrAuto("N|auto", click.IntRange(min=1)),
    metavar="N|auto",
    help="At most this many groups. Default: auto, which tries several on --data, or else takes 1 (untrained: 32).",
)
@click.option("--validate", type=click.Path(readable=False), help="Labelled data, to score the model before and after.")
@click.option(
    "--rebalance/--no-rebalance",
    default=None,
    help="Also standardise channels inside the layer before each norm. Default: on.",
)
@metric_option
@layers_option
@input_shape_option
@click.option("--keep-inplace", is_flag=True, help="Leave in-place activations alone, though Opacus rejects them.")
@click.option("--dry-run", is_flag=True, help="Show the plan, and write no model.")
@check_option
@data_options(required=False, auto=False)
@output_options(saves=True, required=False)
def command(
    source: ModelOptions,
    kind: Any,
    input_shape: tuple[int, ...] | None,
    validate: str | None,
    check: bool,
    data: DataOptions,
    out: OutputOptions,
    **options: Any,
) -> None:
    """Replace BatchNorm by a norm that ignores the batch, or LayerNorm by a cheaper one.

    It needs no data. With --data, about a hundred unlabelled samples, the result is fitted and judged.

    \b
    Example:
      normtools swap timm/resnet18.a1_in1k -o gn.safetensors
      normtools swap google/vit-base-patch16-224 --source layer --to rms -o rms.safetensors
    """
    if options["dry_run"]:
        out = replace(out, output=None)
    elif out.output is None:
        raise click.UsageError("give -o OUTPUT, or --dry-run to see the plan")
    require_place_for_edits(out, "swap")
    check_outputs(out, source, (*data.data, validate))
    from normtools_cli import inputs

    options["metric"] = inputs.metric(options["metric"])
    loaded = inputs.load(source, data.device)
    check_saving(loaded, out)
    if options["to"] != "batch" and kind in (None, "batch"):
        loaded.require_layers(options["layers"], "swap")
    example = inputs.example(loaded, input_shape) if input_shape else None
    options |= inputs.data_arguments(loaded, data)
    labelled = inputs.dataset(loaded, data, (validate,)) if validate else None
    report = with_command(nt.swap(loaded.model, source=kind, example=example, validate=labelled, **options))
    stop_if_refused(report, out)
    finish(loaded, report, out)
