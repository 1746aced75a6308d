"""Recalibration throughput and peak memory against other tools, on the same batches of 32.

    python examples/benchmarks/speed.py PHOTOS

Each run is a fresh process, since one that ran second would inherit a warm heap. On a GPU the work runs once before
it is timed, since loading kernels takes longer. A model name with a tag gets its pretrained weights.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import timm
import torch
from fvcore.nn import update_bn_stats
from torch.nn import functional as F
from torch.optim.swa_utils import update_bn

from common import load_images, peak_megabytes, print_header, print_row
from normtools import recalibrate

CONTENDERS = {
    "keep=0": lambda model, batches: recalibrate(model, batches, keep=0),
    "default": recalibrate,
    "update_bn": lambda model, batches: update_bn(batches, model),
    "fvcore": lambda model, batches: update_bn_stats(model.train(), batches, len(batches)),
    "channels-last": lambda model, batches: update_bn(batches, model),
}


def contend(contender, name, file, device):
    """Return images per second, and the process's peak megabytes."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    model, images = timm.create_model(name, pretrained="." in name).to(device), torch.load(file).to(device)
    batches = list(images.split(32))
    if contender == "channels-last":
        model.to(memory_format=torch.channels_last)
        for batch in batches:  # In place, so that the data is not held twice.
            turned = batch.permute(0, 2, 3, 1).contiguous()
            batch.view(turned.shape).copy_(turned)
        batches = [batch.view(len(batch), *batch.shape[2:], 3).permute(0, 3, 1, 2) for batch in batches]
    for _ in range(1 if device == "cpu" else 2):
        start = time.perf_counter()
        CONTENDERS[contender](model, batches)
        if device != "cpu":
            torch.cuda.synchronize()
    return len(images) / (time.perf_counter() - start), peak_megabytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument(
        "--models", nargs="+", default=["resnet18.a1_in1k", "resnet50.a1_in1k", "mobilenetv3_large_100"]
    )
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--images", type=int, default=1024)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(contend(args.worker, args.models[0], args.photos, args.device)))
        return

    runs = {}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "images.pt")
        images = F.interpolate(load_images(args.photos, timm.create_model("resnet18"), args.images)[0], args.size)
        torch.save(images[torch.arange(args.images) % len(images)], file)  # Speed does not depend on what they show.
        for _, name, contender in itertools.product(range(args.repeats), args.models, args.contenders):
            command = [sys.executable, __file__, file, "--worker", contender, "--models", name, "--device", args.device]
            result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            runs.setdefault((name, contender), []).append(result)
            print(f"{name}, {contender}: {result[0]:.1f} images/s, {result[1]:.0f} MB", file=sys.stderr)

    print_header(f"Images per second (peak MB), {args.images:,} images, median of {args.repeats}", *args.models)
    for contender in args.contenders:
        medians = (map(statistics.median, zip(*runs[name, contender], strict=True)) for name in args.models)
        print_row(contender, *(f"{speed:.1f} ({peak:,.0f})" for speed, peak in medians))


if __name__ == "__main__":
    main()
