"""What one forward pass left for autograd, and whether a proof about its rows holds again."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gpu_ewc._compat import deepspeed
from gpu_ewc._compat import torch as compat

# A proof is reused only across the operations below, which move no row according to the data.

_ELEMENTWISE = """
    Abs Add Addcdiv Addcmul Alias Celu Clamp ClampMax ClampMin Clone Cos Elu Erf Exp Expm1 Gelu
    Hardsigmoid Hardswish Hardtanh LeakyRelu Lerp Log Log1P LogSigmoid Maximum Minimum Mish Neg
    Pow PreluKernel Reciprocal Relu Rsqrt Rsub Sigmoid Silu Sin Softplus Sqrt Sub Tanh Threshold
    ToCopy
"""
_LAYERS = """
    AdaptiveAvgPool2D AdaptiveAvgPool3D AvgPool2D AvgPool3D ConstantPadNd Convolution
    CudnnBatchNorm FusedRmsNorm Glu MaxPool2DWithIndices MaxPool3DWithIndices NativeBatchNorm
    NativeBatchNormLegitNoTraining NativeGroupNorm NativeLayerNorm NllLoss NllLoss2D MseLoss
    BinaryCrossEntropyWithLogits ReflectionPad1D ReflectionPad2D UpsampleBilinear2D
    UpsampleNearest2D
"""
_SHAPES = "Expand Repeat ReshapeAlias Squeeze T UnsafeView Unsqueeze View"
_WITH_AXES = """
    Cat Flip LinalgVectorNorm LogSoftmax Logsumexp Mean Permute SafeSoftmax Select Slice Softmax
    Split SplitWithSizes Stack Sum Transpose Unbind Var
"""
_FIXED = {*f"{_ELEMENTWISE} {_LAYERS} {_SHAPES}".split(), compat.LEAF_NODE, "_Tap", "_Recurrence"}
_FIXED |= {compat.FSDP_NODE, *deepspeed.NODES}
#: These follow their arguments, which may come from the data, and so count as part of the graph.
_BY_ARGUMENTS = set(_WITH_AXES.split())
#: With a mask over pairs of samples, these would select rows.
_MASKING = {"Div", "MaskedFill", "Mul", "Where"}


def _crosses_samples(node: Any, name: str, samples: int) -> bool:
    """For an operation with axes: whether it may work along that of the samples.

    The data may then choose between its result and the rows as they were, as `where` does.
    """
    if name in ("Cat", "Stack", "Permute", "Transpose"):
        return False
    shape = list(compat.output_shape(node))
    given = list(compat.output_shape(*node.next_functions[0]))
    axes = compat.saved_axes(node, len(given))
    if samples not in given[:-1]:  # They may be merged with another axis.
        return any(given[axis] % samples == 0 for axis in axes if axis < len(given) - 1 or not axis)
    if name == "Flip":
        return any(given[axis] == samples for axis in axes)
    if "Softmax" in name:
        return given.index(samples) in axes
    return given.count(samples) > shape.count(samples)


def _keeps_rows(node: Any, name: str, samples: int) -> bool:
    """For an operation that is in neither _FIXED nor _BY_ARGUMENTS, and is no tapped layer."""
    if isinstance(node, BackwardCFunction):
        return False
    shape = list(compat.output_shape(node))
    rows_lead = bool(shape) and shape[0] % samples == 0 and shape[-1] != samples
    if name in ("Mm", "Addmm"):  # Rows that are on the right would be mixed by the left.
        return rows_lead and node.next_functions[-1][0] is None
    if name in ("Bmm", "Baddbmm") or name.startswith("ScaledDotProduct"):
        return shape[0] % samples == 0  # Each of their matrices is one sample's.
    if name == "Gather":
        return (
            rows_lead and len(shape) > 1 and compat.saved_axes(node, len(shape)) == [len(shape) - 1]
        )
    return name in _MASKING and shape.count(samples) < 2


class Graph(NamedTuple):
    #: Equal for two graphs of the same operations, arguments and connections.
    structure: int
    leaves: set[int]  # by id
    #: Whether a proof holds for every graph of this structure.
    steady: bool
    #: Whether it has an autograd function of the user's, which may run a graph of its own, as
    #: reentrant checkpointing does. That works only with `backward`.
    opaque: bool
    #: The taps, by id, whose output is at once viewed with an axis of the samples' length.
    regrouped: set[int]

    @classmethod
    def of(cls, output: Tensor, may_accumulate: bool) -> "Graph":
        """Without `may_accumulate`, `backward` must not be called, so no graph counts as opaque."""
        nodes: list[Any] = [output.grad_fn]
        numbers, structure, samples = {None: -1, nodes[0]: 0}, list[Any](), len(output)
        leaves, regrouped, steady, opaque = set(), set(), True, False
        layers = set()  # the nodes that make up tapped linear layers
        for node in nodes:
            name = compat.operation(node)
            edges: Any = getattr(node, "next_functions", ())
            structure.append(name)
            for parent, slot in edges:
                if parent not in numbers:
                    numbers[parent] = len(nodes)
                    nodes.append(parent)
                structure += numbers[parent], slot
            if getattr(getattr(node, "tapped", None), "rule", None) == "linear" or (
                node in layers and name in ("View", "UnsafeView", "Add")
            ):
                layers.add(edges[0][0])
            if name == compat.LEAF_NODE:
                leaves.add(id(node.variable))
            elif name in _BY_ARGUMENTS:
                structure.append(compat.saved_arguments(node))
                steady = steady and not _crosses_samples(node, name, samples)
            elif name.endswith("View") and hasattr(edges[0][0], "tapped"):
                if samples in compat.output_shape(node)[:-1]:
                    regrouped.add(id(edges[0][0].tapped))
            elif name in ("Mm", "Addmm") and node in layers:
                steady = steady and edges[-1][0] is None
            elif name not in _FIXED:
                opaque |= may_accumulate and isinstance(node, BackwardCFunction)
                if "Checkpoint" in name and not may_accumulate:
                    raise TypeError(
                        "Under DeepSpeed, reentrant checkpointing would add to the engine's "
                        "gradients. Pass use_reentrant=False, or switch it off to consolidate."
                    )
                steady = steady and _keeps_rows(node, name, samples)
        return cls(hash(tuple(structure)), leaves, steady, opaque, regrouped)
