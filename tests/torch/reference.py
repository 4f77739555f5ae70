"""The Fisher by its definition: a float64 loop over samples, with plain autograd."""

import copy

import torch


def loop(model, samples, kind="empirical"):
    """`samples` are (function from a model to [positions, classes] logits, labels).

    With kind="values" the function gives the log-likelihood itself.
    """
    # A pruned layer keeps its masked weight, which cannot be copied and is made anew anyway.
    made = [x for m in model.modules() for x in vars(m).values() if torch.is_tensor(x)]
    model = (
        copy.deepcopy(model, {id(x): x.detach() for x in made if x.grad_fn}).cpu().double().eval()
    )
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    totals = {name: torch.zeros_like(p) for name, p in parameters.items()}
    for run, labels in samples:
        if kind == "values":
            terms = [(1.0, run(model).sum())]
        else:
            output = run(model)
            log_p = output.reshape(-1, output.shape[-1]).double().log_softmax(1)
            labels = torch.zeros(len(log_p)).long() if labels is None else labels.flatten()
            log_p, labels = log_p[labels != -100], labels[labels != -100]
            terms = [(1.0, log_p.gather(1, labels[:, None]).sum())]
            if kind == "exact":
                terms = [(value.exp().item(), value) for value in log_p.flatten()]
        for weight, value in terms:
            model.zero_grad()
            value.backward(retain_graph=True)
            for name, parameter in parameters.items():
                if parameter.grad is not None:
                    totals[name] += weight * parameter.grad.to_dense() ** 2
    return {name: total / len(samples) for name, total in totals.items()}


def rows(x, y):
    x = x.double() if x.is_floating_point() else x
    return [(lambda model, i=i: model(x[i : i + 1]), y[i]) for i in range(len(x))]


def batched(size, *tensors):
    return list(zip(*(tensor.split(size) for tensor in tensors)))


def assert_matches(fisher, expected, tolerance=1e-4):
    """Tensor by tensor. One whose true gradient is zero holds only rounding errors."""
    assert list(fisher) == list(expected)
    floor = tolerance * 1e-6 * max(values.norm() for values in expected.values())
    for name, values in expected.items():
        assert fisher[name].shape == values.shape
        error = (fisher[name].cpu().double() - values).norm()
        assert error <= tolerance * values.norm() + floor, f"{name}: {error / values.norm():.1e}"


def slow(fisher):
    return {name for name, route in fisher.routes.items() if route == "per-sample"}
