import click

import normtools as nt
from normtools_cli.options import OutputOptions, output_options, weights_option
from normtools_cli.outputs import check_outputs
from normtools_cli.results import deliver


@click.command("diff")
@click.argument("before", type=click.Path(readable=False))
@click.argument("after", type=click.Path(readable=False))
@weights_option
@output_options()
def command(before: str, after: str, weights: str | None, out: OutputOptions) -> None:
    """Show which norms differ between two checkpoints.

    \b
    Example:
      normtools diff model.safetensors tuned.safetensors
    """
    check_outputs(out, None, (before, after))
    deliver(nt.diff(before, after, weights=weights), out)
