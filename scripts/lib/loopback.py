"""Bring up the loopback interface of a new network namespace, then run the arguments. `ip` may be missing."""

import fcntl
import os
import socket
import struct
import sys

SIOCSIFFLAGS = 0x8914
UP_LOOPBACK_RUNNING = 0x49

with socket.socket() as control:
    fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP_LOOPBACK_RUNNING))
os.execvp(sys.argv[1], sys.argv[1:])
