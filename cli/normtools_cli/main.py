"""The command group, and the one place where errors and warnings become lines on stderr."""

import io
import signal
import sys
import warnings
from typing import Any

import click

from normtools import NormToolsError, __version__
from normtools.errors import brief, printable
from normtools_cli.allocator import keep_freed_memory
from normtools_cli.commands import (
    apply,
    completion,
    diff,
    drift,
    fold,
    freeze,
    inspect,
    recalibrate,
    recipe,
    swap,
    unfreeze,
)


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            try:
                return super().invoke(ctx)
            except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
                raise
            except Exception as error:
                if ctx.params["debug"]:
                    raise
                text = str(error)
                if not isinstance(error, NormToolsError):
                    text = f"{type(error).__name__}: {brief(error)}; check that the data fits the model, or use --debug"
                raise click.ClickException(printable(text)) from None


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    click.echo(f"Warning: {printable(str(message))}", err=True)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="normtools")
@click.option("--debug", is_flag=True, help="Show the traceback of an error.")
def cli(debug: bool) -> None:
    """Inspect, recalibrate and replace the normalisation layers of PyTorch models.

    MODEL is a checkpoint file, a model folder, a hub id or a timm name.

    \b
    Example:
      normtools inspect model.safetensors
      normtools recalibrate timm/resnet18.a1_in1k --data photos/ -o tuned.safetensors
    """


for module in (inspect, drift, diff, recalibrate, apply, swap, freeze, unfreeze, fold, recipe, completion):
    cli.add_command(module.command)


def main() -> None:
    """The process's entry point."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # Unwind, so scratch files go.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name must not be lost to a narrow encoding.
    keep_freed_memory()
    cli(prog_name="normtools", windows_expand_args=False)  # click would expand even a quoted --data "dir/*.png".
