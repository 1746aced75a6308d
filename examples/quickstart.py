"""Train a small CNN on digits, and leave it in quickstart/ with some data and some common faults to repair."""

import copy
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.utils import prune

import digits
import normtools as nt

(train_x, train_y), (test_x, test_y) = digits.load()
model = digits.train(digits.network(), train_x, train_y)

folder = Path("quickstart")
folder.mkdir(exist_ok=True)
nt.save(model, folder / "model.safetensors")
np.save(folder / "digits.npy", train_x)
np.savez(folder / "labelled.npz", x=test_x, y=test_y)
np.save(folder / "faded.npy", digits.faded(train_x))

stale, overflowed, pruned = (copy.deepcopy(model).train() for _ in range(3))
with torch.no_grad():
    for batch in train_x.split(40):  # Its statistics are those of augmented images, which eval never sees.
        stale(batch + 0.5 * torch.randn_like(batch))
    overflowed(train_x[:40] * torch.inf)
for conv in [module for module in pruned.modules() if isinstance(module, nn.Conv2d)][1:]:
    prune.remove(prune.l1_unstructured(conv, "weight", amount=0.6), "weight")
for name, faulty in (("stale", stale), ("nan", overflowed), ("pruned", pruned)):
    nt.save(faulty, folder / f"{name}.safetensors")

original = digits.accuracy(model, test_x, test_y)
before = digits.accuracy(model, digits.faded(test_x), test_y)
nt.recalibrate(model, digits.faded(train_x))
after = digits.accuracy(model, digits.faded(test_x), test_y)

print(f"Held-out accuracy on the original digits: {original:.1%}")
print(f"On faded digits, before recalibrating:    {before:.1%}")
print(f"On faded digits, after recalibrating:     {after:.1%}")
print(f"The models and the data are in {folder}/.")
