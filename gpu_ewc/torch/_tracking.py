"""Following a model as it changes: names, ties, adapters and shards."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from gpu_ewc._arrays.tree import some
from gpu_ewc._compat import deepspeed, peft
from gpu_ewc._compat import torch as compat
from gpu_ewc.torch import _distributed, _model, _quantised
from gpu_ewc.torch._lora import Adapted

STATISTICS = "running_mean", "running_var"


def _layout(parameter: Tensor) -> Any:
    """Under ZeRO 3 a parameter's own shape comes and goes, and says nothing."""
    return None if deepspeed.is_partitioned(parameter) else parameter.shape


class Slot(NamedTuple):
    """Where a parameter or a statistic is kept."""

    module: nn.Module
    key: str


class View:
    """A model at one moment, under the names that it would have with its adapters merged.

    Attributes
    ----------
    parameters
        Each parameter once. An adapted one stands for its merged value.
    aliases
        Each later name of a tied parameter, with its first one.
    statistics
        The normalisation layers' running means and variances.
    slots
        The place of everything named in those three.
    """

    def __init__(self, model: nn.Module) -> None:
        _distributed.reshard(model)
        self._modules = list(model.modules())
        roles = [peft.role_of(module) for module in self._modules]
        self._switched = [m for m, r in zip(self._modules, roles) if r in (peft.TUNER, peft.SAVED)]
        self._sharded = _distributed.sharded_modules(model)
        self._signature = self._read_signature()
        #: All parameters, adapters included. It also keeps the signature's ids from being reused.
        self.everything: set[Tensor] = set(model.parameters())
        self.parameters: dict[str, nn.Parameter] = {}
        self.aliases: dict[str, str] = {}
        self.statistics: dict[str, Slot] = {}
        self.slots: dict[str, Slot] = {}
        self.names: dict[int, str] = {}  # of the parameters, by id
        #: The layers with adapters on each weight. Only a tied weight can have several.
        self.layers: dict[str, list[Adapted]] = {}
        self.adapted: dict[str, Adapted] = {}  # the first of those
        self._packed = _quantised.layers(model)
        self._read(model, any(roles))
        self.shardings = _distributed.shardings_of(self.parameters)

    def _read(self, model: nn.Module, has_peft: bool) -> None:
        layers, unused = dict[int, list[Adapted]](), set[nn.Module]()
        for prefix, module in _model.walk(model, unused):
            role = peft.role_of(module)
            if role == peft.MODEL and (config := module.active_peft_config).is_prompt_learning:  # type: ignore[union-attr]
                raise TypeError(
                    f"{type(config).__name__} is not LoRA, so gpu_ewc cannot protect it."
                )
            if role == peft.TUNER:
                layer = Adapted(*peft.lora_of(prefix[:-1], module))
                layers.setdefault(id(layer.weight), []).append(layer)
            if role in (peft.TUNER, peft.SAVED):
                unused.update(peft.unused_modules(module))
            prefix = peft.plain_name(prefix) if has_peft else prefix
            for key, parameter in compat.members(module)[0].items():
                if parameter is not None:
                    self.slots[name := prefix + key] = Slot(module, key)
                    if (first := self.names.setdefault(id(parameter), name)) == name:
                        self.parameters[name] = parameter
                    else:
                        self.aliases[name] = first
            if all(
                isinstance(dict(compat.buffers(module).items()).get(k), Tensor) for k in STATISTICS
            ):
                self.statistics |= {prefix + key: Slot(module, key) for key in STATISTICS}
        self.slots |= self.statistics
        self.layers = {name: layers[key] for key, name in self.names.items() if key in layers}
        self.adapted = {name: each[0] for name, each in self.layers.items()}

    def _read_signature(self) -> list[Any]:
        found: list[Any] = list(map(peft.switches, self._switched))
        shape: Any = _layout if _distributed.is_running() else Tensor.size
        for parameters, children in map(compat.members, self._modules):
            for key, p in parameters.items():
                found.append(key if p is None else (key, id(p), shape(p), p.dtype, p.device))
            if children:
                found += children.items()
        return found

    def is_current(self) -> bool:
        """Whether the model is still as this shows it. Every step asks, so it has to be quick."""
        for module in self._sharded:  # After a forward pass it may show gathered parameters.
            module.reshard()
        return self._read_signature() == self._signature

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_signature": None}  # A copy's ids are others.

    def trainable(self) -> dict[str, nn.Parameter]:
        """What a Fisher is needed for."""
        return {n: p for n, p in self.parameters.items() if p.requires_grad or n in self.adapted}

    def moving(self, name: str) -> list[nn.Parameter]:
        """The parameters that this name's value depends on."""
        adapters = (p for layer in self.layers.get(name, ()) for p in layer.parameters[1:])
        return [self.parameters[name], *adapters]

    def packed_layer(self, weight: Tensor) -> Any:
        """The layer of a weight that is packed into 4 or 8 bits, or else None."""
        return self._packed.get(weight)

    def shape_of(self, parameter: Tensor) -> tuple[int, ...]:
        """A packed weight's is the one that it stands for."""
        layer = self.packed_layer(parameter)
        return (
            (layer.out_features, layer.in_features)
            if layer
            else tuple(_distributed.shape_of(parameter))
        )


class Known(NamedTuple):
    """What was true of the model when its state was made, beside the state's own names."""

    aliases: dict[str, str]
    #: Parameters that were frozen, and so have no Fisher.
    frozen: list[str]

    @classmethod
    def of(cls, view: View, protected: Collection[str]) -> "Known":
        aliases = {alias: first for alias, first in view.aliases.items() if first in protected}
        return cls(aliases, [name for name in view.parameters if name not in protected])

    @classmethod
    def saved(cls, settings: Mapping[str, Any], view: View, protected: Collection[str]) -> "Known":
        """From a checkpoint. Format 1 and the core's classes do not say, so the model does."""
        if "aliases" not in settings:
            return cls.of(view, protected)._replace(frozen=[])
        known = cls(dict(settings["aliases"]), list(map(str, settings["frozen"])))
        known.require_ties(view)
        return known

    def renamed(self, names: Mapping[str, str]) -> "Known":
        aliases = {names.get(a, a): names.get(b, b) for a, b in self.aliases.items()}
        aliases = {a: b for a, b in aliases.items() if a != b}  # A module has lost its second name.
        return Known(aliases, [names.get(name, name) for name in self.frozen])

    def require_ties(self, view: View) -> None:
        for alias, first in self.aliases.items():
            if alias in view.slots and view.aliases.get(alias) != first:
                raise ValueError(
                    f"{alias} was tied to {first} when it was consolidated, and would now be "
                    "unprotected. Tie them again, or consolidate again."
                )

    def unprotected(self, view: View, protected: Collection[str]) -> list[str]:
        """Pretrained weights that have no Fisher, whether they are being trained or not."""
        names = dict.fromkeys([*self.frozen, *view.adapted])
        return [name for name in names if name in view.parameters and name not in protected]


def warn_unprotected(names: list[str]) -> None:
    warnings.warn(
        f"Nothing protects the {some('weight', names)}, now being trained: there was no Fisher for "
        "frozen weights, or for weights without an adapter. Consolidate on the old data once more.",
        stacklevel=2,
    )


def _places(before: View, after: View, names: Collection[str]) -> Iterator[tuple[str, str | None]]:
    """Each name, with that of the same parameter or place in `after`, if it has one."""
    by_slot = {slot: name for name, slot in reversed(after.slots.items())}
    for name in filter(before.slots.__contains__, names):
        slot = before.slots[name]
        in_place = name if after.slots.get(name) == slot else by_slot.get(slot)
        yield name, after.names.get(id(before.parameters.get(name)), in_place)


def renames(
    before: View, after: View, protected: Collection[str], others: Collection[str]
) -> dict[str, str]:
    """The new name of everything that has moved, as layers do when one is inserted before them.

    Whatever has been replaced keeps its name. Raises if a protected parameter cannot be found.
    """
    places = dict(_places(before, after, [*protected, *others]))
    moved = {name: new for name, new in places.items() if new not in (name, None)}
    for name in protected:
        new = places.get(name) or name
        if moved and not places.get(name):
            raise ValueError(
                f"The protected parameter {name} has vanished or been replaced, while other layers "
                "have moved to new names, so nothing says which layer it is now. Make one such "
                "change at a time, with a call of penalty() between them."
            )
        if new not in after.parameters:
            tie = f" It is now tied to {after.aliases[new]}." if new in after.aliases else ""
            raise ValueError(f"The protected parameter {name} has vanished from the model.{tie}")
    # What has gone must not be taken for the layer that now has its name.
    gone = {name: f"{name} (removed)" for name, new in places.items() if moved and new is None}
    return moved | gone
