"""Time and peak memory of recalibration at ten times the data, under a fixed memory budget.

    python examples/benchmarks/scaling.py

Each run is a fresh process that streams random batches of 32. Peak memory is read as on Linux.
"""

import argparse
import json
import resource
import subprocess
import sys
import time

import timm
import torch
import torchvision

from common import print_header, print_row
from normtools import recalibrate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="mobilenetv3_large_100")
parser.add_argument("--segmentation", action="store_true", help="take torchvision's LR-ASPP, with its dense outputs")
parser.add_argument("--images", type=int, default=512)
parser.add_argument("--megabytes", type=int, default=1024)
parser.add_argument("--worker", choices=["forward", "recalibrate"], help=argparse.SUPPRESS)
args = parser.parse_args()

if args.worker:
    if args.segmentation:
        model = torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None).eval()
    else:
        model = timm.create_model(args.model).eval()
    source = torch.randn(32, 3, 224, 224)
    batches = (source + i / args.images for i in range(args.images // 32))
    start = time.perf_counter()
    waves = None
    if args.worker == "forward":
        with torch.no_grad():
            for batch in batches:
                model(batch)
    else:
        waves = recalibrate(model, batches, memory=args.megabytes * 2**20).waves
    print(json.dumps([waves, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]))
else:

    def measure(worker, images):
        command = [sys.executable, __file__, *sys.argv[1:], "--worker", worker, "--images", str(images)]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    plain = measure("forward", 96)[2]
    print_header("Images", "Waves", "Seconds", f"Peak above a plain pass, over {args.megabytes} MB")
    for count in (args.images, 10 * args.images):
        waves, seconds, peak = measure("recalibrate", count)
        print_row(count, waves, seconds, f"{(peak - plain) / args.megabytes:.2f}×")
