"""Deliver a command's results."""

from __future__ import annotations

import json
import os
import re
import shlex
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import click

import normtools as nt
from normtools.errors import printable
from normtools.reports.base import Report
from normtools_cli.options import OutputOptions

if TYPE_CHECKING:
    from normtools import CalibrationReport, SaveReport, SurgeryReport
    from normtools.checkpoints.loaded_model import LoadedModel

Judged = TypeVar("Judged", "CalibrationReport", "SurgeryReport")
_ROUNDED = "These figures are for float32. Saving in the source's half precision rounds the new weights once more."
_REFUSED = 3
_TYPED = click.core.ParameterSource.COMMANDLINE
_COLOURS = {"BETTER": "green", "SAME": None, "WORSE": "red", "UNKNOWN": "yellow"}


def with_command(report: Judged) -> Judged:
    """Return the report with its suggestion spelt out, as the running command with those options changed."""
    if not report.suggestion:
        return report
    context, values = click.get_current_context(), typed_values()
    if context.params["output"] and not _refusal(report):
        values["force"] = True
        if _replaces_source():
            values["model"] = "ORIGINAL_MODEL"
    values |= report.suggestion
    if "validate" in report.suggestion and values.get("keep") != "auto":
        values.pop("keep", None)  # It would hold the search to that one value.
    return replace(report, command=command_line(context.command, values))


def typed_values() -> dict[str, Any]:
    """Return the arguments and options that the user gave the running command."""
    context = click.get_current_context()
    return {name: value for name, value in context.params.items() if context.get_parameter_source(name) == _TYPED}


def command_line(command: click.Command, values: dict[str, Any]) -> str:
    """Return the shell command with these values, leaving out any that the command does not take."""
    words = ["normtools", command.name or ""]
    for parameter in command.params:
        if parameter.name in values:
            words += _words(parameter, values[parameter.name])
    return " ".join(map(_quoted_for_windows, words)) if sys.platform == "win32" else shlex.join(words)


def _quoted_for_windows(word: str) -> str:
    """Quote a word for cmd.exe, which knows only double quotes. subprocess.list2cmdline would leave & and ^ bare."""
    if re.fullmatch(r"[\w./\\:-]+", word):
        return word
    doubled = re.sub(r'(\\+)(?="|$)', r"\1\1", word)  # A backslash would escape the quote after it.
    return '"' + doubled.replace('"', '""') + '"'


def _words(parameter: click.Parameter, value: Any) -> list[str]:
    if not isinstance(parameter, click.Option):
        return [str(value)]
    if parameter.is_flag:
        return parameter.opts[:1] if value else parameter.secondary_opts[:1]
    values = value if parameter.multiple and isinstance(value, tuple) else [value]
    texts = (",".join(map(str, each)) if isinstance(each, tuple) else str(each) for each in values)
    return [word for text in texts for word in (parameter.opts[0], text)]


def _refusal(report: CalibrationReport | SurgeryReport) -> str | None:
    """Return why the result must not be written, if it must not."""
    given = click.get_current_context().params
    if given["check"] and report.outcome not in ("better", "same") and not given.get("dry_run"):
        return f"the outcome is {report.outcome}, and --check passes only better and same"
    if report.outcome == "worse" and _replaces_source():
        return "a worse result never replaces its own source; name another file to keep it"
    return None


def _replaces_source() -> bool:
    from normtools.formats.overwriting import replaces

    given = click.get_current_context().params
    return bool(given["output"]) and replaces(given["output"], given["model"], given["keep_format"])


def stop_if_refused(report: CalibrationReport | SurgeryReport, out: OutputOptions, shown: bool = True) -> None:
    """Exit with status 3 if the result must not be written, after printing the report if it is to be `shown`."""
    if reason := _refusal(report):
        if shown:
            deliver(report, replace(out, output=None, html=None))
            click.echo(f"Wrote nothing, because {reason}.", err=True)
        raise click.exceptions.Exit(_REFUSED)


def finish(loaded: LoadedModel, report: Report, out: OutputOptions, stats_only: bool = False) -> None:
    """Save the model, if there is an output, and then deliver the report."""
    saved = None
    if out.output is not None:
        if isinstance(report, nt.SurgeryReport) and report.agreement and loaded.half_precision:
            report = replace(report, notes=(*report.notes, _ROUNDED))
        saved = loaded.save(out.output, keep_format=out.keep_format, stats_only=stats_only, overwrite=out.force)
    deliver(report, out, saved)


def deliver(report: Report, out: OutputOptions, saved: SaveReport | None = None) -> None:
    """Print the report and write its page. The page comes last, so that its failure does not cost the report."""
    if out.as_json:
        click.echo(json.dumps(report.to_dict() | ({"saved": saved.to_dict()} if saved else {}), indent=2))
    else:
        click.echo(
            _coloured(report.to_text(all_layers=out.all_layers)) + (f"\n{printable(saved.summary)}" if saved else "")
        )
    if out.output is not None:
        click.echo(f"Wrote {click.format_filename(out.output)}", err=True)
    if out.html:
        from normtools.formats.atomic import write_text

        write_text(out.html.expanduser(), report.to_html(), overwrite=out.force)
        click.echo(f"Wrote {click.format_filename(out.html)}", err=True)


def _coloured(text: str) -> str:
    """Return the text with its leading outcome coloured. click removes the colour unless it writes to a terminal."""
    word, colon, rest = text.partition(":")
    if word not in _COLOURS or os.environ.get("NO_COLOR"):
        return text
    return click.style(word, fg=_COLOURS[word], bold=True) + colon + rest
