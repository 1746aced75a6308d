"""Drift, and telling it from noise."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import normtools as nt
from support import DEVICES, Net, cnn, outputs, pictures, unchanged


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("calibration", "probe"), [(128, 128), (100, 1000), (1000, 32)])
def test_other_samples_of_the_same_distribution_show_no_drift(calibration, probe, seed):
    torch.manual_seed(seed)
    model = cnn()
    nt.recalibrate(model, pictures(calibration), keep=0)
    report = nt.drift(model, pictures(probe))
    assert not report.drifted
    assert "recalibrate" not in report.command


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("index", [1, 4, 9])
def test_a_shifted_layer_ranks_first_and_alone(index, device):
    model, x = cnn(), pictures(256)
    nt.recalibrate(model, pictures(256), keep=0)
    model[index].running_mean += model[index].running_var.sqrt()
    model[index].running_mean[3] += 2 * model[index].running_var[3].sqrt()
    with unchanged(model):
        report = nt.drift(model, x, device=device)
    assert [layer.name for layer in report.layers if layer.drifted] == [report.layers[0].name] == [str(index)]
    assert report.layers[0].worst_channels[0].channel == 3
    assert "does not prove" in str(report)
    assert report.command.startswith("normtools recalibrate")


def test_noise_and_batch_variation_match_theory():
    """For normal values, a mean varies by 1/n and a log deviation by 1/2n."""
    layer = nn.BatchNorm1d(200)
    layer.running_mean += 0.5
    (found,) = nt.drift(layer, torch.randn(256, 200).split(16)).layers
    assert found.noise == pytest.approx((1.5 / 256) ** 0.5, rel=0.05)
    assert found.batch_variation == pytest.approx((1.5 / 16) ** 0.5, rel=0.1)


def test_the_gap_between_train_and_eval_outputs():
    model, x = cnn(), pictures(32)
    report = nt.drift(model, [x])
    stored, own = outputs(model, x), model.train()(x)
    assert report.batch_agreement.relative_error == pytest.approx(
        ((stored - own).norm() / stored.norm()).item(), rel=1e-3
    )


def test_invalid_statistics_count_as_drift():
    model = cnn()
    model[4].running_var[0] = float("nan")
    report = nt.drift(model, pictures())
    assert (report.layers[0].name, report.to_dict()["layers"][0]["distance"]) == ("4", None)
    assert "invalid" in report.to_html()


def test_a_shared_encoder_that_is_exact_shows_no_drift():
    model, batches = Net(lambda self, x: self.body(x) + self.body(x / 3 - 2), body=cnn()), pictures(64).split(16)
    nt.recalibrate(model, batches, method="exact")
    report = nt.drift(model, batches)
    assert max(layer.distance for layer in report.layers) < 1e-4 and not report.notes


def test_figures_behind_a_cycle_are_called_approximate():
    def forward(self, x):
        for _ in range(3):
            x = x + self.tied(x)
        return self.last(x)

    (note,) = nt.drift(Net(forward, tied=nn.BatchNorm2d(3), last=nn.BatchNorm2d(3)), pictures().split(8)).notes
    assert note.endswith("approximate: tied.")


def test_graphs_of_uneven_size_do_not_hide_drift():
    batches = [SimpleNamespace(x=torch.randn(4001, 3) + 0.5, num_graphs=4) for _ in range(4)]
    model = Net(lambda self, graphs: self.norm(graphs.x))
    model.norm = nn.BatchNorm1d(3)
    assert nt.drift(model, batches).drifted


def test_the_threshold_allows_for_the_noise_in_the_stored_statistics_too():
    # One standard normal value lies √1.5 from the whole. The stored statistics count as 100 samples.
    layer = nt.drift(torch.nn.BatchNorm1d(64), torch.randn(4000, 64) + 0.2).layers[0]
    assert layer.threshold == pytest.approx(3 * (1.5 / 4000 + 1.5 / 100) ** 0.5, rel=0.02)
    assert layer.distance == pytest.approx(0.2, rel=0.1) and not layer.drifted
