"""A rail over UCX, with a context and workers of its own for each network interface."""
