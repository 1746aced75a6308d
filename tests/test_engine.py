"""Lockstep, its self-check and fallbacks, and the memory budget."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import normtools as nt
from normtools.engine import memory, profile
from normtools.engine.moments import measure, merge
from support import DEVICES, Net, assert_exact, assert_statistics, cnn, pictures, received, tiny_timm, unchanged


@pytest.fixture
def shortcuts(monkeypatch):
    """Make tiny models take the paths that are meant for large ones."""
    monkeypatch.setattr(profile, "_PIECE_BYTES", 2**14)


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


@pytest.mark.parametrize(
    ("function", "passes"),
    [
        (caches_on_self, 2),
        (enters_inference_mode, 2),
        (mixes_samples, 1),
        (needs_contiguous, 1),
        (fixed_batch_size, 1),
        (partly_autocast, 1),
        (branches_on_data, 1),
    ],
)
def test_models_that_break_an_assumption_are_still_exact(function, passes, shortcuts):
    model, batches = two_norms(function), pictures().split(8)
    batches[0].add_(2)
    report = nt.recalibrate(model, iter(batches))
    assert (report.exact, report.passes) == (True, passes)
    assert ("self-check" in str(report)) == (passes > 1)
    assert not torch.is_autocast_enabled("cpu") and not torch.is_inference_mode_enabled() and torch.is_grad_enabled()
    assert_exact(model, batches)


def test_feature_hooks(shortcuts):
    features = {}
    model = two_norms(lambda self, x: self.b(self.a(self.conv(x)) * features["conv"]))
    model.conv.register_forward_hook(lambda module, args, output: features.update(conv=output))
    batches = pictures().split(8)
    assert nt.recalibrate(model, batches).exact
    assert_exact(model, batches)


def test_time_major_input(shortcuts):
    model = Net(lambda self, x: self.norm(self.rnn(x)[0].flatten(0, 1)), rnn=nn.GRU(3, 64), norm=nn.BatchNorm1d(64))
    batches = list(torch.randn(3, 30, 8, 3))
    assert nt.recalibrate(model, batches).exact
    assert_exact(model, batches)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet"])
def test_shortcuts_are_taken_and_stay_exact(name, shortcuts):
    model, x, sizes = tiny_timm(name), pictures(48, 32), set()
    model.register_forward_pre_hook(lambda module, args: sizes.add(len(args[0])))
    whole = []
    model.register_forward_pre_hook(lambda module, args: whole.append(len(args[0]) == 8))
    assert nt.recalibrate(model, x.split(8)).exact
    assert min(sizes) < 8
    assert sum(whole) == 1 + 2  # The profile and the self-check, and no fallback.
    assert_exact(model, [x])


def test_an_input_that_is_needed_after_all_is_not_overwritten(shortcuts):
    model = two_norms(lambda self, x: self.b(self.a(y := self.conv(x)) + (y if x.shape[-1] == 10 else 0)))
    batches = [*pictures().split(8), pictures(8, 10)]
    assert nt.recalibrate(model, batches).exact
    assert_exact(model, batches)


def test_an_activation_that_is_needed_after_all_is_not_lost(shortcuts):
    def forward(self, x):
        early = self.conv(x)
        late = self.a(self.inner(early))
        return self.b(late + early if x.shape[-1] == 10 else late)

    model = two_norms(forward)
    model.inner = nn.Sequential(nn.Conv2d(8, 8, 5, padding=2), nn.BatchNorm2d(8))
    batches = [*pictures().split(8), pictures(8, 10)]
    assert nt.recalibrate(model, batches).exact
    assert_exact(model, batches)


def test_a_layer_called_twice_is_pooled_and_not_exact():
    model = two_norms(lambda self, x: self.b(self.a(self.conv(x)) + self.a(self.conv(x) * 3)))
    batches = pictures().split(8)
    report = nt.recalibrate(model, batches)
    assert not report.exact
    assert "Called twice" in str(report)
    assert_exact(model, batches)


@pytest.mark.parametrize("options", [{}, {"method": "exact", "memory": 1}])
def test_a_varying_order_is_not_exact(options):
    model = two_norms(lambda self, x: self.a(self.b(self.conv(x))) if len(x) % 2 else self.b(self.a(self.conv(x))))
    assert not nt.recalibrate(model, [pictures(8), pictures(7)], **options).exact


def test_a_layer_that_only_later_batches_reach_is_found_in_several_passes():
    model = two_norms(lambda self, x: self.b(self.a(self.conv(x))) if len(x) % 2 else self.a(self.conv(x)))
    batches = [pictures(8), pictures(7)]
    assert nt.recalibrate(model, batches, method="exact", memory=1).exact
    assert_exact(model, batches)


@pytest.mark.parametrize("device", DEVICES)
def test_waves_when_memory_is_short(device):
    model, x = cnn(), pictures(400)
    report = nt.recalibrate(model, x.split(10), memory=2**21, device=device)
    assert (report.method, report.exact, report.samples) == ("waves", False, 400)
    seen = received(model, [x])
    assert_statistics(model[1], seen["1"])
    torch.testing.assert_close(model[4].running_var.double(), seen["4"].var(0), rtol=0.15, atol=0)


def test_paused_activations_stay_within_the_budget():
    model, alive, peak = cnn(), weakref.WeakSet(), []

    def track(module, args, output):
        alive.add(output)
        peak.append(sum(t.numel() * 4 for t in alive))

    model[0].register_forward_hook(track)
    nt.recalibrate(model, pictures(1600).split(50), memory=2**22)
    assert 2**20 < max(peak) <= 2**22


@pytest.mark.parametrize(("budget", "passes"), [(1, 3), (3 * 2**19, 2)])
def test_exact_takes_more_passes_instead(budget, passes):
    model, x = cnn(), pictures(160)
    report = nt.recalibrate(model, DataLoader(TensorDataset(x), 40, shuffle=True), method="exact", memory=budget)
    assert (report.exact, report.passes) == (True, passes)
    assert_exact(model, [x])


def test_data_too_large_to_keep(monkeypatch):
    class Noise:
        generator = torch.Generator()

        def __iter__(self):
            return (torch.randn(8, 3, 12, 12, generator=self.generator) for _ in range(3))

    monkeypatch.setattr("normtools.engine.engine.ALWAYS_KEPT", 1)
    model, x = cnn(), pictures()
    with unchanged(model), pytest.raises(nt.DataError, match="only once"):
        nt.recalibrate(model, iter(x.split(8)), method="exact", memory=1)
    assert not nt.recalibrate(model, Noise(), method="exact", memory=1).exact
    assert nt.recalibrate(
        model, DataLoader(TensorDataset(x), 8, shuffle=True), method="exact", memory=1, max_samples=16
    ).exact


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["auto", "exact"])
def test_running_out_of_memory_shrinks_the_wave(method, device):
    model, alive, x = cnn(), weakref.WeakSet(), pictures(160)

    def allocate(module, args, output):
        alive.add(output)
        if len(alive) > 5:
            raise torch.OutOfMemoryError("simulated")

    handle = model[0].register_forward_hook(allocate)
    report = nt.recalibrate(model, x.split(10), method=method, device=device)
    handle.remove()
    assert (report.samples, report.exact) == (160, method == "exact")
    assert report.layers[0].values_per_channel == 160 * 144
    assert "Memory ran out" in str(report)


def test_out_of_memory_on_a_single_batch_passes_through():
    def fail(self, x):
        raise torch.OutOfMemoryError("simulated")

    with pytest.raises(torch.OutOfMemoryError):
        nt.recalibrate(two_norms(fail), pictures().split(8))


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_and_nested_batches(device):
    model, x = cnn().to(device), pictures()
    twin, batches = copy.deepcopy(model), [{"views": [part]} for part in x.split(8)]
    with torch.autocast(device, torch.bfloat16):
        assert nt.recalibrate(model, batches, forward=lambda m, batch: m(batch["views"][0])).exact
    nt.recalibrate(twin, x)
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


def test_batches_that_are_kept_leave_less_for_a_wave(monkeypatch):
    def waves(**options):
        return nt.recalibrate(cnn(), pictures(400).split(4), memory=2**22, **options).waves

    monkeypatch.setattr("normtools.engine.plan.ALWAYS_KEPT", 0)
    scores = iter(range(10))
    assert waves(keep=0, validate=lambda model: next(scores)) > waves() > 1
