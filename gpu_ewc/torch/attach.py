"""Adding a penalty's gradient inside an optimizer's step."""

import abc
import sys
import weakref
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gpu_ewc import _settings
from gpu_ewc._tasks import Penalty
from gpu_ewc.torch import distributed
from gpu_ewc.torch._model import is_a

_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__


class Group(NamedTuple):
    """Parameters that an optimizer treats alike. `rate` is 0 unless the step is proximal."""

    params: list[Tensor]
    sign: float = 1.0
    rate: float = 0.0
    decay: float = 0.0
    #: Where the learning rate has just risen: the earlier one, and the optimizer's state.
    risen: tuple[float, Mapping[Tensor, Any]] | None = None

    def momenta(self, params: list[Tensor]) -> list[Tensor | None]:
        """The momentum buffers that were damped for a lower rate, and would now overshoot."""
        state = self.risen[1] if self.risen else {}
        return [distributed.local(state.get(p, {}).get("momentum_buffer")) for p in params]

    def redamp(self, penalty: Penalty, params: list[Tensor], strength: float) -> None:
        if self.risen:
            columns = list(map(distributed.local, params)), self.momenta(params)
            penalty.passes["redamp"](columns, (self.risen[0] * strength, self.rate * strength))


def groups_of(optimizer: Optimizer, proximal: bool) -> list[Group]:
    groups = []
    for settings in optimizer.param_groups:
        group = Group(settings["params"], -1.0 if settings.get("maximize") else 1.0)
        if proximal:
            group = group._replace(
                rate=float(settings["lr"]), decay=float(settings["weight_decay"])
            )
            if settings["momentum"]:  # In the group, the last rate is saved with the optimizer.
                earlier, settings["ewc_lr"] = settings.get("ewc_lr", group.rate), group.rate
                if earlier < group.rate:
                    group = group._replace(risen=(earlier, optimizer.state))
        groups.append(group)
    return groups


def gradients_of(names: tuple[str, ...], params: list[Tensor]) -> list[Tensor]:
    gradients: list[Any] = [p.grad for p in params]
    for name, gradient in zip(names, gradients):
        if gradient.layout is not torch.strided:
            raise TypeError(
                f"{name} has a sparse gradient, but the penalty's is dense. "
                "Build the layer with sparse=False."
            )
    return gradients


class Protector(abc.ABC):
    """What `EWC` and `OnlineEWC` share: a model, and the optimizers that they are attached to."""

    def __init__(self, model: nn.Module) -> None:
        self._attachments: weakref.WeakKeyDictionary[Optimizer, Attachment]
        self._attachments = weakref.WeakKeyDictionary()
        self._wrapper = model

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_attachments": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _attachments=weakref.WeakKeyDictionary())

    @abc.abstractmethod
    def _protect(self, groups: list[Group], optimizer: Optimizer | None) -> None:
        """Change the groups' gradients. A fused optimizer may hold their loss scale."""

    @abc.abstractmethod
    def _value(self) -> Tensor | float:
        """The penalty, outside autograd."""

    def attach(self, optimizer: Optimizer, *, proximal: bool | None = None) -> "Attachment":
        """Add the penalty's gradient in every `optimizer.step()`, after any clipping.

        Under SGD, `proximal` is on by default: the optimizer gets
        (g + λF(θ − θ*)) / (1 + lr·λF), which has the same minimum and is stable for every λ.
        """
        distributed.refuse_unsupported(self._wrapper, optimizer)
        while is_a(optimizer, "AcceleratedOptimizer"):
            optimizer = optimizer.optimizer  # type: ignore[attr-defined]
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be a torch Optimizer, not {type(optimizer).__name__}.")
        if isinstance(optimizer, torch.optim.SparseAdam):
            raise TypeError("SparseAdam takes only sparse gradients, but the penalty's is dense.")
        is_sgd = isinstance(optimizer, torch.optim.SGD)
        proximal = is_sgd if proximal is None else _settings.flag("proximal", proximal)
        if proximal and not is_sgd:
            raise ValueError(f"proximal=True needs SGD, not {type(optimizer).__name__}.")
        if existing := self._attachments.get(optimizer):
            if existing.hook is None:  # gpu_ewc's AdamW adds the penalty by itself.
                return existing
            raise RuntimeError("This optimizer is attached already. Call remove() on its handle.")
        require_shared_parameters(self._wrapper, optimizer)
        attachment = Attachment(self, optimizer, proximal)
        attachment.hook = optimizer.register_step_pre_hook(
            torch.compiler.disable(attachment.before_step)
        )
        return attachment

    def add_gradient(self) -> None:
        """Add the penalty's gradient to `.grad` now, for example before clipping.

        An attached optimizer's next step then does not add it again. Under a `GradScaler`, call
        this after `unscale_`.
        """
        groups: list[Group] = []
        served: set[int] = set()
        # Optimizers of earlier tasks may still be alive, so the newest one speaks for a parameter.
        attachments = list(self._attachments.items())
        for optimizer, attachment in reversed(attachments):
            for group in groups_of(optimizer, attachment.proximal):
                groups.append(
                    group._replace(params=[p for p in group.params if id(p) not in served])
                )
                served.update(map(id, group.params))
        self._protect(groups or [Group(list(self._wrapper.parameters()))], None)
        for optimizer, attachment in attachments:
            gradient = _first_gradient(optimizer)
            attachment.served = None if gradient is None else weakref.ref(gradient)


def _first_gradient(optimizer: Optimizer) -> Tensor | None:
    gradients = (p.grad for group in optimizer.param_groups for p in group["params"])
    return next((gradient for gradient in gradients if gradient is not None), None)


def require_shared_parameters(model: nn.Module, optimizer: Optimizer) -> None:
    distributed.reshard(model)
    held = {id(p) for group in optimizer.param_groups for p in group["params"]}
    if not any(id(p) in held for p in model.parameters()):
        raise ValueError(
            "The optimizer holds none of the model's parameters, so nothing would be protected. "
            "Engines that step on their own copies, such as DeepSpeed ZeRO, are not supported."
        )


class Attachment:
    """The link between a penalty and one optimizer. It can serve as a context manager."""

    def __init__(self, owner: Protector, optimizer: Optimizer, proximal: bool) -> None:
        self._owner, self._optimizer, self.proximal = owner, weakref.ref(optimizer), proximal
        self.hook: torch.utils.hooks.RemovableHandle | None = None
        #: One of the gradients that `add_gradient` has served since the last step.
        self.served: weakref.ref[Tensor] | None = None
        owner._attachments[optimizer] = self

    def remove(self) -> None:
        """Stop protecting this optimizer's steps."""
        if self.hook and (optimizer := self._optimizer()):
            self.hook.remove()
            if self._owner._attachments.get(optimizer) is self:
                del self._owner._attachments[optimizer]

    def __enter__(self) -> "Attachment":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def take_turn(self, optimizer: Optimizer) -> bool:
        """Whether the current gradients still lack the penalty."""
        served, self.served = self.served and self.served(), None
        return served is None or served is not _first_gradient(optimizer)

    def with_penalty(self, loss: Any, optimizer: Optimizer) -> Any:
        if loss is None:
            return None
        value = self._owner._value()
        value = -value if optimizer.param_groups[0].get("maximize") else value
        if isinstance(loss, Tensor):
            return loss + torch.as_tensor(value, dtype=loss.dtype, device=loss.device)
        return loss + float(value)

    def _add(self, optimizer: Optimizer) -> None:
        if self.take_turn(optimizer):
            require_shared_parameters(self._owner._wrapper, optimizer)
            self._owner._protect(groups_of(optimizer, self.proximal), optimizer)

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if _is_inner_step(optimizer):
            return None
        closure: Callable[[], Any] | None = kwargs.get("closure", (*args, None)[1])
        if not callable(closure):
            return self._add(optimizer)

        def protected_closure() -> Any:
            loss = closure()
            self._add(optimizer)
            return self.with_penalty(loss, optimizer)

        if "closure" in kwargs:
            return args, {**kwargs, "closure": protected_closure}
        return (args[0], protected_closure, *args[2:]), kwargs


def _is_inner_step(optimizer: Optimizer) -> bool:
    """Whether this is a subclass's `super().step()`, for which PyTorch runs the hooks again.

    The stack says so without a flag, which an exception in the step would leave set.
    """
    frame: FrameType | None = sys._getframe()
    depth = 0
    while frame:
        depth += frame.f_code is _STEP_WRAPPER and frame.f_locals["args"][0] is optimizer
        frame = frame.f_back
    return depth > 1
