import numpy as np
import pytest

from gpu_ewc import ElasticWeightConsolidation, StreamingEWC

from .kits import rounded


def test_the_report_groups_arrays_by_layer(kit, rng):
    keys = "a.weight", "a.bias", "b.weight"
    fisher, anchor, weights = rounded(rng.random((3, 3, 5)))
    ewc = ElasticWeightConsolidation(4.0, **kit.options)
    ewc.set_fisher(dict(zip(keys, map(kit, fisher))))
    ewc.consolidate(dict(zip(keys, map(kit, anchor))))
    a, b = ewc.report(dict(zip(keys, map(kit, weights))))
    terms = 2 * fisher * (weights - anchor) ** 2
    expected = fisher[:2].mean(), np.linalg.norm((weights - anchor)[:2]), terms[:2].sum()
    assert (a.name, a.parameters, b.name) == ("a", 10, "b")
    assert a[2:] == pytest.approx((*expected, terms[:2].sum() / terms.sum()))


def test_names_stay_text_in_the_table_and_the_plot(tmp_path):
    params = {name: np.ones(2) for name in [r"$\bad$", "two\nlines", *map(str, range(50))]}
    ewc = StreamingEWC(params)
    with pytest.raises(RuntimeError, match="nothing to report"):
        ewc.report(params)
    ewc.set_anchor(params)
    report = ewc.report(params)
    assert len(str(report).splitlines()) == 53
    labels = report.plot(tmp_path / "report.png").axes[0].get_yticklabels()
    assert (len(labels), labels[0].get_text()) == (40, r"$\bad$")
    assert (tmp_path / "report.png").exists()


def protected(count):
    ewc, keys = ElasticWeightConsolidation(1.0), [f"layer{i}.w" for i in range(count)]
    ewc.set_fisher({key: np.full(2, 1.0 + i % 3) for i, key in enumerate(keys)})
    ewc.consolidate({key: np.zeros(2) for key in keys})
    return ewc, {key: np.ones(2) for key in keys}


def test_the_table_starts_with_the_largest_share():
    ewc, weights = protected(3)
    report = ewc.report(weights)
    assert [row.name for row in report] == ["layer0", "layer1", "layer2"]
    assert str(report).split()[6::6] == ["layer2", "layer1", "layer0"]


def test_a_report_looks_up_each_key_a_fixed_number_of_times():
    class Key(str):
        def __hash__(self):
            hashes.append(1)
            return super().__hash__()

    counts = []
    for count in 50, 200:
        hashes, ewc = [], ElasticWeightConsolidation(1.0)
        weights = {Key(i): np.ones(2) for i in range(count)}
        ewc.set_fisher(weights), ewc.consolidate(weights), hashes.clear()
        ewc.report(weights)
        counts.append(len(hashes))
    assert 0 < counts[1] <= 4.5 * counts[0]
