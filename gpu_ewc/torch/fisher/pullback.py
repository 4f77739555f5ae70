"""The squares of gradients that have to be formed whole, a few samples at a time.

Those of computed tensors are, since the chain rule has to take them on to the parameters. So are
those of a parameter whose uses overlap in part.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional

from gpu_ewc.torch._distributed import shape_of
from gpu_ewc.torch._model import wide
from gpu_ewc.torch.fisher import terms
from gpu_ewc.torch.fisher.terms import Dense, Lookup, Term
from gpu_ewc.torch.fisher.uses import Computed, Part, Rows, roots_of

#: Gradients as [samples, elements], by what they are the gradients of.
_Gradients = dict[str | Computed, Tensor]
#: The elements that those of one turn may have together, if it takes more than one sample.
_BUDGET = 1 << 23


def chunks(
    shares: Sequence[tuple[Part, Term]], parameters: Mapping[str, Tensor]
) -> Iterator[tuple[Part, list[Term]]]:
    """Each parameter with the terms of some samples' gradients, until all samples have come."""
    names = {name for part, _ in shares for name in part.names}
    table = _large_table(shares)
    owners = {*names, *(part.owner for part, _ in shares)} - {table and table.owner}
    sizes = {
        x: (shape_of(parameters[x]) if isinstance(x, str) else x.shape).numel() for x in owners if x
    }
    dtype = max((wide(parameters[name]) for name in names), key=lambda dtype: dtype.itemsize)
    count, step = len(shares[0][1][0]), max(1, _BUDGET // max(1, sum(sizes.values())))

    def add(part: Part, values: Tensor) -> None:
        if (size := sizes[part.owner]) != values.shape[1]:
            values = functional.pad(values, (part.start, size - part.stop))
        found[part.owner] = found[part.owner] + values if part.owner in found else values

    for start in range(0, count, step):
        found: _Gradients = {}
        samples, rows = slice(start, start + step), list[Term]()
        for part, term in shares:
            if part == table and isinstance(term, Lookup):
                rows.append(Lookup(term.ids[samples], term.deltas[samples]))
            else:
                add(part, terms.whole(term, None if step >= count else samples, part.shape, dtype))
        computed = {x: found.pop(x) for x in list(found) if isinstance(x, Computed)}
        for root, values in _pulled_back(computed, parameters) if computed else ():
            if isinstance(root, str):
                add(Part(root, 0, shape_of(parameters[root])), values.to(dtype))
            elif root.rows and table:
                rows.append(_looked_up(root.rows, values.to(dtype)))
            elif root.rows:
                add(root.rows.table, _in_table(root.rows, values.to(dtype)))
        if table and rows:
            yield table, rows
        for name, values in found.items():
            yield Part(name, 0, (sizes[name],)), [Dense(values[:, None])]


def _large_table(shares: Sequence[tuple[Part, Term]]) -> Part | None:
    """The one table that all these come from, if it has more rows than a sample looks up."""
    tables, count = set(), 0
    for part, term in shares:
        for root in roots_of(part.owner):
            if isinstance(root, Computed) and root.rows:
                tables.add(root.rows.table)
                count += root.rows.ids.numel()
            elif isinstance(part.owner, str) and isinstance(term, Lookup):
                tables.add(part)
            else:
                return None
    table = tables.pop()
    return table if not tables and count < table.shape[0] else None


def _pulled_back(
    computed: Mapping[Computed, Tensor], parameters: Mapping[str, Tensor]
) -> list[tuple[str | Computed, Tensor]]:
    roots = list(dict.fromkeys(root for tensor in computed for root in tensor.roots))
    inputs = [get_gradient_edge(parameters[x]) if isinstance(x, str) else x.edge for x in roots]
    outputs = [tensor.edge for tensor in computed]
    vectors = [x.reshape(len(x), *tensor.shape).to(tensor.dtype) for tensor, x in computed.items()]

    def of_one(*vector: Tensor) -> dict[int, Tensor]:
        found = torch.autograd.grad(outputs, inputs, vector, retain_graph=True, allow_unused=True)
        reached = {k: x for k, x in enumerate(found) if x is not None}
        return {k: (x.to_dense() if x.is_sparse else x).reshape(-1) for k, x in reached.items()}

    (first, values), *others = computed.items()
    if first.is_pointwise and not others:  # One slope for each element serves all samples.
        slopes = of_one(torch.ones_like(vectors[0][0]))[0]
        return [(roots[0], functional.pad(values, (0, len(slopes) - values.shape[1])) * slopes)]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            results = torch.vmap(of_one)(*vectors)
    except RuntimeError:  # Some operations' gradients cannot be vectorised.
        each = [of_one(*vector) for vector in zip(*vectors)]
        results = {k: torch.stack([one[k] for one in each]) for k in each[0]}
    return [(roots[k], values) for k, values in results.items()]


def _looked_up(rows: Rows, values: Tensor) -> Lookup:
    """From the gradients of a lookup's result, the term of its table."""
    ids = rows.ids.flatten().long().expand(len(values), -1)
    deltas = values.view(*ids.shape, -1)
    padding = rows.padding
    return Lookup(ids, deltas if padding is None else deltas * (ids != padding)[..., None])


def _in_table(rows: Rows, values: Tensor) -> Tensor:
    """The same as whole gradients of the table, which is faster for a small one."""
    ids, deltas = _looked_up(rows, values)
    sums = values.new_zeros(rows.table.shape[0], deltas[:, 0].numel())
    terms.add_rows(sums, ids[0], deltas.transpose(0, 1).flatten(1))
    return sums.view(len(sums), len(ids), -1).transpose(0, 1).flatten(1)
