"""The callback, in a real Trainer."""

import lightning
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from normtools.integrations.lightning import RecalibrateCallback
from support import assert_exact, cnn, pictures

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen = cnn(), []

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        assert self.net[1].training
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.seen.append(self.net[4].running_mean.clone())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("when", ["end", "validation"])
def test_the_trained_model_is_exact(when):
    model, x, callback = Classifier(), pictures(), RecalibrateCallback(when=when)
    loader = DataLoader(TensorDataset(x, torch.randint(4, (40,))), 8, shuffle=True)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", callbacks=[callback], **quiet)
    trainer.fit(model, loader, loader)
    assert (trainer.global_step, callback.report.samples) == (10, 40)
    assert torch.equal(model.seen[-1], model.net[4].running_mean) == (when == "validation")
    assert_exact(model, [x])
