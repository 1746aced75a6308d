"""From a folder of JPEGs to a finished checkpoint: the command, against the script that one would write by hand.

    python examples/benchmarks/folder_speed.py PHOTOS

The JPEGs are random crops of the photographs, at 500 by 375 pixels as is usual in ImageNet. Times are those of
whole processes, in turns.
"""

import argparse
import itertools
import os
import random
import statistics
import sys
import tempfile
from pathlib import Path

from PIL import Image

from common import print_header, print_row, run_timed

OPTIONS = ["--keep", "0", "-o"]  # The same work as the script does.
SCRIPT = """
import sys, timm, torch, torchvision
from safetensors.torch import save_file

name, folder, workers, output = sys.argv[1:]
model = timm.create_model(name, pretrained=True)
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
data = torchvision.datasets.ImageFolder(folder, transform)
torch.optim.swa_utils.update_bn(torch.utils.data.DataLoader(data, 32, shuffle=True, num_workers=int(workers)), model)
save_file(model.state_dict(), output)
"""


def write_crops(photos, folder, count):
    files, draw = sorted(p for p in Path(photos).rglob("*") if p.suffix.lower() in (".jpg", ".jpeg")), random.Random(0)
    (folder / "all").mkdir(parents=True)
    for number, file in zip(range(count), itertools.cycle(files)):
        image = Image.open(file).convert("RGB")
        left, top, right, bottom = (draw.uniform(0, 0.15) * side for side in image.size * 2)
        box = (left, top, image.width - right, image.height - bottom)
        image.resize((500, 375), box=box).save(folder / f"all/{number}.jpg", quality=90)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos")
parser.add_argument("--model", default="resnet18.a1_in1k")
parser.add_argument("--images", type=int, default=2048)
parser.add_argument("--repeats", type=int, default=3)
args = parser.parse_args()

with tempfile.TemporaryDirectory() as scratch:
    folder, output = Path(scratch, "photos"), Path(scratch, "out.safetensors")
    write_crops(args.photos, folder, args.images)
    commands = {
        "normtools recalibrate": ["-m", "normtools_cli", "recalibrate", args.model, "--data", folder, *OPTIONS, output],
        "update_bn, DataLoader with workers": ["-c", SCRIPT, args.model, folder, str(os.cpu_count()), output],
    }
    runs = {label: [] for label in commands}
    for _, label in itertools.product(range(args.repeats), commands):
        output.unlink(missing_ok=True)
        runs[label].append(run_timed([sys.executable, *commands[label]])[0])
        print(f"{label}: {runs[label][-1]:.1f} s", file=sys.stderr)

ours, theirs = seconds = [statistics.median(each) for each in runs.values()]
print_header(f"{args.model}, {args.images} JPEGs, median of {args.repeats}", "Seconds")
for label, value in zip(commands, seconds, strict=True):
    print_row(label, value)
print_row("normtools against the script", f"{theirs / ours:.2f}×")
