"""Registers "bpcm" with torch.distributed. Every `import torch` runs this, so keep it light."""

from contextlib import suppress
from typing import Any


def register() -> None:
    with suppress(Exception):  # nothing here may stop a program that does not use BPCM
        import torch.distributed as dist

        dist.Backend.register_backend("bpcm", _create, extended_api=True, devices=["cpu", "cuda"])


def _create(options: Any, backend_options: object) -> Any:
    from bpcm.torch.creation import create

    return create(options, backend_options)
