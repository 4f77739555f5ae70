"""What a kind of curvature has to provide. Each kind is one module of this package."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Protocol, Self

from torch import Tensor

from gpu_ewc._arrays.buffers import Buffers
from gpu_ewc._checkpoint.schema import Section
from gpu_ewc._ops.plan import Pass
from gpu_ewc._state.merging import Rule
from gpu_ewc.torch._distributed import Ranks, Sharding
from gpu_ewc.torch._step.terms import Terms
from gpu_ewc.torch._tracking import View


class Curvature(Terms, Protocol):
    """All finished tasks as one quadratic on one `View`. It never changes, and knows no λ.

    It takes part in steps as `Terms`.
    """

    #: `estimate(model, batches, parameters=..., **options)` gives one task's estimate.
    estimate: ClassVar[Callable[..., Mapping[str, Any]]]
    constant: float
    #: How the state of each sharded parameter is spread.
    shardings: Mapping[str, Sharding]

    @classmethod
    def merged(
        cls,
        old: Self | None,
        estimate: Mapping[str, Any],
        view: View,
        rule: Rule,
        backend: str | None,
        ranks: Ranks,
        spare: bool,
    ) -> Self:
        """With one more task, anchored at the view's weights. A `spare` estimate may be used up."""

    @classmethod
    def read(
        cls, sections: Mapping[str, Section], constant: float, view: View, backend: str | None
    ) -> Self:
        """From this rank's part of a checkpoint. It stays on the host until it is `fitted`."""

    def fitted(self, view: View, names: Mapping[str, str]) -> Self:
        """Under these new names, on the devices and shards of this view."""

    def protected(self) -> Collection[str]: ...

    def sections(self) -> dict[str, Buffers]:
        """This rank's part of the state."""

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
