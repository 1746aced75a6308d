"""What it costs to give LayerNorms fixed statistics, fitted and then distilled.

python examples/benchmarks/fixed_statistics.py CALIBRATION_PHOTOS LABELLED_PHOTOS
"""

import argparse
import copy
import warnings

import torch
from torch.nn import functional as F
from transformers import AutoTokenizer

import normtools as nt
from common import load_images, print_header, print_row, sentences, top1

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("calibration")
parser.add_argument("evaluation")
parser.add_argument("--steps", type=int, default=200)
args = parser.parse_args()
warnings.simplefilter("ignore", nt.NormToolsWarning)
ENCODER, VIT = "sentence-transformers/all-MiniLM-L6-v2", "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"


def measure(title, original, data, example, score, layers=None):
    cells = []
    for steps in (None, args.steps):
        model = copy.deepcopy(original)
        report = nt.swap(model, "batch", source="layer", data=data, layers=layers, distill=steps)
        cells.append(f"{score(model):.3g} ({report.outcome})")
    print_row(title, len(report.layers), f"{score(original):.3g}", *cells, len(nt.fold(model, example).layers))


@torch.no_grad()
def embeddings(model):
    sums = [(model(**batch)[0] * batch["attention_mask"][..., None]).sum(1) for batch in scored]
    return F.normalize(torch.cat(sums))


print_header("Model", "Layers", "Original", "Fitted", "Distilled", "Then folded")
encoder, tokenizer = nt.load(ENCODER), AutoTokenizer.from_pretrained(ENCODER)
scored, texts = sentences(tokenizer, 128), sentences(tokenizer, 400, skip=128)
expected = embeddings(encoder)
measure(f"{ENCODER}, cosine", encoder, texts, texts[0], lambda model: (embeddings(model) * expected).sum(1).mean())

vit = nt.load(VIT)
photos, labelled = load_images(args.calibration, vit)[0], load_images(args.evaluation, vit)
measure(f"{VIT}, top-1", vit, photos, photos[:2], lambda model: top1(model, *labelled))
measure("its blocks 2 to 5", vit, photos, photos[:2], lambda model: top1(model, *labelled), "blocks.[2-5]")
