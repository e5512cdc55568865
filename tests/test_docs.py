"""The manual's examples run."""

import re
from dataclasses import fields

import pytest

from bpcm.config import Cap, Config, Rule
from testbed.ranks import ROOT, clean_environment
from tests.test_commands import BPCM, succeed


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


@pytest.mark.parametrize(
    "example", blocks("api.md", "python") + blocks("torch.md", "python"), ids=len
)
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
