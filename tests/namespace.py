"""A network namespace that has only loopback, and process ids of its own."""

import os
import subprocess
import sys


def isolated(*command):
    """The command that runs this one in such a namespace."""
    unshare = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    unshare += ["--map-root-user"] if os.geteuid() else []
    # The shell stays, as process 1, to reap the workers that Ray leaves to it.
    script = 'PATH="$PATH:/usr/sbin:/sbin"; ip link set lo up && "$@"; exit $?'
    return [*unshare, "sh", "-c", script, "sh", *command]


def why_not_isolated():
    """The reason why none can be made here, or None."""
    probe = "import socket; print(*(name for _, name in socket.if_nameindex()))"
    try:
        done = subprocess.run(isolated(sys.executable, "-c", probe), capture_output=True, text=True)
    except (OSError, AttributeError) as error:
        return f"there are no network namespaces here: {error}"
    if done.stdout.split() != ["lo"]:
        return f"cannot make a namespace with only loopback: {done.stdout} {done.stderr}"
    return None
