"""The spare worker. It loads its libraries, sleeps without having touched the GPU, and becomes the worker when told."""

import ctypes
import gc
import json
import socket
from importlib import import_module
from pathlib import Path

from jsk_dl_perception.engines.backends import backend_named
from jsk_dl_perception.processes import die_with_parent
from jsk_dl_perception.worker.protocol import CODE_CHECKSUM, code_checksum, receive, send
from jsk_dl_perception.worker.supervisor.worker_process import SERVER_MODULE


def main(device: str, supervisor_id: str, control_descriptor: str, *other_descriptors: str) -> None:
    """Follow the supervisor's messages. The arguments are the worker's, without the blocklist.

    Any error ends the process. The supervisor then starts a worker the slow way, which meets the error and reports it.
    """
    # Before the imports, which may hang.
    die_with_parent(int(supervisor_id))
    server = import_module(SERVER_MODULE)
    from jsk_dl_perception.doctor.self_test import preload

    control = socket.socket(fileno=int(control_descriptor))
    while "blocklist" not in (message := json.loads(receive(control)[0])):
        preload(backend_named(message["backend"]))
        gc.collect()
    # Kernels and some modules are read when they are first needed, and must be of one version with the rest.
    if code_checksum() != CODE_CHECKSUM:
        return
    _replace_argument(__name__, SERVER_MODULE)
    send(control, b"serving")
    control.detach()
    server.main(device, supervisor_id, control_descriptor, *other_descriptors, json.dumps(message["blocklist"]))


def _replace_argument(old: str, new: str) -> None:
    """Put a text that is no longer in place of one in the command line, by which `ps` tells the worker from a spare."""
    offset = Path("/proc/self/cmdline").read_bytes().find(f"\0{old}\0".encode()) + 1
    # It points at the first argument, which the others follow.
    arguments = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "program_invocation_name").value
    # An emulator shows a command line that is not the one in memory.
    if arguments and offset and ctypes.string_at(arguments + offset, len(old)) == old.encode():
        ctypes.memmove(arguments + offset, new.encode().ljust(len(old), b"\0"), len(old))
