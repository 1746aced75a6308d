"""When recalibration helps and when it hurts: top-1 for each keep, and what would choose it.

    python examples/benchmarks/recalibration_accuracy.py CALIBRATION_PHOTOS LABELLED_PHOTOS

Validation picks keep on the labelled photos, which are also the ones scored. The last columns show the
accuracy if a label-free score of the predictions on the calibration photos had picked it.
"""

import argparse

import torch
from torch.nn.utils import prune

import normtools as nt
from common import load_images, logits, print_header, print_row, top1

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("calibration")
parser.add_argument("evaluation")
parser.add_argument("--model", default="timm/resnet18.a1_in1k")
parser.add_argument("--cases", nargs="+", default=["clean", "contrast", "noise", "pruned"])
args = parser.parse_args()


def entropy(p):
    return torch.special.entr(p).sum(-1)


LABEL_FREE = {
    "confidence": lambda p: p.max(1).values.mean(),
    "information": lambda p: entropy(p.mean(0)) - entropy(p).mean(),
    "nuclear norm": lambda p: torch.linalg.svdvals(p).sum(),
}


def degrade(images, case, config):
    mean, std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
    pixels = images * std + mean
    if case == "contrast":
        pixels = pixels.lerp(pixels.mean((1, 2, 3), keepdim=True), 0.9)
    if case == "noise":
        pixels = (pixels + 0.18 * torch.randn_like(pixels)).clamp(0, 1)
    return (pixels - mean) / std


def run(case):
    torch.manual_seed(0)
    model = nt.load(args.model)
    data = degrade(load_images(args.calibration, model)[0], case, model.pretrained_cfg)
    images, labels = load_images(args.evaluation, model)
    images = degrade(images, case, model.pretrained_cfg)
    if case == "pruned":
        for conv in [m for m in model.modules() if isinstance(m, torch.nn.Conv2d)][1:]:
            prune.remove(prune.l1_unstructured(conv, "weight", 0.6), "weight")
    probabilities = []

    def accuracy(candidate):
        probabilities.append(logits(candidate, data).softmax(1))
        return top1(candidate, images, labels)

    report = nt.recalibrate(model, data, validate=accuracy)
    trials = report.validation.trials
    if case == args.cases[0]:
        print_header(args.model, *(f"keep {trial.keep:g}" for trial in trials), "validated", *LABEL_FREE)
    picks = [max(range(len(trials)), key=lambda i: score(probabilities[i])) for score in LABEL_FREE.values()]
    validated = next(trial.score for trial in trials if trial.keep == report.keep)
    print_row(case, *(trial.score for trial in trials), validated, *(trials[i].score for i in picks))


for name in args.cases:
    run(name)
