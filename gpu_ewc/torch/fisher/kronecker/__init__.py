"""Kronecker factors of the Fisher of any PyTorch model. See docs/kronecker.md."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from gpu_ewc import _settings
from gpu_ewc.torch import _model
from gpu_ewc.torch._distributed import Ranks
from gpu_ewc.torch._tracking import View
from gpu_ewc.torch.fisher import request
from gpu_ewc.torch.fisher.kronecker.blocks import KroneckerFisher
from gpu_ewc.torch.fisher.kronecker.estimator import KroneckerEstimator
from gpu_ewc.torch.fisher.kronecker.factor import DAMPING
from gpu_ewc.torch.fisher.kronecker.sums import Sums


def kronecker_fisher(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    rank: int = 64,
    kind: str = "auto",
    log_likelihood: Callable[[Any, Any], Tensor] | None = None,
    distribution: Callable[[Any, Any], Distribution] | None = None,
    max_samples: int | None = None,
    generator: torch.Generator | None = None,
    parameters: Mapping[str, nn.Parameter] | None = None,
    process_group: Any = None,
    progress: bool = True,
) -> KroneckerFisher:
    """For each weight matrix, the factors A and G of its Fisher for one prediction.

    A is the mean of a aᵀ over the layer's input rows. G is Σ δ δᵀ over the gradients of its output
    rows, divided by the number of predictions. Both are found in one pass over the batches.

    Parameters
    ----------
    model : torch.nn.Module
        It runs with dropout off, and is left as it was.
    batches : iterable
        As in `diagonal_fisher`.
    rank : int
        The directions that are kept of each factor, beside the rest of its diagonal.
    parameters : dict, optional
        The parameters to estimate for, by name. By default the trainable ones, with each weight
        that has a LoRA adapter in the place of that adapter.
    kind, log_likelihood, distribution, max_samples, generator, process_group, progress
        As in `diagonal_fisher`.

    Returns
    -------
    KroneckerFisher
        For `EWC(..., curvature="kronecker").consolidate(fisher=...)`.

    Raises
    ------
    TypeError, ValueError
        As `diagonal_fisher` does.

    Examples
    --------
    >>> model = torch.nn.Linear(2, 2, bias=False)
    >>> _ = torch.nn.init.zeros_(model.weight)
    >>> (factors,) = kronecker_fisher(model, [torch.tensor([[2.0, 4.0]])]).blocks.values()
    >>> factors.inputs.dense().round(decimals=1)
    tensor([[[ 4.,  8.],
             [ 8., 16.]]])
    """
    rank = _settings.count("rank", rank, 1)
    asked = request.checked(
        model, batches, kind, log_likelihood, distribution, max_samples, generator
    )
    model = asked.objective.model
    view = View(model)
    targets = _model.checked_targets(view.trainable() if parameters is None else parameters)
    shapes = {name: view.shape_of(p) for name, p in targets.items()}
    ranks = Ranks.sharing(model, process_group or asked.replicas)
    sums = Sums(shapes, rank)
    with asked.running(targets, progress) as data:
        with ranks.together():
            estimator = KroneckerEstimator(asked.objective, targets, sums)
            estimator.run(data, asked.most)
        own = estimator.samples, estimator.predictions, estimator.kinds
        samples, predictions, kinds = zip(*ranks.gathered(own))
        count = max(1, sum(predictions))
        blocks = sums.blocks(ranks, count, lambda name: targets[name].device)
        diagonal = {
            name: total.to(targets[name].device) / count
            for name, total in estimator.diagonal(ranks).items()
        }
    diagonal = {name: x.add_(DAMPING * x.mean()) for name, x in diagonal.items() if x.numel()}
    peaks = [(block.name, x.outputs.trace().max()) for block, x in blocks.items()]
    request.check_result(sum(samples), [*peaks, *((n, x.max()) for n, x in diagonal.items())])
    info = {"method": "kronecker_fisher", "kind": asked.kind_of(kinds), "rank": rank}
    counts = {"samples": sum(samples), "predictions": sum(predictions), "products": sums.products}
    return KroneckerFisher(blocks, diagonal, shapes, info | counts)
