"""Runs plans.

An **operation** is one call of a collective. It is cut into **slices**: slice k is segment k of
every unit of the buffers, and runs the whole plan by itself. Several slices are in flight, so one
is reduced while the next is on its way, and the segment size cannot change a bit of the result.

Reading downwards: `runner` (Python) -> `doorway` -> `driver` -> `operations` -> `slices` -> a lane;
and for what comes in, a lane -> `inbox` -> `slices`. Sends and receives pass through `messages`.
"""
