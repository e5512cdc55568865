"""The memory of all ranks when steps run one by one. It is plain NumPy, with no BPCM code."""

import functools

import numpy as np

from tests.random_programs.program import POOL_BYTES, fill, whole

PREMUL_FACTOR = 3
_UFUNCS = {"sum": np.add, "avg": np.add, "premul": np.add, "prod": np.multiply}
_UFUNCS |= {"min": np.minimum, "max": np.maximum}
_UFUNCS |= {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}


def first_pools(seed, rank, allocate=lambda pool: np.empty(POOL_BYTES, np.uint8)):
    pools = [allocate(pool) for pool in range(3)]
    for pool in range(3):
        fill(whole(pool).of(pools), [seed, rank, pool])
    return pools


class Reference:
    def __init__(self, seed, size):
        self.pools = [first_pools(seed, rank) for rank in range(size)]

    def results(self, step):
        """Each array that the step writes, with its new values. Nothing is written yet."""
        memories, results = [self.pools[rank] for rank in step.members], []
        for transfer in step.transfers:
            inputs = [
                np.concatenate([view.of(pools) for view in views])
                for views, pools in zip(transfer.ins, memories, strict=True)
                if views
            ]
            outputs = _outputs(step, transfer, inputs)
            for views, pools, output in zip(transfer.outs, memories, outputs, strict=True):
                blocks = _cut(output, [view.count for view in views]) if views else []
                results += zip([view.of(pools) for view in views], blocks, strict=True)
        return results


def _outputs(step, transfer, inputs):
    """What each member would get, end to end, if it has an output."""
    if step.form.name == "alltoall":
        sent = [_cut(x, counts) for x, counts in zip(inputs, transfer.counts, strict=True)]
        return [np.concatenate(received) for received in zip(*sent, strict=True)]
    combined = _reduce(step.op, inputs) if step.op else np.concatenate(inputs)
    if step.form.name in ("scatter", "reduce_scatter"):
        return _cut(combined, [out.count for (out,) in transfer.outs])
    return [combined] * len(step.members)


def _reduce(op, inputs):
    total = functools.reduce(_UFUNCS[op], inputs)
    if op == "avg":  # of integers only, which are divided towards zero
        return (total - np.fmod(total, len(inputs))) // len(inputs)
    return total * PREMUL_FACTOR if op == "premul" else total


def _cut(array, counts):
    assert sum(counts) == len(array)
    return np.split(array, np.cumsum(counts)[:-1])
