import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score, roc_curve

from common.files import UniqueNames
from common.metrics import Roc, mean_over_sets, name_sets
from common.scripts.outputs import publish


@given(st.lists(st.tuples(st.integers(0, 8), st.booleans()), min_size=2), st.floats(0, 1))
def test_the_roc_equals_scikit_learns_ties_included(rows, limit):
    scores, positive = map(np.array, zip(*rows, strict=True))
    assume(0 < positive.sum() < len(positive))
    roc = Roc.of(scores / 8, positive)
    false_rate, true_rate, _ = roc_curve(positive, scores, drop_intermediate=False)
    assert roc.auc() == pytest.approx(roc_auc_score(positive, scores))
    assert roc.true_rate_at(limit) == pytest.approx(true_rate[false_rate <= limit].max())


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["a/lfw.bin", "a/cfp_fp.bin"], ["lfw", "cfp_fp"]),
        (["a/lfw.bin", "a/lfw"], ["lfw.bin", "lfw"]),
        (["a/pairs.txt", "b/pairs.txt"], ["a_pairs", "b_pairs"]),
    ],
)
def test_sets_get_the_shortest_names_that_differ(paths, names):
    assert list(name_sets([Path(path) for path in paths])) == names


def test_several_sets_give_prefixed_keys_and_a_table(tmp_path, capsys):
    publish({"a": {"auc": 0.5, "count": 3}, "b": {"auc": 1.0}}, tmp_path / "out.json")
    joined = json.loads((tmp_path / "out.json").read_text())
    assert joined == {"a/auc": 0.5, "a/count": 3, "b/auc": 1.0}
    assert capsys.readouterr().out.splitlines()[2].split() == ["count", "3", "-"]
    assert (mean_over_sets(joined, "auc"), mean_over_sets(joined, "b/auc")) == (0.75, 1.0)


def test_names_that_collide_are_numbered_until_they_are_free():
    names = map(UniqueNames(), ["a", "A", "a~2", "b", "a"])
    assert list(names) == ["a", "A~2", "a~2~2", "b", "a~3"]
