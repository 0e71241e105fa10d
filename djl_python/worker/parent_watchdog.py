"""The frontend holds our standard input open, so it closes however the frontend ends."""

import fcntl
import os
import select
import signal
import sys
import threading


def die_with_frontend() -> None:
    parent_pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # handlers get an empty one
    # A negative id is a process group: ours, with whatever the handler started.
    victim = -os.getpid() if os.getpgrp() == os.getpid() else os.getpid()
    if sys.platform == "linux":
        # The kernel sends this signal itself, so it also ends a worker that is frozen or never releases the GIL.
        fcntl.fcntl(parent_pipe, fcntl.F_SETOWN, victim)
        fcntl.fcntl(parent_pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent_pipe, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        select.select([parent_pipe], [], [])  # a blocked read would suppress that signal
        os.kill(victim, signal.SIGKILL)

    threading.Thread(target=watch, name="parent watchdog", daemon=True).start()
