"""Train a small CNN on digits, move it to a new domain, and repair it without labels or training."""

from pathlib import Path

import numpy as np

import digits
import normtools as nt

(train_x, train_y), (test_x, test_y) = digits.load()
model = digits.train(digits.network(), train_x, train_y)
print(nt.inspect(model.eval()), end="\n\n")

folder = Path("quickstart")
folder.mkdir(exist_ok=True)
nt.save(model, folder / "model.safetensors")
np.save(folder / "faded.npy", digits.faded(train_x))
np.savez(folder / "labelled.npz", x=digits.faded(test_x), y=test_y)

original = digits.accuracy(model, test_x, test_y)
before = digits.accuracy(model, digits.faded(test_x), test_y)
print(nt.recalibrate(model, digits.faded(train_x)), end="\n\n")
after = digits.accuracy(model, digits.faded(test_x), test_y)

print(f"Held-out accuracy on the original digits: {original:.1%}")
print(f"On faded digits, before recalibrating:    {before:.1%}")
print(f"On faded digits, after recalibrating:     {after:.1%}")
print(f"The trained model and the faded digits are in {folder}/.")
