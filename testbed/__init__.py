"""Hosts in network namespaces, and ranks to run on them. Tests and benchmarks share it."""
