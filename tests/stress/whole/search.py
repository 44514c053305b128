"""Run one recipe after another, and report each that fails in its simplest form."""

import collections
import importlib
import itertools
import json
import time

import jax

from tests.stress.whole.child import Child

FAULTS = "failed", "aborted"


def programs_of(family):
    return importlib.import_module(f"tests.stress.{family}.programs")


def shrink(child, recipe, reply):
    for smaller in importlib.import_module(child.module).simpler(recipe):
        if (again := child.run(smaller))[0] in FAULTS:
            return shrink(child, smaller, again)
    return recipe, reply


def report(family, recipe, reply):
    replay = f"python3 run.py stress --family {family} --replay '{json.dumps(recipe)}'"
    return f"A program {reply[0]}: {replay}\n{reply[1]}\n"


def search(family, first_seed, minutes, shrinking):
    """The exit status of a run of this length."""
    counts, failed, start = collections.Counter(), [], time.monotonic()
    programs = programs_of(family)
    with Child(programs.__name__) as child:
        for seed in itertools.count(first_seed):
            recipe = programs.recipe(seed)
            reply = child.run(recipe)
            counts[reply[0]] += 1
            if reply[0] in FAULTS:
                failed.append(seed)
                found = shrink(child, recipe, reply) if shrinking else (recipe, reply)
                print(report(family, *found), flush=True)
            spent = (time.monotonic() - start) / 60
            if spent >= minutes or counts.total() % 100 == 0:
                where = f"JAX {jax.__version__}, seed {seed}, {spent:.1f} min"
                tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
                print(f"{where}: {tally}; failed seeds {failed}", flush=True)
            if spent >= minutes:
                return int(bool(failed))


def replay(family, recipe):
    """Run a program in this process."""
    print(programs_of(family).run(recipe, show=True))
    return 0
