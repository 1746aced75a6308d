"""What keep="auto" and validate cost beside a plain run.

    python examples/benchmarks/search_cost.py PHOTOS

The model is pruned, so that the search is followed by a measurement on all the data. Each run is a fresh process.
"""

import argparse
import subprocess
import sys
import time
import warnings

import torch
from torch.nn.utils import prune
from torchvision.transforms import v2

import normtools as nt
from common import load_images, print_header, print_row

RUNS = ("plain", "auto", "validate")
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
    model = nt.load(args.model)
    for conv in [m for m in model.modules() if isinstance(m, torch.nn.Conv2d)][1:]:
        prune.remove(prune.l1_unstructured(conv, "weight", 0.6), "weight")
    photos, labels = load_images(args.photos, model, 2 * args.labelled)
    crop = v2.RandomResizedCrop(photos.shape[-2:], scale=(0.5, 1))
    data = torch.stack([crop(photos[2 * (i % args.labelled)]) for i in range(args.images)])
    labelled = list(zip(photos[1::2].split(32), labels[1::2].split(32), strict=True))
    options = {"plain": {}, "auto": {"keep": "auto"}, "validate": {"validate": labelled}}[args.worker]
    start = time.perf_counter()
    assert nt.recalibrate(model, data, **options).changed
    print(time.perf_counter() - start)
else:
    print_header(f"{args.images:,} images", "Seconds", "Against a plain run")
    seconds = {}
    for run in RUNS:
        command = [sys.executable, __file__, *sys.argv[1:], "--worker", run]
        seconds[run] = float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        print_row(run, seconds[run], f"{seconds[run] / seconds['plain']:.2f}×")
