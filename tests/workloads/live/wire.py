"""Moves a file's bytes from a writer to its child, by a chosen transport and pair of system calls.

usage: wire.py TRANSPORT SEND RECEIVE FILE...
Prints both pids. Each line on standard input sends the next file; the end of the input sends the rest.
"""

import ctypes
import os
import socket
import sys

libc = ctypes.CDLL(None, use_errno=True)
ROOM = 1 << 16


class Iovec(ctypes.Structure):
    _fields_ = [("base", ctypes.c_void_p), ("length", ctypes.c_size_t)]


class Mmsghdr(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_uint64 * 2),
        ("iov", ctypes.POINTER(Iovec)),
        ("count", ctypes.c_size_t),
        ("control", ctypes.c_uint64 * 3),
        ("length", ctypes.c_uint),
    ]


def headers(buffers):
    iovecs = [Iovec(ctypes.addressof(buffer), len(buffer)) for buffer in buffers]
    return (Mmsghdr * len(buffers))(*(Mmsghdr(iov=ctypes.pointer(v), count=1) for v in iovecs))


def pieces(data, count):
    return [data[len(data) * n // count : len(data) * (n + 1) // count] for n in range(count)]


def sendmmsg(end, data):
    buffers = [ctypes.create_string_buffer(piece, len(piece)) for piece in pieces(data, 3)]
    assert libc.sendmmsg(end.fileno(), headers(buffers), 3, 0) == 3


def recvmmsg(end):
    buffers = [ctypes.create_string_buffer(100) for _ in range(3)]
    messages = headers(buffers)
    wait_for_one = 0x10000
    count = libc.recvmmsg(end.fileno(), messages, 3, wait_for_one, None)
    return sum(message.length for message in messages[:count])


def sendfile(end, data):
    source = os.memfd_create("source")
    os.write(source, data)
    assert os.sendfile(end.fileno(), source, 0, len(data)) == len(data)


def mixed(end, data):
    first, rest = data.split(b"\n", 1)
    os.write(end.fileno(), first + b"\n")
    sendfile(end, rest)


def scatter():
    return [bytearray(7), bytearray(0), bytearray(ROOM)]


SEND = {
    "write": lambda end, data: os.write(end.fileno(), data),
    "lines": lambda end, data: [os.write(end.fileno(), line) for line in data.splitlines(True)],
    "bytes": lambda end, data: [os.write(end.fileno(), bytes([byte])) for byte in data],
    "writev": lambda end, data: os.writev(end.fileno(), pieces(data, 1024)),
    "pwritev2": lambda end, data: os.pwritev(end.fileno(), pieces(data, 5), -1, os.RWF_DSYNC),
    "sendto": lambda end, data: end.sendall(data),
    "sendmsg": lambda end, data: end.sendmsg(pieces(data, 5)),
    "sendmmsg": sendmmsg,
    "sendfile": sendfile,
    "mixed": mixed,
}
RECEIVE = {
    "read": lambda end: len(os.read(end.fileno(), ROOM)),
    "bytes": lambda end: len(os.read(end.fileno(), 1)),
    "readv": lambda end: os.readv(end.fileno(), scatter()),
    "preadv2": lambda end: os.preadv(end.fileno(), scatter(), -1, os.RWF_HIPRI),
    "recvfrom": lambda end: len(end.recv(1, socket.MSG_PEEK) and end.recv(ROOM)),
    "recvmsg": lambda end: end.recvmsg_into(scatter())[0],
    "recvmmsg": recvmmsg,
}


def connect(transport):
    if transport == "pipe":
        read, write = os.pipe()
        return open(write, "wb", 0), open(read, "rb", 0)
    if transport == "socketpair":
        return socket.socketpair()
    family = socket.AF_UNIX if transport == "unix" else socket.AF_INET
    with socket.socket(family) as listener:
        listener.bind("" if transport == "unix" else ("127.0.0.1", 0))
        listener.listen()
        near = socket.socket(family)
        near.connect(listener.getsockname())
        return near, listener.accept()[0]


def main():
    transport, send, receive, *files = sys.argv[1:]
    near, far = connect(transport)
    reader = os.fork()
    if reader == 0:
        near.close()
        while RECEIVE[receive](far):
            pass
        os._exit(0)
    far.close()
    print("reader", reader, flush=True)
    for number, path in enumerate(files):
        sys.stdin.readline()
        with open(path, "rb") as file:
            SEND[send](near, file.read())
        print(f"sent{number}", flush=True)
    sys.stdin.readline()
    near.close()
    os.wait()


main()
