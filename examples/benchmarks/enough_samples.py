"""--max-samples auto against reading a whole folder.

    python examples/benchmarks/enough_samples.py FASHION_MNIST

A small CNN is trained and then pruned by 60%. The command recalibrates it on the 60,000 training images, saved as
PNG files. Times are those of whole processes, in turns, and accuracy is on the 10,000 test images.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image
from torch.nn.utils import prune

import normtools as nt
from common import print_header, print_row, run_timed

sys.path.append(EXAMPLES := str(Path(__file__).resolve().parents[1]))
import fashion

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", default=fashion.FOLDER)
parser.add_argument("--repeats", type=int, default=3)
args = parser.parse_args()

torch.manual_seed(0)
(images, labels), test, model = fashion.read(args.folder, "train"), fashion.read(args.folder, "t10k"), fashion.network()
fashion.train(model, images, labels, steps=1500, batch_size=64, rate=3e-3, seed=0)
for layer in [module for module in model if isinstance(module, torch.nn.Conv2d)][1:]:
    prune.remove(prune.l1_unstructured(layer, "weight", 0.6), "weight")

with tempfile.TemporaryDirectory() as scratch:
    folder, source, output = (Path(scratch, name) for name in ("images", "model.safetensors", "out.safetensors"))
    nt.save(model, source)
    for number, (image, label) in enumerate(zip((images * 0.353 + 0.286) * 255, labels.tolist(), strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0].round().byte().numpy()).save(folder / f"{label}/{number}.png")
    command = [sys.executable, "-m", "normtools_cli", "recalibrate", source, "--factory", "fashion:network"]
    command += ["--data", folder, "--input-size", "28", "--crop-pct", "1", "--mean", "0.286", "--std", "0.353"]
    runs = {"All": [], "auto": []}
    for seed, label in itertools.product(range(args.repeats), runs):
        options = ["--keep", "0", "--seed", str(seed), *(["--max-samples", "auto"] if label == "auto" else [])]
        seconds, printed = run_timed([*command, *options, "-o", output, "--force", "--json"], cwd=EXAMPLES)
        report, accuracy = json.loads(printed), fashion.evaluate(nt.load(output, model=fashion.network()), *test)[1]
        runs[label].append((seconds, report["samples"], report["sampling_error"], accuracy))
        print(label, runs[label][-1], file=sys.stderr)

print(f"Before recalibrating: {fashion.evaluate(model, *test)[1]:.2f}")
print_header("Samples", "Seconds", "Read", "Sampling error", "Accuracy, by seed")
for label, results in runs.items():
    seconds, samples, error, _ = map(statistics.median, zip(*results, strict=True))
    print_row(label, seconds, samples, f"{error:.3f}", ", ".join(f"{result[3]:.2f}" for result in results))
everything, enough = (statistics.median(result[0] for result in results) for results in runs.values())
print_row("auto against all", f"{everything / enough:.1f}×", "", "", "")
