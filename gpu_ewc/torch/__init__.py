"""Elastic Weight Consolidation for PyTorch models."""

from gpu_ewc.torch._step.guard import Attachment
from gpu_ewc.torch.ewc import EWC
from gpu_ewc.torch.fisher import Fisher, diagonal_fisher, fisher_from_optimizer
from gpu_ewc.torch.fisher.kronecker import kronecker_fisher
from gpu_ewc.torch.fisher.kronecker.blocks import KroneckerFisher
from gpu_ewc.torch.online import OnlineEWC
from gpu_ewc.torch.optim import AdamW

__all__ = [
    "EWC",
    "AdamW",
    "Attachment",
    "Fisher",
    "KroneckerFisher",
    "OnlineEWC",
    "diagonal_fisher",
    "fisher_from_optimizer",
    "kronecker_fisher",
]
