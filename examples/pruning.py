"""Pruning shrinks what each norm receives. Recalibrating recovers much of the loss, with no training."""

from torch import nn
from torch.nn.utils import prune

import digits
import normtools as nt

train, test = digits.load()
model = digits.train(digits.network(), *train)
for conv in [module for module in model.modules() if isinstance(module, nn.Conv2d)][1:]:
    prune.l1_unstructured(conv, "weight", amount=0.6)

print(f"With 60% of each convolution pruned: {digits.accuracy(model, *test):.1%}")
nt.recalibrate(model, train[0])
print(f"Recalibrated: {digits.accuracy(model, *test):.1%}")
