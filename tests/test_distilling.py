"""Distillation after a swap."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import normtools as nt
from encoders import Encoder, sequences
from normtools.surgery import optimiser
from support import DEVICES, Net, cnn, outputs, pictures, precision, unchanged


def calibrated():
    model = cnn()
    model[9] = nn.Identity()
    nt.recalibrate(model, pictures(200), keep=0)
    return model.eval()


def gap(model, original, x):
    return float((outputs(model, x) - outputs(original, x)).norm())


def swapped(original, **options):
    model = copy.deepcopy(original)
    return model, nt.swap(model, **options)


@pytest.mark.parametrize("device", DEVICES)
def test_distilling_brings_new_samples_closer_to_the_original(device):
    original, x, new = calibrated()[:6], pictures(80), pictures(200)
    with precision():
        model, report = swapped(original, to="layer", data=x, distill=20, device=device)
    assert gap(model, original, new) < 0.98 * gap(swapped(original, to="layer", data=x)[0], original, new)
    assert [step for step, _ in report.curve] == [0, 4, 8, 12, 16, 20]
    assert min(report.curve, key=lambda point: point[1])[0] == report.distilled
    errors = torch.tensor([layer.error for layer in report.layers])
    assert dict(report.curve)[report.distilled] == pytest.approx(float(errors.square().mean().sqrt()), rel=1e-3)
    assert "changed the weights" in report.notes[0] and "Distillation" in report.to_html()


def test_it_is_seeded_and_leaves_the_training_state_alone():
    original, x = calibrated().train(), pictures(40)
    original[0].requires_grad_(False)
    prune.remove(prune.l1_unstructured(original[3], "weight", 0.5), "weight")
    first, state = swapped(original, groups=2, data=x, distill=5)[0], torch.get_rng_state()
    torch.manual_seed(1)
    model = copy.deepcopy(original)
    weight = model[3].weight
    assert nt.swap(model, groups=2, data=x, distill=5).distilled
    torch.testing.assert_close(model.state_dict(), first.state_dict(), rtol=0, atol=0)
    assert torch.get_rng_state().equal(torch.manual_seed(1).get_state()) and not state.equal(torch.get_rng_state())
    assert model[3].weight is weight and (weight == 0).equal(original[3].weight == 0)
    assert model.training and not model[0].weight.requires_grad
    assert all(parameter.grad is None for parameter in model.parameters())
    assert model[11].weight.equal(original[11].weight)


def test_a_distillation_that_diverges_leaves_the_fit(monkeypatch):
    original, x = calibrated(), pictures(40)
    monkeypatch.setattr(optimiser, "_VECTOR_RATE", 100)
    model, report = swapped(original, groups=2, data=x, distill=5)
    assert report.distilled == 0 and "the fit was kept" in report.notes[0]
    torch.testing.assert_close(model.state_dict(), swapped(original, groups=2, data=x)[0].state_dict(), rtol=0, atol=0)


def test_no_layer_is_trained_into_ignoring_the_scale_of_its_input(monkeypatch):
    """Large constant offsets would let the group norm imitate a frozen one, which is the best that it can do here."""
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2))
    x = torch.randn(80, 3, 4, 4) * torch.randn(80, 1, 1, 1).div(2).exp()
    nt.recalibrate(model, x, keep=0)
    monkeypatch.setattr(optimiser, "_VECTOR_RATE", 0.5)
    report = nt.swap(model, groups=1, data=x, distill=100)
    assert report.curve[-1][1] < dict(report.curve)[report.distilled]
    produced = outputs(model[0], x)
    assert produced.mean((0, 2, 3)).var(correction=0) < 1.5 * produced.var((0, 2, 3)).mean()


def test_an_interruption_leaves_the_original():
    model, x = calibrated(), pictures(40)

    def interrupt(layer, args):
        if torch.is_grad_enabled() and next(calls) == 2:
            raise KeyboardInterrupt

    calls = iter(range(9))
    model[3].register_forward_pre_hook(interrupt)
    with unchanged(model), pytest.raises(KeyboardInterrupt):
        nt.swap(model, groups=2, data=x, distill=5)


@pytest.mark.parametrize("second_input", [False, True])
def test_only_lone_images_are_shifted(second_input):
    class Gated(nn.Sequential):
        def forward(self, x, gate=None):
            trained_on.extend(x if torch.is_grad_enabled() else ())
            return super().forward(x).detach()  # The loss needs no gradient of the outputs.

    model, x, trained_on = Gated(*calibrated()), pictures(40), []
    data = [{"x": x, "gate": x[:, :1]}] if second_input else x
    assert nt.swap(model, groups=2, data=data, distill=2).curve
    assert len(trained_on) == 32 and all((x == each).flatten(1).all(1).any() for each in trained_on) == second_input


def test_held_out_samples_are_never_trained_on():
    model, x, seen = Encoder(), sequences(50), set()
    model.register_forward_pre_hook(lambda _, args: seen.update(args[0][:, 0, 0].tolist() * torch.is_grad_enabled()))
    report = nt.swap(model, "batch", source="layer", data=x, distill=12)
    assert len(seen) == report.samples == 40


def test_gradient_checkpointing_changes_nothing():
    original, x = calibrated()[:6], pictures(40)
    saving = Net(lambda self, x: checkpoint(self.body, x, use_reentrant=False), body=nn.Identity())
    saving.body = copy.deepcopy(original)
    assert nt.swap(saving, groups=2, data=x, distill=5).distilled
    torch.testing.assert_close(saving.body.state_dict(), swapped(original, groups=2, data=x, distill=5)[0].state_dict())


def test_a_worse_swap_suggests_distilling():
    model = calibrated()
    model[11].bias.data -= outputs(model, pictures(200)).mean(0)
    report = swapped(model, to="instance", data=pictures(100))[1]
    assert report.outcome == "worse" and report.suggestion == {"distill": 200}
    report = nt.swap(model, "instance", data=pictures(100), distill=1)  # Too few are held out to tell by themselves.
    assert report.outcome == "worse" and "distill" not in report.suggestion


def test_samples_that_it_was_trained_on_cannot_show_that_it_is_as_good():
    model = calibrated()
    model[11].bias.data[0] += 100
    assert nt.swap(model, groups=1, data=pictures(50), distill=1).evidence.samples == 10


@pytest.mark.parametrize(
    ("prepare", "count", "message"),
    [
        (lambda model: model, 0, "needs unlabelled samples"),
        (lambda model: model, 4, "too little data"),
        (lambda model: model.bfloat16(), 20, r"model.float\(\)"),
        (lambda model: Net(torch.no_grad()(lambda self, x: self.inner(x)), inner=model), 20, "no gradient"),
    ],
)
def test_what_cannot_be_distilled_is_refused(prepare, count, message):
    model, data = prepare(calibrated()), pictures(count) if count else None
    with unchanged(model), pytest.raises(nt.NormToolsError, match=message):
        nt.swap(model, groups=2, data=data, distill=5)
