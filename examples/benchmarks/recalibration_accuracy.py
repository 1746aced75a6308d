"""When recalibration helps and when it hurts: top-1 for each keep, and what would choose it.

    python examples/benchmarks/recalibration_accuracy.py CALIBRATION_PHOTOS LABELLED_PHOTOS

Validation picks keep on the labelled photos, which are also the ones scored. Auto sees no labels.
"""

import argparse
import copy

import torch
from torch.nn.utils import prune

import normtools as nt
from common import load_images, print_header, print_row, top1

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("calibration")
parser.add_argument("evaluation")
parser.add_argument("--model", default="timm/resnet18.a1_in1k")
parser.add_argument("--cases", nargs="+", default=["clean", "contrast", "noise", "pruned"])
args = parser.parse_args()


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
    automatic = nt.recalibrate(copy.deepcopy(model), data, keep="auto").keep
    report = nt.recalibrate(model, data, validate=lambda candidate: top1(candidate, images, labels))
    scores = {trial.keep: trial.score for trial in report.validation.trials}
    if case == args.cases[0]:
        print_header(args.model, *(f"keep {keep:g}" for keep in scores), "validated", "auto")
    print_row(case, *scores.values(), scores[report.keep], scores[automatic])


for name in args.cases:
    run(name)
