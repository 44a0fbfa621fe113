"""Healthy sessions in the arrangements that users have, on nothing but the standard library.

usage: shapes.py SHAPE
The client makes a handshake and three calls: nine messages on each link that carries them all.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time

SELF = [sys.executable, os.path.abspath(__file__)]
INFO = {"name": "shapes", "version": "1"}
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": INFO}


def line(message):
    return json.dumps({"jsonrpc": "2.0", **message}, separators=(",", ":")).encode() + b"\n"


def call(number):
    params = {"name": "add", "arguments": {"n": number}}
    return line({"id": number, "method": "tools/call", "params": params})


HANDSHAKE = [
    line({"id": 0, "method": "initialize", "params": HELLO}),
    line({"method": "notifications/initialized"}),
]


def answer(request):
    message = json.loads(request)
    if "id" not in message:
        return b""
    welcome = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": INFO}
    result = welcome if message["method"] == "initialize" else {"content": []}
    return line({"id": message["id"], "result": result})


def requests():
    """Reads no further than each newline, so that another process can take over."""
    while request := b"".join(iter(lambda: os.read(0, 1).rstrip(b"\n"), b"")):
        yield request + b"\n"


class Server:
    def __init__(self, *command):
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe)

    def ask(self, request):
        self.process.stdin.write(request)
        self.process.stdin.flush()
        return self.process.stdout.readline() if "id" in json.loads(request) else b""

    def close(self):
        self.process.stdin.close()
        self.process.stdout.read()
        self.process.wait()


def converse(server, between=lambda: None):
    for request in [*HANDSHAKE, *map(call, (1, 2, 3))]:
        server.ask(request)
        between()
    server.close()


def plain():
    for request in sys.stdin.buffer:
        os.write(1, answer(request))


def forking():
    for request in requests():
        if os.fork() == 0:
            os.write(1, answer(request))
            os._exit(0)
        os.wait()


def reexecuting():
    for _, request in zip(range(3), requests(), strict=False):
        os.write(1, answer(request))
    if os.fork() == 0:
        os.execv(SELF[0], [*SELF, "plain"])


def nested():
    for request in requests():
        if request == call(2):
            converse(Server(*SELF, "plain"))
        os.write(1, answer(request))


def passing(answers_itself=lambda request: False):
    inner = Server(*SELF, "plain")
    for request in requests():
        os.write(1, answer(request) if answers_itself(request) else inner.ask(request))
    inner.close()


def turning():
    passing(lambda request: request == call(2))


def gateway():
    """Both servers get the handshake, and they take the calls in turn."""
    inner = [Server(*SELF, "plain") for _ in range(2)]
    for request in requests():
        chosen = inner if request in HANDSHAKE else [inner[json.loads(request)["id"] % 2]]
        os.write(1, [server.ask(request) for server in chosen][-1])
    for server in inner:
        server.close()


def shell():
    """Each request is read, and each reply written, by a command of its own."""
    replies = [answer(request).decode() for request in [HANDSHAKE[0], *map(call, (1, 2, 3))]]
    script = 'read -r a; /bin/echo -n "$1"; read -r a; shift; for r; do read -r a; /bin/echo -n "$r"; done; read -r a'
    os.execv("/bin/sh", ["sh", "-c", script + "; true", "sh", *replies])


SERVERS = [plain, forking, reexecuting, nested, passing, turning, gateway, shell]


def flood():
    """Makes calls for as long as a child pours 600 MiB of text through a pipe. Prints how many."""
    server = Server(*SELF, "plain")
    for request in HANDSHAKE:
        server.ask(request)
    with tempfile.NamedTemporaryFile() as log:
        log.write(b'2026-01-01 INFO {"level": 3} a line of an ordinary log file\n' * (2**20 // 6))
        log.flush()
        pipeline = ["sh", "-c", 'cat "$@" | wc -c >/dev/null', "sh", *[log.name] * 60]
        child, count = subprocess.Popen(pipeline), 0
        while child.poll() is None:
            count += 1
            server.ask(call(count))
            time.sleep(0.002)
    server.close()
    print("calls", count, flush=True)
    sys.stdin.readline()


def after_bulk():
    """A kept-alive connection downloads 8 MiB, and then carries a call."""

    def head(start, length):
        return b"%b\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % (start, length)

    def exchange(request, response):
        near.sendall(request)
        far.recv(len(request), socket.MSG_WAITALL)
        pieces = [response[at : at + 2**16] for at in range(0, len(response), 2**16)]
        for piece in pieces:
            far.sendall(piece)
            near.recv(len(piece), socket.MSG_WAITALL)
            time.sleep(0.005)

    listener = socket.create_server(("127.0.0.1", 0))
    near, far = socket.create_connection(listener.getsockname()), listener.accept()[0]
    exchange(head(b"GET /file HTTP/1.1", 0), head(b"HTTP/1.1 200 OK", 2**23) + b"x" * 2**23)
    request, reply = call(1), answer(call(1))
    post = head(b"POST /mcp HTTP/1.1", len(request)) + request
    exchange(post, head(b"HTTP/1.1 200 OK", len(reply)) + reply)


def sendfile(port):
    """Sends a request's body from a file."""
    with (
        socket.create_connection(("127.0.0.1", int(port))) as server,
        tempfile.TemporaryFile() as body,
    ):
        body.write(call(1))
        body.seek(0)
        start = b"POST /mcp HTTP/1.1\r\nHost: a\r\nMcp-Session-Id: 1\r\n"
        server.sendall(start + b"Content-Length: %d\r\n\r\n" % len(call(1)))
        server.sendfile(body)
        server.recv(4096)


def tunnel():
    """A proxy for HTTP's CONNECT."""

    def pump(source, sink):
        try:
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
        except OSError:
            pass

    listener = socket.create_server(("127.0.0.1", 0))
    print("listening", listener.getsockname()[1], flush=True)
    while True:
        client = listener.accept()[0]
        port = int(client.recv(4096).split()[1].split(b":")[1])
        server = socket.create_connection(("127.0.0.1", port))
        client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
        for ends in (client, server), (server, client):
            threading.Thread(target=pump, args=ends, daemon=True).start()


def main(shape, *arguments):
    if shape == "client":
        converse(Server(*SELF, *arguments))
    elif shape == "slow-client":
        converse(Server(*SELF, *arguments), lambda: time.sleep(1.2))
    elif shape == "piped-client":
        converse(Server("sh", "-c", arguments[0], "sh", *SELF, "plain"))
    else:
        shapes = [*SERVERS, flood, after_bulk, sendfile, tunnel]
        {function.__name__: function for function in shapes}[shape](*arguments)


main(*sys.argv[1:])
