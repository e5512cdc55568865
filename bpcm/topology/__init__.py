"""A node's hardware topology (cores, GPUs and NICs), and the placement of ranks on it."""
