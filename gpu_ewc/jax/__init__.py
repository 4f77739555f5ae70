"""EWC as an Optax transformation, with pure functions over any pytree."""

from gpu_ewc.jax.checkpoints import load, load_state_dict, save, state_dict
from gpu_ewc.jax.fisher import diagonal_fisher
from gpu_ewc.jax.tasks import consolidate, penalty
from gpu_ewc.jax.transformations import protect, stream

__all__ = [
    "consolidate",
    "diagonal_fisher",
    "load",
    "load_state_dict",
    "penalty",
    "protect",
    "save",
    "state_dict",
    "stream",
]
