"""peft's layers. They are known by their classes' names, so that peft need not be installed."""

import re
from typing import Any, NamedTuple

from torch import nn

MODEL, TUNER, SAVED = "PeftModel", "BaseTunerLayer", "ModulesToSaveWrapper"
_PLAIN_LORA = "Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d"
_WRAPPING = re.compile(
    r"^base_model\.model\.|(?<=\.)(base_layer|original_module|modules_to_save\.[^.]+)\."
)


def plain_name(name: str) -> str:
    """The name that a parameter has in the merged model."""
    return _WRAPPING.sub("", name)


def role_of(module: nn.Module) -> str | None:
    """MODEL, TUNER or SAVED, for a module that is one of those."""
    names = (kind.__name__ for kind in type(module).__mro__)
    return next((name for name in names if name in (MODEL, TUNER, SAVED)), None)


def switches(layer: Any) -> tuple[Any, ...]:
    """All that can change in a TUNER or SAVED layer while its parameters stay the same."""
    scales = tuple(getattr(layer, "scaling", {}).items())
    return tuple(layer.active_adapters), getattr(layer, "merged", 0), layer.disable_adapters, scales


class Adapter(NamedTuple):
    """The change scale · left · right, where the two are B and A, or else Aᵀ and Bᵀ."""

    left: nn.Parameter
    right: nn.Parameter
    scale: float


def lora_of(name: str, layer: Any) -> tuple[nn.Parameter, list[Adapter], bool, bool]:
    """A TUNER's base weight, its active adapters, whether those are transposed, and whether it is
    an embedding."""

    def refuse(what: str) -> TypeError:
        return TypeError(
            f"{name} uses {what}, which gpu_ewc cannot protect. It handles plain LoRA on Linear, "
            "Embedding and ungrouped convolution layers, with floating-point weights or with "
            "bitsandbytes' 4-bit or 8-bit ones."
        )

    kind, base = type(layer), layer.get_base_layer()
    packed = kind.__module__ == "peft.tuners.lora.bnb"
    if not packed and (
        kind.__module__ != "peft.tuners.lora.layer" or kind.__name__ not in _PLAIN_LORA
    ):
        raise refuse(f"{kind.__module__}.{kind.__name__}")
    weight, adapters = base.weight, []
    # Packed weights may claim a floating-point dtype, but then have a class of their own.
    ordinary = type(weight).__name__ in ("Parameter", "DTensor")
    ordinary = ordinary and weight.is_floating_point() and weight.itemsize > 1
    if getattr(base, "groups", 1) != 1 or not (ordinary or packed):
        raise refuse(f"LoRA on a grouped or quantised {type(base).__name__}")
    transposed = kind.__name__ == "Embedding" or getattr(layer, "fan_in_fan_out", False)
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
        adapters.append(Adapter(left, right, layer.scaling[key]))
    return weight, adapters, transposed, kind.__name__ == "Embedding"


def unused_modules(layer: Any) -> list[nn.Module]:
    """The children of a TUNER or SAVED layer that the merged model would not have."""
    if role_of(layer) == TUNER:
        return [child for child in layer.children() if child is not layer.base_layer]
    active = [key for key in layer.active_adapters if key in layer.modules_to_save]
    in_use = layer.modules_to_save[active[0]] if active else layer.original_module
    return [x for x in (layer.original_module, *layer.modules_to_save.values()) if x is not in_use]
