"""Checks of every value in a model's worth of arrays."""

from gpu_ewc._arrays.buffers import Buffers
from gpu_ewc._arrays.tree import label
from gpu_ewc._ops import formulas
from gpu_ewc._ops.formulas import Formula
from gpu_ewc._ops.plan import Pass

NO_FISHER = "holds a negative or non-finite value, which no Fisher can."
NOT_FINITE = "holds NaN or infinity, but every value must be finite."
OVERFLOWS = "would overflow with this task added. Scale the Fishers down, and λ up to match."
ZERO = "The Fisher is zero everywhere, so it would protect nothing."


def require(
    check: Formula, columns: list[Buffers], name: str, problem: str, backend: str | None
) -> None:
    """Raise if a check fails, with the first array for which it does."""
    backend = backend if columns[0].placed else None
    if Pass(check, (), columns, backend, once=True).total() != 0:
        for key in columns[0].structure.keys:
            if Pass(check, (), [x.subset([key]) for x in columns], backend, once=True).total() != 0:
                raise ValueError(f"{label(name, key)} {problem}")


def require_fisher(buffers: Buffers, name: str, backend: str | None) -> None:
    require(formulas.check_fisher, [buffers], name, NO_FISHER, backend)


def require_finite(buffers: Buffers, name: str, backend: str | None) -> None:
    require(formulas.check_finite, [buffers], name, NOT_FINITE, backend)
