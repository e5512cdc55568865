"""Lanes between the ranks of one node, through shared memory."""
