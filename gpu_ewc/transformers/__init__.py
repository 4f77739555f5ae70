"""EWC in the Hugging Face Trainer, and text for a Fisher when the old data is gone."""

from gpu_ewc.transformers.callback import EWCCallback
from gpu_ewc.transformers.generation import generated_batches

__all__ = ["EWCCallback", "generated_batches"]
