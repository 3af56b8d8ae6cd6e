"""A short and fixed run of each target. `python -m fuzz` is the long one."""

from random import Random

import pytest
from fuzz import targets
from hypothesis import given, settings
from hypothesis import strategies as st


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    targets.prepare(folder := tmp_path_factory.mktemp("fuzz"))
    return folder


@pytest.mark.parametrize("target", targets.TARGETS)
@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=60)
@given(seed=st.integers(0, 10**9))
def test_a_spoiled_input_is_read_or_refused_in_good_time(folder, target, seed):
    targets.run(target, Random(seed), folder)
