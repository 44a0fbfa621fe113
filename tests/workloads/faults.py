"""A client that calls one server for each fault that users report, and keeps them all until its input ends.

Each server gives its fault as its name.
"""

import json
import os
import subprocess
import sys
import threading

REPLY = b'{"jsonrpc":"2.0","id":1,"result":{"content":[{"type":"text","text":"done"}]}}'
ANSWERS = {
    "good": REPLY + b"\n",
    "bom": b"\xef\xbb\xbf" + REPLY + b"\n",
    "prefix": b"working..." + REPLY + b"\n",
    "no-newline": REPLY,
    "other-id": REPLY.replace(b'"id":1', b'"id":99') + b"\n",
    "content-length": b"Content-Length: %d\r\n\r\n%s" % (len(REPLY), REPLY),
    "pretty": json.dumps(json.loads(REPLY), indent=2).encode() + b"\n",
    "batch": b"[" + REPLY + b"]\n",
    "allowed-batch": b"[" + REPLY + b"]\n",
    "silent": b"",
    "banner": b"Server ready\n" + REPLY + b"\n",
    "crlf": REPLY + b"\r\n",
    "string-id": REPLY.replace(b'"id":1', b'"id":"1"') + b"\n",
    "twice": (REPLY + b"\n") * 2,
    "latin-1": REPLY.replace(b"done", b"caf\xe9") + b"\n",
    "surrogate": REPLY.replace(b"done", b"\\udcaf") + b"\n",
    "half": REPLY[:40],
    "is-error": REPLY.replace(b"]}}", b'],"isError":true}}') + b"\n",
}


def line(**members):
    return json.dumps({"jsonrpc": "2.0", **members}).encode() + b"\n"


def serve(fault):
    revision = "2025-03-26" if fault == "allowed-batch" else "2025-11-25"
    for request in map(json.loads, sys.stdin.buffer):
        if request["method"] == "initialize":
            about = {"name": fault, "version": "1"}
            result = {
                "protocolVersion": revision,
                "capabilities": {"tools": {}},
                "serverInfo": about,
            }
            os.write(1, line(id=0, result=result))
        elif request["method"] == "tools/call":
            os.write(1, ANSWERS[fault])
            if fault == "half":
                sys.exit(3)


def call(fault):
    pipe = subprocess.PIPE
    server = subprocess.Popen([sys.executable, __file__, fault], stdin=pipe, stdout=pipe, bufsize=0)
    hello = {
        "protocolVersion": "2025-11-25",
        "capabilities": {},
        "clientInfo": {"name": "faults", "version": "1"},
    }
    server.stdin.write(line(id=0, method="initialize", params=hello))
    server.stdout.readline()
    server.stdin.write(line(method="notifications/initialized"))
    server.stdin.write(line(id=1, method="tools/call", params={"name": "work"}))
    threading.Thread(target=server.stdout.readall).start()
    return server


if len(sys.argv) > 1:
    serve(sys.argv[1])
else:
    servers = [call(fault) for fault in ANSWERS]
    sys.stdin.read()
    for server in servers:
        server.stdin.close()
        server.wait()
