"""Whenever `exact` is true, an oracle agrees: generated models and loaders, and what a few samples cannot show."""

import os

import pytest
import torch
from torch import nn

import normtools as nt
from generated import ANY, PLAIN, SHARING, Generated, as_loader, generated_batches
from oracle import error
from support import Net, cnn, pictures

SEEDS = range(200 if os.environ.get("HYPOTHESIS_PROFILE") == "fuzz" else 12)


def generated(seed, steps):
    torch.manual_seed(seed)
    return Generated(seed, steps).eval(), generated_batches(seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_without_a_cycle_method_exact_is_exact(seed):
    model, batches = generated(seed, SHARING)
    memory = [None, None, 1, 2**19][seed % 4]
    assert nt.recalibrate(model, as_loader(batches, seed), method="exact", memory=memory).exact
    assert error(model, batches) < 1e-4


@pytest.mark.parametrize("seed", SEEDS)
def test_any_claim_of_exactness_is_true(seed):
    model, batches = generated(seed + 1000, ANY)
    report = nt.recalibrate(model, as_loader(batches, seed), method=["auto", "exact"][seed % 2], keep=0)
    assert report.samples == sum(map(len, batches))
    if report.exact:
        assert error(model, batches) < 1e-4
    else:
        assert report.notes or report.method == "streaming"


@pytest.mark.parametrize("seed", SEEDS)
def test_a_claim_after_one_joined_step_is_true(seed):
    model, _ = generated(seed + 2000, [PLAIN, ANY][seed % 2])
    batches = [pictures(size, 5) + 3 * torch.randn(3, 1, 1) for size in (6, 5, 6)]
    report = nt.recalibrate(model, as_loader(batches, seed), keep=0)
    assert report.method == ("exact" if report.exact else "streaming")
    assert not report.exact or error(model, batches) < 1e-4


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
    assert nt.recalibrate(model, batches, method="exact").exact
    assert error(model, batches) < 1e-4


def test_later_batches_that_call_a_layer_more_often():
    model = two_norms(lambda self, clip: sum(self.b(self.a(frame).relu()) for frame in clip.unbind(1)))
    batches = [torch.randn(4, frames, 3, 5, 5) + torch.arange(frames).view(-1, 1, 1, 1) for frames in (1, 1, 3, 2)]
    assert not nt.recalibrate(model, batches, keep=0).exact
    assert nt.recalibrate(model, batches, method="exact").exact
    assert error(model, batches) < 1e-4


def test_shared_layers_whose_first_calls_are_not_in_the_order_of_their_dependence():
    model, batches = two_norms(lambda self, x: self.b(x) + self.b(self.a(x) * 3) + self.a(x + 1)), pictures().split(8)
    assert nt.recalibrate(model, batches, method="exact").exact
    assert error(model, batches) < 1e-4


def test_layers_that_only_later_batches_reach_between_shared_ones():
    def forward(self, x):
        for rare, shared in zip(self.rare, self.shared, strict=True):
            x = shared((rare(x) * 3 + 1 if len(x) == 7 else x).tanh())
        return x

    parts = {name: nn.ModuleList(nn.BatchNorm2d(3) for _ in range(5)) for name in ("rare", "shared")}
    model, batches = Net(forward, **parts).eval(), [pictures(8, 4), pictures(7, 4) + 3]
    assert nt.recalibrate(model, batches, method="exact").exact
    assert error(model, batches) < 1e-4


def test_a_cycle_says_how_far_it_is_from_exact():
    model, batches = two_norms(lambda self, x: self.b(self.a(self.a(x).relu() * 3 + x))), pictures().split(8)
    report = nt.recalibrate(model, batches, method="exact")
    assert not report.exact
    assert report.remaining_error == pytest.approx(error(model, batches), rel=0.02)
    assert "cycle" in str(report)


def test_noise_in_eval_mode_is_not_exact():
    model = two_norms(lambda self, x: self.b(self.a(x) + torch.randn_like(x)))
    assert not nt.recalibrate(model, pictures().split(8), method="exact").exact


def test_data_that_differs_between_passes_is_not_exact_however_slightly(monkeypatch):
    class Jittered:
        x, readings = pictures(60), 0

        def __iter__(self):
            self.readings += 1
            return iter((self.x * (1 + 1e-7 * self.readings)).split(30))

    monkeypatch.setattr("normtools.engine.engine._ALWAYS_KEPT", 1)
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
    assert nt.recalibrate(model, batches, method="exact").exact
    assert error(model, batches) < 1e-4


def test_every_pass_starts_from_the_same_plain_tensor_attributes():
    def forward(self, x):
        self.step += 1
        return self.b(self.a(x) * self.step)

    model, batches = Net(forward, a=nn.BatchNorm2d(3), b=nn.BatchNorm2d(3), step=torch.zeros(())), pictures().split(8)
    assert nt.recalibrate(model.eval(), batches, method="exact").exact
    assert error(model, batches) < 1e-4


def head_reads_from_self(self, x):
    self.early = self.conv(x)
    return self.head(self.a(self.early).mean((2, 3)) + 5 * self.early.mean((2, 3)))


def head_writes_through_a_view(self, x):
    y = self.a(self.conv(x))
    y.flatten(1)[:, : 4 * 144].zero_()  # A copy, once y is channels-last.
    return self.head(y.mean((2, 3)))


@pytest.mark.parametrize("function", [head_reads_from_self, head_writes_through_a_view])
def test_scores_are_those_of_the_plain_model_whatever_its_head_does(function):
    model = Net(function, conv=nn.Conv2d(3, 8, 3, padding=1), a=nn.BatchNorm2d(8), head=nn.Linear(8, 8)).eval()
    x = pictures(64)
    nt.recalibrate(model, x.split(8), keep=0)
    assert nt.recalibrate(model, x.split(8), keep=0).predictions_changed == 0
    labelled = [(batch, model(batch).argmax(1)) for batch in x.split(8)]
    model.a.running_mean += 5 * torch.randn(8)
    assert nt.recalibrate(model, x.split(8), keep=0, validate=labelled).evidence.after == 1
