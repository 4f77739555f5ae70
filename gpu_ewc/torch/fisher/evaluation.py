"""Putting a model into the state for a Fisher estimate or for predictions, and back."""

import contextlib
import copy
import functools
import operator
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gpu_ewc._compat import deepspeed
from gpu_ewc._compat import torch as compat
from gpu_ewc.torch import _distributed
from gpu_ewc.torch._model import is_a, is_packed, on_host


def set_for_now(stack: contextlib.ExitStack, target: Any, name: str, value: Any) -> None:
    before = getattr(target, name)
    setattr(target, name, value)
    stack.callback(setattr, target, name, before)


def _switch_off_tf32(stack: contextlib.ExitStack) -> None:
    """cuDNN rounds float32 to TF32 by default, which moves a ResNet's Fisher by several percent."""
    backends: Any = torch.backends
    operations = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    operations += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    before = [operation.fp32_precision for operation in operations]

    @stack.callback
    def restore() -> None:
        for operation, precision in zip(operations, before):
            operation.fp32_precision = "none"  # which inherits, as it may have done before
            if operation.fp32_precision != precision:
                operation.fp32_precision = precision

    # PyTorch has two older switches too, and refuses to read one that disagrees with the new ones.
    with contextlib.suppress(RuntimeError):
        set_for_now(stack, backends.cudnn, "allow_tf32", False)
    with contextlib.suppress(RuntimeError):
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    for operation in operations:
        if operation.fp32_precision != "none":
            operation.fp32_precision = "ieee"


@contextlib.contextmanager
def exact_products() -> Iterator[None]:
    """No TF32 in matrix products, which is what PyTorch has by default."""
    backends: Any = torch.backends
    with contextlib.ExitStack() as stack:
        if {x.matmul.fp32_precision for x in (backends.cuda, backends.mkldnn)} - {"none", "ieee"}:
            _switch_off_tf32(stack)
        yield


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of the host and of this device, and then put them back."""
    devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(seed)
        for each in devices:
            torch.cuda.default_generators[each.index].manual_seed(seed)
        yield


_BOOKKEEPING = frozenset(vars(nn.Module()))


def _same(now: Any, before: Any) -> bool:
    """Whether a dict or a list has the very items that it had."""
    if len(now) != len(before):
        return False
    if isinstance(now, dict):
        return all(map(operator.is_, now.values(), before.values()))
    return all(map(operator.is_, now, before))


class Caches:
    """The attributes of a model's own classes as they are now, with their dicts' and lists' items.

    A tensor that the model keeps from one pass would bring a stale graph into the next.
    """

    def __init__(self, model: nn.Module) -> None:
        holders: list[Any] = []
        for module in model.modules():
            if not type(module).__module__.startswith("torch."):
                own = (x for name, x in vars(module).items() if name not in _BOOKKEEPING)
                holders += [vars(module), compat.buffers(module)]
                holders += [x for x in own if isinstance(x, dict | list)]
        self._saved = [(holder, copy.copy(holder)) for holder in holders]

    def restore(self) -> None:
        for holder, before in self._saved:
            if not _same(holder, before):
                if isinstance(holder, dict) and compat.HOOKS_INSTALLED in holder:
                    before[compat.HOOKS_INSTALLED] = holder[compat.HOOKS_INSTALLED]  # as they stay
                holder.clear()
                (holder.update if isinstance(holder, dict) else holder.extend)(before)


def _keep_buffers(stack: contextlib.ExitStack, model: nn.Module) -> None:
    dense = [b for b in model.buffers() if b.layout is torch.strided and not b.is_inference()]
    copies = [buffer.detach().clone() for buffer in dense]

    @stack.callback
    def restore() -> None:
        same = on_host([(a == b).all() for a, b in zip(dense, copies) if a.shape == b.shape])
        for buffer, before in zip(dense, copies):
            if buffer.shape != before.shape or not same.pop(0):
                buffer.detach().resize_as_(before).copy_(before)


def _wake(stack: contextlib.ExitStack, module: nn.Module) -> None:
    """A class with a `train` of its own may have cached or merged its weights for eval mode."""
    if not module.training and type(module).train is not nn.Module.train:
        modes = [(inner, inner.training) for inner in module.modules()]
        for inner, mode in modes:
            stack.callback(setattr, inner, "training", mode)
        module.train()
        stack.callback(module.train, False)


def _keep_checkpointing(stack: contextlib.ExitStack, model: nn.Module) -> None:
    """Hugging Face layers checkpoint only in train mode, which would bring dropout back."""
    layers = [m for m in model.modules() if is_a(m, "GradientCheckpointingLayer")]
    layers = [layer for layer in layers if layer.gradient_checkpointing]
    for layer in layers:
        if "forward" in vars(layer):
            stack.callback(setattr, layer, "forward", layer.forward)
        else:
            stack.callback(delattr, layer, "forward")
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    for module in model.modules() if layers else ():
        # A layer that runs again would add to the cache a second time.
        if getattr(config := vars(module).get("config"), "use_cache", False):
            set_for_now(stack, config, "use_cache", False)


def _eval_mode(stack: contextlib.ExitStack, model: nn.Module) -> None:
    if compat.has_compiled():
        stack.enter_context(torch.compiler.set_stance("force_eager"))
    modules = list(model.modules())
    for module in modules:
        _wake(stack, module)
    _keep_buffers(stack, model)
    # In eval mode a CPU may repack a 4-bit layer for inference only. The flags are set directly,
    # because some models override train() to keep dropout on.
    stack.callback(_set_modes, modules, [module.training for module in modules])
    _set_modes(modules, [is_a(module, "Linear4bit") for module in modules])


def _set_modes(modules: list[nn.Module], modes: list[bool]) -> None:
    for module, mode in zip(modules, modes):
        if module.training != mode:  # Setting a module's attribute is slow.
            module.training = mode


@contextlib.contextmanager
def predicting(model: nn.Module) -> Iterator[None]:
    """Eval mode with no gradients. Modes, buffers and the global random streams come back."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.callback(_distributed.reshard, model)
        stack.enter_context(seeded(0, _distributed.compute_device(model)))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        _eval_mode(stack, model)
        stack.callback(Caches(model).restore)
        # Autocast blurs a small KL, but a model that mixes dtypes may need it.
        plain = compat.forward_without_autocast(model)
        if plain and all(is_packed(p) or p.element_size() > 2 for p in model.parameters()):
            vars(model)["forward"], wrapped = plain, vars(model)["forward"]
            stack.callback(vars(model).update, forward=wrapped)
        yield


@contextlib.contextmanager
def evaluating(model: nn.Module, targets: Iterable[nn.Parameter]) -> Iterator[None]:
    """Dropout and TF32 off, gradients on. Modes, buffers and `.grad` always come back."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        _switch_off_tf32(stack)
        if "deepspeed" in sys.modules:
            set_for_now(stack, nn.functional, "linear", deepspeed.linear)
        # Autocast would reuse a weight's cast from a pass without gradients in one with them.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        torch.clear_autocast_cache()
        for parameter in targets:
            if not (parameter.requires_grad or is_packed(parameter)):
                set_for_now(stack, parameter, "requires_grad", True)
        for parameter in model.parameters():
            if parameter.requires_grad:
                set_for_now(stack, parameter, "grad", None)
        _eval_mode(stack, model)
        for module in model.modules():
            if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass in eval mode.
                set_for_now(stack, module, "dropout", 0.0)
                set_for_now(stack, module, "training", True)
        _keep_checkpointing(stack, model)
        stack.callback(Caches(model).restore)
        # An embedding with max_norm changes its weights in every forward pass, and means to.
        free = {id(m.weight) for m in model.modules() if getattr(m, "max_norm", None) is not None}
        versions = [
            (n, p, compat.version(p)) for n, p in model.named_parameters() if id(p) not in free
        ]
        yield
        for name, parameter, version in versions:
            if compat.version(parameter) != version:
                raise ValueError(
                    f"The model changed {name} when it ran in eval mode, so the estimate does not "
                    "fit the weights that are trained. For RWKV, set config.rescale_every = 0."
                )
