"""The `bpcm` command."""

import sys

import typer

from bpcm.cli import bench, check, daemon, doctor, run, status, topology, trace, tune
from bpcm.errors import BpcmError

app = typer.Typer(
    help="Collectives over every spare NIC at once.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(daemon.daemon)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(bench.bench)
app.command()(check.check)
app.command()(status.status)
app.command()(status.top)
app.command()(trace.trace)
app.command()(doctor.doctor)
app.command()(topology.topology)
app.command()(tune.tune)


def main() -> None:
    try:
        app(prog_name="bpcm")
    except BpcmError as error:
        sys.exit(f"bpcm: {error}")
