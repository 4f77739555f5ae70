"""What the penalty is doing, layer by layer."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from gpu_ewc._arrays.tree import KeyPath

_PLOTTED = 40


class Layer(NamedTuple):
    """One row of a `LayerReport`."""

    name: str
    parameters: int
    importance: float  # the mean of F
    distance: float  # ‖θ − θ*‖₂
    penalty: float
    share: float  # of the sum of the rows' penalties


class LayerReport(list[Layer]):
    """A list of `Layer` rows in the model's order. It prints as a table, largest share first.

    Keys such as "fc.weight" group by module.

    Examples
    --------
    >>> from gpu_ewc import ElasticWeightConsolidation
    >>> ewc = ElasticWeightConsolidation(2.0)
    >>> ewc.set_fisher({"fc.weight": [1.0, 3.0], "fc.bias": [2.0], "head": [1.0]})
    >>> ewc.consolidate({"fc.weight": [0.0, 0.0], "fc.bias": [0.0], "head": [0.0]})
    >>> print(ewc.report({"fc.weight": [0.0, 1.0], "fc.bias": [0.0], "head": [1.0]}))
    layer  parameters  importance  distance  penalty  share
    fc              3           2         1        3  75.0%
    head            1           1         1        1  25.0%
    """

    @classmethod
    def of(cls, sums: Iterable[tuple[Any, Sequence[float]]], strength: float) -> "LayerReport":
        """Group sums over arrays into layers.

        Parameters
        ----------
        sums : iterable
            For each array its key, and its size, Σ F, Σ (θ − θ*)² and Σ F (θ − θ*)².
        strength : float
            λ.

        Returns
        -------
        LayerReport
        """
        layers: dict[str, list[Sequence[float]]] = defaultdict(list)
        for key, values in sums:
            text = ".".join(map(str, key)) if isinstance(key, KeyPath) else str(key)
            name = "all" if key is None else text.rpartition(".")[0] or text
            layers[name].append(values)
        totals = {name: list(map(sum, zip(*parts))) for name, parts in layers.items()}
        whole = sum(values[3] for values in totals.values()) or math.inf
        return cls(
            Layer(name, int(n), f / max(n, 1), math.sqrt(d), strength / 2 * p, p / whole)
            for name, (n, f, d, p) in totals.items()
        )

    def _largest_first(self) -> list[Layer]:
        return sorted(self, key=lambda row: (-row.share, -row.importance))

    def __str__(self) -> str:
        rows = [["layer", *Layer._fields[1:]]]
        for row in self._largest_first():
            numbers = (f"{value:.3g}" for value in row[2:5])
            rows.append([_shown(row.name), f"{row.parameters:,}", *numbers, f"{row.share:.1%}"])
        first, *widths = (max(map(len, column)) for column in zip(*rows))
        lines = ([name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in rows)
        return "\n".join(map("  ".join, lines))

    def plot(self, path: Any = None) -> Any:
        """Draw up to 40 layers with the largest shares.

        Parameters
        ----------
        path : str or os.PathLike, optional
            Where to save the figure.

        Returns
        -------
        matplotlib.figure.Figure

        Raises
        ------
        ImportError
            If matplotlib is not installed.
        """
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise ImportError('Plots need matplotlib: install the "plot" extra.') from None
        shown = set(self._largest_first()[:_PLOTTED])
        rows = [row for row in self if row in shown]
        figure = Figure(figsize=(11, 1.2 + 0.25 * len(rows)), layout="constrained")
        panels = figure.subplots(1, 3, sharey=True)
        titles = "importance (mean F)", "distance from the anchor", "share of the penalty"
        for panel, title, field in zip(panels, titles, ("importance", "distance", "share")):
            values = [getattr(row, field) for row in rows]
            panel.barh(range(len(rows)), values, log=field == "importance" and any(values))
            panel.set_title(title)
        panels[0].set_yticks(range(len(rows)), [_shown(r.name) for r in rows], parse_math=False)
        panels[0].invert_yaxis()
        if len(rows) < len(self):
            figure.suptitle(f"The {len(rows)} of {len(self)} layers with the largest shares")
        if path is not None:
            figure.savefig(path)
        return figure


def _shown(name: str) -> str:
    return name if name.isprintable() else repr(name)
