"""The interface of a backend, and the choice between the three."""

import functools
import importlib
import importlib.util
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, cast

from gpu_ewc import _settings
from gpu_ewc._arrays.libraries import Array, Layout, Library, wide
from gpu_ewc._ops.formulas import Formula

NAMES = ("cuda", "numba", "array_api")
_INSTALL_CUPY = 'Install the "cuda12" or "cuda13" extra, whichever matches your driver'


class Row(NamedTuple):
    """One parameter's arrays, one for each column of a formula, of which `shape` is visited."""

    slots: range  # where each array is in the lists that a Launch receives
    layouts: tuple[Layout, ...]
    shape: tuple[int, ...]


class Variant(NamedTuple):
    """A formula on one combination of dtypes: the unit of compilation."""

    formula: Formula
    dtypes: tuple[str, ...]

    @property
    def work(self) -> str:
        """The dtype of the arithmetic. Gradients do not widen it, so that F cannot overflow."""
        if self.formula.sums and not self.formula.checks:
            return "float64"
        columns = zip(self.formula.columns, self.dtypes)
        return wide(*(dtype for column, dtype in columns if column != "gradients"))


#: `launch(arrays, pointers, scalars, factor)` runs a prepared operation and returns its sum, if it
#: has one, as a float or a 0-d array. `pointers` holds the address of each array as an int64.
#: `factor` is None, or a 0-d tensor that multiplies the first scalar without leaving its device.
#: With an immutable library, the results replace their entries in `arrays`.
Launch = Callable[[list[Array], bytes, tuple[float, ...], Any], Any]


class Backend(Protocol):
    """Each backend is a module with these functions. Their input has been checked."""

    def prepare(self, variant: Variant, library: Library, rows: list[Row], single: bool) -> Launch:
        """Compile for non-empty rows on one device. `single` says the user gave one array."""

    def sum_squares(
        self, library: Library, samples: Array, total: Array, scale: float, keep: bool
    ) -> tuple[Array, Any]:
        """Set dense `total` to scale·Σ samples² over axis 0, plus its own value if `keep`.

        Returns the array that holds the result and, unless `keep`, whether that is not finite.
        """


@functools.cache
def load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))


def why_unusable(name: str) -> str | None:
    """Why a backend cannot run on this machine, or None where it can."""
    if name != "cuda":
        return None
    if importlib.util.find_spec("cupy") is None:
        return f"CuPy is not installed. {_INSTALL_CUPY}"
    try:
        cuda = importlib.import_module("cupy").cuda
        # Attributes 75 and 76 are the compute capability. `Device` would make a context to read it.
        ask, count = cuda.runtime.deviceGetAttribute, cuda.runtime.getDeviceCount()
        cards = [10 * ask(75, i) + ask(76, i) for i in range(count)]
        oldest = min(cuda.nvrtc.getSupportedArchs())
    except (ImportError, RuntimeError, OSError) as error:
        return f"CuPy cannot reach a GPU ({str(error).strip()})"
    if cards and (newest := max(cards)) < oldest:
        return (
            f"this CUDA compiles for compute capability {oldest / 10} and later, but the GPU has "
            f'compute capability {newest / 10}. The "cuda12" extra serves cards from 5.0 on'
        )
    return None if cards else "CuPy finds no GPU"


def check_name(backend: str | None) -> str | None:
    """Check the `backend` argument as far as that is possible without arrays."""
    if backend is not None and (
        reason := why_unusable(_settings.choice("backend", backend, NAMES))
    ):
        raise ValueError(f'backend="{backend}" cannot run here: {reason}.')
    return backend


@functools.cache
def choose(requested: str | None, library: Library, device: str) -> str:
    """The backend for arrays of `library` on `device`."""
    tuned = {"cpu": "numba", "cuda": "cuda"}.get(device.partition(":")[0])
    best = tuned if tuned and library.addressable else "array_api"
    if requested not in (None, best, "array_api"):
        raise ValueError(
            f'backend="{requested}" cannot serve {library.name} arrays on {device}. '
            f'Use backend="{best}", or leave it out.'
        )
    if requested is None and (reason := why_unusable(best)):
        warnings.warn(
            f"Tensors on {device} will use the slower array_api backend: {reason}.", stacklevel=2
        )
        return "array_api"
    return requested or best


def summary(requested: str | None, library: Library, layouts: Sequence[Layout]) -> str:
    """The name to report for a model, which may lie on several devices."""
    return min((choose(requested, library, layout.device) for layout in layouts), key=NAMES.index)
