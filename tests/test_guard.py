"""The default recalibration: it repairs a model, and does not harm one on data of few classes."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import normtools as nt
from support import assert_exact, assert_statistics, outputs, randomised, unchanged

CLASSES = 8
PATTERNS = torch.randn(CLASSES, 3, 6, 6, generator=torch.Generator().manual_seed(0))


def images(classes=range(CLASSES), count=240):
    """Noisy copies of each class's pattern, sorted by class."""
    y = torch.tensor(classes)[torch.arange(count) * len(classes) // count]
    return PATTERNS[y] + 0.7 * torch.randn(count, 3, 6, 6), y


def accuracy(model, x, y):
    return (outputs(model, x).argmax(1) == y).double().mean().item()


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    blocks = [(nn.Conv2d(i, o, 3, padding=1), nn.BatchNorm2d(o), nn.ReLU()) for i, o in ((3, 16), (16, 16), (16, 24))]
    model = nn.Sequential(*sum(blocks, ()), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, CLASSES))
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(120):
        x, y = images(count=64)
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimiser.step()
    return model.eval()


@pytest.fixture
def model(trained):
    return copy.deepcopy(trained)


def pruned(model):
    for conv in (model[3], model[6]):
        prune.remove(prune.l1_unstructured(conv, "weight", 0.85), "weight")
    return model


@pytest.mark.parametrize("keep", [None, "auto"])
@pytest.mark.parametrize("classes", [[0], [5], [1, 6]])
def test_data_of_few_classes_does_no_harm(model, classes, keep):
    x, test, everything = images(classes)[0], images(classes), images()
    replaced, before = copy.deepcopy(model), [accuracy(model, *test), accuracy(model, *everything)]
    nt.recalibrate(replaced, x, keep=0)
    report = nt.recalibrate(model, x, keep=keep)
    assert accuracy(replaced, *test) < before[0] - 0.03
    assert [accuracy(model, *test), accuracy(model, *everything)] == pytest.approx(before, abs=0.02)
    said = " ".join(report.notes)
    assert "stored statistics" in said and "keep=0" in said and "validate=" in said


@pytest.mark.parametrize("damage", ["pruned", "faded"])
def test_representative_data_repairs_as_well_as_full_replacement(model, damage):
    scale = 0.2 if damage == "faded" else 1
    model = pruned(model) if damage == "pruned" else model
    (x, _), (test, y), replaced = images(), images(), copy.deepcopy(model)
    before = accuracy(model, scale * test, y)
    nt.recalibrate(replaced, scale * x, keep=0)
    report = nt.recalibrate(model, scale * x)
    assert accuracy(model, scale * test, y) >= accuracy(replaced, scale * test, y) - 0.02 > before + 0.2
    assert report.changed and sum(trial.chosen for trial in report.validation.trials) == 1


def test_a_shift_that_hides_classes_from_the_cautious_model_is_still_repaired():
    """Each feature is evidence for one class, and the shift is smaller than one sample's distance."""
    model = nn.Sequential(nn.BatchNorm1d(CLASSES), nn.Linear(CLASSES, CLASSES, bias=False))
    model[1].weight.data = 2 * torch.eye(CLASSES)
    y = torch.arange(400) % CLASSES
    x = nn.functional.one_hot(y) + 0.1 * torch.randn(400, CLASSES)
    nt.recalibrate(model, x, keep=0)
    x[:, 0] += 1.1
    before, report = accuracy(model, x, y), nt.recalibrate(model, x)
    assert before < 0.8 < 0.98 < accuracy(model, x, y) and report.keep < 0.5


def test_a_sound_model_is_left_alone_on_its_own_data(model):
    x = images()[0]
    with unchanged(model):
        report = nt.recalibrate(model, x)
    assert (report.outcome, report.changed, [layer.keep for layer in report.layers]) == ("same", False, [1, 1, 1])


@pytest.mark.parametrize("classes", [[0], [3], [2, 5]])
def test_a_regression_head_is_not_taken_for_a_classifier(model, classes):
    """Its outputs are standardised, so replacing the statistics spreads their argmax over all of them."""
    features = outputs(model[:-1], images()[0])
    head = nn.Linear(24, 4)
    with torch.no_grad():
        head.weight /= head(features).std(0)[:, None]
        head.bias -= head(features).mean(0)
    regressor, x = nn.Sequential(*model[:-1], head), images(classes)[0]
    before, report = outputs(regressor, x), nt.recalibrate(regressor, x)
    assert (outputs(regressor, x) - before).abs().mean() < 0.1 and report.outcome != "better"


def test_a_new_head_does_not_lead_its_backbone_astray(model):
    x, y = images([1, 6])
    report = nt.recalibrate(nn.Sequential(*model[:-1], nn.Linear(24, 12)), x)
    assert accuracy(model, x, y) > 0.97 and report.keep > 0.9 and report.outcome != "better"


def test_logits_are_known_behind_a_fake_quantiser(model):
    quantiser = torch.ao.quantization.FakeQuantize()
    x, _ = images()
    quantiser(outputs(pruned(model), x))
    quantiser.disable_observer()
    assert nt.recalibrate(nn.Sequential(model, quantiser), x).outcome == "better"


def test_a_backbone_stays_cautious_and_says_so(model):
    backbone = model[:-1]
    x, y = images([1, 6])
    report = nt.recalibrate(backbone, x)
    assert accuracy(model, x, y) > 0.97 and report.keep > 0.8
    assert "not logits" in " ".join(report.notes)


@pytest.mark.parametrize("shift", [0.1, 0.45, 0.6, 0.9, 5])
def test_a_layer_keeps_what_the_formula_says(shift):
    layer = randomised(nn.BatchNorm2d(5))
    mean, var = layer.running_mean.double(), layer.running_var.double()
    x = (torch.randn(4000, 5, 4, 4) + 0.3 * torch.randn(4000, 5, 1, 1) + shift).double()
    x = x * var.sqrt()[:, None, None] + mean[:, None, None]
    new_var, new_mean = torch.var_mean(x, (0, 2, 3))
    drift = ((new_mean - mean) ** 2 / ((var + new_var) / 2) + ((new_var / var).log() / 2) ** 2).mean()
    squares = (x - new_mean[:, None, None]).square().mean((2, 3))
    one_sample = ((x.mean((2, 3)) - new_mean) ** 2 / new_var + ((squares / new_var - 1) / 2) ** 2).mean()
    strength = (0.5 * 3) ** 0.5  # Halfway from the first layer's to the last's.
    expected = 0 if drift > 9 * one_sample else 1 if drift < 0.25 else min(1, float(strength * one_sample / drift))
    report = nt.recalibrate(layer, x.float())
    assert report.layers[0].keep == pytest.approx(expected, abs=2e-3)
    torch.testing.assert_close(layer.running_mean.double(), new_mean.lerp(mean, expected), rtol=0, atol=2e-3)
    torch.testing.assert_close(layer.running_var.double(), new_var.lerp(var, expected), rtol=0, atol=2e-3)


def test_initial_statistics_are_replaced_whole_even_on_few_classes(model):
    for layer in (model[1], model[4], model[7]):
        layer.reset_running_stats()
    x = images([1, 6])[0]
    assert nt.recalibrate(model, x).keep == 0
    assert_exact(model, [x])


@pytest.mark.parametrize("options", [{"keep": 0}, {"method": "exact"}, {"method": "pooled"}])
def test_a_stated_keep_or_method_is_taken_at_its_word(model, options):
    x = images([0])[0]
    assert nt.recalibrate(model, x, **options).keep == 0
    assert_statistics(model[1], model[0](x).detach().movedim(1, -1).flatten(0, -2))


def test_a_named_method_can_be_guarded_too(model):
    x, y = images([1, 6])
    assert nt.recalibrate(model, x, method="exact", keep="auto").keep > 0.8
    assert accuracy(model, x, y) > 0.97


def test_with_very_many_classes_the_scores_take_fewer_samples_to_fit_in_memory():
    def scored_samples(memory):
        model = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 21_841))
        return nt.recalibrate(model, torch.randn(300, 8) + 3, memory=memory).evidence.samples

    assert scored_samples(2**26) * 21_841 * 8 * 2 < 2**26 // 4  # In float64, before and after.
    assert scored_samples(2**30) == 150


@pytest.mark.parametrize(("shift", "changed"), [(5, False), (-5, True)])
def test_a_detector_changes_only_if_it_gains_confident_boxes(shift, changed):
    """One feature decides the scores, and the other only moves the boxes."""

    def forward(model, batch):
        features = model(batch)
        corners, scores = features[:, 1, :, None].expand(-1, -1, 4), (features[:, 0] + 5).sigmoid()
        found = zip(corners + torch.tensor([0, 0, 1, 1]), scores, strict=True)
        return [{"boxes": boxes, "scores": own, "labels": torch.ones(len(own))} for boxes, own in found]

    layer = nn.BatchNorm1d(2)
    layer.running_var += 0.1
    report = nt.recalibrate(layer, torch.randn(40, 2, 8) + shift, forward=forward)
    assert report.changed == changed
