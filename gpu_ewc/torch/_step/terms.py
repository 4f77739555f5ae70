"""What a step asks of a penalty, and the passes that serve any diagonal one."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from gpu_ewc._arrays.buffers import Buffers
from gpu_ewc._ops import formulas
from gpu_ewc._state.quadratic import Quadratic
from gpu_ewc.torch._distributed import local, locals_of

#: A change to gradients, all of whose checks have been made.
Job = Callable[[], object]


class Group(NamedTuple):
    """Parameters with gradients, which an optimizer treats alike."""

    params: list[Tensor]
    sign: float = 1.0
    #: SGD's learning rate and weight decay if the step is to be damped, and otherwise 0.
    rate: float = 0.0
    decay: float = 0.0
    #: Where the learning rate has just risen: the earlier one, and the optimizer's state.
    risen: tuple[float, Mapping[Tensor, Any]] | None = None
    #: False where the gradients hold the penalty's already, and only the damping is left.
    pulls: bool = True
    #: This rank's part of each gradient, if an engine keeps them elsewhere than in `.grad`.
    values: Mapping[Tensor, Tensor] | None = None

    def scalars(self, strength: float, proximal: bool, scale: float = 1.0) -> tuple[float, ...]:
        """The numbers of the penalty's formula, for gradients that carry this loss scale."""
        if not proximal:
            return (self.sign * scale * strength,)
        return self.sign * scale, strength * self.pulls, self.rate * strength, self.decay

    def of(self, params: list[Tensor], pulls: bool = True) -> "Group":
        """Other parameters with these settings."""
        pulls = pulls and self.pulls
        return Group(params, self.sign, self.rate, self.decay, self.risen, pulls, self.values)

    def undamped(self) -> "Group":
        return Group(self.params, self.sign, values=self.values)

    def gradient(self, parameter: Tensor) -> Tensor:
        """This rank's part."""
        return self.values[parameter] if self.values else local(parameter.grad)

    def gradients(self) -> list[Tensor]:
        if self.values:
            return list(map(self.gradient, self.params))
        return locals_of([p.grad for p in self.params])


class Step(NamedTuple):
    """What holds for all the groups of one step."""

    strength: float
    #: A fused optimizer's gradients still carry a GradScaler's factor, and it may skip the step.
    scale: Tensor | None = None
    skipped: Tensor | None = None


class Terms(Protocol):
    """A penalty on the model as it is right now."""

    #: Whether it learns from the gradients, and so has to see them before others add to them.
    learns: bool

    @property
    def covered(self) -> Mapping[int, str]:
        """The name of the term that pulls on each parameter, by the parameter's id."""

    def matters(self, name: str) -> bool:
        """Whether this term can have any gradient."""

    def prepare(self, groups: Sequence[Group], step: Step) -> list[Job]:
        """Add the gradient to these groups', and damp those that have a rate."""

    def stiffness(self, parameter: Tensor) -> Tensor:
        """A diagonal bound on the curvature at λ = 1, in the shape of this rank's part."""


def groups_of(optimizer: Optimizer, damped: bool) -> list[Group]:
    groups = []
    for settings in optimizer.param_groups:
        sign, rate, decay, risen = -1.0 if settings.get("maximize") else 1.0, 0.0, 0.0, None
        if damped:
            rate, decay = float(settings["lr"]), float(settings["weight_decay"])
            earlier = settings.get("ewc_lr", rate)
            risen = (earlier, optimizer.state) if earlier < rate else None
        groups.append(Group(settings["params"], sign, rate, decay, risen))
    return groups


def note_rates(optimizer: Optimizer) -> None:
    """In the group, the last rate is saved with the optimizer."""
    for settings in optimizer.param_groups:
        if settings["momentum"]:
            settings["ewc_lr"] = float(settings["lr"])


def redamping(terms: Quadratic, group: Group, strength: float) -> list[Job]:
    """Momentum that was damped for a lower rate would now overshoot, so it is divided down."""
    if not group.risen:
        return []
    earlier, state = group.risen
    momenta = locals_of([state.get(p, {}).get("momentum_buffer") for p in group.params])
    redamp = terms[formulas.redamp]
    bound = redamp.bind((locals_of(group.params), momenta))
    return [functools.partial(redamp.run, bound, (earlier * strength, group.rate * strength))]


def diagonal_jobs(terms: Quadratic, group: Group, step: Step) -> list[Job]:
    """The step of a group whose parameters are those of `terms`, in their order."""
    columns, strength = (locals_of(group.params), group.gradients()), step.strength
    add = terms[formulas.add_proximal if group.rate else formulas.add_gradient]
    scalars = group.scalars(strength, bool(group.rate))
    job = functools.partial(add.run, add.bind(columns), scalars, step.scale)
    return [job, *redamping(terms, group, strength)]


def damp(group: Group, stiffnesses: list[Tensor], step: Step) -> None:
    """Damp gradients that hold their penalty already, with these in the place of F."""
    fisher = Buffers.of(stiffnesses, "stiffness")
    terms = Quadratic(fisher, fisher, 0.0, False, None)
    for job in diagonal_jobs(terms, group.of(group.params, pulls=False), step):
        job()


def padded(fisher: Tensor, parameter: Tensor) -> Tensor:
    """F in the shape of a parameter that may have grown."""
    extra = [new - old for new, old in zip(local(parameter).shape, fisher.shape)]
    return nn.functional.pad(fisher, [n for size in reversed(extra) for n in (0, size)])
