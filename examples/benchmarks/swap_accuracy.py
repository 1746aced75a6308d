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

print_header("Model", "Swap", "Without data", "With data")
for name in args.models:
    original = nt.load(name)
    data, labelled = nt.images(args.calibration, original), load_images(args.evaluation, original)
    title = f"{name} ({top1(original, *labelled):.1f})"
    for label, options in {"default": {}, "32 groups": {"groups": 32}, "layer": {"to": "layer"}}.items():
        cells = []
        for given in (None, data):
            model = copy.deepcopy(original)
            nt.swap(model, data=given, **options)
            groups = max(getattr(module, "num_groups", 0) for module in model.modules())
            cells.append(f"{top1(model, *labelled):.1f}" + (f" (groups: {groups})" if label == "default" else ""))
        print_row(title, label, *cells)
