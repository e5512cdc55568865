"""Seeded random programs, run on real ranks and compared with a sequential reference.

Every rank draws the same program: one sequence of steps, each a collective, a barrier or a set of
messages. A rank starts its part of each step in that order. Operations that share bytes take turns,
so the result must be that of running the steps one by one, whatever a rank waits for in between.

`python -m tests.random_programs --help` tells how to run more seeds, and how to replay one.
"""
