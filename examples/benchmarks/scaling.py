"""Time and peak memory of recalibration at ten times the data.

    python examples/benchmarks/scaling.py

Each run is a fresh process that streams random batches of 32. Peak memory is read as on Linux.
"""

import argparse
import json
import subprocess
import sys
import time

import timm
import torch
import torchvision

from common import peak_megabytes, print_header, print_row
from normtools import recalibrate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="mobilenetv3_large_100")
parser.add_argument("--segmentation", action="store_true", help="take torchvision's LR-ASPP, with its dense outputs")
parser.add_argument("--images", type=int, default=512)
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
    if args.worker == "forward":
        with torch.no_grad():
            for batch in batches:
                model(batch)
    else:
        recalibrate(model, batches, keep=0)
    print(json.dumps([time.perf_counter() - start, peak_megabytes()]))
else:

    def measure(worker, images):
        command = [sys.executable, __file__, *sys.argv[1:], "--worker", worker, "--images", str(images)]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    print_header("Images", "Seconds", "Peak MB", "Peak MB of plain forward passes")
    for count in (args.images, 10 * args.images):
        seconds, peak = measure("recalibrate", count)
        print_row(count, seconds, round(peak), round(measure("forward", args.images)[1]))
