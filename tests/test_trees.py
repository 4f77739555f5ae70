"""Nested containers give what the same arrays give in a flat list."""

import collections
import io
import types

import numpy as np
import optree
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpu_ewc import ElasticWeightConsolidation, StreamingEWC

from . import oracle
from .kits import assert_close, only, read, rounded

Pair = collections.namedtuple("Pair", "w b")
trees = st.recursive(
    st.sampled_from(["()", "(3,)", "(2, 2)"]),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3)
        | st.tuples(st.just(()), inner, st.just([]))
        | st.tuples(inner, inner)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.sampled_from(["z", "a", 0, "a.b"]), inner, min_size=1)
    ),
    max_leaves=6,
)


@only("numpy", "torch", "jax", "gpu-cupy")
@given(shapes=trees)
def test_any_tree(kit, shapes, tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("tree") / "state"
    host = [optree.tree_map(lambda s: rounded(rng.random(eval(s))), shapes) for _ in range(3)]

    def tree(index):
        return optree.tree_map(kit, host[index])

    batch, stream = ElasticWeightConsolidation(2.0), StreamingEWC(tree(0), 2.0, 0.0)
    batch.compute_fisher([tree(1)]), batch.consolidate(tree(0)), stream.set_anchor(tree(0))
    batch.save(path), (loaded := ElasticWeightConsolidation(0)).load(path)
    stream.load_state_dict(stream.state_dict())
    pulls = optree.tree_map(lambda a, g, p: oracle.gradient(2, g * g, a, p), *host)
    for result in (x.gradient(tree(2)) for x in (batch, loaded)):
        optree.tree_map(lambda a, b: assert_close(a, b, scale=2), result, pulls)
    for add in batch.add_gradient, loaded.add_gradient, stream.pre_update:
        result = add(tree(2), tree(1))
        optree.tree_map(lambda a, g, b: assert_close(a, g + b, scale=2), result, host[1], pulls)
    assert sum(row.penalty for row in batch.report(tree(2))) == pytest.approx(
        batch.penalty(tree(2))
    )


class Subclass(dict):
    pass


MAPPINGS = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "defaultdict": lambda items: collections.defaultdict(list, items),
    "subclass": Subclass,
    "proxy": types.MappingProxyType,
}


@pytest.mark.parametrize("saved", MAPPINGS)
@pytest.mark.parametrize("used", MAPPINGS)
def test_nested_mappings_are_saved_and_matched_by_key(saved, used, tmp_path):
    def tree(kind, order, scale):
        make, values = MAPPINGS[kind], {"w": 1.0, "b": 2.0, "m": 3.0}
        return {"enc": make({"in": make({key: np.full(2, scale * values[key]) for key in order})})}

    batch, stream = ElasticWeightConsolidation(1.0), StreamingEWC(tree(saved, "wbm", 0), 1.0, 0.0)
    batch.compute_fisher([tree(saved, "wbm", 1), tree(used, "mwb", 1)])
    batch.consolidate(tree(saved, "wbm", 1))
    stream.pre_update(tree(saved, "wbm", 1), tree(used, "mwb", 1))
    stream.set_anchor(tree(used, "mwb", 1))
    fresh = ElasticWeightConsolidation(0), StreamingEWC(tree(used, "mwb", 0))
    for ewc, loaded in zip((batch, stream), fresh):
        ewc.save(tmp_path / "state"), loaded.load(tmp_path / "state")
        assert [loaded.fisher["enc"]["in"][key][0] for key in "wbm"] == [1, 4, 9]
        assert loaded.penalty(tree(used, "mwb", 2)) == ewc.penalty(tree(used, "mwb", 2)) == 98
    pulls = fresh[0].add_gradient(tree(used, "mwb", 2), tree(used, "bmw", 0))
    assert [pulls["enc"]["in"][key][0] for key in "wbm"] == [1, 8, 27]


@only("numpy", "torch", "jax")
@pytest.mark.parametrize("empty", [(), [], {}])
def test_a_layer_without_parameters_keeps_its_place(kit, empty, tmp_path):
    def layers(value):
        return [(kit([value]), kit([2 * value])), empty, (kit([3 * value]), kit([value]))]

    ewc, stream = ElasticWeightConsolidation(1.0), StreamingEWC(layers(0), 1.0, 0.0)
    ewc.set_fisher(layers(1)), ewc.consolidate(layers(0)), stream.set_anchor(layers(0))
    ewc.save(tmp_path / "state"), ewc.load(tmp_path / "state")
    for result, expected in [
        (ewc.gradient(layers(1)), [(1, 4), empty, (9, 1)]),
        (ewc.add_gradient(layers(1), layers(1)), [(2, 6), empty, (12, 2)]),
        (stream.pre_update(layers(1), layers(1)), [(2, 10), empty, (30, 2)]),
    ]:
        assert optree.tree_map(lambda x: read(x).item(), result) == expected


@only("numpy", "torch", "jax")
def test_none_is_the_gradient_of_a_whole_branch(kit):
    def tree(value):
        return {"enc": {"w": kit([value])}, "head": [{"w": kit([value])}, kit([value])]}

    def frozen():
        return {"enc": None, "head": [None, kit([2])]}

    ewc, stream = ElasticWeightConsolidation(1.0), StreamingEWC(tree(0), 1.0, 0.0)
    ewc.add_gradient(tree(1), frozen())
    ewc.set_fisher(tree(4)), ewc.consolidate(tree(0)), stream.set_anchor(tree(0))
    for add in ewc.add_gradient, stream.pre_update:
        result = optree.tree_map(lambda x: read(x).item(), add(tree(1), frozen()))
        assert result == {"enc": None, "head": [None, 6]}
        with pytest.raises(ValueError, match=r"lacks key \('enc', 'w'\)"):
            add(tree(1), {"en": None, "head": None})
        with pytest.raises(TypeError, match=r'\["enc"\]\["w"\] must be an array'):
            add(frozen(), tree(1))


def nested(value=1.0):
    return {"layers": [{"w": np.full(2, value), "b": np.full(1, value)}], "head": np.full(3, value)}


def test_growth_missing_gradients_and_the_report():
    ewc = ElasticWeightConsolidation(1.0, mode="online")
    ewc.compute_fisher(optree.tree_map(lambda x: np.stack([x, x]), nested(2.0)))
    ewc.consolidate(nested(0.0))
    grown, gradients = nested(), nested(0.0)
    grown["layers"].append({"w": np.ones(5)}), gradients["layers"].append({"w": np.zeros(5)})
    gradients["head"] = None
    ewc.add_gradient(grown, gradients)
    assert [x["w"].tolist() for x in gradients["layers"]] == [[4, 4], [0] * 5]
    assert [(row.name, row.penalty) for row in ewc.report(grown)] == [("head", 6), ("layers.0", 6)]
    ewc.set_fisher(grown), ewc.consolidate(grown)
    assert [x["w"].tolist() for x in ewc.fisher["layers"]] == [[5, 5], [1] * 5]


def test_mistakes_are_named_by_their_path():
    ewc, wrong = StreamingEWC(nested()), nested()
    wrong["layers"][0]["b"] = np.ones(4)
    with pytest.raises(ValueError, match=r'gradients\["layers"\]\[0\]\["b"\] has shape \(4,\)'):
        ewc.pre_update(nested(), wrong)
    del wrong["layers"][0]["b"]
    with pytest.raises(ValueError, match=r"gradients lacks key \('layers', 0, 'b'\)"):
        ewc.pre_update(nested(), wrong)


def test_ties_across_branches_are_saved(tmp_path):
    def tied():
        return {"a": [shared := torch.ones(2)], "b": {"c": shared}}

    ewc, first, second = (StreamingEWC(tied(), fisher_alpha=0.5) for _ in range(3))
    ewc.pre_update(tied(), tied())
    ewc.save(tmp_path / "state"), torch.save(ewc.state_dict(), buffer := io.BytesIO())
    first.load(tmp_path / "state")
    second.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    assert [(x.n_params, x.fisher["b"]["c"].tolist()) for x in (first, second)] == [
        (2, [0.5] * 2)
    ] * 2


def test_two_fishers_for_one_tied_array_have_to_agree(kit):
    ewc, shared = ElasticWeightConsolidation(1.0, **kit.options), kit([0, 0])
    ewc.set_fisher({"a": kit([0, 1]), "b": kit([1, 1])})
    if kit.mutable:
        with pytest.raises(ValueError, match="one tied array, but their Fishers differ"):
            ewc.consolidate({"a": shared, "b": shared})
    ewc.set_fisher({"a": kit([2, 1]), "b": kit([2, 1])})
    ewc.consolidate({"a": shared, "b": shared})
    assert read(ewc.fisher["b"]).tolist() == [2, 1]
