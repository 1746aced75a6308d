"""The sampling error in reports, and stopping once it is small."""

import copy
import json
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, TensorDataset

import normtools as nt
from support import Net, assert_exact, cnn, pictures, received, unchanged


def noise(model, x):
    """Each layer's, straight from the definition."""
    found = {}
    for name, values in received(model, [x]).items():
        values = values.view(len(x), -1, values.shape[1])
        var, mean = torch.var_mean(values, (0, 1), correction=0)
        of_mean, of_var = values.mean(1).var(0), (values - mean).square().mean(1).var(0)
        found[name] = float((of_mean / (var + 1e-5) + of_var / (4 * (var + 1e-5) ** 2)).mean().sqrt())
    return found


def distance(layer, truth):
    shift = (layer.running_mean - truth.running_mean).square() / truth.running_var
    return float((shift + (layer.running_var / truth.running_var).log().square() / 4).mean().sqrt())


@pytest.mark.parametrize("batch_size", [1, 7, 20])
def test_on_few_samples_it_is_the_definition(batch_size):
    model, x = cnn(), pictures(20) + 300
    report = nt.recalibrate(model, x.split(batch_size), keep=0)
    expected = {name: value / math.sqrt(20) for name, value in noise(model, x).items()}
    assert {layer.name: layer.sampling_error for layer in report.layers} == pytest.approx(expected, rel=2e-3)
    assert report.sampling_error == pytest.approx(max(expected.values()), rel=2e-3)
    assert report.too_few_samples and "Too few samples" in str(report)


@pytest.mark.parametrize("order", ["shuffled", "sorted"])
@pytest.mark.parametrize("memory", [None, 2**20])
def test_on_many_with_outliers_it_is_the_definition_in_any_order(order, memory):
    model, x = cnn(), pictures(2048, 8)
    x[:1024] += 2
    x[-3:] *= 10
    x = x[torch.randperm(2048)] if order == "shuffled" else x
    report = nt.recalibrate(model, x.split(32), memory=memory, keep=0)
    assert report.layers[0].sampling_error == pytest.approx(noise(model, x)["1"] / math.sqrt(2048), rel=2e-3)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("offset", [0, 300])
def test_large_maps_in_either_layout(layout, offset):
    layer, x = nn.BatchNorm2d(3), (pictures(12, 420) + offset).contiguous(memory_format=layout)
    report = nt.recalibrate(layer, x.split(4))
    assert report.sampling_error == pytest.approx(noise(layer, x)[""] / math.sqrt(12), rel=2e-3)
    assert_exact(layer, [x])


def test_steps_may_be_flattened_before_or_after_the_samples():
    x = torch.randn(64, 1, 8) + 0.3 * torch.randn(64, 50, 8)
    expected = nt.recalibrate(nn.BatchNorm1d(8), [x.transpose(1, 2)]).sampling_error
    for order in ((0, 1, 2), (1, 0, 2)):
        model = Net(lambda self, x, order=order: self.bn(x.permute(order).flatten(0, 1)).sum(), bn=nn.BatchNorm1d(8))
        assert nt.recalibrate(model, x.split(16)).sampling_error == pytest.approx(expected, rel=1e-3)


def test_a_search_that_changes_nothing_gives_the_error_of_all_the_data():
    model, x = cnn(), pictures(3000, 8)
    expected = nt.recalibrate(model, x, keep=0).sampling_error
    report = nt.recalibrate(model, x, validate=lambda model: 1.0)
    assert not report.changed and report.sampling_error == pytest.approx(expected, rel=0.3)


@pytest.mark.parametrize("method", ["auto", "pooled", "average", "ema"])
def test_it_predicts_how_far_the_statistics_are_from_the_truth(method):
    truth = nn.BatchNorm1d(256)
    report = nt.recalibrate(layer := nn.BatchNorm1d(256), torch.randn(2048, 256).split(32), method=method)
    assert report.sampling_error == pytest.approx(distance(layer, truth), rel=0.15)


def test_a_layer_that_few_samples_reach_or_that_is_called_twice():
    def forward(self, x):
        return self.twice(x).sum(1) + self.twice(x).sum(1) + self.rare(x[x[:, 0] > 1.5]).sum()

    x = torch.randn(400, 64)
    report = nt.recalibrate(Net(forward, twice=nn.BatchNorm1d(64), rare=nn.BatchNorm1d(64)), [x])
    expected = [math.sqrt(1.5 / 400), math.sqrt(1.5 / int((x[:, 0] > 1.5).sum()))]
    assert [layer.sampling_error for layer in report.layers] == pytest.approx(expected, rel=0.15)


def test_one_sample_has_no_estimate():
    report = nt.recalibrate(nn.BatchNorm2d(3), pictures(1))
    assert report.sampling_error is None and report.too_few_samples and "Too few samples" in str(report)


class Counted(TensorDataset):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


@pytest.mark.parametrize("options", [{}, {"method": "exact", "memory": 2**21}, {"method": "pooled"}])
def test_auto_stops_when_every_layer_is_near_the_truth(options):
    model = nn.Sequential(nn.BatchNorm1d(64), nn.Linear(64, 64), nn.BatchNorm1d(64))
    x = torch.randn(40000, 64) + torch.linspace(0, 2, 40000)[:, None]
    truth, data = copy.deepcopy(model), Counted(x)
    nt.recalibrate(truth, [x], keep=0)
    report = nt.recalibrate(model, DataLoader(data, 128, shuffle=True), max_samples="auto", keep=0, **options)
    assert report.samples == pytest.approx((max(noise(truth, x).values()) / 0.02) ** 2, rel=0.2)
    assert data.reads < 20000 and report.sampling_error == pytest.approx(0.02, rel=0.2)
    assert distance(model[0], truth[0]) < 0.03 and distance(model[2], truth[2]) < 0.03
    assert report.exact == ("exact" in options.values()) and "Reading stopped" in report.notes[0]


def test_auto_needs_fewer_samples_where_they_are_alike_and_reads_all_of_a_small_set():
    model, x = nn.BatchNorm2d(3), torch.randn(2000, 3, 16, 16)
    assert nt.recalibrate(model, DataLoader(x, 32, shuffle=True), max_samples="auto", keep=0).samples == 256
    assert nt.drift(model, DataLoader(x, 32, shuffle=True), max_samples="auto").samples == 256
    for size in (100, 700):
        model, x = cnn(), pictures(size, 8)
        report = nt.recalibrate(model, DataLoader(x, 32, shuffle=True), max_samples="auto", keep=0)
        assert report.samples == size and not report.notes
        assert_exact(model, [x])


def test_auto_takes_only_data_in_random_order():
    model, x = nn.BatchNorm2d(3), torch.randn(600, 3, 16, 16)
    for sampler in (RandomSampler(x), DistributedSampler(x, 1, 0)):
        loader = DataLoader(x, batch_sampler=BatchSampler(sampler, 32, False))
        assert nt.recalibrate(model, loader, max_samples="auto").samples == 256
    in_order = DataLoader(x, 32, sampler=DistributedSampler(x, 1, 0, shuffle=False))
    shuffled_batches = DataLoader(x.split(32), batch_size=None, shuffle=True)
    for data in (x, x.numpy(), TensorDataset(x), DataLoader(x, 32), in_order):
        assert nt.recalibrate(model, data, max_samples="auto").samples == 256
    for data in (x.split(32), shuffled_batches):
        with unchanged(model), pytest.raises(nt.DataError, match=r"random order.*shuffle=True"):
            nt.recalibrate(model, data, max_samples="auto")


class Stream:
    in_random_order = True

    def __iter__(self):
        return iter(torch.randn(100, 8).split(20))


def test_auto_on_a_short_stream_a_used_up_one_and_with_ema():
    layer = nn.BatchNorm1d(8)
    report = nt.recalibrate(layer, Stream(), max_samples="auto", keep=0)
    assert report.samples == 100 and not report.notes
    with pytest.raises(nt.DataError, match="random order"):
        nt.recalibrate(layer, iter(Stream()), max_samples="auto", keep=0)
    with unchanged(layer), pytest.raises(nt.ArgumentError, match="ema"):
        nt.recalibrate(layer, Stream(), max_samples="auto", method="ema", keep=0)


def test_stopping_early_leaves_accelerate_as_it_was():
    from accelerate.data_loader import prepare_data_loader

    loader = prepare_data_loader(DataLoader(torch.randn(2000, 3, 16, 16), 32, shuffle=True), torch.device("cpu"), 1, 0)
    before = list(loader.gradient_state.dataloader_references)
    assert nt.recalibrate(nn.BatchNorm2d(3), loader, max_samples="auto").samples == 256
    assert loader.gradient_state.dataloader_references == before


def test_auto_from_the_command_line(run, saved):
    np.save("x.npy", torch.randn(1, 3, 32, 32).add(0.01 * torch.randn(1500, 3, 32, 32)).numpy())
    done = run("recalibrate model.safetensors --data x.npy --max-samples auto -o out.safetensors --json")
    report = json.loads(done.stdout)
    assert 256 <= report["samples"] <= 1500 and report["sampling_error"] > 0
    assert "--max-samples auto" in run("drift model.safetensors --data x.npy --max-samples auto --json").stdout
    assert "auto" in run("swap model.safetensors --data x.npy --max-samples auto -o s.safetensors", 2).output


@pytest.mark.parametrize(("cap", "noted"), [(40, True), (81, False)])
def test_the_first_part_of_a_stream_gets_a_note(cap, noted):
    for operation in (nt.recalibrate, nt.drift):
        notes = operation(nn.BatchNorm1d(3), iter(torch.randn(80, 3).split(8)), max_samples=cap).notes
        assert any("not known to be shuffled" in note for note in notes) == noted


INDEXED = {
    "tensor": lambda x: x,
    "array": lambda x: x.numpy(),
    "dataset": TensorDataset,
    "list of batches": lambda x: x.split(20),
    "loader": lambda x: DataLoader(x, 20),
    "own collate": lambda x: DataLoader(x, 20, collate_fn=torch.stack),
    "own sampler": lambda x: DataLoader(x, 20, sampler=range(len(x))),
    "own batches": lambda x: DataLoader(x, batch_sampler=torch.arange(len(x)).view(-1, 20).tolist()),
    "ready batches": lambda x: DataLoader(x.split(2), None),
}


@pytest.mark.parametrize("form", INDEXED)
@pytest.mark.parametrize("method", ["auto", "exact", "pooled"])
def test_max_samples_draws_from_across_sorted_data(form, method):
    layer, x = nn.BatchNorm1d(1), torch.linspace(0, 1, 2000)[:, None]
    report = nt.recalibrate(layer, INDEXED[form](x), max_samples=400, method=method, keep=0)
    tolerance = 0.15 if method == "pooled" else 0.06  # That method may have to draw whole batches.
    assert report.samples == 400 and float(layer.running_mean) == pytest.approx(0.5, abs=tolerance)
    assert "not known to be shuffled" not in " ".join(report.notes)


def test_drawing_with_replacement_adds_no_samples():
    x = torch.randn(50, 16)
    once = nt.recalibrate(nn.BatchNorm1d(16), x)
    loader = DataLoader(x, 100, sampler=torch.utils.data.WeightedRandomSampler(torch.ones(50), 5000))
    often = nt.recalibrate(nn.BatchNorm1d(16), loader)
    assert often.too_few_samples and often.sampling_error == pytest.approx(once.sampling_error, rel=0.1)
    noise = [nt.drift(nn.BatchNorm1d(16), data).layers[0].noise for data in (loader, x)]
    assert noise[0] == pytest.approx(noise[1], rel=0.1)


ROWS = {
    "samples first": lambda x, mask: x.flatten(0, 1),
    "time first": lambda x, mask: x.transpose(0, 1).flatten(0, 1),
    "picked": lambda x, mask: x[mask],
    "picked, time first": lambda x, mask: x.transpose(0, 1)[mask.T],
    "packed": lambda x, mask: nn.utils.rnn.pack_padded_sequence(x, mask.sum(1), True, False).data,
    "on an axis of their own": lambda x, mask: x.mT,
}


@pytest.mark.parametrize("rows", ROWS)
def test_sequences_weigh_by_their_length_in_any_layout(rows):
    x, lengths = torch.randn(40, 1, 8) + torch.randn(40, 30, 8), torch.tensor([30, 3, 4, 9, 5] * 8)
    mask = torch.arange(30) < lengths[:, None]
    report = nt.recalibrate(
        nn.BatchNorm1d(8),
        list(zip(x.split(20), mask.split(20), strict=True)),
        forward=lambda model, batch: model(ROWS[rows](*batch)),
        mask=lambda batch: batch[1],
    )
    var, mean = torch.var_mean(x[mask].double(), 0, correction=0)
    own = [sample[:n].double() for sample, n in zip(x, lengths, strict=True)]
    gaps = [((s.mean(0) - mean) ** 2 / var + (((s - mean) ** 2).mean(0) / var - 1) ** 2 / 4).mean() for s in own]
    shares = (lengths / lengths.sum()) ** 2
    expected = math.sqrt((shares * torch.stack(gaps)).sum() / (1 - shares.sum()))
    assert report.sampling_error == pytest.approx(expected, rel=1e-3)


def test_graphs_weigh_by_their_nodes():
    x, mask = torch.randn(40, 1, 8) + torch.randn(40, 30, 8), torch.arange(30) < torch.randint(1, 31, (40, 1))
    graphs = {"x": x[mask], "edge_index": torch.zeros(2, 0), "batch": mask.nonzero()[:, 0]}
    report = nt.recalibrate(nn.BatchNorm1d(8), [graphs], forward=lambda model, batch: model(batch["x"]))
    padded = nt.recalibrate(nn.BatchNorm1d(8), [x.mT], mask=lambda _: mask)
    assert report.sampling_error == pytest.approx(padded.sampling_error, rel=1e-4)


def test_auto_reads_on_for_a_layer_that_one_of_the_first_samples_reaches():
    class Shuffled(list):
        in_random_order = True

    def forward(self, x):
        return self.common(x), self.rare(x[x[:, 0, 0] > 50])

    x = torch.randn(2000, 2, 64)
    x[::300, 0, 0] = 51
    model = Net(forward, common=nn.BatchNorm1d(2), rare=nn.BatchNorm1d(2))
    assert nt.recalibrate(model, Shuffled(x.split(64)), max_samples="auto").samples == 2000
