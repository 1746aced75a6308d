"""SWA or a model soup: averaged weights need statistics of their own."""

from torch.optim.swa_utils import AveragedModel

import digits
import normtools as nt

train, test = digits.load()
model = digits.network()
averaged = AveragedModel(model)
for _ in range(4):
    averaged.update_parameters(digits.train(model, *train, epochs=1))

print(f"Averaged weights, last model's statistics: {digits.accuracy(averaged, *test):.1%}")
nt.recalibrate(averaged.module, train[0])
print(f"Averaged weights, recalibrated: {digits.accuracy(averaged, *test):.1%}")
