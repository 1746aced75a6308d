"""A detector that was fine-tuned behind frozen statistics: its confident boxes after keep 0 and by default.

python examples/benchmarks/detection.py PHOTOS
"""

import argparse
import copy
import warnings

import torch
from transformers import DetrForObjectDetection

import normtools as nt
from common import print_header, print_row

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos")
parser.add_argument("--images", type=int, default=20, help="to calibrate on; as many others are scored")
parser.add_argument("--size", type=int, default=224)
args = parser.parse_args()
warnings.simplefilter("ignore", nt.NormToolsWarning)

original = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()
settings = {"input_size": args.size, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
photos = nt.images(args.photos, torch.nn.Conv2d(3, 1, 1), max_samples=2 * args.images, **settings)
images = torch.stack([photos[i][0] for i in range(len(photos))])
calibration, unseen = images[::2].split(8), images[1::2].split(8)


@torch.no_grad()
def confident_boxes(model):
    return sum(int((model(batch).logits.softmax(-1)[..., :-1].amax(-1) > 0.9).sum()) for batch in unseen)


print_header("Statistics", "Keep", "Boxes above 0.9", "Outcome")
print_row("Stored", 1, confident_boxes(original), "")
for keep in (0, "auto"):
    model = copy.deepcopy(original)
    report = nt.recalibrate(model, calibration, frozen=True, keep=keep)
    print_row(
        f"keep={keep!r}", f"{report.keep:g}", confident_boxes(model), f"{report.outcome}: {report.evidence.reason}"
    )
