"""The statistics that each method gives, and the models and data that it takes."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.layers import BatchNormAct2d
from torch import nn
from torch.optim.swa_utils import update_bn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.ops import FrozenBatchNorm2d

import normtools as nt
from support import (
    DEVICES,
    Net,
    Whitener,
    assert_exact,
    assert_statistics,
    cnn,
    column,
    outputs,
    pictures,
    precision,
    randomised,
    received,
    snapshot,
    tiny_timm,
    unchanged,
)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("method", "var"), [("auto", 104 / 3), ("exact", 104 / 3), ("pooled", 104 / 3), ("average", 2)]
)
def test_two_batches_by_hand(method, var, device):
    layer = nn.BatchNorm1d(1)
    report = nt.recalibrate(layer, [column(0, 2), column(10, 12)], method=method, device=device)
    assert (layer.running_mean.item(), layer.running_var.item()) == pytest.approx((6, var))
    assert (report.samples, report.exact) == (4, method in ("auto", "exact"))
    assert layer.running_mean.is_cpu


def test_ema_by_hand():
    layer = nn.BatchNorm1d(1)
    nt.recalibrate(layer, [column(1, 5)], method="ema")
    assert (layer.running_mean.item(), layer.running_var.item()) == pytest.approx((0.3, 1.7))


@pytest.mark.parametrize("method", ["average", "ema"])
def test_batchwise_methods_match_torch(method):
    model, batches = cnn(), pictures().split(8)
    model[4].momentum, model[9].momentum = 0.3, None
    model[9].num_batches_tracked += 3
    twin = copy.deepcopy(model)
    if method == "average":
        update_bn(batches, twin)
    else:
        for batch in batches:
            twin(batch)
    nt.recalibrate(model, batches, method=method)
    for key, value in twin.state_dict().items():
        if method == "ema" or "num_batches" not in key:
            torch.testing.assert_close(model.state_dict()[key], value, rtol=1e-4, atol=1e-5)


def test_pooled_pools_what_training_would_see():
    model, batches = cnn(), pictures(30).split(13)
    seen = received(copy.deepcopy(model), batches, call=lambda m, batch: m.train()(batch))
    nt.recalibrate(model, batches, method="pooled")
    for name, values in seen.items():
        assert_statistics(model.get_submodule(name), values)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [1, 7, 32])
@pytest.mark.parametrize("order", ["sorted", "shuffled"])
def test_exact_at_any_batch_size_and_order(size, order, device):
    model, x = tiny_timm(), pictures(min(8 * size, 40), 32)
    batches = (x[x.mean((1, 2, 3)).argsort()] if order == "sorted" else x).split(size)
    with precision():
        report = nt.recalibrate(model, batches, device=device, keep=0)
    assert (report.exact, report.method, report.passes) == (True, "exact", 2)
    assert_exact(model, [x])


@given(st.lists(st.integers(1, 40), min_size=2, max_size=5), st.integers(2, 5), st.floats(-50, 50), st.floats(0.1, 100))
def test_any_split_of_any_rank_gives_the_statistics_of_the_whole(sizes, rank, offset, scale):
    layer = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}[rank](3)
    batches = [(torch.randn(n, 3, *[2] * (rank - 2)) + offset + i) * scale for i, n in enumerate(sizes)]
    nt.recalibrate(layer, batches)
    var, mean = torch.var_mean(torch.cat(batches).double().movedim(1, -1).flatten(0, -2), 0)
    torch.testing.assert_close(layer.running_mean.double(), mean, rtol=1e-6, atol=1e-5 * scale)
    torch.testing.assert_close(layer.running_var.double(), var, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_large_mean_does_not_swamp_a_small_variance(layout):
    layer, x = nn.BatchNorm2d(3), (1000 + 0.1 * torch.randn(16, 3, 64, 64)).contiguous(memory_format=layout)
    nt.recalibrate(layer, [x])
    assert layer.running_var.tolist() == pytest.approx(x.double().var((0, 2, 3)).tolist(), rel=1e-5)
    assert layer.running_mean.tolist() == pytest.approx(x.double().mean((0, 2, 3)).tolist(), abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_rounded_once(dtype):
    layer, x = nn.BatchNorm1d(3).to(dtype), (torch.randn(4000, 3) * 3 + 5).to(dtype)
    nt.recalibrate(layer, x.split(4))
    assert torch.equal(layer.running_mean, x.double().mean(0).to(dtype))
    assert torch.equal(layer.running_var, x.double().var(0).to(dtype))


def test_fp16_overflow_is_an_error():
    layer, x = nn.BatchNorm1d(2).half(), torch.randn(64, 2) * 1000
    with unchanged(layer), pytest.raises(nt.ModelError, match="overflows"):
        nt.recalibrate(layer, [x])


@pytest.mark.parametrize("method", ["auto", "pooled", "average"])
def test_dropout_stays_off(method):
    fused = BatchNormAct2d(2, apply_act=False, drop_layer=lambda: nn.Dropout(0.5))
    model = nn.Sequential(nn.Dropout(0.5), fused, nn.BatchNorm2d(2)).train()
    nt.recalibrate(model, torch.randn(64, 2, 16, 16), method=method)
    assert [*fused.running_var.tolist(), *model[2].running_var.tolist()] == pytest.approx([1] * 4, abs=0.05)


def test_only_statistics_change_and_every_flag_survives():
    class Pinned(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[1].eval()

    model = Pinned(
        *cnn(), nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.utils.spectral_norm(nn.Linear(4, 4))
    )
    model.train()
    model[4].momentum = None
    model[0].requires_grad_(False)
    before, x = snapshot(model), pictures()
    nt.recalibrate(model, x, keep=0)
    differing = {key for key, value in snapshot(model).items() if key in before and value != before[key] and "." in key}
    assert differing == {f"{i}.running_{name}" for i in (1, 4, 9) for name in ("mean", "var")}
    assert all(snapshot(model)[name][:4] == before[name][:4] for name, _ in model.named_modules())
    assert_exact(nn.Sequential(*model), [x])


@pytest.mark.parametrize(("cap", "used"), [(200, 40), (13, 13)])
def test_max_samples_is_only_a_cap(cap, used):
    model, x = cnn(), pictures()
    assert nt.recalibrate(model, iter(x.split(10)), max_samples=cap, keep=0).samples == used
    assert_exact(model, [x[:used]])


def refilled(x):
    buffer = torch.empty_like(x[:8])
    for part in x.split(8):
        yield buffer.copy_(part)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: (part for part in x.split(8)),
        refilled,
        lambda x: [(part, torch.zeros(8)) for part in x.split(8)],
        lambda x: [{"image": part, "label": torch.zeros(8), "path": ["a"] * 8} for part in x.split(8)],
        lambda x: [part.double().numpy() for part in x.split(8)],
        TensorDataset,
        lambda x: DataLoader(TensorDataset(x), 6, shuffle=True),
        lambda x: x,
    ],
)
def test_forms_of_data(form):
    model, x = cnn(), pictures()
    assert nt.recalibrate(model, form(x), keep=0).samples == 40
    assert_exact(model, [x])


def test_batch_feature_and_two_arguments():
    from transformers import BatchFeature

    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(3)

        def forward(self, a, b):
            return self.norm(a * b)

    a, b = torch.randn(2, 20, 3)
    for batch, forward in [
        ((a, b), None),
        (BatchFeature({"a": a, "b": b}), None),
        ([{"p": a}, b], lambda m, t: m(t[0]["p"], t[1])),
    ]:
        model = Pair()
        nt.recalibrate(model, [batch], forward=forward, keep=0)
        assert_statistics(model.norm, a * b)


def test_a_model_that_changes_its_input_does_not_change_the_data():
    model, x = Net(lambda self, x: self.body(x.mul_(2)), body=cnn()), pictures()
    original = x.clone()
    nt.recalibrate(model, x.split(8), keep=0)
    assert torch.equal(x, original)
    assert_exact(model, [x])


def test_skipped_layers_keep_their_values_and_say_why():
    model = Net(
        lambda self, x: self.used(self.instance(self.frozen(self.untracked(x)))),
        used=nn.BatchNorm2d(3), idle=nn.BatchNorm2d(3), frozen=FrozenBatchNorm2d(3),
        untracked=nn.BatchNorm2d(3, track_running_stats=False), instance=nn.InstanceNorm2d(3, track_running_stats=True),
    )  # fmt: skip
    model.idle.running_var.fill_(7)
    frozen, data = model.frozen.running_mean.clone(), pictures().split(8)
    reasons = {s.name: s.reason for s in nt.recalibrate(model, data, keep=0).skipped}
    assert model.idle.running_var.tolist() == [7] * 3
    assert torch.equal(model.frozen.running_mean, frozen)
    for name, word in {
        "idle": "not reached",
        "frozen": "frozen=True",
        "untracked": "track_running",
        "instance": "no BatchNorm",
    }.items():
        assert word in reasons[name]
    nt.recalibrate(model, data, frozen=True, keep=0)
    assert_statistics(model.frozen, received(model, data)["frozen"])


def test_hand_written_and_synchronised_layers():
    model = randomised(nn.Sequential(nn.SyncBatchNorm(5), nn.Linear(5, 5), Whitener(5), nn.ReLU(), Whitener(5)))
    x = torch.randn(30, 5, 5) * 3 + torch.arange(5.0)
    assert nt.recalibrate(model, x.split(7), keep=0).exact
    assert_exact(model, [x])


def test_a_subclass_that_transposes_is_measured_on_its_real_axis():
    class TokenNorm(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x.transpose(1, 2)).transpose(1, 2)

    layer, x = TokenNorm(4), torch.randn(20, 4, 4) + torch.arange(4.0)
    nt.recalibrate(layer, [x])
    assert_statistics(layer, x.flatten(0, 1))


def test_statistics_of_an_inner_activation():
    class Squashed(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x.tanh())

    class HandSquashed(Whitener):
        def forward(self, x):
            return super().forward(x.tanh())

    model, x = nn.Sequential(Squashed(4), HandSquashed(4), nn.BatchNorm1d(4)), torch.randn(20, 4)
    report = nt.recalibrate(model, x)
    assert [s.name for s in report.skipped] == ["1"]  # No operator shows what it normalises.
    assert_statistics(model[0], x.tanh())


def test_training_works_after_inference_mode():
    model, x = cnn(), pictures()
    with torch.inference_mode():
        nt.recalibrate(model, [x.clone()], keep=0)
    assert_exact(model, [x])
    model.train()(x).sum().backward()
    assert model[0].weight.grad.abs().sum() > 0


def test_no_cache_from_eval_mode_is_left_behind():
    def forward(self, x):
        return self.norm(x + (self.shift if self.training else self.cache.setdefault("shift", self.shift * 1)))

    model = Net(forward, norm=nn.BatchNorm1d(3), shift=nn.Parameter(torch.ones(3)), cache={})
    nt.recalibrate(model, torch.randn(8, 3))
    assert model.cache == {}


@pytest.mark.parametrize("wrap", [lambda m: torch.compile(m, backend="eager"), nn.DataParallel])
def test_wrappers_that_have_already_run(wrap):
    model, x = cnn().eval(), pictures()
    wrapped = wrap(model)
    wrapped(x)
    assert [layer.name for layer in nt.recalibrate(wrapped, [x], keep=0).layers] == ["1", "4", "9"]
    assert_exact(model.cpu(), [x])


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "seal",
    [
        lambda m, x: torch.jit.script(m),
        torch.jit.trace,
        lambda m, x: torch.export.export(m, (x,)),
    ],
)
def test_sealed_models_are_refused(seal):
    x = pictures(4)
    with pytest.raises(nt.ModelError, match=r"TorchScript|exported"):
        nt.recalibrate(seal(cnn().eval(), x), [x])


def test_keep_blends_layer_by_layer():
    model, x = cnn(), pictures()
    stored = copy.deepcopy(model)
    nt.recalibrate(model, [x], keep=0.8)
    for name, values in received(model, [x]).items():
        old, new = stored.get_submodule(name), model.get_submodule(name)
        torch.testing.assert_close(new.running_mean, 0.8 * old.running_mean + 0.2 * values.mean(0).float())
        torch.testing.assert_close(new.running_var, 0.8 * old.running_var + 0.2 * values.var(0).float())


@pytest.mark.parametrize("method", ["auto", "pooled", "average", "ema"])
def test_broken_statistics_are_repaired(method):
    model, x = cnn(), pictures()
    model[1].running_mean[0], model[4].running_var[1] = float("nan"), float("inf")
    nt.recalibrate(model, x.split(8), method=method)
    assert nt.inspect(model).ok


def test_layers_selects_by_glob():
    model, x = tiny_timm(), pictures(8, 32)
    assert {
        layer.name.split(".")[0] for layer in nt.recalibrate(model, x, layers=["layer2.*", "layer3"], keep=0).layers
    } == {
        "layer2",
        "layer3",
    }
    with pytest.raises(nt.ArgumentError, match="layer9"):
        nt.recalibrate(model, x, layers=["bn1", "layer9.*"], keep=0)


def test_report_gives_moves_and_changed_predictions():
    model, x = cnn(), pictures(32)
    before = outputs(model, x).argmax(1)
    report = nt.recalibrate(model, x.split(8), keep=0)
    assert (report.predictions_changed, report.predictions_compared) == (
        int((outputs(model, x).argmax(1) != before).sum()),
        32,
    )
    assert report.predictions_changed > 0
    layer = nn.BatchNorm1d(1)
    assert nt.recalibrate(layer, [column(2, 3, 4)], keep=0).layers[0].distance == pytest.approx(3, rel=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "best"}, "choose from"),
        ({"keep": 1.5}, "0 to 1"),
        ({"memory": "4G"}, "bytes"),
        ({"max_samples": 0}, "at least 1"),
        ({"device": "gpu"}, "not a device"),
        ({"distributed": True}, "process group"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(nt.ArgumentError, match=message):
        nt.recalibrate(cnn(), pictures(), **options)


@pytest.mark.parametrize(("method", "batches"), [("auto", 1), ("average", 3)])
def test_one_value_has_no_variance(method, batches):
    with pytest.raises(nt.DataError, match="one value per channel"):
        nt.recalibrate(nn.BatchNorm1d(1), [column(1)] * batches, method=method)


def test_progress_goes_to_stderr_and_only_on_request(capsys):
    nt.recalibrate(cnn(), pictures())
    assert capsys.readouterr() == ("", "")
    nt.recalibrate(cnn(), pictures(), progress=True)
    out, err = capsys.readouterr()
    assert not out
    assert "Recalibrating" in err


def test_skipping_every_layer_is_not_silent():
    model, x = nn.Sequential(nn.BatchNorm1d(3, track_running_stats=False)), torch.randn(8, 3)
    with unchanged(model), pytest.warns(nt.NormToolsWarning, match="no layer to recalibrate"):
        report = nt.recalibrate(model, x)
    assert (report.changed, report.exact, len(report.skipped)) == (False, False, 1)


@pytest.mark.skipif(not hasattr(Exception, "add_note"), reason="exceptions have notes since Python 3.11")
def test_a_model_that_fails_without_its_labels_is_told_the_remedy():
    class Decoder(nn.BatchNorm1d):
        def forward(self, x, labels=None):
            return super().forward(x + labels)

    with pytest.raises(TypeError, match="did not give the model the batch's labels"):
        nt.recalibrate(Decoder(3), [{"x": torch.randn(4, 3), "labels": torch.randn(4, 3)}])
