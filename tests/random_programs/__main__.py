"""Runs, replays or prints random programs."""

import argparse
import sys

from tests.random_programs.generator import generate
from tests.random_programs.launch import TIMEOUT, interface_named, run_programs
from tests.random_programs.program import FEATURES, describe


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.random_programs",
        description=__doc__,
        epilog="features:\n" + "\n".join(f"  {name:12}{text}" for name, text in FEATURES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, features = parser.add_argument, {"nargs": "*", "choices": FEATURES, "metavar": "FEATURE"}
    add("interface", choices=["numpy", "torch", "gloo"])
    add("layout", help="a number of ranks on one node, or each rank's node, as in aab")
    add("--seed", type=int, default=0, help="the first seed")
    add("--count", type=int, default=1, help="how many seeds to run")
    add("--only", **features, help="use only these features")
    add("--without", **features, help="leave these features out")
    add("--timeout", type=float, default=TIMEOUT, help="BPCM's timeout, in seconds")
    add("--show", type=int, metavar="RANK", help="print this rank's part, and run nothing")
    given = parser.parse_args()
    chosen = FEATURES if given.only is None else given.only
    chosen = [name for name in chosen if name not in (given.without or ())]
    layout = int(given.layout) if given.layout.isdigit() else given.layout
    if given.show is not None:
        size = layout if isinstance(layout, int) else len(layout)
        program = generate(given.seed, size, interface_named(given.interface), chosen)
        for action in program.actions[given.show]:
            print(describe(action, given.show))
        return
    seeds = range(given.seed, given.seed + given.count)
    try:
        checks = run_programs(given.interface, layout, seeds, chosen, given.timeout)
    except AssertionError as failure:
        sys.exit(str(failure))
    print(f"Seeds {seeds[0]} to {seeds[-1]} passed {sum(checks)} checks.")


if __name__ == "__main__":
    main()
