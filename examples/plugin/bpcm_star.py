from bpcm.plugin import Program, algorithm


@algorithm("allreduce")
def star(p: Program) -> None:
    """Rank 0 adds everything up and hands the sum out."""
    if p.rank == 0:
        for peer in range(1, p.size):
            p.recv_reduce(peer, p.data)
        for peer in range(1, p.size):
            p.send(peer, p.data)
    else:
        p.send(0, p.data)
        p.recv(0, p.data)
