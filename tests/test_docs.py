"""The manual is true: its commands run, and nothing is left out of it."""

import dataclasses
import doctest
import inspect
import re
import runpy
import shlex
from pathlib import Path

import click
import numpy as np
import pytest
import torch
import transformers

import normtools as nt
from normtools.formats.manifest import Edit, Manifest
from normtools.inspection.findings import CODES
from normtools.reports import calibration, diagnosis, inspection, monitoring, saving, surgery
from normtools.reports.inspection import NormRecord
from normtools_cli.main import cli
from support import cnn, outputs, pictures, write_images
from text_models import tiny_t5

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
FUNCTIONS = [name for name in nt.__all__ if inspect.isfunction(getattr(nt, name))]


def text(page):
    return PAGES[page].read_text(encoding="utf-8")


def example(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(str(ROOT / "examples" / name))


def percentages(output):
    return [float(number) for number in re.findall(r": +([\d.]+)%", output)]


def skeleton(output):
    """Without what depends on the machine or the terminal: numbers, line breaks and a close-run outcome."""
    return " ".join(re.sub(r"\d[\d,.e-]*|^(SAME|UNKNOWN)", "#", output).split())


def assert_shown(shown, printed):
    """The first line, and the title of each table."""
    first, *rest = shown.splitlines()
    assert skeleton(printed).startswith(skeleton(first))
    assert all(skeleton(line) in skeleton(printed) for line in rest if line.endswith(":"))


def readme_rows(kind):
    table = text("README.md").partition(f"Your problem with a {kind}")[2].partition("\n\n")[0]
    return re.findall(r"^\| \[.*\| (`normtools .*) \|$", table, re.MULTILINE)


def test_the_readme_commands_for_transformers(run):
    """Tiny models in folders of the same names stand in for the downloads."""
    tiny_t5("google-t5/t5-small")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    vit = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, image_size=32))
    for part in (vit, transformers.ViTImageProcessor(size=32)):
        part.save_pretrained("google/vit-base-patch16-224")
    write_images(Path("photos"))
    printed = [run(shlex.split(row.split("`")[1])[1:]).stdout for row in readme_rows("transformer")]
    expected = ["headroom", "Folded 3 layers", "exact", "Swapped 3 layers, fitted"]
    assert [words in output for words, output in zip(expected, printed, strict=True)] == [True] * 4


def follow_the_readme_table(run):
    rows = readme_rows("CNN")
    assert len(rows) == 8
    labelled = np.load("labelled.npz")
    for row in rows:
        for line in re.findall("`(.*?)`", row):
            printed = run(shlex.split(line)[1:]).stdout
        if "the command that it prints" in row:
            line = printed.partition("Try next:")[2].strip().splitlines()[0]
            run(shlex.split(line)[1:])
        x = torch.tensor(labelled["x"])
        scores = outputs(nt.load(line.split()[-1]), 0.3 * x + 0.4 if "faded" in line else x)
        assert (scores.argmax(1).numpy() == labelled["y"]).mean() > 0.9, line


@pytest.mark.filterwarnings("ignore:The predictions cover few")
def test_the_quickstart_and_then_every_command_and_snippet(run, monkeypatch, capsys):
    example("quickstart.py", monkeypatch)
    original, before, after = percentages(capsys.readouterr().out)
    assert before < 60 and min(original, after) > 90
    monkeypatch.chdir("quickstart")
    follow_the_readme_table(run)
    with_output = set()
    for page in PAGES:
        names = {}
        for language, block in re.findall(r"```(sh|python|text)\n(.*?)```", text(page), re.DOTALL):
            if language == "python":
                exec(block, names)
                printed = capsys.readouterr().out
            elif language == "sh":
                printed = "".join(run(shlex.split(line)[1:]).stdout for line in block.splitlines())
            else:
                assert_shown(block, printed)
                with_output.add(page)
    assert set(PAGES) - with_output == {"architecture.md", "benchmarks.md", "reference.md"}


@pytest.mark.parametrize("name", ["frozen_backbone.py", "weight_averaging.py", "pruning.py"])
def test_training_examples_end_better_than_they_begin(name, monkeypatch, capsys):
    example(name, monkeypatch)
    before, after = percentages(capsys.readouterr().out)
    assert after > max(before, 85)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
def test_the_monitoring_example_shows_both_faults_and_ends_healthy(monkeypatch, capsys):
    example("monitoring.py", monkeypatch)
    page = Path("monitor.html").read_text(encoding="utf-8")
    assert "[few-values]" in page and "[non-finite-batch] conv1.1: At step 120" in page
    assert percentages(capsys.readouterr().out)[-1] > 85


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring_examples(name, tmp_path):
    write_images(tmp_path / "photos", 2)
    np.savez("samples.npz", x=pictures(4))
    names = {"nt": nt, "torch": torch, "model": cnn(), "loader": pictures().split(8)}
    if name == "texts":
        names["text_model"] = tiny_t5("tokenizer")
    test = doctest.DocTestParser().get_doctest(getattr(nt, name).__doc__, names, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


def test_every_command_option_function_and_argument_is_in_the_reference():
    reference = text("reference.md")
    for name, command in cli.commands.items():
        assert f"`normtools {name} " in reference
        for option in command.params:
            assert not isinstance(option, click.Option) or re.search(rf"{option.opts[-1]}[` ]", reference)
    for name in FUNCTIONS:
        assert f"`nt.{name}(" in reference
        for argument in inspect.signature(getattr(nt, name)).parameters.values():
            assert argument.kind is not argument.KEYWORD_ONLY or f"`{argument.name}`" in reference
    assert all(f"`{name}`" in reference for name in set(nt.__all__) - {*FUNCTIONS, "__version__"})


def test_every_finding_and_field_is_documented():
    assert dict(re.findall(r"^\| `([\w-]+)` \| (error|warning|info) \|", text("inspecting.md"), re.MULTILINE)) == CODES
    reports = [
        c
        for m in (calibration, diagnosis, inspection, monitoring, saving, surgery)
        for c in vars(m).values()
        if dataclasses.is_dataclass(c)
    ]
    for records, manual in [
        (reports, text("reference.md") + text("inspecting.md")),
        ([Manifest, NormRecord, Edit], text("checkpoints.md")),
    ]:
        names = {field.name for record in records for field in dataclasses.fields(record) if field.name[0] != "_"}
        assert {name for name in names if f"`{name}`" not in manual} == set()


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", text(page)):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
