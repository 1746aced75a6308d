"""When recalibration helps and when it hurts: top-1 for each keep and for the default, and the outcomes.

    python examples/benchmarks/recalibration_accuracy.py photos CALIBRATION_PHOTOS LABELLED_PHOTOS
    python examples/benchmarks/recalibration_accuracy.py fashion FASHION_MNIST

The first table has data of all classes. The second has narrow data, and is scored on the same few classes.
Recalibration sees only the calibration images, without labels. Accuracy is scored on the others.
"""

import argparse
import copy
import itertools
import random
import statistics
import warnings

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.nn import functional as F

import normtools as nt
from cases import add_arguments, damaged, degraded, load_task, of_classes
from common import logits, print_header, print_row, top1

KEEPS = (1, 0.95, 0.9, 0.8, 0.6, 0.3, 0)
CASES = ("clean", "contrast", "noise", "blur", "pruned", "quantised", "reset")
DOGS = range(151, 269)
SAMPLES = 256


def recalibrated(model, data, keep):
    """Return a recalibrated copy, and the report."""
    model = copy.deepcopy(model)
    return model, None if keep == 1 else nt.recalibrate(model, data, keep=keep)


def scored(task, case, data, test, keeps):
    """Return the top-1 accuracy and the report for each keep."""
    torch.manual_seed(0)
    data, images = (degraded(x, case, *task.scale) for x in (data, test[0]))
    results = {keep: recalibrated(damaged(task.model, case), data, keep) for keep in keeps}
    scores = {keep: top1(model, images, test[1]) for keep, (model, _) in results.items()}
    return scores, {keep: report for keep, (_, report) in results.items()}


def representative(task, cases):
    print_header("Case", *(f"keep {keep:g}" for keep in KEEPS), "default", "its keep", "its outcome", "that of keep 0")
    losses = []
    for case in cases:
        scores, reports = scored(task, case, task.calibration[0][:SAMPLES], task.test, (*KEEPS, None))
        print_row(case, *scores.values(), f"{reports[None].keep:.2f}", reports[None].outcome, reports[0].outcome)
        losses.append([max(scores[keep] for keep in KEEPS) - scores[keep] for keep in (None, 0)])
    for name, lost in zip(("the default", "keep 0"), zip(*losses, strict=True), strict=True):
        print(f"Against the best keep, {name} loses {statistics.mean(lost):.2f} points, and {max(lost):.1f} at worst.")


def narrow(task, class_sets):
    print_header("Case", "Classes", "Stored", "keep 0", "Default", "Its keep", "Its outcome")
    for case, (name, classes) in itertools.product(("clean", "pruned", "noise"), class_sets.items()):
        data, test = of_classes(task.calibration, classes, SAMPLES)[0], of_classes(task.test, classes)
        scores, reports = scored(task, case, data, test, (1, 0, None))
        print_row(case, name, *scores.values(), f"{reports[None].keep:.2f}", reports[None].outcome)


def linear_probe(task, class_sets, name):
    """Recalibrate a pretrained backbone on the task's images at 96 px, and fit a linear probe on its features."""
    backbone = nt.load(name)
    backbone.reset_classifier(0)
    print_header("Linear probe on classes", "Stored", "keep 0", "Default", "Its keep")
    for label, classes in class_sets.items():
        (x, y), (test_x, test_y) = of_classes(task.calibration, classes, SAMPLES), of_classes(task.test, classes, 600)
        x, test_x = (F.interpolate(each, 96, mode="bilinear").expand(-1, 3, -1, -1) for each in (x, test_x))
        scores = []
        for keep in (1, 0, None):
            model, report = recalibrated(backbone, x, keep)
            probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(logits(model, x), y)
            scores.append(100 * probe.score(logits(model, test_x), test_y))
        print_row(label, *scores, f"{report.keep:.2f}")


parser = argparse.ArgumentParser(description=__doc__)
add_arguments(parser)
parser.add_argument("--cases", nargs="*", choices=CASES, default=CASES, help="for the first table")
args = parser.parse_args()
warnings.simplefilter("ignore", nt.NormToolsWarning)

task = load_task(args)
if args.cases:
    representative(task, args.cases)
if args.task == "photos":
    narrow(task, {"dogs": DOGS})
else:
    draw = random.Random(0)
    choices = (list(itertools.combinations(range(10), count)) for count in (1, 2, 5))
    drawn = [classes for each in choices for classes in draw.sample(each, 2)]
    class_sets = {", ".join(map(str, classes)): classes for classes in drawn}
    narrow(task, class_sets)
    linear_probe(task, {name: classes for name, classes in class_sets.items() if len(classes) > 1}, args.model)
