"""The checker, plug-ins from outside, and the rules that choose algorithms."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bpcm
from bpcm.cli.check import layouts
from bpcm.config import load_config
from bpcm.plan.checker import PlanError, check
from bpcm.plan.collectives import COLLECTIVES
from bpcm.plan.compiler import compile_plan
from bpcm.plan.program import Layout
from bpcm.plan.registry import Algorithm, algorithms
from bpcm.tuning.choice import choose, load_algorithms
from testbed.ranks import ROOT, clean_environment, run
from tests.cli.test_commands import BPCM, call, succeed
from tests.support import check_sum, failure_of, rank

BUILT_IN = [a for name in COLLECTIVES if name != "message" for a in algorithms(name).values()]


@pytest.mark.parametrize("algorithm", BUILT_IN, ids=lambda a: f"{a.collective.name}-{a.name}")
@pytest.mark.slow
def test_every_built_in_on_1_to_33_ranks(algorithm):
    for size in range(1, 34):
        choices = layouts(size)
        for layout in choices if size < 13 else [choices[size % len(choices)]]:
            check(algorithm, layout, size // 3 * algorithm.collective.rooted)


@given(st.sampled_from(BUILT_IN), st.lists(st.integers(0, 4), min_size=1, max_size=12), st.data())
def test_built_ins_on_any_layout(algorithm, nodes, data):
    root = data.draw(st.integers(0, len(nodes) - 1)) * algorithm.collective.rooted
    check(algorithm, Layout.of(nodes), root)


def ring(p, reducing_rounds=None, gather=None):
    me, n = p.rank, p.size
    left, right, chunk = (me - 1) % n, (me + 1) % n, p.data.split(n)
    for i in range(reducing_rounds or n - 1):
        p.send(right, chunk[(me - i) % n])
        p.recv_reduce(left, chunk[(me - i - 1) % n])
    for i in range(n - 1):
        p.send(right, chunk[(me + 1 - i) % n])
        (gather or p.recv)(left, chunk[(me - i) % n])


def swap_in_place(p):
    p.send((p.rank + 1) % p.size, p.data)
    p.recv_reduce((p.rank - 1) % p.size, p.data)


def own_order(p):
    total = p.scratch(p.data)
    p.copy(total, p.data)
    for distance in range(1, p.size):
        p.send((p.rank + distance) % p.size, p.data)
        p.recv_reduce((p.rank - distance) % p.size, total)
    p.copy(p.data, total)


def misplaced(p):
    half = p.data.split(2)
    if p.rank < 2:
        (p.recv if p.rank else p.send)(1 - p.rank, half[p.rank])


STEP = r"step \d+ of rank \d \(\w+ (to|from) rank \d, test_checker.py line \d+\)"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda p: ring(p, 1), f"lacks the contribution of rank \\d; it is last written by {STEP}"),
        (
            lambda p: ring(p, gather=p.recv_reduce),
            f"{STEP} counts the contribution of rank \\d twice",
        ),
        (swap_in_place, f"deadlocks: {STEP} waits for {STEP} waits for"),
        (lambda p: p.rank or p.send(1, p.data), f"{STEP} has no partner: rank 1 never receives it"),
        (own_order, "added up in another order than rank 0's"),
        (misplaced, f"{STEP} meets {STEP}, but their chunks differ"),
        (lambda p: p.copy(p.data, p.scratch(p.data)), "reads a chunk that nothing has written"),
        (lambda p: p.data.split(p.rank + 1), "must split equally finely"),
    ],
)
def test_wrong_plans_are_rejected_at_their_step(body, message):
    with pytest.raises(PlanError, match=f"'wrong' is wrong on 3 ranks: .*{message}"):
        check(Algorithm(COLLECTIVES["allreduce"], "wrong", body, None), Layout.of([0] * 3))


def test_the_ring_that_those_spoil_is_right():
    check(Algorithm(COLLECTIVES["allreduce"], "right", ring, None), Layout.of([0] * 5))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda p: p.send(p.size, p.input), "2 is not another of the 2 ranks"),
        (lambda p: p.recv(1 - p.rank, p.input), "writes to the input"),
        (lambda p: p.copy(p.output, p.input), "differ in size"),
        (lambda p: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_misuse_of_the_interface(body, message):
    with pytest.raises(bpcm.ConfigError, match=message):
        Algorithm(COLLECTIVES["allgather"], "wrong", body, None).record(0, Layout.of([0, 0]))


@pytest.mark.parametrize("algorithm", BUILT_IN, ids=lambda a: f"{a.collective.name}-{a.name}")
def test_one_plan_for_4096_ranks_is_linear(algorithm):
    program = algorithm.record(8, Layout.of([rank // 8 for rank in range(4096)]))
    assert len(compile_plan(program, 1).rows) <= 4 * 4096


RULES = """
[[rule]]
collective = "allreduce"
min_size = "4MiB"
algorithm = "ring"

[[rule]]
max_size = "4 MB"
min_ranks = 4
algorithm = "direct"
segment = 65536

[[rule]]
window = 5
rails = "lo"
"""


def test_rules(tmp_path):
    (tmp_path / "c.toml").write_text(RULES)
    rules = load_config(tmp_path / "c.toml").rule

    def chosen(collective, nbytes, nodes):
        choice = choose(rules, COLLECTIVES[collective], Layout.of(nodes), nbytes)
        assert (choice.window, choice.rails) == (5, ("lo",))
        return choice.algorithm.name, choice.segment

    assert chosen("allreduce", 4194304, "aabb") == ("ring", 262144)
    assert chosen("allreduce", 4194303, "aabb") == ("hierarchical", 262144)
    assert chosen("allreduce", 4000000, "aabb") == ("direct", 65536)
    assert chosen("allreduce", 8, "abc") == ("one_shot", 262144)
    assert chosen("reduce", 8, "abcd") == ("binomial_tree", 65536)  # it has no "direct"
    assert chosen("allgather", 1000001, "abcd") == ("ring", 262144)  # the whole output counts

    output = succeed(*BPCM, "check", tmp_path / "c.toml", "--explain", "8M", "--ranks", "4")
    assert f"algorithm = ring ({tmp_path}/c.toml, rule 1)" in output
    assert "segment = 131072 (the default)" in output


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ('algorithm = "rign"', "algorithm = 'rign' is unknown; did you mean 'ring'"),
        ('collective = "all_reduce"', "did you mean 'allreduce'"),
        ("segmnt = 4096", "unknown key 'segmnt'; did you mean 'segment'"),
        ('max_size = "4 MX"', "max_size = '4 MX': expected"),
        ('max_size = "4.096"', "whole bytes"),
        ("window = 0", "window = 0: expected"),
        ("min_size = 2\nmax_size = 1", "min_size is more than max_size"),
        ("timeout = 5", "move it above the first"),
    ],
)
def test_mistakes_in_rules(tmp_path, rule, message):
    (tmp_path / "c.toml").write_text(f"[[rule]]\nwindow = 1\n[[rule]]\n{rule}")
    with pytest.raises(bpcm.ConfigError, match=f"c.toml, rule 2: .*{message}"):
        load_algorithms(load_config(tmp_path / "c.toml"))


def disagreeing_rules():
    return failure_of(lambda: bpcm.init(rule={"algorithm": "ring"} if rank() == 2 else None))[
        "text"
    ]


def test_ranks_whose_rules_differ_say_so_at_start_up():
    for text in run(disagreeing_rules, 3):
        assert "rank 2 on" in text
        assert "has {algorithm = ring} and rank 0" in text


def sum_with_star():
    from bpcm.tuning import choice

    with bpcm.init(rule={"algorithm": "star"}) as comm:
        check_sum(comm, 300_000)
        rules = comm._world.config.rule
    return choice.choose(rules, COLLECTIVES["allreduce"], Layout.of("aaa"), 8).algorithm.name


@pytest.mark.slow
def test_the_tutorials_plug_in_as_an_installed_package(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--target", tmp_path]
    subprocess.run([*install, ROOT / "examples/plugin"], check=True)
    env = {"PYTHONPATH": f"{ROOT}:{ROOT}/transport:{ROOT}/plugins:{tmp_path}"}
    assert run(sum_with_star, 3, env=env, fresh=True) == ["star"] * 3
    output = succeed(*BPCM, "check", "-a", "star", env=clean_environment() | env)
    assert "ok     allreduce algorithm 'star'" in output
    assert (ROOT / "examples/plugin/bpcm_star.py").read_text() in (
        ROOT / "docs/algorithms.md"
    ).read_text()


def first_sum_fails():
    with bpcm.init() as comm:
        return failure_of(lambda: check_sum(comm, 10))["text"]


def test_a_wrong_plug_in_file_is_refused_before_its_first_use(tmp_path):
    source = (ROOT / "examples/plugin/bpcm_star.py").read_text()
    (tmp_path / "mine.py").write_text(source.replace("p.recv_reduce(", "p.recv("))
    (tmp_path / "c.toml").write_text('plugins = ["mine.py"]\n[[rule]]\nalgorithm = "star"')
    for text in run(first_sum_fails, 2, env={"BPCM_CONFIG": str(tmp_path / "c.toml")}):
        assert "lacks the contribution of rank 0" in text
        assert "mine.py line 9" in text
    done = call(*BPCM, "check", tmp_path / "c.toml")
    assert done.returncode == 1
    assert "WRONG  allreduce algorithm 'star' is wrong on 2 ranks" in done.stdout
