"""Checks that a node is fit for jobs, and says how to fix each problem."""

from typing import Literal, NamedTuple


class Result(NamedTuple):
    #: With a problem, jobs fail or lose a rail; with a warning, they may be slower.
    level: Literal["ok", "warning", "problem"]
    subject: str
    finding: str
    fix: str = ""
