"""Lanes between nodes: each stripes its messages over all rails that reach the peer."""
