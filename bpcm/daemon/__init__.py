"""The node's daemon. It manages rails and knows the jobs; no gradient passes through it."""
