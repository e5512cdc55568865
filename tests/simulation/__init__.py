"""A deterministic simulation of the network lane: its real compiled code, on simulated rails.

    python -m tests.simulation SEED [COUNT]

A seed gives a `scenario`: ranks, rails, messages and a timetable of faults. The `scheduler` keeps
the time. It runs each rank's `program` as the engine would, and lets a rank sleep for as long as
its lanes allow, so a missing timer shows as a hang. `rails` carries the packets, `libc` is the
lane's clock and heap, and `layout` lists what is checked and counted.
"""
