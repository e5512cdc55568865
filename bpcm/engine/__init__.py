"""Runs schedules, in compiled code that does not hold the GIL.

An **operation** is one call of a collective, a send or a receive. It runs a **schedule**
(`schedule`), and is cut into **slices**. Slice k covers segment k of every unit of the buffers, and
runs all of the schedule's steps by itself. Several slices are in flight, so one is reduced while
the next is on the wire, and the segment size cannot change the order of summation.

Going out:  `runner` (Python; through `fastcall` to block) -> `driver` -> `operations` -> `slices`
            -> `sending` -> a lane
Coming in:  a lane -> `inbox` -> `accept` -> `slices`. Sends and receives also pass `messages`.
"""
