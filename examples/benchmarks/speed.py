"""Recalibration throughput against other tools and a plain forward pass, on the same batches.

    python examples/benchmarks/speed.py PHOTOS

On a CPU each contender runs in a fresh process: one that ran second would inherit a warm heap. On a GPU they share
one, and each runs once before it is timed, since loading kernels takes longer than the work.
A model name with a tag gets its pretrained weights; any other gets random ones.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import timm
import torch
from fvcore.nn import update_bn_stats
from greenlet import getcurrent, greenlet
from torch.optim.swa_utils import update_bn

from common import load_images, print_header, print_row
from normtools import recalibrate
from normtools.engine.heap import Heap

# glibc keeps freed memory instead of returning it, which spares most page faults.
TUNED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
CONTENDERS = {
    "normtools": ("normtools", {}),
    "normtools, second call": ("again", {}),
    "update_bn": ("update_bn", {}),
    "fvcore": ("fvcore", {}),
    "update_bn, channels-last": ("channels_last", {}),
    "update_bn, tuned allocator": ("update_bn", TUNED),
    "floor": ("floor", {}),
    "pausing alone": ("pausing", {}),
}


def timed(work, device):
    start = time.perf_counter()
    work()
    if device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter() - start


@torch.no_grad()
def pause_at_every_norm(model, images):
    """What any exact single pass must do. It measures nothing, checks nothing and judges no outcome."""

    def pause(module, args):
        getcurrent().parent.switch()

    for module in model.eval().modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.register_forward_pre_hook(pause)
    with closing(Heap(2**33)) as heap:
        heap.reserve(2**33)
        forwards = [greenlet(lambda part=part: model(part.clone())) for part in images.split(16)]
        while not forwards[0].dead:
            for forward in forwards:
                forward.switch()


def contend(method, name, file, device, backed=0):
    """Images per second."""
    torch.manual_seed(0)
    model = timm.create_model(name, pretrained="." in name).to(device)
    images = torch.load(file).to(device)
    if method in ("channels_last", "floor", "pausing"):
        model.to(memory_format=torch.channels_last)
    if method in ("channels_last", "floor"):
        images = images.contiguous(memory_format=torch.channels_last)
    batches = list(images.split(32))

    @torch.inference_mode()
    def forward(size, count):
        for part in images[:count].split(size):
            model(part)

    if method == "floor":
        model.eval()
        size = min((2, 4, 8, 16, 32), key=lambda n: min(timed(lambda: forward(n, 32), device) for _ in range(2)))
    if method == "again":
        recalibrate(model, batches)
        method = "normtools"
    work = {
        "normtools": lambda: recalibrate(model, batches),
        "fvcore": lambda: update_bn_stats(model.train(), batches, len(batches)),
        "floor": lambda: forward(size, len(images)),
        "pausing": lambda: pause_at_every_norm(model, images),
    }.get(method, lambda: update_bn(batches, model))
    if device != "cpu":
        timed(work, device)
    torch.ones(backed * 2**30, dtype=torch.uint8)  # Too large for the heap, so it goes straight back to the kernel.
    return len(images) / timed(work, device)


def contend_afresh(method, name, file, environment, backed):
    command = [sys.executable, __file__, file, "--worker", method, "--models", name, "--backed", str(backed)]
    return json.loads(subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument(
        "--models", nargs="+", default=["resnet50.a1_in1k", "mobilenetv3_large_100", "resnet18.a1_in1k"]
    )
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--images", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--backed",
        type=int,
        default=0,
        metavar="GIB",
        help="touch and free this much memory before each run, on a virtual machine that gives idle memory to its host",
    )
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(contend(args.worker, args.models[0], args.photos, args.device, args.backed)))
        return

    runs = {}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "images.pt")
        images = load_images(args.photos, timm.create_model("resnet18"), args.images)[0]
        images = images[torch.arange(args.images) % len(images)]  # Speed does not depend on what they show.
        torch.save(images, file)
        for _, name, label in itertools.product(range(args.repeats), args.models, args.contenders):
            method, environment = CONTENDERS[label]
            if args.device == "cpu":
                result = contend_afresh(method, name, file, environment, args.backed)
            else:
                result = contend(method, name, file, args.device)
            runs.setdefault((name, label), []).append(result)
            print(f"{name}, {label}: {result:.1f}", file=sys.stderr)
    speed = {key: statistics.median(values) for key, values in runs.items()}

    print_header(f"Images per second, {len(images)} images, median of {args.repeats}", *args.models)
    for label in args.contenders:
        print_row(label, *(speed[name, label] for name in args.models))
    ratios = {
        "the faster of update_bn and fvcore": ["update_bn", "fvcore"],
        **{label: [label] for label in list(CONTENDERS)[4:]},
    }
    for title, rivals in ratios.items():
        if not {"normtools", *rivals} <= set(args.contenders):
            continue
        cells = [speed[name, "normtools"] / max(speed[name, rival] for rival in rivals) for name in args.models]
        print_row(f"normtools against {title}", *(f"{cell:.2f}×" for cell in cells))


if __name__ == "__main__":
    main()
