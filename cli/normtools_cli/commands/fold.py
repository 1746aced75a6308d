import click

import normtools as nt
from normtools_cli.options import (
    ModelOptions,
    OutputOptions,
    input_shape_option,
    layers_option,
    model_options,
    output_options,
)
from normtools_cli.outputs import check_outputs, check_saving, require_place_for_edits
from normtools_cli.results import finish


@click.command("fold")
@model_options
@click.option(
    "--affine", is_flag=True, help="Also move the weight and bias of layer and RMS norms into the next layers."
)
@layers_option
@input_shape_option
@output_options(saves=True)
def command(
    source: ModelOptions,
    affine: bool,
    layers: tuple[str, ...] | None,
    input_shape: tuple[int, ...] | None,
    out: OutputOptions,
) -> None:
    """Merge BatchNorm, or the weights of LayerNorm, into the layers next to it.

    \b
    Example:
      normtools fold model.safetensors -o folded.safetensors
      normtools fold openai-community/gpt2 --affine -o folded
    """
    require_place_for_edits(out, "fold")
    check_outputs(out, source)
    from normtools_cli import inputs

    loaded = inputs.load(source)
    check_saving(loaded, out)
    finish(loaded, nt.fold(loaded.model, inputs.example(loaded, input_shape), affine=affine, layers=layers), out)
