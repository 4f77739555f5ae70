"""Watching a model's parameters, and tapping the output of each use that has a fast rule.

A tapped call gets detached weights, so autograd skips their gradients. Any other use leaves the
parameter in the graph, where it is found and sent down the per-sample route.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpu_ewc._compat import torch as compat
from gpu_ewc.torch.fisher import rules
from gpu_ewc.torch.fisher.rules import Maker, Site, Use

_READS_VALUES = {
    getattr(Tensor, name)
    for name in ("item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__")
}


def _items(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else (value,)


class Tapped(NamedTuple):
    """A Site with the names of its parameters in place of its tensors."""

    rule: str
    makers: list[tuple[str, Maker]]
    rows: list[int]


class NestedGradientError(RuntimeError):
    """The forward pass takes a gradient of its own."""


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, token: Tensor, details: tuple[Any, ...]) -> Tensor:
        ctx.watcher, ctx.tapped, saved, in_place = details
        ctx.save_for_backward(saved)  # so that checkpointing frees and recomputes it
        ctx.set_materialize_grads(False)
        if in_place:
            ctx.mark_dirty(output)
            return output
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


def _as_plain(tensor: Tensor, protocol: Any) -> Any:
    with compat.without_subclass_hooks():
        return tensor.detach().__reduce_ex__(protocol)


class Watcher:
    """Sees every PyTorch call on the parameters, by giving them a subclass for a while."""

    def __init__(self, parameters: Mapping[str, nn.Parameter]) -> None:
        self._parameters = {n: p for n, p in parameters.items() if type(p) is nn.Parameter}
        self._uses = {id(p): Use(name, p.shape) for name, p in self._parameters.items()}
        #: Every tap depends on this, so asking for its gradient runs them all.
        self.token = torch.zeros((), requires_grad=True)
        #: Called in the backward pass with each tap, its output's gradient and its saved tensor.
        self.listener: Callable[[Tapped, Tensor, Tensor | None], None] | None = None
        #: Of the latest forward pass: the taps on each parameter, and the shapes of their rows.
        self.counts: Counter[str] = Counter()
        self.shapes: list[tuple[int, ...]] = []
        #: Of all passes: the dtypes of the taps' outputs, and the parameters that were read.
        self.dtypes: set[torch.dtype] = set()
        self.touched: set[str] = set()
        self.calls = 0

        def intercept(_: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            with compat.without_subclass_hooks():
                return self._call(function, args, kwargs or {})

        members = {"__torch_function__": classmethod(intercept)}
        self._parameter_class = type("Parameter", (nn.Parameter,), members)
        self._tensor_class = type("Tensor", (Tensor,), members | {"__reduce_ex__": _as_plain})

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """This must span the backward pass too, in which checkpointed parts run again."""
        self.counts, self.shapes = Counter(), []
        try:
            for parameter in self._parameters.values():
                parameter.__class__ = self._parameter_class
            yield
        finally:
            self.listener = None
            for parameter in self._parameters.values():
                parameter.__class__ = nn.Parameter

    def _watched(self, tensor: Any) -> Use | None:
        kind = type(tensor)
        if kind is self._parameter_class:
            return self._uses.get(id(tensor))
        if kind is self._tensor_class:
            use, version = vars(tensor)["stands_for"]
            return use if compat.version(tensor) == version else None
        return None

    def _standing_for(self, use: Use, tensor: Tensor) -> Tensor:
        marked: Tensor = tensor.as_subclass(self._tensor_class)
        vars(marked)["stands_for"] = use, compat.version(marked)
        return marked

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        site, self.calls = None, self.calls + 1
        if (rule := rules.RULES.get(function)) and not compat.in_function_transform():
            with contextlib.suppress(TypeError):  # The call has options that the rule lacks.
                site = rule(self._watched, *args, **kwargs)
        if site and not any(isinstance(arg, Tensor) and arg.is_complex() for arg in args):
            taken = {id(tensor) for tensor, _ in site.weights}
            if sum(id(arg) in taken for arg in (*args, *kwargs.values())) == len(site.weights):
                return self._tap(function, args, kwargs, site, taken)
        result = function(*args, **kwargs)
        if function in _READS_VALUES or any(isinstance(x, Tensor) for x in _items(result)):
            given = (x for arg in (*args, *kwargs.values()) for x in _items(arg))
            self.touched.update(found.name for x in given if (found := self._watched(x)))
        use = self._watched(args[0]) if args and type(result) is Tensor else None
        use = use and rules.derived(function, args, use, result)
        return self._standing_for(use, result) if use else result

    def _tap(
        self, function: Any, args: Any, kwargs: dict[str, Any], site: Site, taken: set[int]
    ) -> Tensor:
        def detach(arg: Any) -> Any:
            return arg.detach() if id(arg) in taken else arg

        uses = [(use, maker) for x, maker in site.weights if (use := self._watched(x))]
        output: Tensor = function(*map(detach, args), **{k: detach(v) for k, v in kwargs.items()})
        rows = list(site.rows(output.ndim))
        self.dtypes.add(output.dtype)
        tapped = Tapped(site.rule, [(use.name, maker) for use, maker in uses], rows)
        self.counts.update(name for name, _ in tapped.makers)
        self.touched.update(name for name, _ in tapped.makers)
        self.shapes.append(tuple(output.shape[axis] for axis in rows))
        saved = None if site.saved is None else site.saved.detach()
        if saved is not None and site.rule in ("linear", "convolution"):
            saved = saved.to(output.dtype)  # as autocast has, which leaves the input free to change
        details = self, tapped, saved, function is Tensor.add_
        output = _Tap.apply(output, self.token, details)  # type: ignore[no-untyped-call]
        if function is functional.embedding:
            return self._standing_for(uses[0][0]._replace(ids=saved, padding=site.padding), output)
        return output
