"""Printed reports begin with the answer, and show the layers that matter."""

import copy
import json
import re

import numpy as np
import pytest
import torch
from torch import nn

import normtools as nt
from support import cnn, pictures, randomised


def deep(layers=30):
    return randomised(nn.Sequential(*(nn.BatchNorm1d(4) for _ in range(layers)))).eval()


def listed(text):
    """The layers that have a row, in order."""
    return re.findall(r"^(\d+)  ", text, re.MULTILINE)


def test_inspect_lists_errors_before_warnings_and_counts_the_rest_by_sort():
    model = deep().append(nn.LayerNorm(4))
    model[3].momentum = 0.99
    model[25].running_var[0] = torch.nan
    report = nt.inspect(model)
    troubled, sorts = str(report).split("module level:")
    assert troubled.startswith("31 norm layers (30 batch, 1 layer): 1 error, 1 warning.")
    assert listed(troubled) == ["25", "3"]
    assert re.findall(r"^(\d+) +(\d+) +(\w+)", sorts, re.MULTILINE) == [
        ("0", "29", "batch"),
        ("25", "1", "batch"),
        ("30", "1", "layer"),
    ]
    assert listed(report.to_text(all_layers=True)) == [str(i) for i in range(31)]
    assert report.to_html().count("<tr>") == 32 and len(report.to_dict()["layers"]) == 31


def test_a_recalibration_lists_the_largest_moves_and_sums_up_the_others():
    report = nt.recalibrate(deep(), torch.randn(64, 4))
    ranked = sorted(report.layers, key=lambda layer: -layer.distance)
    assert listed(str(report)) == [layer.name for layer in ranked[:8]]
    assert f"And 22 more layers, with moves up to {ranked[8].distance:.3g}.\n--all" in str(report)
    assert str(report).startswith("UNKNOWN: ") and "\nRecalibrated 30 layers" in str(report).partition("\n\n")[0]


def test_drift_counts_the_drifted_layers_that_it_leaves_out():
    report = nt.drift(deep(), torch.randn(2000, 4) * 3)
    assert listed(str(report)) == [layer.name for layer in report.layers[:8]]
    drifted = [layer.name for layer in report.layers[8:] if layer.drifted]
    assert f"And 22 more layers, of which {len(drifted)} drifted: {drifted[0]}" in str(report)
    assert report.suggestion == {"keep": "auto"} and str(report).index("Try next") < str(report).index("Drift on")


def test_a_short_table_is_whole():
    text = str(nt.recalibrate(deep(12), torch.randn(64, 4)))
    assert listed(text) == [str(i) for i in range(12)] and "--all" not in text


def test_trials_are_a_table_with_the_chosen_one_marked():
    scores = iter([0.1, 0.2, 0.3, 0.9, 0.4, 0.5, 0.6, 0.1, 0.1, 0.9])
    report = nt.recalibrate(cnn(), pictures(), validate=lambda model: next(scores))
    assert re.search(r"^1 \(stored\) +0.1\n0.95 +0.2\n0.9 +0.3\n0.8 +0.9 +chosen\n0.6 +0.4$", str(report), re.MULTILINE)
    assert "<td>0.8</td><td>0.9</td><td>chosen</td>" in report.to_html()


@pytest.mark.parametrize(
    "command",
    [
        "inspect model.safetensors",
        "drift model.safetensors --data photos",
        "fold model.safetensors -o out.safetensors --force",
    ],
)
def test_all_lists_every_layer(run, saved, command):
    names = [layer["name"] for layer in json.loads(run(f"{command} --json").stdout)["layers"]]
    short, whole = (set(run(f"{command} {flag}").stdout.split()) for flag in ("", "--all"))
    assert len(names) > 12 and whole >= set(names) and not short >= set(names) and "--all" in short - whole


def test_drift_suggests_a_command_for_frozen_layers_and_odd_paths(run, saved, tmp_path):
    nt.freeze(saved)
    nt.save(saved, "MODEL DATA.safetensors")
    (tmp_path / "photos").rename("my photos")
    report = json.loads(run(["drift", "MODEL DATA.safetensors", "--data", "my photos", "--json"]).stdout)
    assert report["suggestion"] == {"keep": "auto", "frozen": True}
    assert report["command"] == (
        "normtools recalibrate 'MODEL DATA.safetensors' --frozen --data 'my photos' -o recalibrated.safetensors"
    )


def test_diff_shows_broken_weights_and_biases_beside_moved_statistics():
    before = deep()
    after = copy.deepcopy(before)
    for layer in after:
        layer.weight.data += 0.01
    after[2].running_mean += 1
    after[20].weight.data *= 100
    after[27].bias.data[0] = torch.nan
    moved, changed = str(nt.diff(before, after)).split("The statistics that moved most:")[1].split("The weights")
    assert listed(moved) == ["2"] and listed(changed)[:2] == ["27", "20"]


def test_the_monitor_counts_the_layers_without_findings():
    model = deep().train()
    model[4].requires_grad_(False)
    with nt.monitor(model) as monitor:
        for _ in range(3):
            model(torch.randn(64, 4))
    assert listed(str(monitor.report())) == ["4"] and "And 29 layers without findings." in str(monitor.report())


def test_the_commands_that_drift_suggests_run_also_the_second_time(run):
    model, x = cnn(), pictures(200)
    np.save("x.npy", x.numpy())
    nt.save(model, "drifted.safetensors")
    nt.recalibrate(model, x, keep=0)
    nt.save(model, "sound.safetensors")
    for name, expected in (("sound", "inspect sound.s"), ("drifted", "recalibrated.s"), ("drifted", "ed-2.s")):
        report = json.loads(run(f"drift {name}.safetensors --factory support:cnn --data x.npy --json").stdout)
        assert expected in report["command"] and "--data x.npy" in report["command"]
        run(report["command"].split()[1:])


def test_a_layers_name_stays_text_in_a_page():
    model = nn.ModuleDict({"<b>bold</b>": nn.BatchNorm1d(4)})
    page = nt.inspect(model).to_html()
    assert "&lt;b&gt;bold" in page and "<b>bold" not in page
