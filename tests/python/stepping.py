"""One script in two forms, for plain PyTorch and for job.steps(), whose update keeps all kinds of state."""

import safetensors.torch
import torch
from torch import nn
from torch.utils import data

import kilter.torch

RECORDS, BATCH = 96, 16


class Heavy(torch.optim.Optimizer):
    """It keeps a counter outside its state_dict, and keeps a gradient without copying it."""

    def __init__(self, parameters, lr=0.02):
        super().__init__(parameters, {"lr": lr})
        self.count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for group in self.param_groups:
            for each in group["params"]:
                earlier = self.state[each].get("earlier", each.grad)
                each -= group["lr"] * (each.grad + earlier / 2).sign() / self.count**0.5
                self.state[each]["earlier"] = each.grad


class Script:
    def __init__(self, make_optimizer, dtype=torch.float32, dropout=0.0, device="cpu"):
        torch.manual_seed(0)
        inputs = torch.randn(RECORDS, 5, dtype=dtype).to(device)
        self.dataset = data.TensorDataset(inputs, (inputs[:, :2].sum(1) > 0).long())
        layers = nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8, affine=False), nn.Dropout(dropout), nn.Tanh()
        self.model = nn.Sequential(*layers, nn.Linear(8, 2, bias=False)).to(device, dtype)
        self.optimizer = make_optimizer(self.model.parameters())
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
            self.optimizer, factor=0.7, patience=0, threshold=0.3
        )
        average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
        self.ema = torch.optim.swa_utils.AveragedModel(self.model, multi_avg_fn=average)
        self.notes = {"best": float("inf"), "losses": []}

    def loss(self, batch):
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def update(self, loss):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.3)
        self.optimizer.step()
        self.model[0].weight.data.clamp_(-0.35, 0.35)
        self.ema.update_parameters(self.model)
        self.notes["losses"].append(loss)

    def validate(self):
        self.model.eval()
        with torch.no_grad():
            loss = self.loss(self.dataset.tensors).item()
        self.model.train()
        return loss

    def end_epoch(self, loss):
        self.plateau.step(loss)
        if loss < self.notes["best"]:
            self.notes.update(best=loss, weights=self.model[0].weight.detach().clone())

    def train_plainly(self, epochs):
        for _ in range(epochs):
            for batch in data.DataLoader(self.dataset, BATCH):
                self.optimizer.zero_grad()
                loss = self.loss(batch)
                loss.backward()
                self.update(loss.item())
            self.end_epoch(self.validate())
        return self

    def train(self, epochs, on_step=lambda _: None, state=(), **settings):
        state = [self.plateau, self.ema, self.notes, *state]
        job = self.job = kilter.torch.Job(
            self.model, self.optimizer, self.dataset, batch_size=BATCH, epochs=epochs, state=state, **settings
        )
        for step in job.steps():
            for batch in step:
                job.backward(self.loss(batch))
            self.update(step.loss)
            on_step(step)
            if step.ends_epoch and (loss := job.once(self.validate)) is not None:
                self.end_epoch(loss)
        return self

    def outcome(self):
        """The bytes of all that the script has computed."""
        tensors = {
            **self.model.state_dict(),
            **self.ema.state_dict(),
            "best": self.notes["weights"],
            "figures": torch.tensor(
                [self.optimizer.param_groups[0]["lr"], *self.notes["losses"]], dtype=torch.float64
            ),
        }
        return safetensors.torch.save(tensors)
