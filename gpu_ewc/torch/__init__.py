"""Elastic Weight Consolidation for PyTorch models."""

from gpu_ewc.torch.fisher import Fisher, diagonal_fisher, fisher_from_optimizer

__all__ = ["Fisher", "diagonal_fisher", "fisher_from_optimizer"]
