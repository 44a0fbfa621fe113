"""Processes with a planted cause: `planted.py SCENARIO FOLDER`. `planted.cjs` does the same in Node."""

import asyncio
import contextlib
import fcntl
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

NOBODY = 65534


def files():
    Path("draft").write_bytes(b"private words " * 100)
    os.rename("draft", "final")
    Path("final").read_bytes()
    os.remove("final")
    subprocess.run(["/bin/echo", "planted"], check=True)


def permissions():
    with contextlib.suppress(ImportError):
        __import__("no_such_module")
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    for path, mode in [("vault/key", "r"), ("readonly", "w"), ("missing.conf", "r")]:
        with contextlib.suppress(OSError):
            open(path, mode).close()
    with contextlib.suppress(OSError):
        os.chmod("readonly", 0o666)


def network():
    """Runs in the namespaces of `stage.py`."""

    async def visit(host, port):
        with contextlib.suppress(OSError, asyncio.TimeoutError):
            patience = 0.7 if port == 8003 else None
            reader, writer = await asyncio.wait_for(asyncio.open_connection(host, port), patience)
            writer.write(b"hello")
            await reader.read(1)

    for host, port in [("good.test", 8001), ("127.0.0.1", 8002), ("127.0.0.1", 8003)]:
        asyncio.run(visit(host, port))
    asyncio.run(visit("192.0.2.1", 80))
    for name in ["absent.test", "broken.test", "silent.test"]:
        with contextlib.suppress(OSError):
            socket.getaddrinfo(name, 80)


def stderr():
    """Not dumpable, as it has changed its user."""
    os.setuid(NOBODY)
    print("ready", os.getpid(), flush=True)
    sys.stderr.write("x" * (1 << 20))


def neglect():
    """Starts the rest of its arguments, and never reads their standard error."""
    ours, theirs = (
        (end.detach() for end in socket.socketpair()) if sys.argv[3] == "socket" else os.pipe()
    )
    subprocess.run(sys.argv[4:], stderr=theirs, check=False)
    os.close(ours)


def lock():
    with open("lock", "w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        if os.fork() == 0:
            held.close()
            print("ready", os.getpid(), flush=True)
            fcntl.flock(os.open("lock", os.O_RDONLY), fcntl.LOCK_EX)
        time.sleep(600)


def busy():
    print("ready", os.getpid(), flush=True)
    while True:
        pass


def reads():
    """The benchmark's workload."""
    Path("data").write_bytes(bytes(4096))
    print("ready", os.getpid(), flush=True)
    sys.stdin.readline()
    rounds, started = 20_000, time.perf_counter()
    for _ in range(rounds):
        file = os.open("data", os.O_RDONLY)
        os.read(file, 4096)
        os.close(file)
    print("done", (time.perf_counter() - started) / rounds * 1e6, flush=True)
    sys.stdin.readline()


os.chdir(sys.argv[2])
globals()[sys.argv[1]]()
