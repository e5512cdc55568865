"""`bpcm daemon`"""

import asyncio
import functools
import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from bpcm.config import load_config


def daemon(
    config: Annotated[Path | None, Option(help="A config file, read after the system's.")] = None,
    socket: Annotated[str | None, Option(help="The Unix socket to listen on.")] = None,
    rails: Annotated[str | None, Option(help="Interface names, comma-separated.")] = None,
    check: Annotated[bool, Option(help="Only check that the configuration would do.")] = False,
) -> None:
    """Manage this node's rails and jobs, until SIGTERM or Ctrl-C. SIGHUP reloads the config."""
    from bpcm.daemon import server

    logging.basicConfig(level=logging.INFO, format="%(message)s")
    load = functools.partial(load_config, config, socket=socket, rails=rails)
    if check:
        server.check(load())
    else:
        asyncio.run(server.serve(load))
