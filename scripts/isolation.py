"""Runs a command with no network but loopback, and ends every process that it leaves behind.

Ray's defaults reach for outside addresses, so whatever starts Ray runs through this:

    python scripts/isolation.py python examples/ecosystem/with_ray.py --address local
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
_SET_INTERFACE_FLAGS, _UP = 0x8914, 0x1


def obstacle() -> str | None:
    """Why no namespace can be made here, if none can."""
    try:
        probe = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True, check=False)
    except FileNotFoundError:
        return "no network namespace can be made: `unshare` is not installed"
    return f"no network namespace can be made: {probe.stderr.strip()}" if probe.returncode else None


def isolated(*command: object) -> list[str]:
    """The command line that runs `command` in new namespaces."""
    return [*_UNSHARE, sys.executable, __file__, "--inside", *map(str, command)]


def is_isolated() -> bool:
    """Whether this process was started through `isolated`, and has no route anywhere."""
    routes = Path("/proc/net/route")
    return "ZOO_BRIDGE_ISOLATED" in os.environ and not routes.read_text().splitlines()[1:]


def _inside(command: list[str]) -> int:
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    # Ray keeps sockets in there, and their paths must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        environment = {name: value for name, value in os.environ.items() if name[:4] != "RAY_"}
        environment |= {
            "HOME": folder,
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",  # or they starve on a busy machine
            "ZOO_BRIDGE_ISOLATED": "1",
        }
        child = subprocess.Popen(command, env=environment)
        # This is the namespace's first process, so orphans are its to reap.
        while (ended := os.wait())[0] != child.pid:
            pass
        return os.waitstatus_to_exitcode(ended[1])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside"] and os.getpid() == 1:
        sys.exit(_inside(sys.argv[2:]))
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(obstacle() or subprocess.call(isolated(*sys.argv[1:])))
