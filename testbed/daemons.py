"""Real daemons, each with a socket of its own."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Self

from bpcm.daemon import protocol
from bpcm.daemon.client import ask_daemon, is_listening
from testbed.hosts import Host
from testbed.ranks import clean_environment

COMMAND = [sys.executable, "-m", "bpcm", "daemon"]


class Daemon:
    def __init__(self, host: Host | None = None, config: str = "") -> None:
        self._prefix = host.prefix if host else []
        # A socket's path must be short, and other users must get to it.
        self._folder = tempfile.TemporaryDirectory(prefix="bpcm-")
        self.folder = Path(self._folder.name)
        self.folder.chmod(0o755)
        self.socket, self.config = str(self.folder / "s"), self.folder / "bpcm.toml"
        self.config.write_text(config)
        self.start()

    def start(self) -> None:
        command = [*self._prefix, *COMMAND, "--socket", self.socket, "--config", str(self.config)]
        env = clean_environment() | {"STATE_DIRECTORY": str(self.folder)}
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(command, env=env, stderr=log)
        while not is_listening(self.socket):
            assert self.process.poll() is None, self.log
            time.sleep(0.02)

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text()

    def ask(self, request: protocol.Message) -> Any:
        return ask_daemon(self.socket, request, 20)

    def jobs(self) -> Any:
        return self.ask(protocol.GetStatus()).nodes[0].jobs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()


def sockets_of(daemons: list[Daemon]) -> list[dict[str, str]]:
    """Each rank's variables, for one rank at each daemon."""
    return [{"BPCM_SOCKET": daemon.socket} for daemon in daemons]
