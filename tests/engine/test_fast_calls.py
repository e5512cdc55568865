"""A call like an earlier one skips its checks, so one that only looks like it must not."""

import pickle
import random

import ml_dtypes
import numpy as np
import pytest

import bpcm
from bpcm import ndarray
from bpcm.ops.group import MOST_SCHEDULES
from testbed.ranks import run
from tests.support import UFUNCS, ramp

NBYTES = 96
DTYPES = [np.float32, np.int32, np.float64, np.float16, ml_dtypes.bfloat16, np.uint8]


class Subclass(np.ndarray):
    pass


def of_form(form, values):
    return {
        "flat": values.copy,
        "square": lambda: values.reshape(2, -1).copy(),
        "fortran": lambda: np.asfortranarray(values.reshape(2, -1)),
        "strided": lambda: values.repeat(2)[::2],
        "reversed": lambda: values[::-1].copy()[::-1],
        "subclass": lambda: values.copy().view(Subclass),
        "own dtype": lambda: pickle.loads(pickle.dumps(values)),
    }[form]()


def lookalikes():
    together = random.Random(1)
    forms = ["flat", "square", "fortran", "strided", "reversed", "subclass", "own dtype"]
    with bpcm.init() as comm:
        alone, me = random.Random(comm.rank), comm.rank
        for _ in range(3000):
            dtype, op = together.choice(DTYPES), together.choice(["sum", "max"])
            count, root = NBYTES // np.dtype(dtype).itemsize, together.randrange(2)
            given = np.stack([ramp(r + together.randrange(9), count, dtype) for r in range(2)])
            total = UFUNCS[op](*given)
            x, halves = of_form(alone.choice(forms), given[me]), given.reshape(2, 2, -1)
            out = alone.choice([x, of_form(alone.choice(forms), np.zeros(count, dtype))])
            match together.randrange(4):
                case 0:
                    returned, result, expected = comm.allreduce(x, op), x, total
                case 1:
                    returned, result, expected = comm.broadcast(x, root), x, given[root]
                case 2:
                    returned, result = comm.reduce(x, root, op), x
                    expected = total if me == root else given[me]
                case 3:
                    returned, result, expected = comm.alltoall(out, x), out, halves[:, me]
            assert returned is None
            assert result.tobytes() == expected.tobytes()


def test_arrays_that_differ_only_in_dtype_order_or_overlap():
    run(lookalikes, 2)


def refused_after_a_lookalike():
    with bpcm.init() as comm:
        x, out = np.ones(4, np.float32), np.ones(8, np.float32)
        for _ in range(2):
            comm.allreduce(x)
            comm.allgather(out, x)
        for call, cause in [
            (lambda: comm.allreduce(x.view(">f4")), "dtype >f4"),
            (lambda: comm.allgather(out.view(np.int32), x), "output of int32"),
            (lambda: comm.allgather(out[:7], x), "equal blocks"),
            (lambda: comm.allgather(None, x), "not NoneType"),
            (lambda: comm.allreduce(None), "not NoneType"),
            (lambda: x.setflags(write=False) or comm.allreduce(x), "read-only"),
            (lambda: out.setflags(write=False) or comm.allgather(out, x), "read-only"),
        ]:
            with pytest.raises(bpcm.ArgumentError, match=cause):
                call()
        for _ in range(2 * MOST_SCHEDULES):
            comm.allreduce(of_form("own dtype", np.ones(4, np.float32)))
        assert 0 < len(comm._group.fast_calls) <= MOST_SCHEDULES
        comm.barrier()
    with pytest.raises(bpcm.BpcmError, match="closed"):
        comm.barrier()


def test_what_is_refused_stays_refused():
    run(refused_after_a_lookalike, 2)


def test_another_array_layout_is_refused(monkeypatch):
    ndarray.check_layout()
    monkeypatch.setattr(ndarray, "_HEADER", object.__basicsize__ + 8)
    with pytest.raises(bpcm.StartupError, match=r"NumPy .* layout"):
        ndarray.check_layout()
