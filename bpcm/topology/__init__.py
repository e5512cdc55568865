"""How a node's cores, GPUs and NICs are joined, and where ranks should go on it."""
