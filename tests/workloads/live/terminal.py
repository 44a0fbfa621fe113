"""Runs a command on a terminal of its own, types at it, and prints all that the terminal got.

    terminal.py '[["text to wait for", "keys to type"], ...]' COMMAND...

The keys are typed again each second until the next text has come, because a full-screen program
may not be reading yet. Keys that end in `!` are typed once. The exit status is the command's.
"""

import fcntl
import json
import os
import pty
import select
import struct
import sys
import termios
import time

# What a terminal answers when it is asked for its cursor and for its kind.
ANSWERS = {b"\x1b[6n": b"\x1b[1;1R", b"\x1b[c": b"\x1b[?62c"}


def read(terminal):
    """Gives what comes within a moment, or None once every process has closed the terminal."""
    if not select.select([terminal], [], [], 0.1)[0]:
        return b""
    try:
        return os.read(terminal, 65536) or None
    except OSError:
        return None


def run(steps, command):
    pid, terminal = pty.fork()
    if pid == 0:
        fcntl.ioctl(0, termios.TIOCSWINSZ, struct.pack("4H", 50, 200, 0, 0))
        os.execvp(command[0], command)
    unmatched, keys, typed, steps = b"", "", None, list(steps)
    while (output := read(terminal)) is not None:
        sys.stdout.buffer.write(output)
        sys.stdout.flush()
        for question, answer in ANSWERS.items():
            os.write(terminal, answer * output.count(question))
        unmatched += output
        while steps and steps[0][0].encode() in unmatched:
            text, keys = steps.pop(0)
            unmatched, typed = unmatched.partition(text.encode())[2], None
        if keys and (typed is None or time.monotonic() - typed > 1):
            os.write(terminal, keys.removesuffix("!").encode())
            keys, typed = "" if keys.endswith("!") else keys, time.monotonic()
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


if __name__ == "__main__":
    sys.exit(run(json.loads(sys.argv[1]), sys.argv[2:]))
