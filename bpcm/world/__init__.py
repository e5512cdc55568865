"""One membership of ranks: its control channel, its lanes, its operations' order and its failure.

A process may be in several worlds, each of which fails and closes by itself. `world` builds one
from the other modules here, in this order: `inspector`, `failure`, `ordering`, `lanes`, `monitor`.
"""
