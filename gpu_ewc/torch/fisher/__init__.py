"""The diagonal Fisher of any PyTorch model. See docs/fisher.md."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from gpu_ewc._compat import torch as compat
from gpu_ewc.torch import _distributed, _model
from gpu_ewc.torch._distributed import Ranks, Sharding
from gpu_ewc.torch.fisher import request
from gpu_ewc.torch.fisher.estimator import Estimator
from gpu_ewc.torch.fisher.objective import PER_SAMPLE
from gpu_ewc.torch.fisher.sharded import ShardedEstimator


class Fisher(dict[str, Tensor]):
    """A dict of each parameter's Fisher, which knows how it was estimated.

    Attributes
    ----------
    routes : dict of str
        For each parameter, the fast rules that served it, "per-sample", "unused" or, if it
        is used but no gradient reaches it, "no gradient".
    info : dict
        The method, and the kind and the number of samples or steps.
    """

    routes: dict[str, str]
    info: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # which torch.load accepts


def _fisher(values: Mapping[str, Tensor], routes: dict[str, str], **info: Any) -> Fisher:
    fisher = Fisher(values)
    fisher.routes, fisher.info = routes, info
    return fisher


def diagonal_fisher(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    kind: str = "auto",
    log_likelihood: Callable[[Any, Any], Tensor] | None = None,
    distribution: Callable[[Any, Any], Distribution] | None = None,
    max_samples: int | None = None,
    generator: torch.Generator | None = None,
    parameters: Mapping[str, nn.Parameter] | None = None,
    process_group: Any = None,
    progress: bool = True,
) -> Fisher:
    """The mean over samples of the squared per-sample gradient of the log-likelihood.

    Parameters
    ----------
    model : torch.nn.Module
        It runs with dropout off, and is left as it was.
    batches : iterable
        Each batch is `(inputs, targets)`, inputs alone, or a Hugging Face mapping.
    kind : {"auto", "exact", "sampled", "empirical"}
        Where the labels come from: the expectation over the model's own classes, a draw from the
        model, or the data. "auto" is exact up to 32 positions × classes, and sampled above that.
    log_likelihood : callable, optional
        `log_likelihood(model, batch)` gives one value for each sample, for the empirical Fisher of
        any loss. The batch may then be anything.
    distribution : callable, optional
        `distribution(model, batch)` says what the model predicts, wherever that is not softmax
        logits with the classes last. Its first batch axis is the sample, and any others are that
        sample's independent predictions. The batch may then be anything.
    max_samples : int, optional
        Stop after this many samples, on each rank.
    generator : torch.Generator, optional
        The source of sampled labels.
    parameters : dict, optional
        The parameters to estimate for, by name, frozen or not. By default the trainable ones.
    process_group : optional
        The ranks whose samples are averaged together, each from its own batches. By default those
        of the model's DDP wrapper, FSDP2 mesh or DeepSpeed engine, if it has one.
    progress : bool
        Whether a run of more than a few seconds shows a progress bar.

    Returns
    -------
    Fisher
        A tensor for each parameter, by name, in at least float32.

    Raises
    ------
    TypeError, ValueError
        If a batch or the output cannot be read, the samples affect each other, or the Fisher is not
        finite or is zero everywhere.

    Examples
    --------
    >>> model = torch.nn.Linear(2, 2, bias=False)
    >>> _ = torch.nn.init.zeros_(model.weight)
    >>> fisher = diagonal_fisher(model, [torch.tensor([[2.0, 4.0]])])
    >>> fisher["weight"].round(decimals=4)
    tensor([[1., 4.],
            [1., 4.]])
    >>> fisher.routes
    {'weight': 'linear'}
    """
    asked = request.checked(
        model, batches, kind, log_likelihood, distribution, max_samples, generator
    )
    objective, max_samples = asked.objective, asked.most
    model, process_group = objective.model, process_group or asked.replicas
    targets = _model.trainable(model) if parameters is None else dict(parameters)
    with asked.running(targets, progress) as data:
        estimator: Estimator
        if (ranks := Ranks.sharding(model)).groups:
            estimator = ShardedEstimator(objective, targets)
            estimator.run(data, max_samples)
            sums = estimator.totals.result()
        else:
            ranks = Ranks(
                [process_group] if process_group else [], _distributed.compute_device(model)
            )
            with ranks.together():
                estimator = Estimator(objective, targets)
                estimator.run(data, max_samples)
            sums = estimator.totals.result()
            for total in sums.values() if process_group else ():
                torch.distributed.all_reduce(total, group=process_group)
        found = {name: total.max() for name, total in sums.items() if total.numel()}
        peaks = list(zip(found, _model.on_host(list(found.values()))))
        own = estimator.samples, estimator.kinds, dict(estimator.routes), peaks
        counts, kinds, routes, all_peaks = zip(*ranks.gathered(own))
        request.check_result(sum(counts), [item for each in all_peaks for item in each])
        compat.divide_each(list(sums.values()), sum(counts))
    return _fisher(
        {n: s.join(t) if (s := Sharding.of(targets[n])) else t for n, t in sums.items()},
        {
            n: _route({r for each in routes for r in each.get(n, ())}, n in estimator.touched)
            for n in sums
        },
        method="diagonal_fisher",
        kind=asked.kind_of(kinds),
        samples=sum(counts),
    )


def _route(rules: set[str], touched: bool) -> str:
    if not rules:
        return "no gradient" if touched else "unused"
    return PER_SAMPLE if PER_SAMPLE in rules else " + ".join(sorted(rules))


def fisher_from_optimizer(model: nn.Module, optimizer: torch.optim.Optimizer) -> Fisher:
    """Adam's bias-corrected second moment, as a free estimate of the empirical Fisher.

    It averages squares of *batch mean* gradients. Near a minimum that is about the Fisher divided
    by the batch size, so λ has to be larger by that factor.

    Parameters
    ----------
    model : torch.nn.Module
    optimizer : torch.optim.Optimizer
        Adam or one of its kin, which has trained the model.

    Returns
    -------
    Fisher
        A tensor for each trainable parameter, by name.

    Raises
    ------
    ValueError
        If the optimizer holds no second moment for the model's parameters.

    Examples
    --------
    >>> model = torch.nn.Linear(1, 1, bias=False)
    >>> optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.5))
    >>> model(torch.tensor([3.0])).backward()
    >>> optimizer.step()
    >>> fisher_from_optimizer(model, optimizer)
    {'weight': tensor([[9.]])}
    """
    groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
    values, routes, steps = {}, {}, 0
    for name, parameter in _model.trainable(_model.unwrap(model)).items():
        state = optimizer.state.get(parameter, {})
        if "exp_avg_sq" in state and "betas" in groups[id(parameter)]:
            step, beta = int(state["step"]), float(groups[id(parameter)]["betas"][1])
            values[name] = state["exp_avg_sq"].to(_model.wide(parameter)) / (
                1 - beta ** max(step, 1)
            )
            routes[name], steps = "optimizer", max(steps, step)
        else:
            values[name] = torch.zeros_like(parameter, dtype=_model.wide(parameter))
            routes[name] = "unused"
    if not steps:
        raise ValueError(
            f"This {type(optimizer).__name__} holds no second moment for the model's parameters. "
            "It has to be Adam or one of its kin, and to have taken a step."
        )
    return _fisher(values, routes, method="fisher_from_optimizer", steps=steps)
