"""Watching a model's parameters, and tapping the output of each use that has a fast rule.

A tapped call gets detached weights, so autograd skips their gradients. Any other use leaves the
parameter in the graph, where it is found and sent down the per-sample route.
"""

import contextlib
import math
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpu_ewc._compat import torch as compat
from gpu_ewc.torch._distributed import shape_of
from gpu_ewc.torch.fisher.rules import COMPOSITES, RULES, broadcast, layers
from gpu_ewc.torch.fisher.rules.site import Maker, NestedGradientError, Site, all_but
from gpu_ewc.torch.fisher.uses import Computed, Part, Rows, Use, same_elements

_READS_VALUES = {
    getattr(Tensor, name)
    for name in ("item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__")
}
_READS_LAYOUT = {Tensor.size, Tensor.dim} | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad")
}
_CASTS = {Tensor.to, Tensor.type_as}
_CHANGES_GRADIENT = {Tensor.register_hook, Tensor.detach_}


def _items(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else (value,)


def _replaced(args: Any, kwargs: dict[str, Any], by_id: Mapping[int, Tensor]) -> tuple[Any, Any]:
    return [by_id.get(id(x), x) for x in args], {k: by_id.get(id(x), x) for k, x in kwargs.items()}


class Tapped(NamedTuple):
    """A Site with what its weights stand for in place of its tensors."""

    rule: str
    makers: list[tuple[Part, Maker]]
    rows: list[int]
    ends: Tensor | None
    #: The parameters that it serves.
    names: list[str]


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, token: Tensor, details: tuple[Any, ...]) -> Tensor:
        ctx.watcher, ctx.tapped, saved = details
        ctx.save_for_backward(saved)  # so that checkpointing frees and recomputes it
        ctx.set_materialize_grads(False)
        return output.detach()  # `output` itself would become a view, closed to in-place ReLU.

    @staticmethod
    def backward(ctx: Any, delta: Tensor | None) -> tuple[Tensor | None, None, None]:
        if ctx.watcher.listener is None:
            raise NestedGradientError
        if delta is not None:
            (saved,) = ctx.saved_tensors
            with compat.no_autocast():
                ctx.watcher.listener(ctx.tapped, delta, saved)
        return delta, None, None


class Watcher:
    """Sees every PyTorch call on the parameters, by giving them a subclass for a while.

    What is computed from them alone gets one too, until it meets the samples.
    """

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        is_in_batch: Callable[[Tensor], bool],
        follows_lookups: bool = True,
        sharded: bool = False,
    ) -> None:
        # The graph of a computed tensor is run for each sample, so checkpointing must not discard
        # it. Nor must FSDP2, which takes the memory away from a gathered parameter.
        keep = (lambda x: x.detach().clone()) if sharded else Tensor.detach
        self._keep_saved = torch.autograd.graph.saved_tensors_hooks(keep, lambda saved: saved)
        self._is_in_batch, self.follows_lookups = is_in_batch, follows_lookups
        self._parameters = {n: p for n, p in parameters.items() if type(p) is nn.Parameter}
        self._uses = {
            id(p): Use(Part(name, 0, shape_of(p))) for name, p in self._parameters.items()
        }
        #: Every tap depends on this, so asking for its gradient runs them all.
        self.token = torch.zeros((), requires_grad=True)
        #: Called in the backward pass with each tap, its output's gradient and its saved tensor.
        self.listener: Callable[[Tapped, Tensor, Tensor | None], None] | None = None
        #: Of the latest forward pass: the taps on each parameter, the shapes of their rows, and
        #: the parameters behind the computed tensors that are tapped.
        self.counts: Counter[str] = Counter()
        self.shapes: list[tuple[int, ...]] = []
        self.computed: set[str] = set()
        #: Of all passes: the dtypes of the taps' outputs, the parameters that may have been
        #: read, and the rules of each one's taps.
        self.dtypes: set[torch.dtype] = set()
        self.touched = set(parameters.keys() - self._parameters.keys())
        self.rules: dict[str, set[str]] = defaultdict(set)
        #: Parameters whose taps have had rows that are no one sample's. What they make with
        #: constants is taken to be common to all samples from then on, and is tapped further on.
        self.common: set[str] = set()
        #: Embeddings that were wrongly taken to be common to all samples.
        self.not_common: set[str] = set()
        self.calls = 0
        self._marked: list[weakref.ref[Tensor]] = []

        def intercept(_: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function in COMPOSITES and not compat.in_function_transform():
                result = COMPOSITES[function](*args, **kwargs or {})
                if result is not NotImplemented:
                    return result
            with compat.without_subclass_hooks():
                if function in _READS_LAYOUT:
                    return function(*args, **kwargs or {})
                return self._call(function, args, kwargs or {})

        members = {"__torch_function__": classmethod(intercept)}
        self._parameter_class = type("Parameter", (nn.Parameter,), members)
        self._tensor_class = type("Tensor", (Tensor,), members)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """This must span the backward pass too, in which checkpointed parts run again."""
        self.counts, self.shapes, self.computed = Counter(), [], set()
        try:
            for parameter in self._parameters.values():
                parameter.__class__ = self._parameter_class
            yield
        finally:
            self.listener = None
            for parameter in self._parameters.values():
                parameter.__class__ = nn.Parameter
            while self._marked:
                if (tensor := self._marked.pop()()) is not None:
                    tensor.__class__ = Tensor
                    vars(tensor).pop("stands_for", None)

    def adopt(self, name: str, parameter: nn.Parameter) -> None:
        """While watching, take on the whole parameter that the model runs on under this name."""
        if type(parameter) is nn.Parameter:
            self._parameters[name], parameter.__class__ = parameter, self._parameter_class
            self._uses[id(parameter)] = Use(Part(name, 0, shape_of(parameter)))

    def relay(self, lookup: Any, copy: Any) -> None:
        """ZeRO 3 hands on a copy of each module's result. That then stands for this lookup."""
        with compat.without_subclass_hooks():
            owner = (use := self._watched(lookup)) and use.part.owner
            if copy is not lookup and isinstance(owner, Computed) and owner.rows and copy.grad_fn:
                self._mark(copy, Use.looked_up(copy, owner.rows))

    def tap(self, name: str, input: Tensor, output: Tensor) -> Tensor:
        """Tap a linear layer whose weight cannot be watched."""
        site = Site("linear", [(output, layers.outer(True))], input, all_but(1))
        with compat.without_subclass_hooks():
            return self._tap(output, site, [Part(name, 0, (output.shape[-1], input.shape[-1]))])

    def _watched(self, tensor: Any) -> Use | None:
        kind = type(tensor)
        if kind is self._parameter_class:
            return self._uses.get(id(tensor))
        if kind is self._tensor_class:
            use, version = vars(tensor).get("stands_for", (None, None))
            return use if compat.version(tensor) == version and tensor.requires_grad else None
        return None

    def _mark(self, tensor: Tensor, use: Use) -> None:
        tensor.__class__ = self._tensor_class
        vars(tensor)["stands_for"] = use, compat.version(tensor)
        self._marked.append(weakref.ref(tensor))

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.calls += 1
        if function is torch.autograd.grad and self.listener is None:
            raise NestedGradientError
        if function in _CHANGES_GRADIENT and type(args[0]) is self._tensor_class:
            vars(args[0]).pop("stands_for", None)
        operands = args[:1] if function in _CASTS else (*args, *kwargs.values())
        given = (x for arg in operands for x in _items(arg))
        tensors = [(x, self._watched(x)) for x in given if isinstance(x, Tensor)]
        uses = [use for _, use in tensors if use]
        names = {name for use in uses for name in use.part.names}
        if not uses or compat.in_function_transform() or any(x.is_complex() for x, _ in tensors):
            self.touched |= names
            return function(*args, **kwargs)
        # Whether nothing else in the graph takes part, and whether no constant array does either.
        alone = all(use or not x.requires_grad for x, use in tensors)
        pure = alone and all(use.pure if use else not x.ndim for x, use in tensors)
        if (not pure or function in broadcast.EXPANDING) and not (alone and names <= self.common):
            if (output := self._by_rule(function, args, kwargs)) is not None:
                return output
            if expanded := self._expanded(function, args, kwargs):
                result = self._call(function, *_replaced(args, kwargs, expanded))
                dtype = broadcast.result_dtype([x for x, _ in tensors])
                widened = any(not x.ndim and id(x) in expanded for x, _ in tensors)
                casts = widened and dtype and function not in broadcast.EXPANDING
                return result.to(dtype) if casts and isinstance(result, Tensor) else result
        follows = alone and torch.is_grad_enabled()
        with self._keep_saved if follows else contextlib.nullcontext():
            result = function(*args, **kwargs)
        results = [x for x in _items(result) if isinstance(x, Tensor)]
        if results or function in _READS_VALUES:
            self.touched |= names
        for x in results if follows else ():
            if x.grad_fn and not x.is_complex() and x.layout is torch.strided:
                self._follow(function, args, tensors[0], uses, pure, x)
        return result

    def _follow(
        self,
        function: Any,
        args: Any,
        first: tuple[Tensor, Use | None],
        uses: list[Use],
        pure: bool,
        result: Tensor,
    ) -> None:
        """Say what a result of parameters and constants stands for."""
        if type(result) in (Tensor, self._tensor_class) and not self._watched(result):
            source, use = first
            same = use and args and source is args[0] and same_elements(function, args, use, result)
            pure = pure or not result.ndim
            self._mark(result, same or Use.computed(function, result, uses, pure))

    def _by_rule(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        site = None
        if function in RULES:
            with contextlib.suppress(TypeError):  # The call has options that the rule lacks.
                site = RULES[function](self._watched, *args, **kwargs)
        if not site:
            return None
        detached = {id(weight): weight.detach() for weight, _ in site.weights}
        if sum(id(arg) in detached for arg in (*args, *kwargs.values())) != len(site.weights):
            return None
        parts = [use.part for weight, _ in site.weights if (use := self._watched(weight))]
        if site.rule == "linear" and site.saved is not None:
            # With a detached weight, each slice of a transposed input gets a product of its own.
            detached[id(site.saved)] = site.saved.contiguous()
        args, kwargs = _replaced(args, kwargs, detached)
        output = self._tap(function(*args, **kwargs), site, parts)
        if site.rule == "embedding" and output.grad_fn and isinstance(parts[0].owner, str):
            assert site.saved is not None
            ids = site.saved
            is_data = self._is_in_batch(ids) and (ids.ndim < 2 or len(ids) > 1)
            if self.follows_lookups and not is_data and parts[0].owner not in self.not_common:
                self._mark(output, Use.looked_up(output, Rows(parts[0], ids, site.padding)))
        return output

    def _expanded(self, function: Any, args: Any, kwargs: dict[str, Any]) -> dict[int, Tensor]:
        """By id, the weights that this call would broadcast, expanded and tapped."""
        expanded: dict[int, Tensor] = {}
        try:
            operands, shape = broadcast.OPERANDS[function](*args, **kwargs)
        except (KeyError, TypeError):
            return expanded
        if any(x.layout is not torch.strided or x.is_nested for x in operands):
            return expanded
        others = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.requires_grad]
        has_samples = function in broadcast.EXPANDING or not all(
            (use := self._watched(x)) and use.pure for x in others
        )
        for weight in operands:
            use = self._watched(weight)
            if not use or (axes := broadcast.repeated_axes(weight, shape)) is None:
                continue
            grows = weight.numel() < math.prod(shape)
            if use.pure:
                wanted = grows or has_samples
            elif self.common.issuperset(use.part.names):
                wanted = grows
            else:
                wanted = broadcast.seems_common(function, use, weight, shape)
            if wanted and id(weight) not in expanded:
                site, use = broadcast.expansion(use, weight, shape, axes)
                expanded[id(weight)] = self._tap(weight.detach().expand(shape), site, [use.part])
        return expanded

    def _tap(self, output: Tensor, site: Site, parts: list[Part]) -> Tensor:
        rows = list(site.rows(output.ndim))
        names = [name for part in parts for name in part.names]
        makers = [(part, maker) for part, (_, maker) in zip(parts, site.weights)]
        self.dtypes.add(output.dtype)
        self.counts.update(names)
        self.touched.update(names)
        for name in names:
            self.rules[name].add(site.rule)
        self.shapes.append(tuple(output.shape[axis] for axis in rows))
        self.computed.update(n for x in parts if not isinstance(x.owner, str) for n in x.names)
        saved = None if site.saved is None else site.saved.detach()
        if saved is not None and site.rule in ("linear", "convolution", "experts"):
            saved = saved.to(output.dtype)  # as autocast has, which leaves the input free to change
        tapped = Tapped(site.rule, makers, rows, site.ends, names)
        return _Tap.apply(output, self.token, (self, tapped, saved))  # type: ignore[no-any-return, no-untyped-call]
