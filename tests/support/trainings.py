"""The same training as a script for each adapter. It follows a text that defines `x`, `y` and `Model`."""

TRAININGS = {
    "lightning": """
import lightning
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()
    def training_step(self, batch, index):
        return self.model(*batch)[0]
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
saver = lightning.pytorch.callbacks.ModelCheckpoint(".", every_n_train_steps=1)
trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, logger=False, callbacks=[saver])
trainer.fit(Task(), DataLoader(TensorDataset(x, y), 8))
""",
    "skorch": """
import skorch
saver = skorch.callbacks.Checkpoint(monitor=None)
skorch.NeuralNet(Model(), nn.CrossEntropyLoss, batch_size=8, train_split=None, callbacks=[saver]).fit(x, y)
""",
    "transformers": """
from transformers import Trainer, TrainingArguments
rows = [{"input": row, "label": int(label)} for row, label in zip(x, y)]
Trainer(Model(), TrainingArguments("out", use_cpu=True, save_steps=1), train_dataset=rows).train()
""",
    "loop": """
model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(2):
    for batch in DataLoader(TensorDataset(x, y), 8):
        optimizer.zero_grad()
        model(*batch)[0].backward()
        optimizer.step()
    torch.save(model.state_dict(), "model.pt")
""",
}
