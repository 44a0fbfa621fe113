"""One client with a healthy server and eight broken ones: `broken.py client FOLDER`.

Each server looks for optional files as it starts, and so does the client, as real ones do.
"""

import contextlib
import json
import os
import select
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

NOBODY = 65534
REVISION = "2025-11-25"
KINDS = ["healthy", "module", "settings", "denied", "refused", "sleeper", "chatty", "missing_file"]
# These never answer their call, and are given up after this many seconds.
HANGS = {"sleeper": 3, "chatty": 3}


def look_around(who):
    for name in [".env", "config.toml", "plugins.json", "theme.json"]:
        with contextlib.suppress(OSError):
            Path(f"{who}{name}").read_bytes()


def closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        return unused.getsockname()[1]


def work(kind):
    with contextlib.suppress(OSError):
        Path(f"{kind}.cache").read_bytes()
    if kind == "denied":
        os.setuid(NOBODY)
        Path("vault/key").read_bytes()
    elif kind == "refused":
        socket.create_connection(("127.0.0.1", closed_port()))
    elif kind == "sleeper":
        time.sleep(600)
    elif kind == "chatty":
        sys.stderr.write("x" * (1 << 20))
    elif kind == "missing_file":
        Path("report.csv").read_bytes()
    with contextlib.suppress(OSError):
        Path(f"{kind}.hook").read_bytes()


def server(kind):
    look_around(kind)
    with contextlib.suppress(OSError):
        socket.create_connection(("127.0.0.1", closed_port()))
    if kind == "module":
        __import__("absent_helpers")
    elif kind == "settings":
        Path("needed.ini").read_bytes()
    for line in sys.stdin:
        request = json.loads(line)
        if "id" not in request:
            continue
        if request["method"] == "initialize":
            about = {"name": kind, "version": "1"}
            result = {
                "protocolVersion": REVISION,
                "capabilities": {"tools": {}},
                "serverInfo": about,
            }
        else:
            result = {"content": []}
            try:
                work(kind)
            except OSError as error:
                result = {"content": [{"type": "text", "text": str(error)}], "isError": True}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)


def use(command, patience):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    about = {"name": "client", "version": "1"}
    hello = {"protocolVersion": REVISION, "capabilities": {}, "clientInfo": about}
    messages = [
        ({"id": 0, "method": "initialize", "params": hello}, 120),
        ({"method": "notifications/initialized"}, None),
        ({"id": 1, "method": "tools/call", "params": {"name": "work"}}, patience),
    ]
    with contextlib.suppress(OSError), subprocess.Popen(command, bufsize=0, **pipes) as child:
        for message, seconds in messages:
            child.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
            if seconds and not select.select([child.stdout], [], [], seconds)[0]:
                child.terminate()
            if seconds and not child.stdout.readline():
                child.wait()
                break


def client(kinds):
    look_around("client")
    with ThreadPoolExecutor(len(kinds) + 1) as pool:
        for kind in kinds:
            command = [sys.executable, __file__, "server", ".", kind]
            pool.submit(use, command, HANGS.get(kind, 120))
        if len(kinds) > 1:
            pool.submit(use, ["absent-mcp-server", "--stdio"], 120)


os.chdir(sys.argv[2])
if sys.argv[1] == "server":
    server(sys.argv[3])
else:
    client(sys.argv[3:] or KINDS)
