"""Every recalibration and swap says whether it helped, and searches stay cheap."""

import copy
import json
import shlex
from pathlib import Path

import pytest
import torch
from torch import nn

import normtools as nt
from support import Net, assert_exact, assert_statistics, cnn, outputs, pictures, received, unchanged

CLASSES = 6


def classifier():
    """Right on centred data: class k has its k-th feature raised."""
    model = nn.Sequential(nn.BatchNorm1d(CLASSES), nn.Linear(CLASSES, CLASSES, bias=False)).eval()
    model[1].weight.data = 1.5 * torch.eye(CLASSES)
    return model


def samples(count=240, classes=CLASSES):
    """Sorted by class, as a folder of class folders is."""
    y = torch.arange(count) * classes // count
    return 0.6 * torch.randn(count, CLASSES) + 3 * nn.functional.one_hot(y, CLASSES), y


def fitted():
    model = classifier()
    nt.recalibrate(model, samples(600)[0], keep=0)
    return model


def overconfident_statistics():
    """A model that was trained behind statistics far from its activations, and needs them."""
    model = classifier()
    model[0].running_var.fill_(0.02)
    model[1].weight.data /= 6
    return model


def accuracy(model, x, y):
    return (outputs(model, x).argmax(1) == y).double().mean().item()


def test_a_repair_is_better():
    model, (x, y) = classifier(), samples()
    model[0].running_var.fill_(30)
    model[0].running_mean.copy_(torch.linspace(-1, 1, CLASSES))
    before, report = accuracy(model, x, y), nt.recalibrate(model, x.split(8))
    assert accuracy(model, x, y) > before
    assert (report.outcome, report.evidence.samples) == ("better", 150)
    assert report.evidence.after > report.evidence.before
    assert str(report).startswith("BETTER: ")


def test_sound_statistics_stay_the_same():
    assert nt.recalibrate(fitted(), samples()[0].split(8)).outcome == "same"


def as_queries(logits):
    """Each sample's answer in one query, beside others that are sure of no object."""
    background = torch.zeros(len(logits), 9, CLASSES + 1)
    background[..., -1] = 9
    own = torch.cat([logits, torch.full((len(logits), 1), 2.0)], 1)
    return torch.cat([own[:, None], background[:, :2]], 1)


def as_detections(logits):
    scores, labels = as_queries(logits)[:, 0].softmax(1)[:, :-1].max(1)
    box = torch.tensor([[0.0, 0, 4, 4]]).repeat(30, 1)
    return [{"boxes": box, "scores": s.repeat(30), "labels": k.repeat(30)} for s, k in zip(scores, labels, strict=True)]


FORMS = {
    "classes": lambda logits: logits,
    "probabilities": lambda logits: logits.softmax(1),
    "queries": lambda logits: {"pred_boxes": torch.zeros(len(logits), 3, 4), "logits": as_queries(logits)},
    "pixels": lambda logits: {"out": logits[:, :, None, None].expand(-1, -1, 40, 40)},
    "detections": as_detections,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_ruin_is_worse_and_the_default_avoids_it(form):
    model, (x, y) = overconfident_statistics(), samples()
    options = {"data": x.split(8), "forward": lambda model, batch: form(model(batch))}
    model[0].bias.data = -torch.linspace(0, 9, CLASSES)
    model[0].running_mean.copy_(model[0].bias.data * 0.02**0.5)
    ruined = copy.deepcopy(model)
    with pytest.warns(nt.NormToolsWarning, match="made the model worse"):
        report = nt.recalibrate(ruined, keep=0, **options)
    assert accuracy(ruined, x, y) < 0.8 < 0.95 < accuracy(model, x, y)
    assert (report.outcome, report.suggestion) == ("worse", {"keep": "auto"})
    assert '<div class="outcome worse">' in report.to_html()
    assert nt.recalibrate(model, **options).outcome != "worse"
    assert accuracy(model, x, y) > 0.95


@pytest.mark.parametrize("classes", [1, 2])
@pytest.mark.parametrize("keep", [0, 0.6])
@pytest.mark.parametrize("seed", range(4))
def test_data_of_few_classes_is_never_better(classes, keep, seed):
    model = fitted()
    torch.manual_seed(seed)
    assert nt.recalibrate(model, samples(classes=classes)[0], keep=keep).outcome in ("unknown", "worse")


@pytest.mark.parametrize(
    ("model", "count", "reason"),
    [
        (lambda: cnn()[:8], 40, "do not look like logits"),
        (lambda: cnn()[:5], 40, "do not look like logits"),
        (lambda: Net(lambda self, x: nn.functional.normalize(self.body(x)), body=cnn()), 40, "do not look like logits"),
        (cnn, 12, "takes 32 samples"),
    ],
)
def test_what_cannot_be_judged_is_unknown(model, count, reason):
    report = nt.recalibrate(model(), pictures(count), keep=0)
    assert report.outcome == "unknown"
    assert reason in report.evidence.reason


def test_outputs_that_were_nan():
    model = classifier()
    model[0].running_var[0] = torch.nan
    assert nt.recalibrate(model, samples()[0], keep="auto").outcome == "better"
    assert model[0].running_var.isfinite().all()


@pytest.mark.parametrize(("labelled", "most"), [(False, 1.35), (True, 2)])
def test_a_search_runs_few_more_samples_than_a_stated_keep(labelled, most):
    def forwards(**options):
        model, seen = classifier(), []
        model[0].running_mean.copy_(torch.linspace(-9, 9, CLASSES))
        model.register_forward_pre_hook(lambda module, args: seen.append(len(args[0])))
        report = nt.recalibrate(model, batches, **options)
        total = sum(seen)
        assert (report.samples, report.keep) == (2048, 0)
        assert_exact(model, batches)
        return total

    batches = samples(2048)[0].split(32)
    options = {"validate": [samples(120)]} if labelled else {}
    scoring = 10 * 120 if labelled else 0  # The stored statistics, eight trials and the result.
    assert forwards(**options) - scoring <= most * forwards(keep=0)


def test_a_search_on_a_part_of_the_labels_is_confirmed_on_all():
    model, (x, y) = classifier(), samples(1000)
    model[0].running_mean.copy_(torch.linspace(-9, 9, CLASSES))
    before = accuracy(model, x, y)
    report = nt.recalibrate(model, samples()[0], validate=list(zip(x.split(50), y.split(50), strict=True)))
    assert (report.outcome, report.validation.samples, report.evidence.samples) == ("better", 400, 1000)
    assert (report.evidence.before, report.evidence.after) == pytest.approx((before, accuracy(model, x, y)))


def test_validation_on_pixels_leaves_out_ignored_ones():
    model, (x, y) = classifier(), samples()
    model[0].running_mean.copy_(torch.linspace(-9, 9, CLASSES))
    pixels = y[:, None, None].repeat(1, 8, 8)
    pixels[:, :3] = 255

    def forward(model, batch):
        return model(batch[0])[:, :, None, None].expand(-1, -1, 4, 4)

    report = nt.recalibrate(model, [(x,)], validate=[(x, pixels)], forward=forward)
    # Each sample has one class, so its IoU is 1 or 0.
    assert report.evidence.after == pytest.approx(accuracy(model, x, y))


def test_a_model_that_needs_whole_batches_gets_them():
    model = Net(lambda self, x: self.body(x.view(8, CLASSES)), body=classifier())
    assert nt.recalibrate(model, samples(400)[0].split(8), keep="auto").samples == 400


def test_a_search_names_the_batch_that_is_not_finite():
    batches = list(samples(400)[0].split(8))
    batches[41] = batches[41] * torch.nan
    with pytest.raises(nt.DataError, match="batch 41"):
        nt.recalibrate(classifier(), batches, keep="auto")


def narrow():
    """A classifier of pictures by their brightest channel, which a norm over each single channel cannot see."""
    model = nn.Sequential(
        nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3, bias=False)
    )
    x = pictures(200, 6)
    x -= x.mean((1, 2, 3), keepdim=True)
    y = x.mean((2, 3)).argmax(1)
    optimiser = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(80):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimiser.step()
    return model.eval(), x, y


@pytest.mark.parametrize("validated", [False, True])
def test_a_ruinous_swap_is_worse_and_the_default_finds_a_sound_one(validated):
    model, x, y = narrow()
    options = {"data": x, "validate": [(x.clone(), y)] if validated else None}
    ruined, before = copy.deepcopy(model), accuracy(model, x, y)
    with pytest.warns(nt.NormToolsWarning, match="made the model worse"):
        report = nt.swap(ruined, groups=8, rebalance=False, **options)
    assert (report.outcome, report.suggestion) == ("worse", {"groups": "auto", "distill": 200})
    if validated:
        assert (report.evidence.before, report.evidence.after) == pytest.approx((before, accuracy(ruined, x, y)))
    report = nt.swap(model, **options)
    (chosen,) = [trial for trial in report.trials if trial.chosen]
    good = [trial for trial in report.trials if trial.score >= max(t.score for t in report.trials) - 0.02]
    assert [trial.groups for trial in report.trials] == [4, 1]
    assert model[1].num_groups == chosen.groups == max(trial.groups for trial in good)
    assert accuracy(model, x, y) > 0.8 > 0.5 > accuracy(ruined, x, y)
    assert str(report).count("chosen") == 1


def test_a_scoring_function_gets_the_swapped_model_and_needs_no_data():
    model, seen = cnn(), []

    def score(model):
        seen.append(type(model[1]))
        return 1.0 if len(seen) == 1 else 0.5

    with pytest.warns(nt.NormToolsWarning, match="from 1 to 0.5"):
        assert nt.swap(model, validate=score).outcome == "worse"
    assert seen == [nn.BatchNorm2d, nn.GroupNorm]


def test_groups_are_chosen_for_embeddings_and_in_a_dry_run():
    model, x = cnn()[:8], pictures()
    with unchanged(model):
        report = nt.swap(model, groups="auto", data=x, dry_run=True)
    assert sum(trial.chosen for trial in report.trials) == 1
    assert all(trial.score < 1 for trial in report.trials)


def test_check_writes_nothing_and_suggests_a_command_that_does_better(run, monkeypatch):
    model, x, y = narrow()
    monkeypatch.syspath_prepend(Path.cwd())
    Path("narrow_net.py").write_text(
        "from torch.nn import *\n"
        "def build(): return Sequential(Conv2d(3, 8, 1), BatchNorm2d(8), AdaptiveAvgPool2d(1), Flatten(),"
        " Linear(8, 3, bias=False))"
    )
    nt.save(model, "my model.safetensors")
    torch.save({"x": x, "y": y}, "data.pt")
    line = ["swap", "my model.safetensors", "--factory", "narrow_net:build", "--data", "data.pt", "--check"]
    line += ["--groups", "8"]
    result = run([*line, "-o", "out.safetensors", "--html", "page.html", "--json"], status=3)
    assert not Path("out.safetensors").exists() and not Path("page.html").exists()
    command = shlex.split(json.loads(result.stdout)["command"])
    assert command[command.index("--groups") + 1] == "auto"
    run([word for word in command[1:] if word != "--check"])
    assert Path("out.safetensors").exists()


@pytest.mark.parametrize("keep", [0, "auto"])
def test_inflated_logits_do_not_outscore_their_repair(keep):
    model, (x, y) = fitted(), samples()
    model[0].running_var *= torch.tensor([0.001, 0.002, 0.02, 0.02, 0.02, 0.02])
    model[1].weight.data /= 2
    before = accuracy(model, x, y)
    assert nt.recalibrate(model, x, keep=keep).outcome != "worse"
    assert accuracy(model, x, y) > 0.99 > 0.97 > before


def segmenter():
    """Finds the pixels of small bright squares."""
    model = nn.Sequential(nn.BatchNorm2d(1), nn.Conv2d(1, 2, 1)).eval()
    labels = torch.zeros(40, 16, 16, dtype=torch.long)
    labels[:, :2, :2] = 1
    x = labels[:, None] + 0.1 * torch.randn(40, 1, 16, 16)
    model[0].running_mean.fill_(x.mean())
    model[0].running_var.fill_(x.var())
    model[1].weight.data, model[1].bias.data = torch.tensor([0.0, 3]).view(2, 1, 1, 1), torch.tensor([0.0, -9])
    return model, x, labels


def test_less_false_foreground_is_not_worse():
    model, x, labels = segmenter()
    assert nt.recalibrate(model, x + 0.4, keep=0).outcome != "worse"
    assert (outputs(model, x + 0.4).argmax(1) == labels).double().mean() > 0.999


def test_the_loss_of_small_objects_is_worse():
    model, x, labels = segmenter()
    model.insert(0, nn.Conv2d(1, 2, 1))
    model[0].weight.data, model[0].bias.data = torch.ones(2, 1, 1, 1), torch.zeros(2)
    norm = nn.BatchNorm2d(2).eval()
    norm.running_mean, norm.running_var = model[1].running_mean.repeat(2), model[1].running_var.repeat(2)
    model[1], model[2].weight.data = norm, model[2].weight.data.repeat(1, 2, 1, 1) / 2
    report = nt.swap(model, "layer", data=x, validate=[(x.clone(), labels)])
    assert (outputs(model, x).argmax(1) == labels).double().mean() > 0.98
    assert report.outcome == "worse"


def test_the_loss_of_a_rare_class_is_worse():
    y = (torch.arange(1000) < 15).long()
    x = torch.stack([y * 8.0, torch.zeros(1000)], 1)

    def forward(self, x):
        y = self.norm(x)
        return torch.stack([torch.full_like(y[:, 0], 3), y[:, 0]], 1)

    model = Net(forward)
    model.norm = nn.BatchNorm1d(2)
    report = nt.swap(model, "layer", validate=[(x, y)])
    assert (report.outcome, report.evidence.before, report.evidence.after) == pytest.approx(("worse", 1, 0.5))


def test_a_second_head_that_changed_is_not_called_the_same():
    model = Net(lambda self, x: (self.first(x), self.second(x)))
    model.first, model.second = fitted(), classifier()
    model.second[0].running_mean.fill_(9)
    report = nt.recalibrate(model, samples()[0], keep=0)
    assert (report.outcome, report.evidence.agreement > 0.95) == ("unknown", True)


def test_two_classes_are_never_better():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2)).eval()
    model[1].weight.data, model[1].bias.data = 4 * torch.eye(2), torch.zeros(2)
    assert nt.recalibrate(model, 0.1 * torch.randn(200, 2) + torch.tensor([0.03, 0]), keep=0).outcome == "unknown"


def test_top1_refuses_several_labels_for_a_sample():
    with pytest.raises(nt.DataError, match="several labels"):
        nt.recalibrate(cnn(), pictures(), validate=[(pictures(), torch.ones(40, 4))], metric="top1")


@pytest.mark.parametrize(
    "detection",
    [
        {"boxes": torch.ones(1, 5), "scores": torch.ones(1), "labels": torch.ones(1).long()},
        {"boxes": torch.ones(1, 4), "scores": torch.ones(1), "labels": ["cat"]},
    ],
)
def test_other_forms_of_detections_are_unknown(detection):
    model = Net(lambda self, x: [detection for _ in self.body(x)], body=cnn())
    assert nt.recalibrate(model, pictures()).outcome == "unknown"


def test_a_model_that_fails_on_one_sample_never_gets_one():
    model = Net(lambda self, x: self.body(x.squeeze()), body=classifier())
    assert nt.recalibrate(model, samples(520)[0], keep=0).evidence.samples >= 64


def test_an_unsure_model_that_scores_lower_is_not_called_worse():
    model, x = nn.Sequential(nn.BatchNorm1d(40), nn.Linear(40, 40, bias=False)).eval(), 1.4 * torch.randn(200, 40)
    model[0].running_mean.normal_(0, 0.3)
    model[1].weight.data = torch.eye(40)
    report = nt.recalibrate(model, x, keep=0)
    assert report.evidence.after < 0.7 * report.evidence.before
    assert (report.outcome, report.suggestion) == ("unknown", {"keep": "auto"})


def two_heads():
    """Only the first is scored."""
    model = Net(lambda self, x: (self.a(x), self.b(x)), b=classifier())
    model.a = classifier()
    return model


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("value", [float("nan"), -1.0])
def test_a_search_replaces_invalid_statistics_that_the_scored_output_does_not_show(value, labelled):
    model, (x, y) = two_heads(), samples()
    nt.recalibrate(model, x)
    model.b[0].running_var.fill_(value)
    report = nt.recalibrate(model, x, **{"validate": [(x, y)]} if labelled else {"keep": "auto"})
    assert report.changed and "replaced, not kept: b.0" in " ".join(report.notes)
    torch.testing.assert_close(model.b[0].running_var, x.var(0))


def rejecting_nan():
    def forward(self, x):  # torch.compile switches the default validation off for the whole process.
        return torch.distributions.Categorical(logits=self.body(x), validate_args=True).logits

    model = Net(forward, body=cnn())
    model.body[1].running_var[0] = torch.nan
    return model


@pytest.mark.parametrize("options", [{}, {"method": "exact"}, {"max_samples": "auto"}])
def test_a_model_whose_forward_rejects_nan_is_repaired(options):
    model, x = rejecting_nan(), pictures(600 if "max_samples" in options else 40, 6)
    report = nt.recalibrate(model, torch.utils.data.DataLoader(x, 100, shuffle=True), **options)
    assert report.outcome == "better" and outputs(model, x).isfinite().all()
    assert_statistics(model.body[1], received(model, [x])["body.1"])


@pytest.mark.parametrize(
    "operation",
    [
        lambda model, x: nt.recalibrate(model, x, validate=lambda model: model(x).mean()),
        nt.drift,
    ],
)
def test_what_needs_such_a_model_as_it_is_names_the_layer_and_the_remedy(operation):
    model, x = rejecting_nan(), pictures()
    with unchanged(model), pytest.raises(nt.ModelError, match=r"of body\.1 are NaN.*first recalibrate"):
        operation(model, x)


def test_nan_in_a_layer_that_is_left_out_is_named():
    model = cnn()
    model[1].running_var[0] = torch.nan
    with pytest.raises(nt.DataError, match=r"at layer 4; the model holds such values in 1\.running_var"):
        nt.recalibrate(model, pictures(), layers="4")


def test_nan_in_a_cycle_is_repaired():
    model = Net(lambda self, x: self.norm(self.norm(x)), norm=nn.BatchNorm2d(3))
    model.norm.running_mean[1] = torch.nan
    assert nt.recalibrate(model, pictures()).changed and model.norm.running_mean.isfinite().all()


def test_nan_that_cannot_be_measured_stays_and_nothing_behind_it_is_exact():
    model = Net(lambda self, x: self.b(x - self.a.running_mean[0]), a=nn.BatchNorm2d(3), b=nn.BatchNorm2d(3))
    model.a.running_mean[0] = torch.nan
    report = nt.recalibrate(model, pictures())
    assert not report.exact and "keep their invalid statistics" in str(report) and model.a.running_mean[0].isnan()


def test_a_repair_of_nan_suggests_no_search():
    model = fitted()
    model[0].running_mean.fill_(torch.nan)
    report = nt.recalibrate(model, samples()[0])
    assert (report.outcome, report.suggestion) == ("better", {})


@pytest.mark.parametrize(("centred", "outcome"), [(True, "same"), (False, "unknown")])
def test_labels_for_one_output_do_not_vouch_for_another(centred, outcome):
    model, (x, y) = two_heads(), samples()
    # A LayerNorm takes out each sample's mean and scale, which changes little only if they are gone already.
    x = nn.functional.layer_norm(x, (CLASSES,)) if centred else x + 3 * torch.randn(len(x), 1)
    nt.recalibrate(model, x, keep=0)
    shuffled = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 16, shuffle=True)
    assert nt.swap(model, "layer", layers="b", data=x, validate=shuffled).outcome == outcome


def test_no_suggestion_needs_scores_that_the_model_does_not_give():
    def model():
        return nn.Sequential(*cnn(), nn.Linear(4, 1))

    x = pictures(64) + 2
    assert nt.recalibrate(model(), x).suggestion == nt.swap(model(), data=x).suggestion == {"validate": "LABELLED_DATA"}


def test_ending_nan_is_better_for_outputs_that_cannot_be_scored():
    backbone = cnn()[:8]
    backbone[1].running_var[0] = torch.nan
    assert nt.recalibrate(backbone, pictures(8)).outcome == "better"


def test_a_detector_that_loses_its_confident_boxes_is_worse_even_on_few_samples():
    model, x = overconfident_statistics(), samples(6)[0]
    options = {"forward": lambda model, batch: as_detections(model(batch))}
    with pytest.warns(nt.NormToolsWarning, match="confident boxes in 6 samples went from 180 to 0"):
        assert nt.recalibrate(copy.deepcopy(model), x, keep=0, **options).outcome == "worse"
    with unchanged(model):
        assert nt.recalibrate(model, x, **options).outcome == "same"


def test_no_score_is_printed_beside_unknown():
    report = nt.recalibrate(fitted(), samples(classes=1)[0], keep=0.6)
    assert report.outcome == "unknown" and report.evidence.after > report.evidence.before
    assert "score" not in report.evidence.reason
