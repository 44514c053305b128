"""A few programs of whole arrays. `python3 run.py stress --family whole` runs many more."""

import signal
import threading

import pytest

from tests.stress.whole import programs, search
from tests.stress.whole.child import Child


@pytest.fixture(scope="module")
def child():
    with Child() as child:
        yield child


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
def test_any_program_of_whole_arrays_equals_one_device(seed, child):
    recipe = programs.recipe(seed)
    reply = child.run(recipe)
    assert reply[0] == "passed", search.report("whole", recipe, reply)


@pytest.mark.slow
def test_the_search_goes_on_after_its_child_is_killed(child):
    recipe = {"seed": 0, "mode": "value", "steps": []}
    assert child.run(recipe)[0] == "passed"
    child.process.send_signal(signal.SIGSTOP)
    threading.Timer(0.1, child.process.kill).start()
    assert child.run(recipe)[0] == "aborted"
    assert child.run(recipe)[0] == "passed"
