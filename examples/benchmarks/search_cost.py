"""What the default and validate cost beside a run with keep=0.

    python examples/benchmarks/search_cost.py PHOTOS

The model is pruned, so that the search is followed by a measurement on all the data. Each run is a fresh process.
"""

import argparse
import subprocess
import sys
import time
import warnings

import torch
from torchvision.transforms import v2

import normtools as nt
from cases import damaged
from common import load_images, print_header, print_row

RUNS = ("keep=0", "default", "validate")
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos")
parser.add_argument("--model", default="timm/resnet18.a1_in1k")
parser.add_argument("--images", type=int, default=2048, help="random crops of the photographs")
parser.add_argument("--labelled", type=int, default=200)
parser.add_argument("--worker", choices=RUNS, help=argparse.SUPPRESS)
args = parser.parse_args()

if args.worker:
    warnings.simplefilter("ignore", nt.NormToolsWarning)
    torch.manual_seed(0)
    model = damaged(nt.load(args.model), "pruned")
    photos, labels = load_images(args.photos, model, 2 * args.labelled)
    crop = v2.RandomResizedCrop(photos.shape[-2:], scale=(0.5, 1))
    data = torch.stack([crop(photos[2 * (i % args.labelled)]) for i in range(args.images)])
    labelled = list(zip(photos[1::2].split(32), labels[1::2].split(32), strict=True))
    options = {"keep=0": {"keep": 0}, "default": {}, "validate": {"validate": labelled}}[args.worker]
    start = time.perf_counter()
    assert nt.recalibrate(model, data, **options).changed
    print(time.perf_counter() - start)
else:
    print_header(f"{args.images:,} images", "Seconds", "Against keep=0")
    seconds = {}
    for run in RUNS:
        command = [sys.executable, __file__, *sys.argv[1:], "--worker", run]
        seconds[run] = float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        print_row(run, seconds[run], f"{seconds[run] / seconds['keep=0']:.2f}×")
