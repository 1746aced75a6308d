"""Fine-tune a head on a new domain: recalibrate the backbone first, then hold it still."""

import digits
import normtools as nt

(train_x, train_y), (test_x, test_y) = digits.load()
model = digits.train(digits.network(), train_x, train_y)
train_x, test_x = digits.faded(train_x), digits.faded(test_x)
print(f"On the new domain: {digits.accuracy(model, test_x, test_y):.1%}")

nt.recalibrate(model, train_x)
model.requires_grad_(False)  # Not enough by itself: in train mode the statistics would still move.
nt.freeze(model)
model.reset_classifier(10)
digits.train(model, train_x, train_y, epochs=3, rate=1e-2)
print(f"With a new head on the frozen backbone: {digits.accuracy(model, test_x, test_y):.1%}")
