"""Chooses the rails that a job gets, from its own settings and the node's."""

from bpcm.config import Config
from bpcm.daemon import protocol, rails
from bpcm.daemon.steering import steer
from bpcm.errors import ConfigError


def select_rails(node: Config, job: protocol.Register) -> protocol.Registered:
    if job.control_address is None:
        return protocol.Registered([], node.ports)
    listed = (node.rails if job.rails is None else job.rails) or ()
    # The node's choice of the link layer does not add to a job's own choice of rails.
    for_frames = [name for name in node.link_rails if job.rails is None or name in job.rails]
    for_frames += job.link_rails

    addressed = rails.named_rails(listed) if listed else rails.spare_rails(job.control_address)
    raw = rails.link_rails(listed, for_frames)
    working = {*(rail.name for rail in addressed), *raw}
    if listed and not working:
        raise ConfigError(f"none of the rails {', '.join(listed)} is up with an address")
    for_ip, notes = steer([rail for rail in addressed if rail.name not in raw], node.ports)
    for name in sorted({*listed, *for_frames} - working):
        notes.append(f"does not use {name}, which is down or has no address")

    if for_ip or raw:
        return protocol.Registered(
            for_ip + rails.named_rails(raw), node.ports, notes, link_rails=raw
        )
    if not node.management_fallback:
        raise ConfigError("there is no spare interface, and management_fallback is off")
    management = rails.management_rail(job.control_address)
    return protocol.Registered(management, node.ports, notes, on_management=True)
