import re

import pytest

from bpcm import ConfigError, StartupError, config, parse
from bpcm.config import load_config
from bpcm.control.launch import Launch, read_launch
from testbed.ranks import clean_environment


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.setattr(config, "SYSTEM_FILE", tmp_path / "system.toml")
    monkeypatch.setattr("os.environ", variables := clean_environment())
    return variables


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "my.toml").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return load_config(tmp_path / "my.toml")

    return load


def test_later_sources_win(tmp_path, environment):
    config.SYSTEM_FILE.write_text('spin = 1\nstall_warning = 1\ntimeout = 1\nnode = "system"')
    (tmp_path / "job.toml").write_text('stall_warning = 2\ntimeout = 2\nnode = "job"')
    environment.update(BPCM_CONFIG=str(tmp_path / "job.toml"), BPCM_TIMEOUT="3", BPCM_NODE="env")
    loaded = load_config(node="argument")
    assert (loaded.spin, loaded.stall_warning, loaded.timeout, loaded.node) == (1, 2, 3, "argument")


@pytest.mark.parametrize(
    "content",
    [
        'rails = ["eth1", "eth2"]\ntimeout = 120',
        '\ufeffrails = "eth1, eth2,"\r\ntimeout = "2 min"\r\n',
        "# rails\nrails = ['eth1 eth2', 'eth1']\n\ntimeout = '120s'  # seconds",
    ],
)
def test_spellings(load, content):
    assert (load(content).rails, load(content).timeout) == (("eth1", "eth2"), 120)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("rials = []", "unknown key 'rials'; did you mean 'rails'?"),
        ('timeout = "soon"', "timeout = 'soon': expected"),
        ('timeout = "1,5"', "timeout = '1,5': expected"),
        ("timeout = 0", "more than zero"),
        ("timeout = true", "timeout = True"),
        ("timeout = nan", "timeout = nan"),
        ("rails = [1]", "expected a list"),
        ("\nrails = eth1", "line 2"),
        ("timeout = 1".encode("utf-16"), "save it as UTF-8"),
        pytest.param("#" * 2**21, "at most 1 MiB", id="huge"),
    ],
)
def test_mistakes_name_the_file_and_the_cause(load, content, cause):
    with pytest.raises(ConfigError, match=f"my.toml: .*{re.escape(cause)}"):
        load(content)


def test_a_named_file_must_exist(tmp_path):
    with pytest.raises(ConfigError, match="No such file"):
        load_config(tmp_path / "missing.toml")


def test_sizes():
    assert [parse.size(s) for s in ("4MiB", "4 mib", "4M", 4194304, "4_194_304")] == [4 << 20] * 5
    assert [parse.size(s) for s in ("4 MB", "4e6", "0.004GB")] == [4_000_000] * 3


@pytest.mark.parametrize(
    ("variables", "launch"),
    [
        ("RANK=1 WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=77", Launch(1, 4, "head", 77)),
        (
            "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2",
            Launch(1, 2, "127.0.0.1", 29500),
        ),
        (
            "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 "
            "SLURM_STEP_NODELIST=g[07-08,11],x SLURM_JOB_ID=1",
            Launch(5, 8, "g07", 20016),
        ),
    ],
)
def test_launchers(environment, variables, launch):
    environment.update(pair.split("=") for pair in variables.split())
    assert read_launch(None, None, None, None) == launch


def test_without_a_launcher():
    with pytest.raises(StartupError, match="RANK is not set"):
        read_launch(None, None, None, None)


def test_rates():
    spellings = ("800 Mbit/s", "800mbit", "0.8Gbps", "800 Mb/s", "100 MB/s", "100 MByte/s", "100MB")
    assert [parse.rate(text) for text in spellings] == [1e8] * len(spellings)
    for ambiguous in (800, "800", "800M", "800 mb/s", "800 MBPS", "1,5 Gbit/s", "0 Gbit/s"):
        with pytest.raises(ValueError, match=r"expected|bits or bytes"):
            parse.rate(ambiguous)


def test_hosts():
    hosts = [("g08", None), ("g09", None), ("g10", None), ("g3", None), ("x.y", 7), ("fd00::1", 9)]
    assert list(parse.addresses("g[08-10, 3], x.y:7 [fd00::1]:9")) == hosts
    assert list(parse.addresses(["g[08-10]", "g3", "x.y:7", "g3", "[fd00::1]:9"])) == hosts
    for wrong in (
        "g[9-1]",
        "g[1-]x[-]",
        "g[1-99999999999999999999]",
        "g[1-999]x[1-999]",
        "g:0",
        "g[1",
    ):
        with pytest.raises(ValueError, match=r"expected|range"):
            parse.addresses(wrong)
