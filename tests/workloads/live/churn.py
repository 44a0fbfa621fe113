"""Runs short sessions, each between two new processes, over every kind of stream in turn.

usage: churn.py SESSIONS CALLS [reuse]
A line on standard input starts it. With SESSIONS 0 it runs until that input ends. Every message names its session.
With `reuse`, in a pid namespace of its own, each pair gets the pids of the pair before.
"""

import itertools
import os
import select
import socket
import ssl  # noqa: F401 (a process that has it mapped gets uprobes)
import sys
import tempfile


def request(session, call):
    method = b"tools/call" if call else b"initialize"
    return b'{"jsonrpc":"2.0","id":%d,"method":"%b","params":{"n":%d}}\n' % (call, method, session)


def reply(session, call):
    return b'{"jsonrpc":"2.0","id":%d,"result":{"n":%d}}\n' % (call, session)


def converse(is_client, incoming, outgoing, session, calls):
    for call in calls:
        asked, answered = request(session, call), reply(session, call)
        if is_client:
            os.write(outgoing, asked)
        assert os.read(incoming, 4096) == (answered if is_client else asked)
        if not is_client:
            os.write(outgoing, answered)


def pipes(session, calls):
    up, down = os.pipe(), os.pipe()
    pair(
        lambda: converse(True, down[0], up[1], session, calls),
        lambda: converse(False, up[0], down[1], session, calls),
    )
    for descriptor in up + down:
        os.close(descriptor)


def named_pipes(session, calls):
    """The same two inodes each time."""

    def end(is_client):
        up = os.open("up", os.O_WRONLY if is_client else os.O_RDONLY)
        down = os.open("down", os.O_RDONLY if is_client else os.O_WRONLY)
        converse(is_client, *((down, up) if is_client else (up, down)), session, calls)

    pair(lambda: end(True), lambda: end(False))


def on_socket(is_client, end, session, calls):
    with end:
        converse(is_client, end.fileno(), end.fileno(), session, calls)


def socket_pair(session, calls):
    near, far = socket.socketpair()
    with near, far:
        pair(
            lambda: on_socket(True, near, session, calls),
            lambda: on_socket(False, far, session, calls),
        )


def tcp(session, calls):
    pair(
        lambda: on_socket(True, socket.create_connection(listener.getsockname()), session, calls),
        lambda: on_socket(False, listener.accept()[0], session, calls),
    )


def http(session, calls):
    """A new connection for each hundred calls. The session is never deleted."""

    def frame(start, body, named):
        name = b"Mcp-Session-Id: %d\r\n" % session if named else b""
        head = b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n" % len(body)
        return start + name + head + body

    def end(is_client):
        for first in calls[::100]:
            address = listener.getsockname()
            with socket.create_connection(address) if is_client else listener.accept()[0] as link:
                for call in calls[first : first + 100]:
                    post = b"POST /mcp HTTP/1.1\r\nHost: a\r\n"
                    asked = frame(post, request(session, call), call)
                    answered = frame(b"HTTP/1.1 200 OK\r\n", reply(session, call), True)
                    if is_client:
                        link.sendall(asked)
                    assert link.recv(4096) == (answered if is_client else asked)
                    if not is_client:
                        link.sendall(answered)

    pair(lambda: end(True), lambda: end(False))


def pair(*ends):
    if reuse:
        with open("/proc/sys/kernel/ns_last_pid", "w") as last:
            last.write("1000")
    for end in ends:
        if os.fork() == 0:
            end()
            os._exit(0)
    for _ in ends:
        assert os.wait()[1] == 0


sessions, calls, reuse = int(sys.argv[1]), range(int(sys.argv[2])), "reuse" in sys.argv
assert not reuse or os.getpid() < 1000, "reuse needs a pid namespace of its own"
listener = socket.create_server(("127.0.0.1", 0))
print("ready", flush=True)
sys.stdin.readline()
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    os.mkfifo("up")
    os.mkfifo("down")
    kinds, sent = itertools.cycle([pipes, named_pipes, socket_pair, tcp, http]), 0
    for session in range(sessions) if sessions else itertools.count():
        next(kinds)(session, calls)
        sent += sum(len(request(session, call) + reply(session, call)) for call in calls)
        if not sessions and select.select([sys.stdin], [], [], 0)[0]:
            break
print("sent", sent, flush=True)
