"""Random programs give the sequential result. BPCM_TESTS_SEEDS sets how many each case runs."""

import os

import pytest

from testbed.mutation import run_mutated
from tests.random_programs.generator import generate
from tests.random_programs.launch import interface_named, run_programs
from tests.random_programs.program import FEATURES, Start

SEEDS = int(os.environ.get("BPCM_TESTS_SEEDS", 6))
LAYOUTS = [2, "aab", "abc"]


@pytest.mark.timeout(300 + 10 * SEEDS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("interface", ["numpy", "torch"])
@pytest.mark.slow
def test_random_programs_give_the_sequential_result(interface, layout):
    first = LAYOUTS.index(layout) * SEEDS
    assert min(run_programs(interface, layout, range(first, first + SEEDS))) > 20 * SEEDS


def test_the_reference_agrees_with_gloo():
    assert min(run_programs("gloo", 3, range(3))) > 60


@pytest.mark.parametrize("name", ["numpy", "torch"])
def test_a_few_programs_make_every_call_both_blocking_and_not(name):
    interface, seen = interface_named(name), set()
    for seed in range(5):
        for actions in generate(seed, 3, interface, FEATURES).actions:
            starts = [action for action in actions if isinstance(action, Start)]
            seen |= {(str(start.step.form), start.mode == "blocking") for start in starts}
    forms = [*map(str, interface.FORMS), "barrier", "messages", "race"]
    assert seen == {(form, blocks) for form in forms for blocks in (False, True)}


#: The file, a safeguard, what takes its place, and the features that show its absence.
MUTANTS = {
    "barriers": (
        "bpcm/communicator.py",
        "if not self._ordering.pending:\n            return self._in_place(",
        "if True:\n            return self._in_place(",
        ["barriers"],
    ),
    "temporaries": (
        "bpcm/buffers.py",
        "if buffer.temporary:",
        "if False:",
        ["overlap", "aliasing"],
    ),
}


@pytest.mark.parametrize("interface", ["numpy", "torch"])
@pytest.mark.parametrize("mutant", MUTANTS)
@pytest.mark.slow
def test_the_programs_fail_without_a_safeguard(mutant, interface):
    *change, features = MUTANTS[mutant]
    command = "-m", "tests.random_programs", interface, "2", "--count", "12", "--only", *features
    done = run_mutated(*change, *command)
    assert done.returncode == 1
    assert "elements are wrong" in done.stdout
