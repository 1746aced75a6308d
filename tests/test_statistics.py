"""Statistics as values, and pooled."""

import copy
import json
from pathlib import Path

import pytest
import torch
from torch import nn

import normtools as nt
from support import DEVICES, assert_statistics, cnn, outputs, pictures, received, unchanged

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("device", DEVICES)
def test_a_server_switches_domains(device):
    model, x, domains = cnn().to(device), pictures().to(device), []
    for shift in (0, 3):
        nt.recalibrate(model, x + shift, keep=0)
        domains.append((nt.statistics(model), outputs(model, x)))
    buffer = model[1].running_mean
    for stored, expected in domains * 2:
        assert nt.apply(model, stored).same_weights
        assert torch.equal(outputs(model, x), expected)
    assert model[1].running_mean is buffer
    with unchanged(other := cnn()), pytest.raises(nt.CheckpointError, match="other_weights=True"):
        nt.apply(other, stored)
    assert not nt.apply(other, stored, other_weights=True).same_weights
    assert torch.equal(other[1].running_mean, buffer.cpu())


def clients(model, parts):
    twins = [copy.deepcopy(model) for _ in parts]
    for twin, part in zip(twins, parts, strict=True):
        nt.recalibrate(twin, part, keep=0)
    return twins


@pytest.mark.parametrize("form", ["values", "files", "models", "reloaded", "in two steps"])
def test_pooling_makes_the_first_layer_exact(form):
    model, parts = cnn(), [pictures(3, 4), pictures(40, 4) + 5, pictures(9, 4) * 3]
    twins = clients(model, parts)
    paths = [f"{number}.safetensors" for number in range(3)]
    for twin, path in zip(twins, paths, strict=True):
        nt.save(twin, path, stats_only=form == "files")
    sources = [nt.statistics(twin) for twin in twins]
    if form == "reloaded":
        sources = [nt.statistics(nt.load(path, factory=cnn)) for path in paths]
    if form == "in two steps":
        nt.apply(twins[0], sources[:2])
        sources = [nt.statistics(twins[0]), sources[2]]
    report = nt.apply(model, [sources[0], *paths[1:]] if form in ("files", "models") else sources)
    values = received(model, parts)["1"]
    assert_statistics(model[1], values)
    torch.testing.assert_close(model[1].running_var, values.var(0).float())
    assert report.layers[0].values_per_channel == len(values) and "Only the first layer is exact" in str(report)


def test_trained_clients_count_by_their_batches():
    twins = clients(nn.BatchNorm1d(2, momentum=1.0), [torch.randn(8, 2)] * 2)
    for twin, (mean, batches) in zip(twins, [(0, 1), (4, 3)], strict=True):
        for _ in range(batches):
            twin(torch.tensor([[-1.0], [0], [1]]).expand(3, 2) + mean)
    model = nn.BatchNorm1d(2)
    assert "batch counters" in str(nt.apply(model, [nt.statistics(twin) for twin in twins]))
    assert (model.running_mean.tolist(), model.running_var.tolist()) == ([3, 3], [4, 4])
    assert nt.statistics(model).batches == {"": 4}


def test_released_files_without_counts_pool_only_where_they_agree():
    from fixtures.network import build

    model, path = nt.load(FIXTURES / "v1.safetensors", model=build()), FIXTURES / "v1-statistics.safetensors"
    nt.apply(model, path)
    expected = copy.deepcopy(model.state_dict())
    nt.apply(model, [path, path])
    torch.testing.assert_close(model.state_dict(), expected)
    next(buffer for name, buffer in model.named_buffers() if name.endswith("running_mean")).add_(1)
    with unchanged(model), pytest.raises(nt.CheckpointError, match="--keep 0"):
        nt.apply(model, [path, nt.statistics(model)])


def test_one_bad_source_changes_nothing():
    model, broken = cnn(), cnn()
    broken[4].running_var[0] = torch.nan
    for source in ([], [3], nt.statistics(nn.BatchNorm1d(2)), [nt.statistics(model), nt.statistics(broken)]):
        with unchanged(model), pytest.raises(nt.NormToolsError):
            nt.apply(model, source)


def test_the_command_line_pools(saved, run):
    for number, twin in enumerate(clients(saved, [pictures(4, 32), pictures(6, 32)])):
        nt.save(twin, f"{number}.safetensors", stats_only=True)
    report = json.loads(run("apply model.safetensors 0.safetensors 1.safetensors -o out.safetensors --json").stdout)
    assert report["layers"][0]["values_per_channel"] == 10 * 16 * 16


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_statistics_from_a_whole_model_are_checked_against_its_weights(dtype):
    model = cnn()
    nt.save(copy.deepcopy(model).to(dtype), "whole.safetensors")
    assert nt.apply(model, "whole.safetensors").same_weights
    model[3].weight.data[0] = 0
    for each in (model, nn.ModuleDict({"base": model})):
        with pytest.raises(nt.CheckpointError, match="other weights"):
            nt.apply(each, "whole.safetensors")


def test_the_command_line_asks_for_other_weights_and_expands_wildcards(run):
    nt.save(cnn(), "model.safetensors")
    for number, twin in enumerate(clients(cnn(), [pictures(4), pictures(6)])):
        nt.save(twin, f"client{number}.safetensors", stats_only=True)
    line = "apply model.safetensors client*.safetensors --factory support:cnn -o out.safetensors"
    assert "--other-weights" in run(line, status=1).stderr and not Path("out.safetensors").exists()
    assert "Pooled 2 sets" in run(f"{line} --other-weights").stdout


def test_diff_against_a_statistics_file_compares_the_statistics_alone():
    model = nn.Sequential(*cnn(), nn.LayerNorm(4))
    nt.save(model, "whole.safetensors")
    nt.recalibrate(model, pictures(), layers="4")
    nt.save(model, "statistics.safetensors", stats_only=True)
    for pair in (("whole.safetensors", "statistics.safetensors"), ("statistics.safetensors", "whole.safetensors")):
        assert [(layer.name, layer.changes) for layer in nt.diff(*pair).layers] == [("4", ("statistics",))]
