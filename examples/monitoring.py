"""Training at a tiny batch size, with one batch that overflows. The monitor shows both, and the model ends healthy."""

from pathlib import Path

import torch
from torch.nn import functional as F

import digits
import normtools as nt

(images, labels), test = digits.load()
model = digits.network()
optimiser = torch.optim.Adam(model.parameters(), 1e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 300)

with nt.monitor(model, guard=True) as monitor:
    for step, rows in enumerate(torch.randperm(len(images)).split(4)):
        batch = images[rows]
        if step == 120:
            batch = (batch * 1e5).half().float()  # Past 65504, the largest float16.
        loss = F.cross_entropy(model(batch), labels[rows])
        if loss.isfinite():  # In mixed precision, a GradScaler skips such a step for you.
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        schedule.step()

report = monitor.report()
print(report)
Path("monitor.html").write_text(report.to_html(), encoding="utf-8")
print(f"\nAfter training: {digits.accuracy(model, *test):.1%}")
nt.recalibrate(model, images)
print(f"Recalibrated: {digits.accuracy(model, *test):.1%}")
