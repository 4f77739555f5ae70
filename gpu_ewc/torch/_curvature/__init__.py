"""What a kind of curvature has to provide. Each kind is one module or package in this one."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

from torch import Tensor, nn

from gpu_ewc._arrays.buffers import Buffers
from gpu_ewc._checkpoint.schema import Section
from gpu_ewc._ops.plan import Pass
from gpu_ewc._state.merging import Rule
from gpu_ewc.torch._distributed import Ranks, Sharding
from gpu_ewc.torch._step.terms import Terms
from gpu_ewc.torch._tracking import View


class Recipe(NamedTuple):
    """The settings by which tasks become a curvature."""

    rule: Rule
    #: The directions that are kept of a Kronecker factor.
    rank: int
    backend: str | None


class Curvature(Terms, Protocol):
    """All finished tasks as one quadratic on one `View`. It never changes, and knows no λ.

    It takes part in steps as `Terms`.
    """

    #: The kind, as `EWC` takes it and a checkpoint has it.
    name: str
    constant: float

    @property
    def shardings(self) -> Mapping[str, Sharding]:
        """How the state of each sharded parameter is spread."""

    @staticmethod
    def require(view: View) -> None:
        """Raise if the model has adapters that this kind cannot serve."""

    @staticmethod
    def estimate(model: nn.Module, batches: Iterable[Any], recipe: Recipe, **options: Any) -> Any:
        """One task's estimate."""

    @classmethod
    def merged(
        cls, old: Self | None, estimate: Any, view: View, recipe: Recipe, ranks: Ranks, spare: bool
    ) -> Self:
        """With one more task, anchored at the view's weights. A `spare` estimate may be used up."""

    @classmethod
    def read(
        cls,
        sections: Mapping[str, Section],
        settings: Mapping[str, Any],
        view: View,
        recipe: Recipe,
    ) -> Self:
        """From this rank's part of a checkpoint. It stays on the host until it is `fitted`."""

    def is_stale(self) -> bool:
        """Whether it has to be fitted again, although the view is current."""

    def fitted(self, view: View, names: Mapping[str, str]) -> Self:
        """Under these new names, on the devices and shards of this view."""

    def protected(self) -> Collection[str]: ...

    def sections(self) -> dict[str, Buffers]:
        """This rank's part of the state."""

    def settings(self) -> dict[str, Any]:
        """The rest of the state, as JSON values."""

    def fisher(self) -> Any:
        """In the form of an estimate. Under FSDP2 a diagonal is in DTensors."""

    def anchor(self) -> dict[str, Tensor]:
        """This rank's part of the anchors that are kept in full."""

    def value(self) -> Tensor:
        """Twice the penalty at λ = 1, over all ranks, with no wait for the device."""

    def gradients(self, params: Sequence[Tensor], strength: float, factor: Tensor) -> list[Tensor]:
        """This rank's part of factor × the penalty's gradient, for some covered parameters."""

    def measures(self) -> list[tuple[str, list[float]]]:
        """For each name, the sums of a `LayerReport`, over all ranks."""

    def fuses(self, parameter: Tensor) -> bool:
        """Whether `AdamW` can add this parameter's term in its own pass."""

    def adamw(self, params: Sequence[Tensor]) -> Pass:
        """That pass."""
