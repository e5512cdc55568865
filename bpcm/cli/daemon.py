"""`bpcm daemon`"""

import asyncio
import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from bpcm.config import load_config
from bpcm.daemon.server import serve_until_signalled


def daemon(
    config: Annotated[Path | None, Option(help="A config file, read after the system's.")] = None,
    socket: Annotated[str | None, Option(help="The Unix socket to listen on.")] = None,
    rails: Annotated[str | None, Option(help="Interface names, comma-separated.")] = None,
) -> None:
    """Manage this node's rails and jobs, until SIGTERM or Ctrl-C."""
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    asyncio.run(serve_until_signalled(load_config(config, socket=socket, rails=rails)))
