"""The compile cache may be damaged, full, read-only or locked; and it never gives stale code."""

import ctypes
import fcntl
import importlib
import os
import random
import resource
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from numba.core import event

import bpcm
from bpcm.kernels.coding import codec_kernels
from bpcm_transport.native.jit import callback, entry_point
from testbed.ranks import Ranks, run
from tests.support import check_sum, eventually

NOBODY = 65534


class Compilations(event.Listener):
    """Counts the functions that are compiled and not loaded, and calls `first` amid the first."""

    def __init__(self, first=lambda: None):
        self.count, self._first = 0, first
        event.register("numba:run_pass", self)

    def on_start(self, happened):
        if happened.data["name"].startswith("nopython_type_inference"):
            self.count += 1
            if self.count == 1:
                self._first()

    def on_end(self, _):
        pass


def double(x):
    return 2 * x


def triple(x):
    return 3 * x


def call(address, *words):
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + len(words)))(address)(*words)


def uses_two_functions(first=lambda: None):
    compilations = Compilations(first)
    assert (entry_point(double)(7), call(callback(triple), 7)) == (14, 21)
    return compilations.count


@pytest.fixture
def env(tmp_path):
    return {"BPCM_CACHE_DIR": str(tmp_path / "cache")}


def files_in(env):
    return sorted(path for path in Path(env["BPCM_CACHE_DIR"]).rglob("*") if path.is_file())


def flip_a_bit(data, chance):
    at = chance.randrange(len(data))
    return data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :]


DAMAGE = {
    "empty": lambda data, chance: b"",
    "cut": lambda data, chance: data[: chance.randrange(len(data))],
    "zeroed": lambda data, chance: bytes(len(data)),
    "a zeroed page": lambda data, chance: data[:1024] + bytes(4096) + data[5120:],
    "a flipped bit": flip_a_bit,
}


def damage(path, how, seed=0):
    if data := path.read_bytes():
        path.write_bytes(DAMAGE[how](data, random.Random(seed)))


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_entry_is_compiled_again_and_repaired(env, how):
    assert run(uses_two_functions, 1, env=env) == [2]
    for seed, path in enumerate(files_in(env)):
        damage(path, how, seed)
    assert run(uses_two_functions, 1, env=env) == [2]
    assert run(uses_two_functions, 1, env=env) == [0]


def test_an_entry_under_another_name_is_refused(env):
    run(uses_two_functions, 1, env=env)
    first, *_, last = files_in(env)
    first.write_bytes(last.read_bytes())
    assert run(uses_two_functions, 1, env=env) == [1]


def sums():
    compilations = Compilations()
    with bpcm.init() as comm:
        check_sum(comm, 1000)
    return compilations.count


@pytest.mark.slow
def test_a_job_starts_on_a_damaged_cache(env):
    run(sums, 2, env=env, fresh=True)
    quick_to_compile = sorted(files_in(env), key=lambda path: path.stat().st_size)
    for path, how in zip(quick_to_compile, DAMAGE, strict=False):
        damage(path, how)
    assert sum(run(sums, 2, env=env, fresh=True)) > 0
    assert run(sums, 2, env=env, fresh=True) == [0, 0]


def on_a_full_disk():
    """A write beyond this limit is cut short and then fails, as one on a full disk does."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
    return uses_two_functions()


def test_a_full_disk(env):
    with Ranks(on_a_full_disk, 2, env=env) as ranks:
        assert ranks.results() == [2, 2]
        assert ranks.log(0).count("Set BPCM_CACHE_DIR") == 1
    assert files_in(env) == []


def without_the_right_to_write():
    os.chdir(os.environ["BPCM_CACHE_DIR"])  # another user may not pass through its parents
    os.environ["BPCM_CACHE_DIR"] = "."
    entry_point(lambda: 0)  # Numba imports more as it compiles, perhaps from a private folder
    for path in (Path(), *Path().rglob("*")):
        path.chmod(0o555)
    if os.getuid() == 0:
        ctypes.CDLL(None).setfsuid(NOBODY)
    try:
        return uses_two_functions()
    finally:
        ctypes.CDLL(None).setfsuid(os.getuid())


def fills_half():
    return entry_point(double)(1)


def test_a_read_only_cache_is_still_read(env):
    run(fills_half, 1, env=env)
    with Ranks(without_the_right_to_write, 1, env=env) as ranks:
        assert ranks.results() == [1]
        assert ranks.log(0).count("Set BPCM_CACHE_DIR") == 1


def test_a_cache_that_cannot_be_made(env):
    Path(env["BPCM_CACHE_DIR"]).touch()
    assert run(uses_two_functions, 1, env=env) == [2]


def without_locks():
    def refuse(*_):
        raise OSError(38, "Function not implemented")

    fcntl.flock = refuse
    return uses_two_functions()


def test_a_file_system_without_locks(env):
    assert run(without_locks, 1, env=env) == [2]
    assert run(without_locks, 1, env=env) == [0]


def takes_no_lock():
    fcntl.flock = fcntl.lockf = lambda *_: pytest.fail("it took a lock")
    return uses_two_functions()


def test_a_warm_start_takes_no_lock(env):
    run(uses_two_functions, 1, env=env)
    assert run(takes_no_lock, 1, env=env) == [0]


def compiles_slowly():
    """For longer than the others would wait without a heartbeat."""
    importlib.import_module("bpcm_transport.native.cache").PATIENCE_SECONDS = 1.5
    return uses_two_functions(lambda: time.sleep(3))


def test_one_rank_compiles_while_the_others_wait(env):
    assert sum(run(compiles_slowly, 3, env=env)) == 2


def halts_while_compiling(how):
    def halt():
        print("compiling", flush=True)
        os.kill(os.getpid(), how)

    return uses_two_functions(halt)


@pytest.mark.parametrize("how", [signal.SIGSTOP, signal.SIGKILL])
@pytest.mark.slow
def test_the_holder_of_the_lock_stops_or_dies(env, how):
    with Ranks(halts_while_compiling, 1, how, env=env) as holder:
        eventually(lambda: "compiling" in holder.log(0))
        with Ranks(uses_two_functions, 1, env=env) as other:
            assert other.results(timeout=40) == [2]
        assert run(takes_no_lock, 1, env=env) == [0]


@pytest.fixture
def project(tmp_path, env):
    """Writes modules, by their dotted names, where ranks can import them."""

    def write(**sources):
        for name, source in sources.items():
            path = tmp_path / f"{name.replace('.', '/')}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source)

    env["PROJECT"] = str(tmp_path)
    return write


def load(module):
    sys.path.insert(0, os.environ["PROJECT"])
    sys.dont_write_bytecode = True  # Python would miss an edit of equal length within a second
    return importlib.import_module(module)


MAIN = """
import far.table
from bpcm_transport.native.structs import size_of
from far.callee import callee
from far.constant import CONSTANT
from far.machine import magic
from far.struct import Record

def main():
    return CONSTANT + far.table.TABLE[1] + callee() + size_of(Record) + magic()
"""
#: Modules of another package. Each adds to `main` the number that takes the place of {}.
FAR = {
    "far.constant": "from far.origin import CONSTANT",
    "far.origin": "CONSTANT = {}",
    "far.table": "TABLE = (0, {})",
    "far.callee": "from bpcm_transport.native.jit import compiled\n"
    "from far.inner import inner\n"
    "callee = compiled(lambda: inner())",
    "far.inner": "from bpcm_transport.native.jit import inlined\ninner = inlined(lambda: {})",
    "far.struct": "from bpcm_transport.native.structs import Struct\n"
    "Record = type(Struct)('Record', (Struct,), dict(__module__=__name__, __annotations__="
    "dict.fromkeys('abc'[: {} // 8], int)))",
    "far.machine": "from bpcm_transport.native.primitives import I64, primitive, types\n"
    "magic = primitive(types.int64, lambda *_: I64({}))",
}


def runs_main():
    compilations = Compilations()
    return entry_point(load("near.main").main)(), compilations.count > 0


def test_a_change_to_anything_that_is_compiled_in_is_noticed(env, project):
    project(**{"near.main": MAIN}, **{name: text.format(8) for name, text in FAR.items()})
    total = 5 * 8
    assert run(runs_main, 1, env=env) == [[total, True]]
    for name in (name for name, text in FAR.items() if "{}" in text):
        project(**{name: FAR[name].format(16)})
        total += 8
        assert run(runs_main, 1, env=env) == [[total, True]], name
    project(**{"near.unrelated": "", "far.unrelated": ""})
    assert run(runs_main, 1, env=env) == [[total, False]]


def asks_for_the_gil():
    function = load("near.gil").holds_the_gil
    return entry_point(function, False)(), entry_point(function)(), call(callback(function))


def test_one_function_compiled_in_several_ways(env, project):
    source = "from bpcm_transport.native.primitives import I32, external\n"
    source += "check = external('PyGILState_Check', I32)\ndef holds_the_gil(): return check()"
    project(**{"near.gil": source})
    assert run(asks_for_the_gil, 1, env=env) == run(asks_for_the_gil, 1, env=env) == [[1, 0, 0]]


CODEC = """
from far.fill import FILL

def body(element):
    _, store = element("float32")

    def decode(block, values):
        for i in range(32):
            store(values, i, FILL)

    return lambda values, block: None, decode
"""


def decodes():
    out, block = np.zeros(32, np.float32), np.zeros(64, np.uint8)
    kernel = codec_kernels("filling", load("near.codec").body, 32)["decode"]
    call(kernel, out.ctypes.data, 0, block.ctypes.data, out.nbytes, 0, 0, 0)
    return out[0].item()


def test_a_change_to_what_a_codec_imports_is_noticed(env, project):
    for fill in (1, 2):
        project(**{"near.codec": CODEC, "far.fill": f"import numpy\nFILL = numpy.float32({fill})"})
        assert run(decodes, 1, env=env) == [fill]
