"""A stdio server with one habit, which its first argument names. The rest are the habit's words."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time

HABIT, WORDS = sys.argv[1], " ".join(sys.argv[2:])


def send(**members):
    print(json.dumps({"jsonrpc": "2.0", **members}), flush=HABIT != "buffers")


def flood(lines):
    for number in range(lines):
        os.write(2, b"line %d of the flood\n" % number)


def start():
    if HABIT == "raises":
        raise KeyError(WORDS)
    if HABIT == "floods":
        flood(50_000)
        os.write(2, WORDS.encode())
        os._exit(7)
    if HABIT == "quits":
        print(WORDS, file=sys.stderr)
        sys.exit(0)
    if HABIT == "logs":
        os.writev(2, [b"in ", b"", b"pieces: ", WORDS.encode(), b"\n"])
        subprocess.run(["sh", "-c", "echo from a child >&2"], check=False)
        subprocess.run(
            ["sh", "-c", "echo kept by the server >&2"], stderr=subprocess.PIPE, check=False
        )


def work():
    """Does what a tool call makes it do, and says whether to answer."""
    if HABIT == "faults":
        print(WORDS, file=sys.stderr)
        ctypes.string_at(0)
    elif HABIT == "kills-itself":
        os.kill(os.getpid(), signal.SIGKILL)
    elif HABIT == "lends-input":
        send(method="notifications/message", params={"level": "info", "data": "running"})
        subprocess.run(["head", "-n", "1"], stdout=subprocess.DEVNULL, check=False)
    elif HABIT == "floods-and-hangs":
        flood(50_000)
        print(WORDS, file=sys.stderr)
        time.sleep(600)
    elif HABIT == "sleeps":
        time.sleep(600)
    return HABIT != "ignores"


start()
for request in map(json.loads, sys.stdin):
    if request["method"] == "initialize":
        about = {"name": HABIT, "version": "1"}
        agreed = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
        send(id=request["id"], result={**agreed, "serverInfo": about})
    elif request["method"] == "tools/call" and work():
        send(id=request["id"], result={"content": []})
if HABIT == "stays":
    time.sleep(600)
sys.exit(HABIT == "fails-at-shutdown")
