"""Putting a model into the state for a Fisher estimate, and back."""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gpu_ewc.torch._model import is_a


def set_for_now(stack: contextlib.ExitStack, target: Any, name: str, value: Any) -> None:
    stack.callback(setattr, target, name, getattr(target, name))
    setattr(target, name, value)


def _keep_buffers(stack: contextlib.ExitStack, module: nn.Module) -> None:
    def restore(name: str, buffer: torch.Tensor, values: torch.Tensor) -> None:
        module._buffers[name] = buffer
        if not torch.equal(buffer, values):
            buffer.detach().resize_as_(values).copy_(values)

    for name, buffer in module.named_buffers(recurse=False):
        if buffer.layout is torch.strided and not buffer.is_inference():
            stack.callback(restore, name, buffer, buffer.detach().clone())


def _keep_checkpointing(stack: contextlib.ExitStack, layer: nn.Module) -> None:
    """Hugging Face layers checkpoint only in train mode, which would bring dropout back."""
    if "forward" in vars(layer):
        stack.callback(setattr, layer, "forward", layer.forward)
    else:
        stack.callback(delattr, layer, "forward")
    layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)


@contextlib.contextmanager
def evaluating(
    model: nn.Module, targets: Iterable[nn.Parameter], checkpointing: bool = True
) -> Iterator[None]:
    """Dropout off and gradients on. Modes, buffers and `.grad` come back whatever happens."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # Autocast would reuse a weight's cast from a pass without gradients in one with them.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        torch.clear_autocast_cache()
        for parameter in targets:
            if not parameter.requires_grad:
                set_for_now(stack, parameter, "requires_grad", True)
        for parameter in model.parameters():
            if parameter.requires_grad:
                set_for_now(stack, parameter, "grad", None)
        for module in model.modules():
            # The flag is set directly, because some models override train() to keep dropout on.
            set_for_now(stack, module, "training", False)
            _keep_buffers(stack, module)
            if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass in eval mode.
                set_for_now(stack, module, "dropout", 0.0)
                module.training = True
            if (
                checkpointing
                and is_a(module, "GradientCheckpointingLayer")
                and module.gradient_checkpointing
            ):
                _keep_checkpointing(stack, module)
        yield
