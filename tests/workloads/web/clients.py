"""clients.py NAME URL: small clients on the standard library. Each waits for a line before it begins."""

import ctypes
import itertools
import mmap
import resource
import select
import socket
import struct
import sys
from urllib.parse import urlsplit


def request(number):
    return b'{"jsonrpc":"2.0","id":%d,"method":"tools/list"}' % number


def late_tls(url):
    """Loads OpenSSL only now, and calls on one connection until its input ends."""
    assert "ssl" not in sys.modules
    import http.client
    import ssl

    context = ssl._create_unverified_context()
    connection = http.client.HTTPSConnection(url.netloc, context=context)
    for number in itertools.count(1):
        connection.request("POST", url.path, request(number), {"Content-Type": "application/json"})
        connection.getresponse().read()
        if select.select([sys.stdin], [], [], 0.05)[0]:
            return


def blocked_tls(url):
    """Connects, and after another line makes one call, whose reply it awaits inside OpenSSL."""
    import ssl

    plain = socket.create_connection((url.hostname, url.port))
    connection = ssl._create_unverified_context().wrap_socket(plain)
    print("connected", flush=True)
    sys.stdin.readline()
    head = b"POST /mcp HTTP/1.1\r\nHost: here\r\nContent-Length: %d\r\n\r\n" % len(request(1))
    connection.sendall(head + request(1))
    assert connection.recv(4096)


def uring(url):
    """Sends one request through io_uring."""
    connection = socket.create_connection((url.hostname, url.port))
    text = b"GET / HTTP/1.1\r\nHost: here\r\n\r\n"
    call = ctypes.CDLL(None, use_errno=True).syscall
    setup, enter, send, entries_offset = 425, 426, 26, 0x10000000
    parameters = ctypes.create_string_buffer(120)
    ring = call(setup, 1, parameters)
    assert ring >= 0, f"io_uring_setup: error {ctypes.get_errno()}"
    (tail,) = struct.unpack_from("I", parameters, 44)
    queue, entries = mmap.mmap(ring, 4096), mmap.mmap(ring, 64, offset=entries_offset)
    address = ctypes.cast(text, ctypes.c_void_p).value
    struct.pack_into("BBHiQQI", entries, 0, send, 0, 0, connection.fileno(), 0, address, len(text))
    struct.pack_into("I", queue, tail, 1)
    assert call(enter, ring, 1, 1, 1, None, 0) == 1
    assert select.select([connection], [], [], 300)[0]


def idle(url):
    """Leaves ten thousand connections in the middle of a head, until its input ends."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    connections = []
    for _ in range(10_000):
        connections.append(socket.create_connection((url.hostname, url.port)))
        connections[-1].sendall(b"POST /mcp HTTP/1.1\r\nHost: here\r\n")
    print("idle", flush=True)
    sys.stdin.read()


print("start", flush=True)
sys.stdin.readline()
globals()[sys.argv[1]](urlsplit(sys.argv[2]))
