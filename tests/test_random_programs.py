"""Random programs give the sequential result. BPCM_TESTS_SEEDS sets how many each case runs."""

import os

import pytest

from tests.random_programs.generator import generate
from tests.random_programs.launch import interface_named, run_programs
from tests.random_programs.program import FEATURES, Start

SEEDS = int(os.environ.get("BPCM_TESTS_SEEDS", 6))
LAYOUTS = [2, "aab", "abc"]


@pytest.mark.timeout(300 + 10 * SEEDS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("interface", ["numpy", "torch"])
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
            seen |= {(str(start.step.form), start.manner == "blocking") for start in starts}
    forms = [*map(str, interface.FORMS), "barrier", "messages", "race"]
    assert seen == {(form, blocks) for form in forms for blocks in (False, True)}
