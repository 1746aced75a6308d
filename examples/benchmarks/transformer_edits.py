"""How many norms of pretrained transformers fold and become RMSNorms, and how far the outputs move on real inputs.

python examples/benchmarks/transformer_edits.py PHOTOS
"""

import argparse
import copy
import time
from collections import Counter

import torch
from torch.nn import functional as F
from transformers import AutoTokenizer

import normtools as nt
from common import load_images, print_header, print_row, sentences

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos")
args = parser.parse_args()
torch.set_grad_enabled(False)
GPT2 = "openai-community/gpt2"


def measure(title, original, example, inputs):
    """Make each edit on the example, and compare the outputs on other inputs."""
    expected = original(**inputs)[0]
    edits = {
        "fold": lambda model: nt.fold(model, example, affine=True),
        "rms": lambda model: nt.swap(model, "rms", source="layer", example=example),
    }
    for name, edit in edits.items():
        model, start = copy.deepcopy(original), time.perf_counter()
        try:
            report = edit(model)
        except nt.ModelError as error:
            print_row(title, name, 0, "", "", error)
            continue
        seconds, gap = round(time.perf_counter() - start), (model(**inputs)[0] - expected).abs().max()
        reasons = "; ".join(f"{n}: {why}" for why, n in Counter(each.reason for each in report.skipped).items())
        print_row(title, name, len(report.layers), f"{gap:.1e}", seconds, reasons)


def perplexity(model, batches):
    losses = []
    for batch in batches:
        logits, real = model(**batch).logits[:, :-1], batch["attention_mask"][:, 1:].bool()
        losses.append(F.cross_entropy(logits[real], batch["input_ids"][:, 1:][real], reduction="none"))
    return float(torch.cat(losses).mean().exp())


print_header("Model", "Edit", "Layers", "Largest difference", "Seconds", "Skipped")
for name in ("google/vit-base-patch16-224", "facebook/dinov2-small"):
    model = nt.load(name)
    measure(name, model, torch.randn(1, 3, 224, 224), {"pixel_values": load_images(args.photos, model, 16)[0]})

model, tokenizer, tokens = nt.load(GPT2), AutoTokenizer.from_pretrained(GPT2), torch.randint(50_000, (2, 8))
scored = sentences(tokenizer, 128)
measure(GPT2, model, tokens, scored[0])
untied = copy.deepcopy(model)
untied.lm_head.weight = torch.nn.Parameter(untied.lm_head.weight.clone())
measure("with a head of its own", untied, tokens, scored[0])

before = perplexity(model, scored)
report = nt.swap(model, "rms", source="layer", data=sentences(tokenizer, 160, skip=128))
print(f"GPT-2, {len(report.layers)} layers fitted: perplexity from {before:.2f} to {perplexity(model, scored):.2f}.")
print(report)
