"""Whenever `exact` is true, an oracle agrees: generated models and loaders, and the self-check's weak spots."""

import copy
import os
from functools import partial

import pytest
import torch
from normtools.engine.wave import ExecutionMode
from torch import nn

import normtools as nt
from generated import ANY, PLAIN, SHARING, Generated, as_loader, generated_batches
from normtools.engine import plan, profile
from oracle import error, uses
from support import Net, cnn, pictures

SEEDS = range(200 if os.environ.get("HYPOTHESIS_PROFILE") == "fuzz" else 12)


@pytest.fixture(autouse=True)
def tiny_micro_batches(monkeypatch):
    monkeypatch.setattr(profile, "_PIECE_BYTES", 2**11)


@pytest.fixture(params=ExecutionMode, ids=lambda mode: mode.name)
def each_mode(request, monkeypatch):
    monkeypatch.setattr(plan, "_FASTEST", request.param)


def generated(seed, steps):
    torch.manual_seed(seed)
    return Generated(seed, steps).eval(), generated_batches(seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_without_a_cycle_method_exact_is_exact(seed, each_mode):
    model, batches = generated(seed, SHARING)
    memory = [None, None, 1, 2**19][seed % 4]
    assert nt.recalibrate(model, as_loader(batches, seed), method="exact", memory=memory).exact
    assert error(model, batches) < 1e-4


@pytest.mark.parametrize("seed", SEEDS)
def test_any_claim_of_exactness_is_true(seed, each_mode):
    model, batches = generated(seed + 1000, ANY)
    report = nt.recalibrate(model, as_loader(batches, seed), method=["auto", "exact"][seed % 2])
    assert report.samples == sum(map(len, batches))
    if report.exact:
        assert error(model, batches) < 1e-4
    else:
        assert report.notes


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_each_wave_is_normalised_with_all_that_has_been_measured(seed, each_mode):
    (model, batches), (expected, _) = generated(seed, PLAIN), generated(seed, PLAIN)
    report = nt.recalibrate(model, as_loader(batches, seed), memory=1)
    assert (report.exact, report.waves) == (False, len(batches))
    uses(expected, batches, update=True)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-5)


def two_norms(function):
    return Net(function, a=nn.BatchNorm2d(3), b=nn.BatchNorm2d(3)).eval()


def clips_outliers(self, x):
    return self.b(self.a(x) / x.abs().max().clamp_min(20))


def remembers_a_flag(self, x):
    self.loud = bool(x.max() > 20)
    x = self.a(x)
    return self.b(x * 2 if self.loud else x)


def counts_its_calls(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return self.b(self.a(x) * 3 if self.calls == 23 else self.a(x))


@pytest.mark.parametrize("function", [clips_outliers, remembers_a_flag, counts_its_calls])
def test_one_unusual_batch_among_many(function):
    model, batches = two_norms(function), list(pictures(160, 8).split(4))
    batches[22][0] += 50
    assert nt.recalibrate(model, batches, method="exact").exact
    assert error(model, batches) < 1e-4


def test_state_on_self_that_only_a_rare_shape_uses():
    def forward(self, x):
        if x.shape[-1] != 5:
            return self.b(self.a(x))
        self.kept = x
        return self.b(self.a(x) * self.kept)

    model, batches = two_norms(forward), [pictures(4, 5 if i in (21, 27) else 6 + i % 25) for i in range(40)]
    assert nt.recalibrate(model, batches).exact
    assert error(model, batches) < 1e-4


def test_later_batches_that_call_a_layer_more_often():
    model = two_norms(lambda self, clip: sum(self.b(self.a(frame).relu()) for frame in clip.unbind(1)))
    batches = [torch.randn(4, frames, 3, 5, 5) + torch.arange(frames).view(-1, 1, 1, 1) for frames in (1, 1, 3, 2)]
    assert not nt.recalibrate(model, batches).exact
    assert nt.recalibrate(model, batches, method="exact").exact
    assert error(model, batches) < 1e-4


def test_shared_layers_whose_first_calls_are_not_in_the_order_of_their_dependence():
    model, batches = two_norms(lambda self, x: self.b(x) + self.b(self.a(x) * 3) + self.a(x + 1)), pictures().split(8)
    assert nt.recalibrate(model, batches, method="exact").exact
    assert error(model, batches) < 1e-4


def test_only_the_shared_part_of_a_model_takes_passes_of_its_own():
    def forward(self, x):
        x = self.body(x)
        return self.head(x), self.head(x * 2 + 1)

    model = Net(forward, body=cnn(), head=nn.Sequential(nn.BatchNorm1d(4), nn.ReLU(), nn.BatchNorm1d(4))).eval()
    report = nt.recalibrate(model, batches := pictures().split(8), method="exact")
    assert (report.exact, report.passes) == (True, 3)
    assert error(model, batches) < 1e-4


def test_a_cycle_says_how_far_it_is_from_exact():
    model, batches = two_norms(lambda self, x: self.a(self.b(self.a(x).relu() * 3))), pictures().split(8)
    report = nt.recalibrate(model, batches, method="exact")
    assert not report.exact
    assert report.remaining_error == pytest.approx(error(model, batches), rel=0.02)
    assert "cycle" in str(report)


def test_noise_in_eval_mode_is_not_exact():
    model = two_norms(lambda self, x: self.b(self.a(x) + torch.randn_like(x)))
    assert not nt.recalibrate(model, pictures().split(8), method="exact").exact


def test_the_self_check_runs_whole_batches_from_across_the_data_on_the_plain_model():
    model, calls = cnn(), []

    def note(module, args):
        with torch._C.DisableTorchFunction():  # Unseen, or it would count as a branch.
            calls.append((int(args[0][0, 0, 0, 0]), len(args[0]), module[3].weight.is_contiguous()))

    model.register_forward_pre_hook(note)
    batches = [pictures(4, 10 if number == 21 else 12) for number in range(40)]
    for number, batch in enumerate(batches):
        batch[:, 0, 0, 0] = number
    assert nt.recalibrate(model, batches).exact
    fast = [(number, size) for number, size, plain in calls if not plain]
    assert {number for number, size in fast if size == 1} >= set(range(40)) - {21}  # Channels-last and split.
    assert (21, 4) in fast
    # The last plain call looks whether the outputs are logits.
    first_fast = [plain for *_, plain in calls].index(False)
    assert [call for call in calls[first_fast:] if call[2]][:-1] == [
        (number, 4, True) for number in (0, 16, 21, 32, 39)
    ]


@pytest.mark.parametrize("keep", [0, 0.4])
def test_in_waves_every_layer_pools_what_it_received_behind_the_statistics_so_far(keep):
    model = cnn().eval()
    batches = [pictures(size) + shift for shift, size in enumerate((9, 4, 12, 7))]
    oracle, stored, seen = copy.deepcopy(model).double(), copy.deepcopy(model), {}

    def update(layer, args, name):
        seen.setdefault(name, []).append(args[0].movedim(1, -1).flatten(0, -2).clone())
        var, mean = torch.var_mean(torch.cat(seen[name]), 0)
        layer.running_mean.copy_(mean.lerp(stored.get_submodule(name).running_mean.double(), keep))
        layer.running_var.copy_(var.lerp(stored.get_submodule(name).running_var.double(), keep))

    for name in ("1", "4", "9"):
        oracle.get_submodule(name).register_forward_pre_hook(partial(update, name=name))
    with torch.no_grad():
        for batch in batches:
            oracle(batch.double())
    report = nt.recalibrate(model, batches, keep=keep, memory=1)
    assert (report.waves, report.method, report.exact) == (4, "waves", False)
    torch.testing.assert_close(model.state_dict(), oracle.float().state_dict(), rtol=1e-4, atol=1e-5)


def test_data_that_differs_between_passes_is_not_exact_however_slightly():
    class Jittered:
        x, readings = pictures(600, 48), 0

        def __iter__(self):
            self.readings += 1
            return iter((self.x * (1 + 1e-7 * self.readings)).repeat(2, 1, 1, 1).split(300))

    report = nt.recalibrate(cnn(), Jittered(), method="exact", memory=1)
    assert report.passes > 1 and report.remaining_error is None
    assert not report.exact and "differed from one pass" in str(report)


@pytest.mark.parametrize("siamese", [False, True])
def test_shortcuts_that_no_pass_has_tried_are_not_taken_for_the_outcome(siamese):
    def encode(self, x):
        return self.norm(self.conv(x)).view(len(x), -1)  # This fails on channels-last maps.

    def forward(self, x):
        return self.head(encode(self, x) + encode(self, x.flip(-1)) if siamese else encode(self, x))

    model = Net(forward, conv=nn.Conv2d(3, 4, 3), norm=nn.BatchNorm2d(4), head=nn.Linear(400, 5)).eval()
    batches = pictures().split(8)
    assert nt.recalibrate(model, batches, method="exact", memory=None if siamese else 1).exact
    assert error(model, batches) < 1e-4


def marks_the_batch_on_self(self, x):
    self.mark = x[:, :1, :1, :1]
    return self.b(self.a(x) + self.mark)


def limits_over_the_batch(self, x):
    return self.b(self.a(x) * x[:, :, :1, :1].amax((0, 2, 3), keepdim=True).clamp_min(1))


@pytest.mark.parametrize("function", [marks_the_batch_on_self, limits_over_the_batch])
def test_a_rare_batch_that_a_shortcut_would_change_is_noticed(function):
    model, batches = Net(function, a=nn.BatchNorm2d(3), b=nn.BatchNorm2d(3)).eval(), pictures(48).split(4)
    for batch in batches:
        batch[:, :, 0, 0] = 0
    batches[5][0, :, 0, 0] = 9
    assert nt.recalibrate(model, batches).exact
    assert error(model, batches) < 1e-4


def test_every_pass_starts_from_the_same_plain_tensor_attributes():
    def forward(self, x):
        self.step += 1
        return self.b(self.a(x) * self.step)

    model, batches = Net(forward, a=nn.BatchNorm2d(3), b=nn.BatchNorm2d(3), step=torch.zeros(())), pictures().split(8)
    assert nt.recalibrate(model.eval(), batches).exact
    assert error(model, batches) < 1e-4


def head_reads_from_self(self, x):
    self.early = self.conv(x)
    return self.a(self.early).mean((2, 3)) + 5 * self.early.mean((2, 3))


def head_writes_through_a_view(self, x):
    y = self.a(self.conv(x))
    y.flatten(1)[:, : 4 * 144].zero_()  # A copy, once y is channels-last.
    return y.mean((2, 3))


@pytest.mark.parametrize("function", [head_reads_from_self, head_writes_through_a_view])
def test_scores_are_those_of_the_plain_model_whatever_its_head_does(function):
    model, x = Net(function, conv=nn.Conv2d(3, 8, 3, padding=1), a=nn.BatchNorm2d(8)).eval(), pictures(64)
    nt.recalibrate(model, x.split(8))
    assert nt.recalibrate(model, x.split(8)).predictions_changed == 0
    labelled = [(batch, model(batch).argmax(1)) for batch in x.split(8)]
    model.a.running_mean += 5 * torch.randn(8)
    assert nt.recalibrate(model, x.split(8), keep=0, validate=labelled).evidence.after == 1
