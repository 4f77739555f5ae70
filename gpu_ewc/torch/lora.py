"""A peft model seen as the model that merging its LoRA adapters would give."""

import functools
import re
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpu_ewc.torch import _model
from gpu_ewc.torch.distributed import Sharding, local

_KINDS = "Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d"
_WRAPPING = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|modules_to_save\.[^.]+)\.")


def plain_name(name: str) -> str:
    """The name that a parameter has in the merged model."""
    return _WRAPPING.sub("", name)


class _Adapter(NamedTuple):
    """The change scale · left · right, where the two are B and A, or else Aᵀ and Bᵀ."""

    left: nn.Parameter
    right: nn.Parameter
    scale: float


class Adapted(NamedTuple):
    """A weight with its active adapters. Under FSDP2 the adapters are gathered, and it is not."""

    weight: nn.Parameter
    adapters: list[_Adapter]
    transposed: bool

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [self.weight, *(p for adapter in self.adapters for p in adapter[:2])]

    def _matrix(self, parameter: Any) -> Tensor:
        whole = parameter.detach()
        if sharding := Sharding.of(parameter):
            whole = whole.to(sharding.mesh.device_type).full_tensor()
        matrix: Tensor = whole.to(self.weight.device, _model.wide(self.weight)).flatten(1)
        return matrix.T if self.transposed else matrix

    def factors(self) -> list[tuple[Tensor, Tensor, float]]:
        """Each adapter's matrices, with only the rows of the left one that this rank has."""
        rows = self._rows()
        return [(self._matrix(a)[rows], self._matrix(b), scale) for a, b, scale in self.adapters]

    def _rows(self) -> Any:
        sharding = Sharding.of(self.weight)
        if sharding is None:
            return slice(None)
        if any(p.is_shard() and not p.is_shard(0) for p in sharding.placements):
            raise ValueError("A weight with a LoRA adapter has to be sharded along its first axis.")
        return sharding.part_of(torch.arange(len(self.weight), device=self.weight.device))

    def merged(self, factors: list[tuple[Tensor, Tensor, float]] | None = None) -> Tensor:
        """W + Σ scale·BA as a new tensor, in at least float32."""
        weight, dtype = local(self.weight.detach()), _model.wide(self.weight)
        merged = weight.to(dtype, copy=True, memory_format=torch.contiguous_format)
        for left, right, scale in self.factors() if factors is None else factors:
            merged.flatten(1).addmm_(left, right, alpha=scale)
        return merged

    def _shaped(self, matrix: Tensor, parameter: Tensor, left: bool) -> Tensor:
        """The inverse of `factors`: this rank's part of a sum over the weight's rows."""
        if left and Sharding.of(self.weight):
            whole = matrix.new_zeros(len(self.weight), matrix.shape[1])
            matrix = whole.index_copy_(0, self._rows(), matrix)
        whole = (matrix.T if self.transposed else matrix).reshape(parameter.shape).contiguous()
        if sharding := Sharding.of(parameter):
            return sharding.part_of_sum(whole, everywhere=False)
        sharding = Sharding.of(self.weight)
        return (sharding.total(whole) if sharding else whole).to(parameter.device)

    def pull_back(
        self, gradient: Tensor, factors: list[tuple[Tensor, Tensor, float]]
    ) -> Iterator[Tensor]:
        """From the merged weight's gradient, those of `parameters`."""
        yield gradient
        matrix = gradient.flatten(1)
        for adapter, (left, right, scale) in zip(self.adapters, factors):
            yield self._shaped((matrix @ right.T).mul_(scale), adapter.left, True)
            yield self._shaped((left.T @ matrix).mul_(scale), adapter.right, False)

    def curvatures(
        self, fisher: Tensor, factors: list[tuple[Tensor, Tensor, float]]
    ) -> Iterator[Tensor]:
        """For each of `parameters`, a diagonal bound on the penalty's curvature at λ = 1."""
        yield fisher
        for adapter, (left, right, scale) in zip(self.adapters, factors):
            matrix = fisher.flatten(1).to(left.dtype)
            rows = scale**2 * (matrix @ right.square().sum(0))
            columns = scale**2 * (left.square().sum(1) @ matrix)
            yield self._shaped(rows[:, None].expand_as(left), adapter.left, True)
            yield self._shaped(columns.expand_as(right), adapter.right, False)


def _adapted(name: str, layer: Any) -> Adapted:
    def refuse(what: str) -> TypeError:
        return TypeError(
            f"{name} uses {what}, which gpu_ewc cannot protect. It handles plain LoRA on Linear, "
            "Embedding and ungrouped convolution layers with floating-point weights."
        )

    kind, base = type(layer), layer.get_base_layer()
    if kind.__module__ != "peft.tuners.lora.layer" or kind.__name__ not in _KINDS:
        raise refuse(f"{kind.__module__}.{kind.__name__}")
    if getattr(base, "groups", 1) != 1 or not base.weight.is_floating_point():
        raise refuse(f"LoRA on a grouped or quantised {type(base).__name__}")
    transposed, adapters = (
        kind.__name__ == "Embedding" or getattr(layer, "fan_in_fan_out", False),
        [],
    )
    for key in layer.active_adapters:
        if key in layer.lora_variant:
            raise refuse(type(layer.lora_variant[key]).__name__.replace("Dora", "DoRA: Dora"))
        if layer.lora_bias.get(key):
            raise refuse("lora_bias=True")
        if key not in layer.scaling or layer.merged or layer.disable_adapters:
            continue
        if key in layer.lora_A:
            b, a = layer.lora_B[key].weight, layer.lora_A[key].weight
        else:
            b, a = layer.lora_embedding_B[key], layer.lora_embedding_A[key]
        left, right = (a, b) if transposed else (b, a)
        adapters.append(_Adapter(left, right, layer.scaling[key]))
    return Adapted(base.weight, adapters, transposed)


class View(NamedTuple):
    """A model's parameters under their merged names. An adapted one stands for its merged value."""

    parameters: dict[str, nn.Parameter]
    adapted: dict[str, Adapted]


def view_of(model: nn.Module) -> View:
    parameters = _model.named_parameters(model)
    if "peft" not in sys.modules:
        return View(parameters, {})
    layers, hidden = {}, set[int]()
    wrapped = _model.is_a(model, "PeftModel")  # as it still is after merge_and_unload
    for name, module in model.named_modules():
        kind = _kind_of(type(module).__mro__)
        if kind == "PeftModel" and (config := module.active_peft_config).is_prompt_learning:
            raise TypeError(f"{type(config).__name__} is not LoRA, so gpu_ewc cannot protect it.")
        if kind == "BaseTunerLayer":
            layer = _adapted(name, module)
            layers[id(layer.weight)] = layer
            own = {id(p) for p in module.get_base_layer().parameters()}
            hidden |= {id(p) for p in module.parameters()} - own
        elif kind == "ModulesToSaveWrapper":
            hidden |= _unused_copies(module)
    if not (layers or hidden or wrapped):
        return View(parameters, {})
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    view = View({}, {})
    for name, parameter in parameters.items():
        if id(parameter) in hidden and (uses[id(parameter)] == 1 or id(parameter) in layers):
            continue
        name = plain_name(name).replace(".original_module.", ".")
        view.parameters[name] = parameter
        if id(parameter) in layers:
            if uses[id(parameter)] > 1:
                raise TypeError(
                    f"{name} is tied to another weight and has a LoRA adapter, so it has no single "
                    "merged value. Leave it out of target_modules, or untie it."
                )
            view.adapted[name] = layers[id(parameter)]
    return view


@functools.cache
def _kind_of(bases: tuple[type, ...]) -> str | None:
    names = {base.__name__ for base in bases}
    return next(iter(names & {"PeftModel", "BaseTunerLayer", "ModulesToSaveWrapper"}), None)


def _unused_copies(wrapper: Any) -> set[int]:
    """Of a module that peft trains whole, the original and the copies that are not in use."""
    active = [key for key in wrapper.active_adapters if key in wrapper.modules_to_save]
    in_use = wrapper.modules_to_save[active[0]] if active else wrapper.original_module
    return {id(p) for p in wrapper.parameters()} - {id(p) for p in in_use.parameters()}
