"""The networks, images and damage that the accuracy benchmarks share."""

import copy
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils import prune
from torchvision.transforms import v2

import normtools as nt
from common import load_images

sys.path.append(str(Path(__file__).parents[1]))
import fashion


class Task(NamedTuple):
    """A trained model, its pixels' mean and deviation, and two sets of images with their labels."""

    model: nn.Module
    scale: tuple
    calibration: tuple
    test: tuple


def add_arguments(parser):
    parser.add_argument("task", choices=["photos", "fashion"])
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="for photos")


def load_task(args):
    torch.manual_seed(0)
    if args.task == "photos":
        model = nt.load(args.model)
        scale = tuple(torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
        return Task(model, scale, *(load_images(folder, model) for folder in args.folders))
    model, (images, labels) = fashion.network(), fashion.read(args.folders[0], "train")
    fashion.train(model, images[:-4000], labels[:-4000], steps=1200, batch_size=64, rate=1e-2, seed=0)
    return Task(model, (0.286, 0.353), (images[-4000:], labels[-4000:]), fashion.read(args.folders[0], "t10k"))


def of_classes(labelled, classes, limit=None):
    rows = torch.isin(labelled[1], torch.tensor(classes)).nonzero()[:limit, 0]
    return labelled[0][rows], labelled[1][rows]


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
