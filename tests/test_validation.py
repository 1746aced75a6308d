"""Choosing keep, and doing no harm."""

import pytest
import torch
from torch import nn

import normtools as nt
from normtools.scoring.outcome import Scale, by_score
from support import Net, cnn, outputs, pictures, unchanged


def sign_task(offset):
    """A perfect classifier for centred data, and labelled data moved by an offset."""
    model = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 2, bias=False))
    model[1].weight.data = torch.tensor([[-1.0], [1.0]])
    x = torch.randn(400, 1)
    return model, [(x + offset, (x[:, 0] > 0).long())]


def test_a_shifted_domain_gets_the_best_keep():
    model, labelled = sign_task(3)
    report = nt.recalibrate(model, iter((torch.randn(2000, 1) + 3).split(100)), validate=iter(labelled))
    scores = {trial.keep: trial.score for trial in report.validation.trials}
    x, y = labelled[0]
    assert report.keep == 0
    assert scores[0] > 0.95
    assert report.evidence.after == (outputs(model, x).argmax(1) == y).double().mean() > 0.95 > 0.6 > scores[1]
    assert "400 samples" in str(report)


@pytest.mark.parametrize("keep", [None, 0.5])
def test_the_model_stays_when_nothing_beats_it(keep):
    model, labelled = sign_task(0)
    data = torch.randn(100, 1) + 3
    with unchanged(model):
        report = nt.recalibrate(model, data, validate=labelled, keep=keep)
    assert (report.changed, report.keep, report.layers) == (False, 1, ())


def test_a_scoring_function_may_mistreat_the_model():
    def score(model):
        value = -abs(model[0].running_mean.item() - 2)
        model.train()(torch.randn(8, 1) + 100)
        return value

    model, x = sign_task(0)[0].eval(), torch.randn(500, 1) + 10
    assert nt.recalibrate(model, x, validate=score).keep == 0.8
    assert model[0].running_mean.item() == pytest.approx(0.2 * x.mean().item())
    assert not model.training


@pytest.mark.parametrize(
    ("labels", "message"),
    [(None, "no labels"), (torch.full((40,), 9), "two classes"), (torch.rand(40), "no usual metric")],
)
def test_unusable_labels(labels, message):
    x = pictures()
    with pytest.raises(nt.DataError, match=message):
        nt.recalibrate(cnn(), x, validate=[x if labels is None else (x, labels)])


def test_overlapping_files_get_a_warning(saved):
    with pytest.warns(nt.NormToolsWarning, match="overlap .10 samples"):
        nt.recalibrate(saved, nt.images("photos", saved, max_samples=10), validate=nt.images("photos", saved), keep=0.5)


def test_the_guards_join_the_search_and_can_win():
    """Only the first feature is shifted, and the calibration data holds one class of the second."""
    model = Net(lambda self, x: torch.cat([self.shifted(x[:, :1]), self.sound(x[:, 1:])], 1))
    model.shifted, model.sound = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
    nt.recalibrate(model, torch.randn(4000, 2), keep=0)
    x, shift = torch.randn(2000, 2), torch.tensor([20.0, 0])
    data = torch.stack([torch.randn(2000), 1.2 + torch.randn(2000)], 1) + shift
    report = nt.recalibrate(model, data, validate=[(x + shift, x.argmax(1))])
    (chosen,) = [trial for trial in report.validation.trials if trial.chosen]
    assert (chosen.guard, [layer.keep for layer in report.layers]) == ("cautious", [0, 1])
    assert report.evidence.after > 0.95 > 0.8 > max(t.score for t in report.validation.trials if not t.guard)


def test_a_winner_on_the_sample_must_also_win_on_all_the_data():
    model, x, scores = cnn(), pictures(600, 8), iter([0.5, 0.1, 0.1, 0.9, 0.1, 0.1, 0.1, 0.1, 0.1, 0.4])
    with unchanged(model):
        report = nt.recalibrate(model, x, validate=lambda model: next(scores))
    assert (report.changed, report.keep) == (False, 1) and next(scores, None) is None


@pytest.mark.parametrize(("lost", "gained", "outcome"), [(10, 6, "unknown"), (16, 2, "worse"), (2, 16, "better")])
def test_a_change_of_accuracy_must_stand_out_from_chance(lost, gained, outcome):
    gains = torch.tensor([-1.0] * lost + [1.0] * gained + [0.0] * (100 - lost - gained))
    assert by_score(Scale("accuracy"), 0.8, 0.8 + float(gains.mean()), 0.02, gains, 100).outcome == outcome
