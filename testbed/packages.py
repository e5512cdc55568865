"""Installs the system packages that tests need. Run by `make`; without root it does nothing."""

import os
import shutil
import subprocess

#: A program, and Debian's package for it.
NEEDED = {
    "ip": "iproute2",
    "nft": "nftables",
    "g++": "g++",
    "qemu-system-x86_64": "qemu-system-x86",
    "modprobe": "kmod",
    "systemctl": "systemd",
}


def apt(*arguments: str, cwd: os.PathLike[str] | None = None) -> None:
    environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    for step in (("update",), arguments):
        command = ["apt-get", "-qqy", "--no-install-recommends", *step]
        subprocess.run(command, check=True, env=environment, cwd=cwd, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    missing = [package for program, package in NEEDED.items() if not shutil.which(program)]
    if missing and os.geteuid() == 0 and shutil.which("apt-get"):
        apt("install", *missing)
