"""`learning_rate=`, in both of the core's classes."""

import numpy as np
import pytest

from gpu_ewc import ElasticWeightConsolidation, StreamingEWC

from .kits import read

KINDS = "batch", "held", "running"


def protected(kit, kind, strength, fisher, anchor):
    """The method that adds the penalty's gradient. The Fisher stays as it is given."""
    if kind == "batch":
        ewc = ElasticWeightConsolidation(strength, **kit.options)
        ewc.set_fisher(kit(fisher)), ewc.consolidate(kit(anchor))
        return ewc.add_gradient
    ewc = StreamingEWC(kit(anchor), strength, 0.0, hold_fisher=kind == "held", **kit.options)
    ewc.pre_update(kit(anchor), kit(np.sqrt(fisher))), ewc.set_anchor(kit(anchor))
    ewc.load_state_dict(ewc.state_dict() | {"fisher_alpha": 1.0})
    return ewc.pre_update


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("strength", [3.0, 1e8])
def test_descent_reaches_the_minimum_at_any_strength(kit, rng, kind, strength):
    fisher, anchor, target = rng.random(9) * (np.arange(9) > 0), *rng.normal(size=(2, 9))
    add, weights = protected(kit, kind, strength, fisher, anchor), target + 1
    pull, stiffness = strength * fisher * (weights - anchor), strength * fisher
    first = read(add(kit(weights), kit(weights - target), learning_rate=0.5))
    np.testing.assert_allclose(first, (1 + pull) / (1 + 0.5 * stiffness), 1e-5, 1e-5)
    for _ in range(25):
        weights = weights - 0.5 * read(add(kit(weights), kit(weights - target), learning_rate=0.5))
    np.testing.assert_allclose(weights, (target + stiffness * anchor) / (1 + stiffness), 1e-5, 1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rate", [-0.1, np.nan, "0.1"])
def test_a_bad_rate_changes_nothing(kit, kind, rate):
    add, gradients = protected(kit, kind, 1.0, np.ones(2), np.zeros(2)), kit([1, 1])
    with pytest.raises((TypeError, ValueError), match="learning_rate must be"):
        add(kit([1, 1]), gradients, learning_rate=rate)
    assert read(gradients).tolist() == [1, 1]


def test_before_an_anchor_the_rate_changes_nothing(kit):
    stream, batch = StreamingEWC(kit([0]), 9.0, **kit.options), ElasticWeightConsolidation(9.0)
    for add in stream.pre_update, batch.add_gradient:
        assert read(add(kit([1]), kit([2]), learning_rate=0.5)).item() == 2
