"""A few generated programs. `python3 run.py stress` runs them for as long as you like."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.stress import blocks, ranks


@given(st.data())
def test_any_program_of_collectives_equals_the_oracle(data):
    ranks.run(data)


@settings(max_examples=2 * settings.default.max_examples)
@given(st.data())
def test_padding_never_reaches_a_result_or_a_gradient(data):
    blocks.run(data)
