"""Chooses an operation's algorithm and settings: by rule, by cost model, or by online search."""
