"""How a job's ranks find each other, and how they learn who is holding things up.

They meet once, at the `rendezvous`. From then on each rank is a `member` of the world's control
channel, whose `coordinator` runs on rank 0. None of this depends on a daemon.
"""
