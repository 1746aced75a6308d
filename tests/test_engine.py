"""Streaming, the check of its shortcuts, the memory budget, and the moments."""

import copy
import math
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.prune import l1_unstructured, remove
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader, TensorDataset

import normtools as nt
from normtools.engine import memory
from normtools.engine.moments import measure, merge
from oracle import error
from support import (
    DEVICES,
    Net,
    assert_exact,
    assert_statistics,
    cnn,
    pictures,
    precision,
    received,
    tiny_timm,
    unchanged,
)

LITTLE = 2**20  # A budget under which the small models here go in steps of a few dozen samples.


def batch_sizes(model):
    """Return a list that gets the size of each batch that the model is called on."""
    sizes = []
    model.register_forward_pre_hook(lambda module, args: sizes.append(len(args[0])))
    return sizes


@pytest.fixture(scope="module")
def pruned():
    """A briefly trained and then pruned network, samples sorted by class, and its exactly recalibrated twin."""
    torch.manual_seed(0)
    labels = torch.arange(4).repeat_interleave(100)
    x = torch.randn(400, 3, 8, 8) + (torch.randn(4, 3, 8, 8) + torch.randn(4, 3, 1, 1))[labels] / 2
    blocks = [[nn.Conv2d(inputs, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()] for inputs in (3, 8, 8)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4)
    model = nn.Sequential(*blocks[0], *blocks[1], *blocks[2], *head)
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for rows in torch.randint(400, (40, 32)):
        optimiser.zero_grad()
        F.cross_entropy(model(x[rows]), labels[rows]).backward()
        optimiser.step()
    for conv, *_ in blocks:
        remove(l1_unstructured(conv, "weight", 0.7), "weight")
    exact = copy.deepcopy(model.eval())
    nt.recalibrate(exact, x, method="exact")
    assert_exact(exact, [x])
    return model, x, labels, exact


FORMS = {
    "list": lambda x, size: list(x.split(size)),
    "loader": lambda x, size: DataLoader(TensorDataset(x), size),
    "generator": lambda x, size: (batch for batch in x.split(size)),
}


@pytest.mark.parametrize("size", [1, 50])
@pytest.mark.parametrize("form", FORMS)
def test_streaming_sorted_data_comes_close_to_exact(pruned, form, size):
    stored, x, labels, exact = pruned
    model = copy.deepcopy(stored)
    report = nt.recalibrate(model, FORMS[form](x, size), keep=0, memory=LITTLE // 4)
    assert (report.method, report.exact, report.samples, report.batches) == ("streaming", False, 400, 400 // size)
    assert report.passes == 1 and 20 < report.waves < 40  # Single samples are joined, and large batches split.
    assert_statistics(model[1], received(model, [x])["1"])
    assert error(model, [x]) < 0.2 and error(stored, [x]) > 2
    before, streamed, best = ((each(x).argmax(1) == labels).float().mean() for each in (stored, model, exact))
    assert before + 0.1 < best <= streamed + 0.015


@pytest.mark.parametrize("form", FORMS)
def test_every_sample_goes_once_through_steps_that_mix_the_data(form):
    model, x, steps = cnn(), pictures(300), []
    x[:, 0, 0, 0] = torch.arange(300)
    model.register_forward_pre_hook(lambda module, args: steps.append(args[0][:, 0, 0, 0].clone()))
    found = nt.drift(model, FORMS[form](x, 1), memory=LITTLE)
    streamed = steps[-math.ceil(300 / max(map(len, steps))) :]
    assert found.samples == 300 and len(streamed) < 20 and torch.cat(streamed).sort().values.equal(torch.arange(300.0))
    assert all(step.max() - step.min() > 150 for step in streamed)


def test_the_default_fills_in_fresh_statistics_from_single_sorted_samples(pruned):
    stored, x, labels, exact = pruned
    model = copy.deepcopy(stored)
    for index in (1, 4, 7, 12):
        model[index].reset_running_stats()
    assert nt.recalibrate(model, iter(x.split(1)), memory=LITTLE).changed
    streamed, best = ((each(x).argmax(1) == labels).float().mean() for each in (model, exact))
    assert streamed >= best - 0.015


def test_streaming_gives_the_same_result_each_time_and_draws_no_random_numbers(pruned):
    model, twin, x = copy.deepcopy(pruned[0]), copy.deepcopy(pruned[0]), pruned[1]
    state = torch.get_rng_state()
    nt.recalibrate(model, DataLoader(x, 8), keep=0, memory=LITTLE)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(1)
    nt.recalibrate(twin, DataLoader(x, 8), keep=0, memory=LITTLE)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_the_first_layer_is_exact_and_the_others_are_close(device):
    model, x = cnn(), pictures(400)
    report = nt.recalibrate(model, x.split(10), keep=0, memory=LITTLE, device=device)
    assert (report.method, report.exact, report.samples) == ("streaming", False, 400)
    seen = received(model, [x])
    assert_statistics(model[1], seen["1"])
    torch.testing.assert_close(model[4].running_var.double(), seen["4"].var(0), rtol=0.15, atol=0)


class Ghost(nn.Module):
    """TabNet's ghost BatchNorm, which calls one layer on chunks of the batch, in eval mode too."""

    def __init__(self, size):
        super().__init__()
        self.bn = nn.BatchNorm1d(size)

    def forward(self, x):
        return torch.cat([self.bn(chunk) for chunk in x.chunk(-(-len(x) // 32))])


@pytest.mark.parametrize(
    ("rows", "options", "most"), [(600, {}, 1e-4), (4000, {}, 0.1), (4000, {"method": "exact"}, 1e-4)]
)
def test_a_layer_that_is_called_on_chunks_of_the_batch(rows, options, most):
    blocks = (layer for _ in range(3) for layer in (nn.Linear(6, 12), Ghost(12), nn.GLU()))
    model = nn.Sequential(*blocks, nn.Linear(6, 1)).eval()
    batches = (torch.randn(rows, 6) * 2 + torch.linspace(0, 6, rows)[:, None]).split(256)
    report = nt.recalibrate(model, batches, **options)
    assert report.changed and report.exact == (most == 1e-4)
    assert [layer.values_per_channel for layer in report.layers] == [rows] * 3
    assert error(model, batches) < most


def test_the_default_does_not_spend_a_pass_on_each_layer_of_a_deep_model():
    model = nn.Sequential(*(layer for _ in range(20) for layer in (nn.Linear(6, 6), Ghost(6), nn.Tanh())))
    report = nt.recalibrate(model, torch.randn(256, 6), keep=0)
    assert (report.method, report.waves, report.passes, report.notes) == ("streaming", 1, 2, ())


def two_norms(function):
    return Net(function, conv=nn.Conv2d(3, 8, 3, padding=1), a=nn.BatchNorm2d(8), b=nn.BatchNorm2d(8))


def caches_on_self(self, x):
    self.skip = self.conv(x)
    return self.b(self.a(self.skip).relu() * self.skip)


def enters_inference_mode(self, x):
    with torch.inference_mode():
        return self.b(self.a(self.conv(x)).relu())


def mixes_samples(self, x):
    x = self.a(self.conv(x))
    return self.b(x - x.mean(0))


def needs_contiguous(self, x):
    x = self.a(self.conv(x))
    return self.b(x.view(len(x), -1).relu().view(x.shape))


def fixed_batch_size(self, x):
    return self.b(self.a(self.conv(x)).reshape(8, 8, 12, 12))


def partly_autocast(self, x):
    x = self.conv(x)
    with torch.autocast("cpu", torch.bfloat16):
        x = self.a(x)
    return self.b(x.float() @ x.float())


def branches_on_data(self, x):
    y = self.conv(x)
    return self.b(self.a(y) if x.mean() > 0 else y)


def a_view_for_one_size(self, x):
    return needs_contiguous(self, x) if x.shape[-1] == 10 else self.b(self.a(self.conv(x)))


@pytest.mark.parametrize(
    "function",
    [caches_on_self, enters_inference_mode, mixes_samples, needs_contiguous, fixed_batch_size, partly_autocast],
)
def test_unusual_forwards_stream_closely_and_can_be_exact(function):
    model, batches = two_norms(function).eval(), pictures(160).split(8)
    assert nt.recalibrate(model, iter(batches), keep=0, memory=LITTLE).method == "streaming"
    assert error(model, batches) < 0.3
    assert nt.recalibrate(model, iter(batches[:5]), method="exact").exact
    assert not torch.is_autocast_enabled("cpu") and not torch.is_inference_mode_enabled() and torch.is_grad_enabled()
    assert_exact(model, batches[:5])


def test_a_model_that_mixes_its_samples_gets_the_users_batches():
    model = two_norms(mixes_samples)
    sizes = batch_sizes(model)
    assert nt.recalibrate(model, pictures(40).split(8), keep=0).waves == 5
    assert max(sizes) == 8


def test_exact_holds_for_the_batches_of_a_loader_that_streaming_would_shuffle():
    model, loader = two_norms(mixes_samples).eval(), DataLoader(pictures() + torch.arange(40.0).view(-1, 1, 1, 1), 8)
    report = nt.recalibrate(model, loader, method="exact")
    assert (report.exact, report.samples, report.batches) == (True, 40, 5)
    assert_exact(model, loader)


@pytest.mark.parametrize("function", [branches_on_data, a_view_for_one_size])
def test_a_path_that_the_first_samples_do_not_take(function):
    model, batches = two_norms(function), [pictures(8) + 2, pictures(8) - 2, pictures(8, 10) + 1]
    report = nt.recalibrate(model, batches, method="exact")
    assert report.exact and all(p.is_contiguous() for p in model.parameters())
    assert_exact(model, batches)


def test_time_major_input():
    model = Net(lambda self, x: self.norm(self.rnn(x)[0].flatten(0, 1)), rnn=nn.GRU(3, 64), norm=nn.BatchNorm1d(64))
    batches = list(torch.randn(3, 30, 8, 3))
    nt.recalibrate(model, batches, keep=0)
    assert_exact(model, batches)


class Packing(nn.Module):
    """It needs each batch sorted by length, as `pack_padded_sequence` does by default."""

    def __init__(self):
        super().__init__()
        self.rnn, self.norm, self.head = nn.GRU(3, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)

    def forward(self, x, lengths):
        return self.head(self.norm(self.rnn(pack_padded_sequence(x, lengths, batch_first=True))[1][0]))


@pytest.mark.parametrize("first", [[9, 7, 4, 2], [9, 9, 9, 9]])
def test_a_model_that_needs_its_batches_sorted(first):
    lengths = torch.tensor([first] + [[9, 8, 5, 3]] * 19)
    model, batches = Packing(), [(torch.randn(4, 9, 3), own) for own in lengths]
    assert nt.drift(model, batches, mask=False).samples == nt.recalibrate(model, batches, mask=False).samples == 80
    assert_exact(model, batches, call=lambda model, batch: model(*batch))


def test_a_model_with_a_largest_batch_size():
    model = Net(lambda self, x: self.body(x + self.start[: len(x)]), body=cnn(), start=torch.zeros(8, 3, 1, 1))
    batches = pictures(80).split(8)
    report = nt.recalibrate(model, batches, method="exact")
    assert report.exact and "smaller steps" in report.notes[0]
    assert_exact(model, batches)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet"])
def test_data_that_fits_in_one_step_is_exact_without_asking(name):
    model, x = tiny_timm(name), pictures(48, 32)
    report = nt.recalibrate(model, x.split(8), keep=0)
    assert (report.method, report.exact, report.waves, report.passes) == ("exact", True, 1, 2)
    assert_exact(model, [x])


def test_batches_that_can_be_joined_are_exact_in_two_passes_even_beyond_one_step():
    model, x = cnn(), pictures(1500, 6)
    assert not nt.recalibrate(model, x.split(100), keep=0).exact
    report = nt.recalibrate(model, x.split(100), method="exact")
    assert (report.exact, report.passes) == (True, 2)
    assert_exact(model, [x])


def test_exact_takes_a_pass_for_each_layer_when_memory_is_short():
    model, x = cnn(), pictures(160)
    report = nt.recalibrate(model, DataLoader(TensorDataset(x), 40, shuffle=True), method="exact", memory=LITTLE)
    assert (report.exact, report.passes) == (True, 4)
    assert_exact(model, [x])


def test_activations_stay_within_the_budget():
    model, alive, peak = cnn(), weakref.WeakSet(), []

    def track(module, args, output):
        alive.add(output)
        peak.append(sum(t.numel() * 4 for t in alive))

    model[0].register_forward_hook(track)
    nt.recalibrate(model, [pictures(800)], memory=LITTLE)
    assert LITTLE / 16 < max(peak) <= LITTLE / 4


def test_data_too_large_to_keep(monkeypatch):
    class Noise:
        generator = torch.Generator()

        def __iter__(self):
            return (torch.randn(8, 3, 12, 12, generator=self.generator) for _ in range(3))

    monkeypatch.setattr("normtools.engine.engine._ALWAYS_KEPT", 1)
    model, x = cnn(), pictures()
    with unchanged(model), pytest.raises(nt.DataError, match="only once"):
        nt.recalibrate(model, iter(x.split(8)), method="exact", memory=1)
    assert nt.recalibrate(model, iter(x.split(8)), keep=0, memory=1).samples == 40
    assert not nt.recalibrate(model, Noise(), method="exact", memory=1).exact
    loader = DataLoader(TensorDataset(x), 8, shuffle=True)
    assert nt.recalibrate(model, loader, method="exact", memory=1, max_samples=16).exact


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["auto", "exact"])
def test_after_running_out_of_memory_every_sample_counts_once(method, device):
    def allocate(module, args, output):
        if len(output) > 25:
            raise torch.OutOfMemoryError("simulated")

    model, x = cnn(), pictures(160)
    with precision(), model[3].register_forward_hook(allocate):  # The first layer has been measured by then.
        report = nt.recalibrate(model, iter(x.split(10)), method=method, keep=0, device=device)
    assert (report.samples, report.exact) == (160, method == "exact")
    assert [layer.values_per_channel for layer in report.layers] == [160 * 144, 160 * 25, 160]
    assert "Memory ran out" in str(report)
    assert_statistics(model[1], received(model, [x])["1"])
    assert error(model.eval(), [x]) < (1e-4 if report.exact else 0.3)


@pytest.mark.parametrize("kind", [torch.OutOfMemoryError, ValueError])
def test_an_error_that_smaller_steps_do_not_cure_passes_through(kind):
    def fail(self, x):
        if x.max() > 50:
            raise kind("simulated")
        return self.b(self.a(self.conv(x)))

    model, x = two_norms(fail), pictures()
    x[30] += 100
    with unchanged(model), pytest.raises(kind, match="simulated"):
        nt.recalibrate(model, x.split(8))


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_and_nested_batches(device):
    model, x = cnn().to(device), pictures()
    twin, batches = copy.deepcopy(model), [{"views": [part]} for part in x.split(8)]
    with torch.autocast(device, torch.bfloat16):
        assert nt.recalibrate(model, batches, keep=0, forward=lambda m, batch: m(batch["views"][0])).exact
    nt.recalibrate(twin, x, keep=0)
    assert model[4].running_var.dtype == torch.float32
    assert not torch.equal(model[4].running_var, twin[4].running_var)
    torch.testing.assert_close(model[4].running_var, twin[4].running_var, rtol=0.03, atol=0)


@pytest.mark.parametrize("masked", [False, True])
def test_measuring_off_the_cpu_never_reads_a_value(masked):
    """A meta tensor has no values, so any synchronisation with the host would raise."""
    x = torch.empty(4, 3, 5, device="meta")
    mask = torch.empty(4, 5, dtype=torch.bool, device="meta") if masked else None
    merged = merge([measure(x, mask), measure(x, mask)])
    assert (merged.unbiased_var.device.type, merged.unbiased_var.dtype) == ("meta", torch.float64)


def test_container_limits_are_read(tmp_path):
    group = tmp_path / "jobs" / "mine"
    group.mkdir(parents=True)
    for folder, limit in ((group, "max"), (group.parent, "1000")):
        (folder / "memory.max").write_text(limit)
        (folder / "memory.current").write_text("700")
        (folder / "memory.stat").write_text("anon 500\ninactive_file 200\n")
    (tmp_path / "cgroup").write_text("0::/jobs/mine\n")
    assert memory.container_room(tmp_path, tmp_path / "cgroup") == [500]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("side", [3, 7, 128, 200])
def test_moments_of_every_layout_agree_with_float64(layout, side):
    scale, shift = torch.tensor([[1, 1, 1, 0, 0, 1e-12, 1e15], [0, 7.5, 1e4, 0, 3, 0, 0]]).view(2, 7, 1, 1)
    x = (torch.randn(3, 7, side, side) * scale + shift).contiguous(memory_format=layout)
    found, (var, mean) = merge([measure(x)]), torch.var_mean(x.double(), (0, 2, 3), correction=0)
    torch.testing.assert_close(found.var, var, rtol=5e-5, atol=0)
    assert ((found.mean - mean).abs() <= 1e-5 * var.sqrt()).all()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("channels", "side"), [(1, 769), (4, 513), (4, 512), (64, 112)])
def test_moments_of_large_flat_pictures_agree_with_float64(channels, side, layout):
    """Equal values all round the same way, so a naive sum drifts."""
    x = torch.rand(1, channels, 1, 1).mul(3.5).repeat(5, 1, side, side).contiguous(memory_format=layout)
    x[..., : side // 4, :] += torch.randn(5, channels, side // 4, side)
    found, (var, mean) = merge([measure(x)]), torch.var_mean(x.double(), (0, 2, 3), correction=0)
    torch.testing.assert_close(found.var, var, rtol=2e-5, atol=0)
    assert ((found.mean - mean).abs() <= 2e-5 * var.sqrt()).all()
