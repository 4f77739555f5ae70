"""Other ways to the diagonal Fisher, each set up as favourably as its library allows.

A peer takes a task and a kind, and returns `add(totals, batch)`, which adds the batch's squared
gradients to one total for each trainable parameter. Wrapping and copying the model is not timed.
The peers use the batch's own labels, so they do not pay for drawing any.

curvlinops is not among them. It gives products with the Fisher and random estimates of its
diagonal, so the exact diagonal would take one pass over the data for each single weight.
"""

import copy
import functools
import importlib.util
from collections import Counter

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

LOOP = "per-sample loop"


class Unable(Exception):
    """A peer cannot give this model's Fisher. The message says why."""


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def size_of(batch):
    return len(tree_leaves(batch)[0])


def mean_of(add, task):
    """The Fisher that a peer finds on the task's batches, by parameter."""
    totals = {name: torch.zeros_like(p) for name, p in trainable(task.model).items()}
    for batch in task.batches:
        add(list(totals.values()), batch)
    torch._foreach_div_(list(totals.values()), sum(map(size_of, task.batches)))
    return totals


def per_sample_loop(task, kind):
    parameters = list(trainable(task.model).values())

    def add(totals, batch):
        for i in range(size_of(batch)):
            if isinstance(batch, dict):
                sample = {key: x[i : i + 1] for key, x in batch.items()}
            else:
                sample = [x[i : i + 1] for x in batch]
            gradients = torch.autograd.grad(task.log_likelihood(task.model, sample), parameters)
            torch._foreach_addcmul_(totals, gradients, gradients)

    return add


class _Likelihood(nn.Module):
    def __init__(self, task):
        super().__init__()
        self.model, self.log_likelihood = copy.deepcopy(task.model), task.log_likelihood

    def forward(self, sample):
        return self.log_likelihood(self.model, tree_map(lambda x: x[None], sample))[0]


def _with_first_state(layer, inputs):
    """Under vmap, a GRU cannot make its own first state."""
    (x,) = inputs
    return x, x.new_zeros(layer.num_layers, len(x), layer.hidden_size)


def with_vmap(task, kind):
    module = _Likelihood(task)
    for layer in module.modules():
        if isinstance(layer, nn.GRU):
            layer.register_forward_pre_hook(_with_first_state)
    values = {name: p.detach() for name, p in trainable(module).items()}
    gradient = torch.func.grad(lambda v, sample: torch.func.functional_call(module, v, (sample,)))

    def add(totals, batch):
        each = torch.func.vmap(gradient, in_dims=(None, 0))(values, batch).values()
        uses = Counter(g.data_ptr() for g in each)
        for total, g in zip(totals, each):
            # Squaring in place is faster, but an LSTM's two biases share one gradient.
            total.add_((g.square_() if uses[g.data_ptr()] == 1 else g.square()).sum(0))

    return add


def _layers(model):
    """The modules that hold trainable parameters themselves."""
    return [m for m in model.modules() if any(p.requires_grad for p in m.parameters(False))]


def _require_rules(model, supported):
    if missing := sorted({type(m).__name__ for m in _layers(model) if type(m) not in supported}):
        raise Unable(f"has no rule for the parameters of {', '.join(missing)}")


def _rebuilt(model, replacements):
    """A copy with some layers replaced, and the new parameters that make up each old one.

    `replacements` maps a type to a function of the old layer. That returns the new layer and, for
    each old parameter that is not there under its own name, the parameters that stack to it.
    """
    model = copy.deepcopy(model)
    parts = {name: [p] for name, p in trainable(model).items()}
    for path, old in list(model.named_modules()):
        if type(old) in replacements:
            new, renamed = replacements[type(old)](old)
            model.set_submodule(path, new.to(next(old.parameters()).device))
            for name, value in old.named_parameters():
                pieces = parts[f"{path}.{name}"] = renamed.get(name) or [new.get_parameter(name)]
                for piece, values in zip(pieces, value.detach().chunk(len(pieces))):
                    piece.detach().copy_(values)
    return model, list(parts.values())


def _add_parts(totals, parts, squares_of):
    for total, pieces in zip(totals, parts):
        for share, piece in zip(total.chunk(len(pieces)), pieces):
            share.add_(squares_of(piece))


def _heads_last(heads, layer, inputs):
    """With `batch_first`, Opacus 1.6's attention mixes up heads and positions. This undoes it."""
    (x,) = inputs
    return x.view(len(x), heads, x.shape[1], -1).transpose(1, 2).flatten(2)


def _opacus_replacements(layers):
    def recurrent(old):
        make = layers.DPGRU if isinstance(old, nn.GRU) else layers.DPLSTM
        return make(old.input_size, old.hidden_size, old.num_layers, batch_first=True), {}

    def attention(old):
        new = layers.DPMultiheadAttention(old.embed_dim, old.num_heads, batch_first=True)
        new.out_proj.register_forward_pre_hook(functools.partial(_heads_last, old.num_heads))
        linears = new.qlinear, new.klinear, new.vlinear
        return new, {f"in_proj_{k}": [getattr(m, k) for m in linears] for k in ("weight", "bias")}

    return {nn.GRU: recurrent, nn.LSTM: recurrent, nn.MultiheadAttention: attention}


def _require_samples_first(task):
    """Opacus would keep a gradient for each row of any other first axis, and run out of memory."""
    size = size_of(task.batches[0])

    def check(layer, inputs):
        if inputs and len(inputs[0]) != size:
            name = type(layer).__name__
            raise Unable(f"needs a row for each sample in every layer's input, which {name} lacks")

    hooks = [layer.register_forward_pre_hook(check) for layer in _layers(task.model)]
    try:
        with torch.no_grad():
            task.log_likelihood(task.model, task.batches[0])
    finally:
        for hook in hooks:
            hook.remove()


def with_opacus(task, kind):
    import opacus.layers

    _require_samples_first(task)
    model, parts = _rebuilt(task.model, _opacus_replacements(opacus.layers))
    wrapped = opacus.GradSampleModule(model, loss_reduction="sum", strict=False)
    wrapped.train()  # Its hooks need train mode, so dropout is turned off by hand.
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0

    def add(totals, batch):
        task.log_likelihood(model, batch).sum().backward()
        _add_parts(totals, parts, lambda p: p.grad_sample.square_().sum(0))
        wrapped.zero_grad(set_to_none=True)

    return add


class _StackedLSTM(nn.ModuleList):
    """BackPACK takes an LSTM one layer at a time."""

    def forward(self, x):
        for layer in self:
            x, state = layer(x)
        return x, state

    @classmethod
    def replacing(cls, old):
        inputs = [old.input_size] + [old.hidden_size] * (old.num_layers - 1)
        new = cls(nn.LSTM(size, old.hidden_size, batch_first=True) for size in inputs)
        return new, {
            name.replace("l0", f"l{i}"): [p]
            for i, layer in enumerate(new)
            for name, p in layer.named_parameters()
        }


def with_backpack(task, kind):
    import backpack

    extensions = backpack.extensions
    extension = extensions.DiagGGNExact() if kind == "exact" else extensions.SumGradSquared()
    model, parts = _rebuilt(task.model, {nn.LSTM: _StackedLSTM.replacing})
    _require_rules(model, extension._BackpropExtension__module_extensions)
    backpack.extend(model)
    cross_entropy = backpack.extend(nn.CrossEntropyLoss(reduction="sum"))

    def add(totals, batch):
        model.zero_grad()
        with backpack.backpack(extension):
            if kind == "exact":  # It has to see the loss as a module.
                cross_entropy(model(batch[0]), batch[1]).backward()
            else:
                task.log_likelihood(model, batch).sum().backward()
        _add_parts(totals, parts, lambda p: getattr(p, extension.savefield))

    return add


def with_kronfluence(task, kind):
    """Its "diagonal" strategy, without the `Analyzer` around it, which writes files."""
    from kronfluence import FactorArguments, prepare_model
    from kronfluence.module import utils
    from kronfluence.module.tracked_module import ModuleMode, TrackedModule
    from kronfluence.utils.constants import LAMBDA_MATRIX_NAME

    _require_rules(task.model, TrackedModule.SUPPORTED_MODULES)
    model = prepare_model(copy.deepcopy(task.model), task=None)
    utils.update_factor_args(model, FactorArguments(strategy="diagonal"))
    utils.set_mode(model, ModuleMode.LAMBDA)
    layers = [m for m in model.modules() if isinstance(m, TrackedModule)]

    def add(totals, batch):
        task.log_likelihood(model, batch).sum().backward()
        totals = iter(totals)
        for layer in layers:
            squares, weight = layer.storage[LAMBDA_MATRIX_NAME], next(totals).flatten(1)
            weight.add_(squares[:, : weight.shape[1]])
            if layer.original_module.bias is not None:
                next(totals).add_(squares[:, -1])
            squares.zero_()

    return add


#: Each peer, and the package that it needs.
PEERS = {
    LOOP: (per_sample_loop, "torch"),
    "vmap": (with_vmap, "torch"),
    "kronfluence": (with_kronfluence, "kronfluence"),
    "BackPACK": (with_backpack, "backpack"),
    "Opacus": (with_opacus, "opacus"),
}


def installed(names):
    return {name: PEERS[name][0] for name in names if importlib.util.find_spec(PEERS[name][1])}
