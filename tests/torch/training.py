"""Two copies of a model trained in lockstep: ours, and one with the penalty written in its loss."""

import copy

import torch

from gpu_ewc.torch import EWC

from .models import mlp


class Twins:
    def __init__(self, strength=3.0, device="cpu", dtype=torch.float64, model=None, **options):
        self.model = (model or mlp()).to(device, dtype).eval()
        self.strength, self.ewc = strength, EWC(self.model, strength, **options)
        self.fisher = {n: torch.rand_like(p) for n, p in self.model.named_parameters()}
        self.ewc.consolidate(fisher=self.fisher)
        self.anchor = copy.deepcopy(self.model.state_dict())
        shift(self.model)
        self.twin = copy.deepcopy(self.model)
        self.x = torch.randn(5, 8, 6).to(device, dtype)

    def loss(self, model, step):
        return model(self.x[step % 5]).square().mean()

    def penalty(self, model):
        named = dict(model.named_parameters())
        total = 0
        for name, fisher in self.fisher.items():
            corner = named[name][tuple(map(slice, fisher.shape))]
            total = total + (fisher * (corner - self.anchor[name]) ** 2).sum()
        return self.strength / 2 * total

    def assert_equal(self, **tolerances):
        torch.testing.assert_close(self.model.state_dict(), self.twin.state_dict(), **tolerances)


def shift(model, size=0.1):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn(parameter.shape).to(parameter), alpha=size)


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def groups(model, **second):
    return [{"params": model[0].parameters()}, {"params": model[3].parameters(), **second}]
