"""How far recalibrated statistics are from a float64 model's, at several batch sizes and orders.

python examples/benchmarks/exactness.py PHOTOS
"""

import argparse
import copy
import itertools

import torch

import normtools as nt
from architectures import errors
from common import load_images, print_header, print_row

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos")
parser.add_argument("--model", default="timm/resnet18.a1_in1k")
parser.add_argument("--images", type=int, default=64)
args = parser.parse_args()
original = nt.load(args.model)
images = load_images(args.photos, original, args.images)[0]
orders = {
    "sorted": images.mean((1, 2, 3)).argsort(),
    "shuffled": torch.randperm(len(images), generator=torch.manual_seed(0)),
}

print_header("Batch size", "Order", "Worst mean, in deviations", "Worst variance, relative")
for size, order in itertools.product((1, 7, 32), orders):
    model = copy.deepcopy(original)
    nt.recalibrate(model, images[orders[order]].split(size), method="exact")
    print_row(size, order, *(f"{error:.0e}" for error in errors(model.double(), images.double().split(4))))
