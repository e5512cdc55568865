"""A rail of raw Ethernet frames, whose public name is "link". docs/link-layer.md has the format.

A **channel** joins our **port** to one of a peer's. It cuts the lane's packets into numbered
**frames**, and delivers the packets reliably and in order; `recovery` explains how. `callbacks` is
the interface to the lane. It calls `sending` and `receiving`, which use `frames` and `recovery`.
"""
