"""When recalibration helps and when it hurts: top-1 for each keep, what auto makes of it, and the outcomes.

    python examples/benchmarks/recalibration_accuracy.py photos CALIBRATION_PHOTOS LABELLED_PHOTOS
    python examples/benchmarks/recalibration_accuracy.py fashion FASHION_MNIST

Auto and the outcomes see only the calibration images, without labels. Accuracy is scored on the others.
"""

import argparse
import copy
import statistics
import sys
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils import prune
from torchvision.transforms import v2

import normtools as nt
from common import load_images, print_header, print_row, top1

sys.path.append(str(Path(__file__).parents[1]))
import fashion

KEEPS = (1, 0.95, 0.9, 0.8, 0.6, 0.3, 0)
CASES = ("clean", "contrast", "noise", "blur", "pruned", "quantised", "reset", "skewed")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("task", choices=["photos", "fashion"])
parser.add_argument("folders", nargs="+")
parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="for photos")
parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
args = parser.parse_args()
warnings.simplefilter("ignore", nt.NormToolsWarning)


def photos():
    """The model, its pixels' mean and deviation, calibration images of all classes and of one, and the test set."""
    model = nt.load(args.model)
    scale = [torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std")]
    data = load_images(args.folders[0], model)[0]
    crop = v2.RandomResizedCrop(data.shape[-2:], scale=(0.3, 1))
    return model, scale, data, torch.stack([crop(data[0]) for _ in data]), load_images(args.folders[1], model)


def clothes():
    model, (images, labels) = fashion.network(), fashion.read(args.folders[0], "train")
    fashion.train(model, images[:-4000], labels[:-4000], steps=1200, batch_size=64, rate=1e-2, seed=0)
    unseen, classes = images[-4000:], labels[-4000:]
    return model, (0.286, 0.353), unseen[:256], unseen[classes == 0][:256], fashion.read(args.folders[0], "t10k")


def degraded(images, case, mean, std):
    pixels = images * std + mean
    if case == "contrast":
        pixels = pixels.lerp(pixels.mean((1, 2, 3), keepdim=True), 0.9)
    if case == "noise":
        pixels = (pixels + 0.18 * torch.randn_like(pixels)).clamp(0, 1)
    if case == "blur":
        pixels = v2.functional.gaussian_blur(pixels, 13, 3.0 if pixels.shape[-1] > 100 else 1.2)
    return (pixels - mean) / std


@torch.no_grad()
def damaged(model, case):
    model = copy.deepcopy(model)
    for conv in [m for m in model.modules() if isinstance(m, nn.Conv2d)][1:]:
        if case == "pruned":
            prune.remove(prune.l1_unstructured(conv, "weight", 0.6), "weight")
        if case == "quantised":  # To 4 bits, for each output channel.
            step = conv.weight.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-12) / 7
            conv.weight.copy_((conv.weight / step).round() * step)
    for module in model.modules():
        if case == "reset" and isinstance(module, nn.BatchNorm2d):
            module.reset_running_stats()
    return model


torch.manual_seed(0)
original, scale, varied, one_class, (test_images, test_labels) = photos() if args.task == "photos" else clothes()
print_header("Case", *(f"keep {keep:g}" for keep in KEEPS), "auto", "its keep", "its outcome", "outcome of keep 0")
losses = []
for case in args.cases:
    torch.manual_seed(0)
    data, images = (degraded(x, case, *scale) for x in (one_class if case == "skewed" else varied, test_images))
    scores, reports = {}, {}
    for keep in (*KEEPS, "auto"):
        model = damaged(original, case)
        reports[keep] = nt.recalibrate(model, data, keep=keep) if keep != 1 else None
        scores[keep] = top1(model, images, test_labels)
    print_row(case, *scores.values(), f"{reports['auto'].keep:g}", reports["auto"].outcome, reports[0].outcome)
    if case != "skewed":
        losses.append([max(scores[keep] for keep in KEEPS) - scores[keep] for keep in ("auto", 0)])
for name, lost in zip(("auto", "keep 0"), zip(*losses, strict=True), strict=False):
    print(f"Against the best keep, {name} loses {statistics.mean(lost):.2f} points, and {max(lost):.1f} at worst.")
