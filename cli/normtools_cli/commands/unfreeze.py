import click

import normtools as nt
from normtools_cli.options import ModelOptions, OutputOptions, layers_option, model_options, output_options
from normtools_cli.outputs import check_outputs, refuse_to_keep_format


@click.command("unfreeze")
@model_options
@layers_option
@output_options(saves=True)
def command(source: ModelOptions, layers: tuple[str, ...] | None, out: OutputOptions) -> None:
    """Let frozen BatchNorm layers learn again.

    \b
    Example:
      normtools unfreeze frozen.safetensors -o model.safetensors
    """
    refuse_to_keep_format(out, "unfreeze")
    check_outputs(out, source)
    from normtools_cli.loaded_model import LoadedModel

    loaded = LoadedModel(source)
    loaded.finish(nt.unfreeze(loaded.model, layers=layers), out)
