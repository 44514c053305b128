"""Options for the whole process."""

import concurrent.futures

import numpy as np
import pytest

import collectives
from tests.collectives.contexts import Context


@pytest.fixture
def keeps_nan():
    """Whether one jitted `pmax` keeps NaN, which only the default lowering does."""
    f = Context("mesh:x", {"x": 4}).map(lambda x: collectives.pmax(x, "x"))
    yield lambda: bool(np.isnan(f(np.float32([1, np.nan, 2, 3]))).all())
    collectives.set_options(deterministic=False, lowering="auto")


def test_they_reach_jitted_functions_and_other_threads(keeps_nan):
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        assert keeps_nan() and thread.submit(keeps_nan).result()
        collectives.set_options(lowering="native")
        assert not keeps_nan() and not thread.submit(keeps_nan).result()
        collectives.set_options(deterministic=True)
        assert not keeps_nan()
        collectives.set_options(lowering="auto")
        assert keeps_nan() and thread.submit(keeps_nan).result()


def test_a_block_wins_only_for_what_it_names(keeps_nan):
    with collectives.options(deterministic=True):
        collectives.set_options(lowering="native")
        assert not keeps_nan()
        with collectives.options(lowering="auto"):
            assert keeps_nan()
    assert not keeps_nan()


def test_a_bad_value_changes_nothing(keeps_nan):
    with pytest.raises(TypeError, match="set_options: deterministic='yes'"):
        collectives.set_options(lowering="native", deterministic="yes")
    with pytest.raises(ValueError, match="set_options: lowering='fast'"):
        collectives.set_options(lowering="fast")
    assert keeps_nan()
