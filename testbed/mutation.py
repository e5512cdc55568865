"""Runs Python on a copy of the source with one line changed, to show that a test notices."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).parents[1]
_IMPORT_ROOTS = (".", "transport", "plugins")


def run_mutated(
    file: str, old: str, new: str, *arguments: str, env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Runs `python *arguments` in a copy of the tree, in whose `file` `new` has replaced `old`.

    `file` is relative to the repository. The result's `stdout` holds both output streams.
    """
    with tempfile.TemporaryDirectory(prefix="bpcm-mutant-") as folder:
        tree = Path(folder, "tree")
        shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".*", "__pycache__"))
        source = (tree / file).read_text()
        assert source.count(old) == 1, f"{file} has {old!r} {source.count(old)} times, not once"
        (tree / file).write_text(source.replace(old, new))
        own = {"PYTHONPATH": os.pathsep.join(str(tree / root) for root in _IMPORT_ROOTS)}
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=tree,
            env={**os.environ, **own, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    # A mutant that does not compile fails every test, which proves nothing.
    for error in ("numba.core.errors", "SyntaxError"):
        assert error not in done.stdout, done.stdout
    return done
