"""Recurrent layers, written out as the linear layers that they consist of.

PyTorch's own kernel gives the states. The gates of all steps then follow from two linear layers,
on the inputs and on the states before each step, and those have a rule. What is left is to take
the gradient back through time to these layers' outputs, without any gradient of a weight.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gpu_ewc._compat.torch import no_autocast
from gpu_ewc.torch._model import wide
from gpu_ewc.torch.fisher.rules.site import NestedGradientError


class _Steps(NamedTuple):
    """The rows are those of each step in turn. A step has the first `sizes[t]` of the samples."""

    sizes: list[int]
    reverse: bool

    def each(self, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
        """These tensors' rows for each step, in the order in which the layer takes the steps."""
        steps = list(zip(*(tensor.split(self.sizes) for tensor in tensors)))
        return steps[::-1] if self.reverse else steps

    def before(self, initial: Tensor, states: Tensor) -> Tensor:
        """For each row of `states`, the state that its step started from."""
        initial, count = initial.to(states.dtype), self.sizes[0]
        if self.sizes[-1] == count:
            return torch.cat(
                [states[count:], initial] if self.reverse else [initial, states[:-count]]
            )
        pieces, last = [], initial[:0]
        for (now,) in self.each(states):
            pieces.append((last[: len(now)], initial[len(last) : len(now)]))
            last = now
        return torch.cat([x for pair in (pieces[::-1] if self.reverse else pieces) for x in pair])


# A layer's slopes are what its backward pass multiplies by. The first is [rows, gates, width].


def _tanh_slopes(states: Tensor, *_: Any) -> list[Tensor]:
    return [(1 - states.square())[:, None]]


def _relu_slopes(states: Tensor, *_: Any) -> list[Tensor]:
    return [(states > 0).to(states.dtype)[:, None]]


def _gru_slopes(_: Tensor, before: Tensor, of_x: Tensor, of_h: Tensor, *__: Any) -> list[Tensor]:
    """Those of the state's gates, of the state before, and of the input's last gate."""
    of_x, of_h = of_x.unflatten(1, (3, -1)), of_h.unflatten(1, (3, -1))
    reset, keep = (of_x[:, :2] + of_h[:, :2]).sigmoid_().unbind(1)
    new = torch.addcmul(of_x[:, 2], reset, of_h[:, 2]).tanh_()
    gates, of_new = torch.empty_like(of_h), _through_tanh(1 - keep, new)
    torch.mul(of_new, reset, out=gates[:, 2])
    _through_sigmoid(of_new * of_h[:, 2], reset, gates[:, 0])
    _through_sigmoid(before - new, keep, gates[:, 1])
    return [gates, keep, of_new]


def _lstm_slopes(
    _: Tensor, __: Tensor, of_x: Tensor, of_h: Tensor, steps: _Steps, initial: Tensor
) -> list[Tensor]:
    """Those of the gates, of the cell before and of the cell, and the unprojected state."""
    values = (of_x + of_h).unflatten(1, (4, -1))
    enter, keep, new, leave = values.unbind(1)
    enter.sigmoid_(), keep.sigmoid_(), new.tanh_(), leave.sigmoid_()
    cells, last = enter * new, initial
    for cell, kept in steps.each(cells, keep):
        if len(last) != len(cell):
            last = torch.cat([last[: len(cell)], initial[len(last) : len(cell)]])
        last = cell.addcmul_(kept, last)
    gates = torch.empty_like(values)
    _through_sigmoid(new, enter, gates[:, 0])
    _through_sigmoid(steps.before(initial, cells), keep, gates[:, 1])
    _through_tanh(enter, new, gates[:, 2])
    _through_sigmoid(cells.tanh_(), leave, gates[:, 3])
    return [gates, keep.clone(), _through_tanh(leave, cells), cells.mul_(leave)]


def _through_sigmoid(factor: Tensor, value: Tensor, out: Tensor) -> Tensor:
    """factor · value · (1 − value)"""
    return torch.ops.aten.sigmoid_backward.grad_input(factor, value, grad_input=out)  # type: ignore[no-any-return]


def _through_tanh(factor: Tensor, value: Tensor, out: Tensor | None = None) -> Tensor:
    """factor · (1 − value²)"""
    out = torch.empty_like(value) if out is None else out
    return torch.ops.aten.tanh_backward.grad_input(factor, value, grad_input=out)  # type: ignore[no-any-return]


_SLOPES: dict[Any, Callable[..., list[Tensor]]] = {
    torch.rnn_tanh: _tanh_slopes,
    torch.rnn_relu: _relu_slopes,
    torch.gru: _gru_slopes,
    torch.lstm: _lstm_slopes,
}


class _Known(NamedTuple):
    """What one direction of one layer has worked out outside autograd."""

    function: Any
    steps: _Steps
    results: list[Tensor]  # the states, the last state and an LSTM's last cell
    weights: list[Tensor]  # on the state and, if there is one, of an LSTM's projection
    slopes: list[Tensor]


class _Recurrence(torch.autograd.Function):
    """Joins the known results to the linear layers' outputs and the initial states."""

    @staticmethod
    def forward(ctx: Any, known: _Known, of_x: Tensor, *_: Tensor | None) -> tuple[Tensor, ...]:
        ctx.function, ctx.steps, ctx.count = known.function, known.steps, len(known.weights)
        ctx.rows = of_x.shape[:-1]
        ctx.save_for_backward(*known.weights, *known.slopes)
        return tuple(result.detach() for result in known.results)

    @staticmethod
    def backward(ctx: Any, *deltas: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NestedGradientError
        saved = ctx.saved_tensors
        weights, slopes = saved[: ctx.count], saved[ctx.count :]
        layout = torch.contiguous_format
        states, *last = (x.to(slopes[0].dtype, memory_format=layout, copy=True) for x in deltas)
        states, gates = states.flatten(0, -2), torch.empty_like(slopes[0])
        with no_autocast():
            back = _lstm_back if ctx.function is torch.lstm else _back
            back(ctx.steps, states, gates, last, [x.to(gates.dtype) for x in weights], slopes)
        of_x = gates
        if ctx.function is torch.gru:
            of_x = torch.cat([gates[:, :2], (states * slopes[2])[:, None]], 1)
        results = [x.view(*ctx.rows, -1) for x in (of_x, gates, states)]
        return None, *results[:2], results[2] if ctx.count > 1 else None, *last


def _back(
    steps: _Steps,
    states: Tensor,
    gates: Tensor,
    last: list[Tensor],
    weights: list[Tensor],
    slopes: Sequence[Tensor],
) -> None:
    """Fill in the gradients of `gates`. That of the `last` state becomes the initial one's."""
    rows = steps.each(states, states[:, None], gates, gates.flatten(1), *slopes[:2])
    for state, column, gate, flat, slope, *keep in reversed(rows):
        carried = last[0][: len(state)]
        state += carried
        torch.mul(slope, column, out=gate)
        torch.mm(flat, weights[0], out=carried)
        if keep:
            carried.addcmul_(state, keep[0])


def _lstm_back(
    steps: _Steps,
    states: Tensor,
    gates: Tensor,
    last: list[Tensor],
    weights: list[Tensor],
    slopes: Sequence[Tensor],
) -> None:
    inner = gates[:, :3], gates[:, 3], slopes[0][:, :3], slopes[0][:, 3]
    rows = steps.each(states, gates.flatten(1), *inner, *slopes[1:3])
    for state, flat, entering, leaving, of_entering, of_leaving, keep, of_cell in reversed(rows):
        carried, cell = last if len(state) == len(last[0]) else (x[: len(state)] for x in last)
        state += carried
        unprojected = state @ weights[1] if len(weights) > 1 else state
        cell.addcmul_(unprojected, of_cell)
        torch.mul(of_entering, cell[:, None], out=entering)
        torch.mul(of_leaving, unprojected, out=leaving)
        torch.mm(flat, weights[0], out=carried)
        cell *= keep


def _direction(
    function: Any,
    x: Tensor,
    steps: _Steps,
    initial: list[Tensor],
    results: list[Tensor],
    params: Sequence[Tensor],
) -> tuple[Tensor, ...]:
    """One direction of one layer, whose `results` gain a graph."""
    on_x, on_h, *rest = params
    projection = [rest.pop()] if len(rest) % 2 else []
    biases: list[Any] = rest or [None, None]
    states = results[0].flatten(0, -2)
    before = steps.before(initial[0].detach(), states)
    of_x = functional.linear(x, on_x, biases[0])
    of_h = functional.linear(before.view(results[0].shape), on_h, biases[1])
    with torch.no_grad(), no_autocast():
        known = states, before, of_x.flatten(0, -2), of_h.flatten(0, -2), initial[-1].detach()
        *values, cell = (value.to(wide(value)) for value in known)
        slopes = _SLOPES[function](*values, steps, cell)
    inner = slopes.pop().view(*x.shape[:-1], -1) if function is torch.lstm else None
    projected = None
    if projection and inner is not None:
        projected = functional.linear(inner.to(projection[0].dtype), projection[0])
    found = _Known(function, steps, results, [w.detach() for w in (on_h, *projection)], slopes)
    return _Recurrence.apply(found, of_x, of_h, projected, *initial)  # type: ignore[no-any-return, no-untyped-call]


def _layers(function: Any, x: Tensor, *args: Any) -> Any:
    """What `nn.RNN`, `nn.GRU` and `nn.LSTM` call, on a padded or a packed batch."""
    # A packed batch has the sizes of its steps as a first argument, and a padded one has
    # `batch_first` as a last.
    packed = isinstance(args[2], Sequence)
    sizes, shared, batch_first = (
        (args[:1], args[1:], False) if packed else ((), args[:-1], args[-1])
    )
    initial, params, has_biases, layers, dropout, train, both = shared
    if (dropout and train) or not x.numel() or x.is_complex():
        return NotImplemented
    x = x.transpose(0, 1).contiguous() if batch_first else x
    counts = sizes[0].tolist() if packed else [x.shape[1]] * len(x)
    initial = list(initial) if function is torch.lstm else [initial]
    sides, lasts = 1 + both, []
    each = len(params) // (layers * sides)
    for first in range(0, layers * sides, sides):
        start = [state.detach()[first : first + sides] for state in initial]
        weights = [w.detach() for w in params[first * each : (first + sides) * each]]
        with torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "RNN module weights are not part")
            given = x.detach().transpose(0, 1) if batch_first else x.detach()
            state = start if len(start) > 1 else start[0]
            options = weights, has_biases, 1, 0.0, False, both, *(() if packed else [batch_first])
            found, *last = function(given, *sizes, state, *options)
        states = found.transpose(0, 1).contiguous() if batch_first else found
        outputs = []
        for side, part in enumerate(states.chunk(sides, -1)):
            k, results = first + side, [part, *(state[side] for state in last)]
            own = [state[k] for state in initial], results, params[k * each : (k + 1) * each]
            output, *ends = _direction(function, x, _Steps(counts, side > 0), *own)
            outputs.append(output)
            lasts.append(ends)
        x = torch.cat(outputs, -1) if both else outputs[0]
    x = x.transpose(0, 1) if batch_first else x
    # The model may rely on the memory order that PyTorch's kernel gives.
    return x.contiguous() if found.is_contiguous() else x, *map(torch.stack, zip(*lasts))


def _cell(function: Any, x: Tensor, state: Any, on_x: Tensor, on_h: Tensor, *biases: Any) -> Any:
    """What `nn.RNNCell`, `nn.GRUCell` and `nn.LSTMCell` call."""
    h = state[0] if function is torch.lstm_cell else state
    of_x, of_h = functional.linear(x, on_x, *biases[:1]), functional.linear(h, on_h, *biases[1:])
    if function is torch.lstm_cell:
        enter, keep, new, leave = (of_x + of_h).chunk(4, 1)
        cell = keep.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
        return leave.sigmoid() * cell.tanh(), cell
    if function is torch.gru_cell:
        (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = of_x.chunk(3, 1), of_h.chunk(3, 1)
        new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
        return new + (x_keep + h_keep).sigmoid() * (h - new)
    return (of_x + of_h).tanh() if function is torch.rnn_tanh_cell else (of_x + of_h).relu()


_CELLS = torch.rnn_tanh_cell, torch.rnn_relu_cell, torch.gru_cell, torch.lstm_cell
COMPOSITES = {
    **{function: functools.partial(_layers, function) for function in _SLOPES},
    **{function: functools.partial(_cell, function) for function in _CELLS},
}
