"""The command line: output, exit status, and what it refuses."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import normtools as nt
from normtools_cli.main import cli
from support import assert_exact, cnn, pictures, tiny_timm, write_images


def test_recalibrate_end_to_end(saved, run):
    result = run("recalibrate model.safetensors --data photos --keep 0 --memory 1G -o tuned.safetensors --json")
    assert result.stderr == "Wrote tuned.safetensors\n"
    report = json.loads(result.stdout)
    assert (report["samples"], report["method"], report["exact"]) == (24, "exact", True)
    assert_exact(nt.load("tuned.safetensors"), [torch.stack([x for x, _ in nt.images("photos", saved)])])


def test_each_output_is_the_next_input(saved, run, tmp_path):
    write_images(tmp_path / "labelled", 6, ("a", "b", "c"), seed=1)
    assert (
        "on 6 samples"
        in run("recalibrate model.safetensors --data photos --validate labelled --keep 0.5 -o 0.safetensors").stdout
    )
    run("recalibrate 0.safetensors --data photos --keep auto --stats-only -o stats.safetensors")
    run("apply 0.safetensors stats.safetensors -o 1.safetensors")
    run("freeze 1.safetensors -o 2.safetensors")
    run("swap 2.safetensors --to layer --layers layer1.* --data photos --rebalance -o 3.safetensors")
    run("fold 3.safetensors --layers layer2.* -o 4.safetensors")
    run("unfreeze 4.safetensors --layers layer3.* -o 4.safetensors --force")
    kinds = {
        x["name"].split(".")[0]: x["kind"] for x in json.loads(run("inspect 4.safetensors --json").stdout)["layers"]
    }
    assert [kinds.get(f"layer{i}") for i in (1, 2, 3, 4)] == ["layer", None, "batch", "frozen_batch"]


def test_a_factory_and_an_array(run):
    torch.save(cnn().state_dict(), "weights.pt")
    np.save("x.npy", x := pictures())
    run("recalibrate weights.pt --factory support:cnn --data x.npy --keep 0 -o out.safetensors")
    assert_exact(nt.load("out.safetensors", model=cnn()), [x])
    assert "--input-shape" in run("fold out.safetensors --factory support:cnn -o folded.safetensors", status=1).stderr
    assert (
        "Folded 3" in run("fold out.safetensors --factory support:cnn --input-shape 3,8,8 -o folded.safetensors").stdout
    )


def test_a_dry_run_writes_nothing(saved, run):
    assert "Would swap" in run("swap model.safetensors --dry-run -o out.safetensors").stdout
    assert not Path("out.safetensors").exists()


@pytest.mark.filterwarnings("default::normtools.NormToolsWarning")
def test_warnings_are_lines_on_stderr(saved, run):
    line = "recalibrate model.safetensors --data photos --validate photos --keep 0 -o out.safetensors"
    assert run(line).stderr.startswith("Warning: calibration and validation data overlap")


def test_drift_suggests_a_command_that_runs(saved, run):
    command = json.loads(run("drift model.safetensors --data photos --input-size 40 --json").stdout)["command"]
    assert "--input-size 40" in command
    write_images(Path("LABELLED_DATA"), 3, ("a", "b", "c"), seed=1)
    run(shlex.split(command)[1:])
    assert Path("recalibrated.safetensors").exists()


@pytest.mark.parametrize(
    "line",
    [
        "inspect model.safetensors",
        "drift model.safetensors --data photos",
        "diff model.safetensors other.safetensors",
        "recalibrate model.safetensors --data photos -o out.safetensors",
        "swap model.safetensors --data photos --groups 2 -o out.safetensors",
    ],
)
def test_pages_stand_alone_with_the_verdict_first(line, saved, run):
    nt.save(tiny_timm(), "other.safetensors")
    run(f"{line} --html page.html")
    page = Path("page.html").read_text()
    assert page.index('class="verdict"') < page.index("<rect") < page.rindex("<table")
    assert ("<circle" in page) != line.startswith("inspect")
    assert not re.search(r"<script|<link|src=|href=|url\(|http", page.replace("http-equiv", ""))


def test_a_notebook_gets_a_fragment():
    html = nt.inspect(cnn())._repr_html_()
    assert html.startswith("<div") and "<body" not in html and "<svg" in html


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("gone.safetensors --data photos -o out.safetensors", "does not exist"),
        ("resnet81 --data photos -o out.safetensors", "did you mean"),
        ("bare.pt --data photos -o out.safetensors", "--arch"),
        ("bare.pt --arch test_efficientnet --data photos -o out.safetensors", "does not fit"),
        ("bare.pt --factory nowhere:build --data photos -o out.safetensors", "cannot import"),
        ("model.safetensors --data empty -o out.safetensors", "no images"),
        ("model.safetensors --data gone -o out.safetensors", "does not exist"),
        ("model.safetensors --data photos/a --validate photos/b -o out.safetensors", "needs labels"),
        ("model.safetensors --data photos --layers head.* -o out.safetensors", "matches no"),
        ("swapped.safetensors --data photos -o out.safetensors", "no BatchNorm"),
        ("model.safetensors --data photos -o gone/out.safetensors", "cannot write"),
        ("model.safetensors --data photos -o bare.pt", "--force"),
        ("model.safetensors --data photos --device cuda:99 -o out.safetensors", "CUDA|cuda"),
    ],
)
def test_bad_input_gets_one_line_and_no_file(line, cause, saved, run):
    torch.save(saved.state_dict(), "bare.pt")
    if "swapped" in line:
        nt.swap(saved)
        nt.save(saved, "swapped.safetensors")
    os.mkdir("empty")
    before = sorted(os.listdir())
    result = run(f"recalibrate {line}", status=1)
    assert not result.stdout
    assert re.fullmatch(rf"Error: .*({cause}).*\n", result.stderr) and "--debug" not in result.stderr
    assert sorted(os.listdir()) == before


@pytest.mark.parametrize(
    "line",
    [
        "recalibrate m --data d",
        "recalibrate m --data d -o o --keep 2",
        "recalibrate m --data d -o o --memory lots",
        "swap m",
        "swap m --groups 0 -o o",
        "inspect m --html m",
    ],
)
def test_misuse_exits_2(line, run):
    assert "Usage:" in run(line, status=2).stderr


@pytest.mark.parametrize("name", cli.commands)
def test_every_help_has_an_example(name, run):
    assert re.search(rf"Example:\n.*normtools {name}", run(f"{name} --help").stdout)


def test_version_and_completion(run):
    assert nt.__version__ in run("--version").stdout
    assert "_NORMTOOLS_COMPLETE" in run("completion zsh").stdout
    environment = os.environ | {
        "_NORMTOOLS_COMPLETE": "bash_complete",
        "COMP_WORDS": "normtools reca",
        "COMP_CWORD": "1",
    }
    assert "recalibrate" in subprocess.check_output([sys.executable, "-m", "normtools_cli"], env=environment, text=True)


@pytest.mark.parametrize(
    "line",
    [
        "--help",
        "recalibrate --help",
        "inspect model.safetensors --check --html p.html",
        "diff model.safetensors model.safetensors",
    ],
)
def test_no_heavy_imports(line, saved):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "normtools_cli", *line.split()],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "timm", "numpy"}


@pytest.mark.parametrize(("source", "output"), [("net", "net/model.safetensors"), ("net/model.safetensors", "net")])
def test_a_suggestion_never_names_the_model_that_was_overwritten(source, output, saved, run):
    nt.save(saved, "net/")
    printed = run(f"recalibrate {source} --data photos --max-samples 4 -o {output} --force --json").stdout
    assert "ORIGINAL_MODEL" in json.loads(printed)["command"]
