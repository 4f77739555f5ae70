"""PyTorch's private names."""

import contextlib
import ctypes
import functools
import re
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# ---- Tensors

add_to_each, divide_each = torch._foreach_add_, torch._foreach_div_
add_product_to_each = torch._foreach_addcmul_
#: What `functional.grouped_mm` calls, and so what a tensor's subclass gets to see.
grouped_mm = torch._grouped_mm
#: Whether a tensor is one of autograd's symbolic zeros, which have no memory.
is_symbolic_zero: Callable[[Tensor], bool] = Tensor._is_zerotensor
no_autocast: Callable[[], contextlib.AbstractContextManager[Any]] = torch._C._DisableAutocast
without_subclass_hooks = torch._C.DisableTorchFunctionSubclass
in_function_transform = torch._C._are_functorch_transforms_active


def version(tensor: Tensor) -> int:
    """A count that rises with each change in place."""
    try:
        return tensor._version
    except RuntimeError:  # Tensors from inference mode keep none.
        return 0


def layout_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """torch.compile's test, in C++, of whether as many other tensors have these ones' layouts."""
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


def openmp_parallel() -> Any:
    """The entry to the OpenMP runtime that PyTorch has loaded, or None if that is not GNU's."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def has_compiled() -> bool:
    """Whether torch.compile may be in use. Asking it would take seconds, to import it."""
    return "torch._dynamo" in sys.modules


# ---- Modules

#: A module's own parameters and its children by key. Either may hold None.
members: Callable[[nn.Module], tuple[Mapping[str, Any], Mapping[str, Any]]]
members = attrgetter("_parameters", "_modules")
#: Its own buffers by key, as a dict that can be changed.
buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
#: The keys under which torch.compile's and activation checkpointing's wrappers hold a module.
WRAPPER_KEYS = "_orig_mod", "_checkpoint_wrapped_module"
#: The classes of torch.compile and of Fabric, whose first child is what they wrap.
WRAPPERS = "OptimizedModule", "_FabricModule"
#: What format 1 has before each name of a model that Fabric had wrapped.
FABRIC_PREFIX = "_forward_module."
#: The attribute by which transformers notes that a module has its hooks for hidden states. It is
#: here because the Fisher needs it without transformers.
HOOKS_INSTALLED = "_output_capturing_hooks_installed"
BatchNorm = nn.modules.batchnorm._BatchNorm


def forward_without_autocast(model: nn.Module) -> Any:
    """The model's `forward` before Accelerate put it under autocast, or None if it has not.

    It is also None for flash attention, which cannot do without.
    """
    attention = getattr(getattr(model, "config", None), "_attn_implementation", "")
    return None if "flash" in str(attention) else vars(model).get("_original_forward")


def _without_dispatch(function: Any) -> Callable[..., Any]:
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, argdefs=function.__defaults__)


#: `nn.MultiheadAttention`'s function, which hands a tensor's subclass each call that it makes
#: and not the whole.
attention_step_by_step = _without_dispatch(functional.multi_head_attention_forward)


def is_flattened_by_fsdp1(parameter: Tensor) -> bool:
    return hasattr(parameter, "_fsdp_flattened")


# ---- Autograd

LEAF_NODE = "AccumulateGrad"
#: FSDP2's autograd function before each sharded module, which changes no value.
FSDP_NODE = "RegisterPostBackwardFunction"
_ARGUMENTS = (
    "dim",
    "dim0",
    "dim1",
    "dims",
    "index",
    "start",
    "end",
    "step",
    "split_size",
    "split_sizes",
)


@functools.cache
def _operation(kind: Any) -> tuple[str, tuple[str, ...]]:
    saved = (f"_saved_{name}" for name in _ARGUMENTS)
    return re.sub(r"Backward\d*$", "", kind.__name__), tuple(x for x in saved if hasattr(kind, x))


def operation(node: Any) -> str:
    """The name of the node's forward operation, such as "Addmm", or else LEAF_NODE."""
    return _operation(node.__class__)[0]


def saved_arguments(node: Any) -> tuple[Any, ...]:
    """The axes, bounds and sizes that were given to an operation that selects or rearranges."""
    return tuple([getattr(node, name) for name in _operation(node.__class__)[1]])


def output_shape(node: Any, index: int = 0) -> Sequence[int]:
    """The shape of a tensor that the node's forward operation returned."""
    return node._input_metadata[index].shape  # type: ignore[no-any-return]


def saved_axes(node: Any, ndim: int) -> list[int]:
    """The axes, of `ndim`, that the node's forward operation worked along. By default, all."""
    saved = getattr(node, "_saved_dim", getattr(node, "_saved_dims", None))
    axes = [saved] if isinstance(saved, int) else saved or range(ndim)
    return [axis if axis < 2**63 else axis - 2**64 + ndim for axis in axes if ndim]


def will_accumulate(leaf_node: Any) -> bool:
    """In a backward pass, whether that pass is going to add to this leaf's `.grad`."""
    try:
        return torch._C._will_engine_execute_node(leaf_node)
    except RuntimeError:  # The pass is autograd.grad's, which only returns the gradient.
        return False


# ---- Optimizers


def step_hooks_state(hooks: Mapping[int, Any], after: Mapping[int, Any]) -> dict[str, Any]:
    """What to add to an optimizer's pickled state for it to come back with these step hooks."""
    return {"_optimizer_step_pre_hooks": hooks, "_optimizer_step_post_hooks": after}
