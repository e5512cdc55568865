"""A rail over UCX: one context and one worker for each network interface."""
