"""Which of T5's norms overflow in fp16? Checked against plain hooks, and against the norms computed in fp16.

python examples/benchmarks/headroom.py
"""

import tempfile
from collections import Counter
from pathlib import Path

import torch

import normtools as nt

MODEL = "google-t5/t5-small"
TEXTS = [
    "translate English to German: The house is wonderful.",
    "translate English to French: We left before the rain began.",
    "summarize: The committee met on Tuesday and agreed to postpone the vote until the spring, citing costs.",
    "cola sentence: The course is jumping well.",
]

model = nt.load(MODEL)
with tempfile.TemporaryDirectory() as folder:
    file = Path(folder, "texts.txt")
    file.write_text("\n".join(TEXTS), encoding="utf-8")
    data = nt.texts(file, model, tokenizer=MODEL)
report = nt.inspect(model, data=data)
(batch,) = data.batches()
norms = {model.get_submodule(layer.name): layer for layer in report.layers}


@torch.no_grad()
def logits(hook):
    """Run the texts with a forward hook on every norm. The model makes its decoder's input from the labels."""
    handles = [module.register_forward_hook(hook) for module in norms]
    output = model(**batch, labels=batch["input_ids"], decoder_attention_mask=batch["attention_mask"])
    for handle in handles:
        handle.remove()
    return output.logits[batch["attention_mask"].bool()]


def in_fp16(keep):
    """Return a hook that computes each norm step by step in fp16, unless it is one to keep."""

    def hook(module, args, output):
        if norms[module].name in keep:
            return output
        x = args[0].half()
        return module.weight * x * (x.square().mean(-1, keepdim=True) + module.variance_epsilon).rsqrt()

    return hook


inputs = {}
expected = logits(lambda module, args, output: inputs.update({module: args[0]})).argmax(-1)
gap = max(abs(norms[module].largest_input / x.abs().max().item() - 1) for module, x in inputs.items())
overflowing = {norms[module].name for module, x in inputs.items() if x.half().square().isinf().any()}
warned = {finding.layer for finding in report.findings if finding.code == "fp16-input-overflow"}
if gap > 1e-4 or warned != overflowing:
    raise SystemExit(f"the hooks disagree: inputs by {gap:.1e}, and findings in {sorted(warned ^ overflowing)}")

print(f"{len(warned)} of {len(norms)} norms overflow, as in real fp16. Largest inputs match the hooks to {gap:.1e}.")
for part in ("encoder", "decoder"):
    layers = [layer for layer in report.layers if layer.name.startswith(part)]
    sizes, ways = [layer.largest_input for layer in layers], Counter(layer.overflow for layer in layers)
    print(f"{part}: largest inputs from {min(sizes):,.0f} to {max(sizes):,.0f}; overflow {dict(ways)}")
for title, keep in (("every norm in fp16", ()), ("keep_in_float32 in float32", report.keep_in_float32)):
    same = logits(in_fp16(keep)).argmax(-1) == expected
    print(f"With {title}, {int(same.sum())} of {len(same)} predicted tokens stay the same.")
