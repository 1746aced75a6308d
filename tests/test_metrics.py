"""Validation of regression, binary and multi-label heads, masks, embeddings and the user's own classes."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics
from sklearn.neighbors import KNeighborsClassifier
from torch import nn
from torch.nn import functional as F

import normtools as nt
from support import Net, outputs, randomised, unchanged

PIXELS = "--input-size 16 --mean 0 --std 1 --crop-pct 1"


def mlp(size=3):
    return nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, size))


def segmenter(size=1):
    return nn.Sequential(nn.Conv2d(1, 6, 1), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, size, 1))


def stale(model, x):
    """Give the model the statistics of x and centred outputs. Return those, and then spoil the statistics."""
    torch.optim.swa_utils.update_bn([x], randomised(model))
    model[3].bias.data -= outputs(model, x).transpose(0, 1).flatten(1).median(1).values
    right = outputs(model, x)
    model[1].running_mean += 2 * model[1].running_var.sqrt() * torch.randn_like(model[1].running_var)
    return right


def dice(found, true):
    pairs = zip((found > 0).flatten(0, 1).flatten(1), true.reshape(found.shape).flatten(0, 1).flatten(1), strict=True)
    return np.mean([metrics.f1_score(b, a, zero_division=1) for a, b in pairs])


def iou(found, true):
    pairs = zip(found.argmax(1).flatten(1), true.flatten(1), strict=True)
    return np.mean([metrics.jaccard_score(b, a, average="macro") for a, b in pairs])


TASKS = {
    "one target": (lambda: mlp(1), lambda z: z[:, 0], lambda z, y: metrics.mean_squared_error(y, z)),
    "several targets": (mlp, lambda z: z + 0.01, lambda z, y: metrics.mean_squared_error(y, z)),
    "one logit": (lambda: mlp(1), lambda z: (z[:, 0] > 0).long(), lambda z, y: metrics.roc_auc_score(y, z)),
    "several labels": (mlp, lambda z: (z > 0).float(), lambda z, y: metrics.average_precision_score(y, z)),
    "one-hot": (mlp, lambda z: F.one_hot(z.argmax(1)), lambda z, y: metrics.accuracy_score(y.argmax(1), z.argmax(1))),
    "a mask": (segmenter, lambda z: z[:, 0] > 0, dice),
    "overlapping masks": (lambda: segmenter(2), lambda z: (z > 0).float(), dice),
    "class masks": (lambda: segmenter(3), lambda z: z.argmax(1), iou),
    "depth": (segmenter, lambda z: z, lambda z, y: F.mse_loss(z, y).item()),
}


@pytest.mark.parametrize("task", TASKS)
def test_each_task_gets_its_metric_and_a_true_verdict(task):
    build, labelled, oracle = TASKS[task]
    model = build()
    x = torch.randn(300, 6) if isinstance(model[0], nn.Linear) else torch.randn(32, 1, 6, 6)
    y = labelled(stale(model, x))
    before = oracle(outputs(model, x), y)
    report = nt.recalibrate(model, x, validate=list(zip(x.split(20), y.split(20), strict=True)))
    evidence, trials = report.evidence, report.validation.trials
    assert [evidence.before, evidence.after] == pytest.approx([before, oracle(outputs(model, x), y)], abs=1e-5)
    assert (report.outcome, evidence.samples) == ("better", len(x))
    assert evidence.lower_is_better == report.validation.lower_is_better == (evidence.after < before)
    best = (min if evidence.lower_is_better else max)(trial.score for trial in trials)
    assert [trial.score for trial in trials if trial.chosen] == [best]


def test_ties_and_missing_targets():
    model, x = nn.BatchNorm1d(1), torch.randint(4, (200, 1)).float()
    y = (x + torch.randn(200, 1) > 1.5).long()
    for name, oracle in (("auroc", metrics.roc_auc_score), ("map", metrics.average_precision_score)):
        report = nt.recalibrate(model, x, keep=0.5, validate=[(x, y)], metric=name)
        assert report.validation.trials[0].score == pytest.approx(oracle(y, x))
    y = x.where(torch.arange(200)[:, None] % 2 == 0, torch.nan) + 0.5
    score = nt.recalibrate(model, x, keep=0.5, validate=[(x, y)]).validation.trials[0].score
    assert score == pytest.approx(0.25, abs=1e-3)


def test_a_swap_chooses_its_groups_by_the_least_error():
    model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 1, 1))
    x = torch.randn(64, 1, 6, 6)
    torch.optim.swa_utils.update_bn([x], model)
    y = outputs(model, x)
    report = nt.swap(model, data=x, validate=[(x.clone(), y)])
    assert report.outcome == "worse" and report.evidence.after == pytest.approx(F.mse_loss(outputs(model, x), y))
    (chosen,) = [trial for trial in report.trials if trial.chosen]
    assert 0 < chosen.score <= 1.02 * min(trial.score for trial in report.trials)


def clusters(count=200, classes=4):
    y = torch.arange(count) % classes
    return 1.5 * torch.randn(classes, 6)[y] + torch.randn(count, 6), y


@pytest.mark.parametrize("kind", ["embedding", "a head without these classes", "asked for"])
def test_features_are_scored_by_their_neighbours(kind):
    model, (x, y) = mlp(3 if kind == "a head without these classes" else 16), clusters()
    stale(model, x)
    features = outputs(model[:3], x)
    scored, metric = model[:3] if kind == "embedding" else model, "knn" if kind == "asked for" else None
    report = nt.recalibrate(scored, x, validate=[(x, y)], metric=metric)
    oracle = KNeighborsClassifier(10, weights=lambda distance: np.exp((1 - distance) / 0.07), metric="cosine")
    assert report.validation.metric == "nearest-neighbour accuracy"
    assert report.validation.trials[0].score == pytest.approx(oracle.fit(features, y).score(None, y), abs=0.006)


def test_identities_are_not_taken_for_the_argmax_of_a_projection():
    model, (x, y) = mlp(32), clusters()
    with unchanged(model), pytest.raises(nt.DataError, match="--metric knn"):
        nt.recalibrate(model, x + 3, validate=[(x + 3, y)])
    model, (x, y) = mlp(32), clusters(600, 30)
    with unchanged(model):
        report = nt.recalibrate(model, x + 3, validate=[(x + 3, y)])
    assert (report.outcome, report.suggestion) == ("unknown", {"metric": "knn"})


def test_labels_in_another_order_than_the_heads_are_noticed():
    model, x = mlp(4), torch.randn(400, 6)
    torch.optim.swa_utils.update_bn([x], model)
    model[3].bias.data -= outputs(model, x).mean(0)
    y = torch.tensor([0, 2, 3, 1])[outputs(model, x).argmax(1)]
    with unchanged(model), pytest.raises(nt.DataError, match="100% with the classes in another order"):
        nt.recalibrate(model, x, validate=[(x, y)])
    assert nt.recalibrate(model, x, validate=[(x, y)], metric="top1").validation.trials[0].score < 0.5


def test_soft_labels_need_the_users_word():
    model, x = mlp(), torch.randn(200, 6)
    y = stale(model, x).softmax(1)
    with unchanged(model), pytest.raises(nt.DataError, match="--metric top1 or mse"):
        nt.recalibrate(model, x, validate=[(x, y)])
    assert nt.recalibrate(model, x, validate=[(x, y)], metric="top1").outcome == "better"


def hits(outputs, labels):
    return (outputs.argmax(1) == labels).float().mean()


@pytest.mark.parametrize(("function", "lower"), [(hits, False), (F.cross_entropy, True)])
def test_a_functions_direction_is_observed(function, lower):
    model, x = mlp(), torch.randn(300, 6)
    y = stale(model, x).argmax(1)
    report = nt.recalibrate(model, x, validate=[(x, y)], metric=function)
    assert (report.outcome, report.evidence.lower_is_better) == ("better", lower)
    assert report.evidence.after == pytest.approx(function(outputs(model, x), y).item())


@pytest.mark.parametrize("name", ["l1", "r2"])
def test_a_function_gets_labels_of_the_outputs_shape_in_its_own_order(name):
    model, x = mlp(1), torch.randn(200, 6)
    y = stale(model, x)[:, 0]
    before = outputs(model, x)[:, 0]
    function = F.l1_loss if name == "l1" else metrics.r2_score
    report = nt.recalibrate(model, x, validate=[(x, y)], metric=function)
    assert report.outcome == "better" and report.evidence.before == pytest.approx(float(function(y, before)), rel=1e-4)


@pytest.mark.parametrize(("channels", "metric"), [(1, "iou"), (2, "dice")])
def test_either_overlap_serves_either_kind_of_binary_head(channels, metric):
    def as_logit(z):
        return z if channels == 1 else z[:, 1:] - z[:, :1]

    model, x = segmenter(channels), torch.randn(32, 1, 6, 6)
    y = (as_logit(stale(model, x))[:, 0] > 0).long()
    found = as_logit(outputs(model, x))
    expected = dice(found, y) if metric == "dice" else iou(torch.cat([0 * found, found], 1), y)
    report = nt.recalibrate(model, x, validate=[(x, y)], metric=metric)
    assert report.outcome == "better" and report.evidence.before == pytest.approx(expected)


def test_a_listing_with_a_column_for_each_output_is_never_passed_over_for_folders():
    pixels, labels = torch.randint(256, (12, 1, 16, 16)), torch.randint(2, (12, 2))
    for number, image in enumerate(pixels):
        write(f"{number % 2}/{number}.png", image[0])
    rows = "".join(f"{number % 2}/{number}.png,{a},{b}\n" for number, (a, b) in enumerate(labels.tolist()))
    Path("tags.csv").write_text(f"path,flies,swims\n{rows}")
    model, options = classifier(2), {"input_size": 16, "mean": 0, "std": 1}
    expected = metrics.average_precision_score(labels, outputs(model, pixels / 255))
    report = nt.recalibrate(model, pixels / 255, validate=nt.images("tags.csv", model, **options), keep=0)
    assert report.validation.trials[0].score == pytest.approx(expected)
    with pytest.raises(nt.DataError, match="flies, swims"):
        nt.recalibrate(classifier(3), pixels / 255, validate=nt.images("tags.csv", classifier(3), **options))


def test_a_function_that_shows_no_direction_must_state_it():
    def size(outputs, labels):
        return outputs.square().mean()

    model, x, y = mlp(), torch.randn(100, 6) + 5, torch.randint(3, (100,))
    with unchanged(model), pytest.raises(nt.ArgumentError, match="higher_is_better"):
        nt.recalibrate(model, x, validate=[(x, y)], metric=size)
    size.higher_is_better = False
    before = size(outputs(model, x), y)
    assert nt.recalibrate(model, x, validate=[(x, y)], metric=size).evidence.after < before


def test_a_small_change_of_a_function_is_not_called_better():
    model, x = nn.BatchNorm1d(1), torch.randn(40, 1)
    y = x + 0.2 + torch.randn(40, 1)
    y += 0.2 - (y - x).mean()
    report = nt.recalibrate(model, x - x.mean() - 0.1, validate=[(x, y)], metric=F.mse_loss, keep=0.5)
    assert report.changed and report.outcome != "better"


@pytest.mark.parametrize(
    "options", [{"metric": "f1", "validate": []}, {"metric": "mse"}, {"metric": "mse", "validate": len}]
)
def test_a_misplaced_metric_is_refused(options):
    with pytest.raises(nt.ArgumentError, match="metric"):
        nt.recalibrate(mlp(), torch.randn(8, 6), **options)


def write(path, array):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(array, np.uint8)).save(path)


def command(run, line):
    return json.loads(run([*shlex.split(line), "-o", "out.safetensors", "--force", "--json"]).stdout)


@pytest.mark.parametrize(("white", "name"), [(255, "{}.png"), (1, "{}_mask.png")])
def test_folders_of_images_and_masks(white, name, run):
    model, pixels = segmenter(), torch.randint(256, (64, 1, 16, 16))
    masks = stale(model, pixels / 255)[:, 0] > 0
    for number in range(64):
        write(f"{'ab'[number % 2]}/images/{number}.png", pixels[number, 0])
        write(f"{'ab'[number % 2]}/masks/{name.format(number)}", masks[number] * white)
    torch.save(model.state_dict(), "m.pth")
    line = f"recalibrate m.pth --factory test_metrics:segmenter --data a --validate b {PIXELS}"
    report = command(run, line)
    assert (report["outcome"], report["samples"]) == ("better", 32)
    assert report["evidence"]["before"] == pytest.approx(dice(outputs(model, pixels[1::2] / 255), masks[1::2]))
    Path(f"b/masks/{name.format(1)}").unlink()
    assert "1.png" in run(f"{line} -o other.safetensors", 1).stderr


def test_masks_follow_the_crop_of_their_images():
    pixels = np.random.default_rng(0).integers(0, 2, (5, 8)).repeat(8, 0).repeat(8, 1)
    write("set/images/a.png", pixels * 255)
    write("set/masks/a.png", pixels)
    image, mask = nt.images("set", segmenter(), input_size=16, mean=0, std=1, crop_pct=0.8, interpolation="nearest")[0]
    assert torch.equal(image[0], mask.float())


def classifier(size=7):
    return nn.Sequential(*segmenter(5)[:3], nn.Flatten(), nn.Linear(6 * 256, size))


def test_folders_of_the_users_own_classes_and_a_listing_of_targets(run):
    pixels = torch.randint(128, (40, 1, 16, 16))
    pixels[::2, :, :8] += 100
    names = [f"set/{('cracked', 'sound')[number % 2]}/{number}.png" for number in range(40)]
    for name, image in zip(names, pixels, strict=True):
        write(name, image[0])
        write(f"unlabelled/{name}", image[0] + 1)
    Path("targets.csv").write_text(
        "".join(f"{name};{i / 8}\n".replace(";0.", ";0,") for i, name in enumerate(names[:8]))
    )
    for size, labels, metric in [
        (7, "set", "nearest-neighbour accuracy"),
        (1, "set", "AUROC"),
        (1, "targets.csv", "mean squared error"),
    ]:
        torch.save((model := classifier(size)).state_dict(), "m.pth")
        options = f"--factory test_metrics:classifier --factory-arg size={size} --data unlabelled {PIXELS}"
        report = command(run, f"recalibrate m.pth {options} --validate {labels} --keep 0")
        assert report["validation"]["metric"] == metric
    expected = F.mse_loss(outputs(model, pixels[:8] / 255)[:, 0], torch.arange(8) / 8)
    assert report["validation"]["trials"][0]["score"] == pytest.approx(expected.item(), rel=1e-4)


def test_a_regression_and_its_own_metric_from_the_command_line(run):
    model, x = mlp(), torch.randn(200, 6)
    np.savez("labelled.npz", x=x, y=stale(model, x))
    np.save("x.npy", x)
    torch.save(model.state_dict(), "m.pth")
    line = "recalibrate m.pth --factory test_metrics:mlp --data x.npy"
    following = command(run, f"{line} --keep 0")["command"].replace("LABELLED_DATA", "labelled.npz")
    assert (
        json.loads(run(shlex.split(following.replace("--keep auto", "--validate labelled.npz"))[1:]).stdout)["outcome"]
        == "better"
    )
    report = command(run, f"{line} --validate labelled.npz --metric torch.nn.functional:l1_loss")
    assert (report["outcome"], report["evidence"]["metric"]) == ("better", "l1_loss")


def test_logits_from_a_residual_head_are_scored():
    def forward(self, x):
        x = self.body(x)
        return x + self.head(x)

    model = Net(forward, body=segmenter(4)[:3], head=nn.Conv2d(6, 6, 3, padding=1))
    assert nt.recalibrate(model, torch.randn(32, 1, 8, 8), keep=0).evidence.metric == "information without labels"


def test_a_detector_is_not_sent_to_labelled_data():
    def forward(self, x):
        scores = self.norm(x).mean((2, 3)).sigmoid()
        return [{"boxes": torch.rand(3, 4), "scores": own, "labels": torch.arange(3)} for own in scores]

    report = nt.recalibrate(Net(forward, norm=nn.BatchNorm2d(3)), torch.randn(4, 3, 4, 4))
    assert "validate" not in report.suggestion and "--validate" not in str(report)
