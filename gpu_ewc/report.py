"""What the penalty is doing, layer by layer."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from gpu_ewc._arrays.tree import KeyPath

_PLOTTED, _PRINTED = 40, 10


class Layer(NamedTuple):
    """One row of a `LayerReport`."""

    name: str
    parameters: int
    importance: float  # the mean of F
    distance: float  # ‖θ − θ*‖₂
    penalty: float
    share: float  # of the sum of the rows' penalties


class Measurement(NamedTuple):
    """One row of a `LayerReport`'s history."""

    step: int  # since the last consolidation
    drift: float  # a running mean of the estimates
    ewc_lambda: float  # in the steps before it


class LayerReport(list[Layer]):
    """A list of `Layer` rows in the model's order. It prints as a table, largest share first.

    Keys such as "fc.weight" group by module.

    Attributes
    ----------
    budget : float or None
        The forgetting budget, if there is one.
    history : sequence of Measurement
        Under a budget, the drift and λ over time.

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

    budget: float | None = None
    history: Sequence[Measurement] = ()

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
        if not self.history:
            return _table(rows)
        shown = self.history[:: -math.ceil(len(self.history) / _PRINTED)][::-1]
        steps = [[f"{x.step:,}", f"{x.drift:.3g}", f"{x.ewc_lambda:.3g}"] for x in shown]
        header = ["step", f"drift (budget {self.budget:g})", "λ"]
        return f"{_table(rows)}\n\n{_table([header, *steps])}"

    def plot(self, path: Any = None) -> Any:
        """Draw up to 40 layers with the largest shares, and any history of drift and λ.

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
        heights = [1.2 + 0.25 * len(rows), *[2.5] * bool(self.history)]
        figure = Figure(figsize=(11, sum(heights)), layout="constrained")
        grid: Any = figure.add_gridspec(len(heights), height_ratios=heights)
        panels = grid[0].subgridspec(1, 3).subplots(sharey=True)
        titles = "importance (mean F)", "distance from the anchor", "share of the penalty"
        for panel, title, field in zip(panels, titles, ("importance", "distance", "share")):
            values = [getattr(row, field) for row in rows]
            panel.barh(range(len(rows)), values, log=field == "importance" and any(values))
            panel.set_title(title)
        panels[0].set_yticks(range(len(rows)), [_shown(r.name) for r in rows], parse_math=False)
        panels[0].invert_yaxis()
        if len(rows) < len(self):
            figure.suptitle(f"The {len(rows)} of {len(self)} layers with the largest shares")
        if self.history:
            steps, drifts, strengths = zip(*self.history)
            left, right = grid[1].subgridspec(1, 2).subplots()
            left.plot(steps, drifts, ".-")
            left.axhline(self.budget, color="0.5", linestyle="dashed")
            left.set(title="drift, and the budget", xlabel="step", ylim=(0, None))
            right.semilogy(steps, strengths, ".-")
            right.set(title="λ", xlabel="step")
        if path is not None:
            figure.savefig(path)
        return figure


def _table(rows: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows))
    lines = ([name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in rows)
    return "\n".join(map("  ".join, lines))


def _shown(name: str) -> str:
    return name if name.isprintable() else repr(name)
