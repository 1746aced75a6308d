"""Check outputs before the work, and deliver them after it."""

import json
import os
from pathlib import Path

import click

from normtools.errors import CheckpointError
from normtools.formats.atomic import check_writable, write_text
from normtools.reports.base import Report
from normtools_cli.options import OutputOptions


def check_outputs(out: OutputOptions, *inputs: str) -> None:
    paths = [Path(path).expanduser() for path in (out.output, out.html) if path is not None]
    if out.html and os.path.realpath(out.html) in [os.path.realpath(path) for path in (out.output, *inputs) if path]:
        raise click.UsageError(f"--html {out.html} would overwrite a model; give the page its own name")
    for path in paths:
        if not out.force and path.exists() and not (path.is_dir() and not any(path.iterdir())):
            raise CheckpointError(f"{path} already exists; add --force to replace it")
        check_writable(path)


def deliver(report: Report, out: OutputOptions) -> None:
    if out.html:
        write_text(out.html.expanduser(), report.to_html())
    click.echo(json.dumps(report.to_dict(), indent=2) if out.as_json else str(report))
    for path in (out.output, out.html):
        if path is not None:
            click.echo(f"Wrote {click.format_filename(path)}", err=True)
