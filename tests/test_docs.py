"""The manual's examples run."""

import re
from dataclasses import fields

import numpy as np
import pytest

import bpcm
from bpcm.config import Cap, Config, Rule, load_config
from testbed.ranks import ROOT, clean_environment, run
from tests.cli.test_commands import BPCM, succeed


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


@pytest.mark.parametrize(
    "example",
    [
        b
        for page in ("api.md", "torch.md", "codecs.md")
        for b in blocks(page, "python")
        if "@codec" not in b
    ],
    ids=len,
)
@pytest.mark.slow
def test_python_examples(example, tmp_path):
    (tmp_path / "example.py").write_text(f"{example}\nimport os; os.write(1, b'.')")
    env = clean_environment() | {"GLOO_SOCKET_IFNAME": "lo"}
    assert succeed(*BPCM, "run", "-n", "2", tmp_path / "example.py", env=env) == ".."


def test_the_config_example_is_valid_and_every_key_is_described(tmp_path):
    (tmp_path / "c.toml").write_text(*blocks("configuration.md", "toml"))
    assert "Rules: 1" in succeed(*BPCM, "check", tmp_path / "c.toml")
    page = (ROOT / "docs/configuration.md").read_text()
    keys = [f.name for schema in (Config, Rule, Cap) for f in fields(schema) if f.metadata]
    assert [key for key in keys if f"`{key}`" not in page] == ["cap", "rule"]


def with_the_manuals_codec():
    with bpcm.init() as comm:
        comm.allreduce(x := np.full(99, 1 + 2**-9 + 2**-7, np.float32), codec="truncated")
        return x.tolist()


def test_the_manuals_codec(tmp_path):
    (tmp_path / "mine.py").write_text(blocks("codecs.md", "python")[1])
    (tmp_path / "c.toml").write_text('plugins = "mine.py"')
    env = {"BPCM_CONFIG": str(tmp_path / "c.toml")}
    assert run(with_the_manuals_codec, "ab", env=env) == [[2 + 2**-6] * 99] * 2


@pytest.mark.parametrize("page", ["sharing.md", "link-layer.md"])
def test_other_config_examples(page, tmp_path):
    (tmp_path / "c.toml").write_text(*blocks(page, "toml"))
    assert load_config(tmp_path / "c.toml") != load_config()


@pytest.mark.slow
def test_the_readmes_first_screen(tmp_path):
    """test_commands has its `pip install`, and test_ddp its `make demo`."""
    [commands], [program] = blocks("../README.md", "sh"), blocks("../README.md", "python")
    (tmp_path / "train.py").write_text(program)
    env = clean_environment() | {"GLOO_SOCKET_IFNAME": "lo"}
    ours = [
        line.partition("#")[0].split()[1:] for line in commands.splitlines() if line[:5] == "bpcm "
    ]
    assert len(ours) == 2
    for arguments in ours:
        succeed(*BPCM, *arguments, cwd=tmp_path, env=env)


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in anchors, (page, file, anchor)
