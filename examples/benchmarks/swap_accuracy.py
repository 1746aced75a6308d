"""Top-1 accuracy of pretrained models after a swap, with no training.

python examples/benchmarks/swap_accuracy.py CALIBRATION_PHOTOS LABELLED_PHOTOS
"""

import argparse
import copy
import warnings

import normtools as nt
from common import load_images, print_header, print_row, top1

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("calibration")
parser.add_argument("evaluation")
parser.add_argument("--models", nargs="+", default=["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
args = parser.parse_args()
warnings.simplefilter("ignore", nt.NormToolsWarning)

print_header("Model", "Swap", "copied", "fitted", "fitted and rebalanced")
for name in args.models:
    original = nt.load(name)
    data, labelled = nt.images(args.calibration, original), load_images(args.evaluation, original)
    title = f"{name} ({top1(original, *labelled):.1f})"
    for label, to, groups in [("32 groups", "group", 32), ("1 group", "group", 1), ("layer", "layer", 1)]:
        scores = []
        for options in [{}, {"data": data}, {"data": data, "rebalance": True}]:
            if not options and groups == 1:  # Copying fails alike for every target.
                scores.append("")
                continue
            model = copy.deepcopy(original)
            nt.swap(model, to, groups=groups, **options)
            scores.append(top1(model, *labelled))
        print_row(title, label, *scores)
