"""Gives a command its variables, here or on another host, without showing them to other users.

Every user of a machine can read all command lines. So the variables travel in a process's own
environment, and to another host through the input of ssh.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from shlex import quote
from typing import Any, NamedTuple

from horovod.runner.common.util.env import is_exportable, is_kubeflow_mpi
from horovod.runner.common.util.safe_shell_exec import GRACEFUL_TERMINATION_TIME_S
from horovod.runner.util.remote import get_remote_command

# ssh waits for all who hold the command's output, such as a rank's child in the background.
END_WHAT_IS_LEFT = (
    'status=$?; if [ "$(pgrep -c -g $$)" -gt 1 ]; then '
    f'sleep {GRACEFUL_TERMINATION_TIME_S}; trap "" TERM; kill -TERM -$$; '
    "fi 2>/dev/null; exit $status"
)


class Handover(NamedTuple):
    command: str
    options: dict[str, Any]  # for safe_shell_exec.execute


def exportable(variables: Mapping[str, str]) -> dict[str, str]:
    chosen = {name: value for name, value in variables.items() if is_exportable(name)}
    return {**chosen, "PYTHONUNBUFFERED": "1"}


def here(command: str, variables: Mapping[str, str]) -> Handover:
    return Handover(command, {"env": {**os.environ, **exportable(variables)}})


def to_host(host: str, command: str, variables: Mapping[str, str], settings: Any) -> Handover:
    # With `command`, a name that the shell refuses does not end it.
    exports = "".join(
        f"command export {quote(f'{name}={value}')} 2>/dev/null\n"
        for name, value in exportable(variables).items()
    )
    # Kubeflow's stand-in for ssh passes no input on. Its pods have no other users.
    take_over = exports if is_kubeflow_mpi() else 'eval "$(cat)"; '
    script = f"{take_over}cd {quote(os.getcwd())} 2>/dev/null; {command}; {END_WHAT_IS_LEFT}"
    whole = get_remote_command(
        quote(f"exec sh -c {quote(script)}"),
        host=host,
        port=settings.ssh_port,
        identity_file=settings.ssh_identity_file,
    )
    return Handover(whole, {"_private_input": os.fsencode(exports)})
