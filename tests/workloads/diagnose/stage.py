"""Stages peers that fail. Start it under `unshare --net --mount`, with a folder of its own.

On loopback, port 8001 refuses, 8002 resets, 8003 never answers, and 53 is a name server.
"""

import fcntl
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
CODES = {b"good": 0, b"broken": 2, b"absent": 3}

assert [name for _, name in socket.if_nameindex() if name.startswith("e")] == [], "not isolated"
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
settings = Path(sys.argv[1], "resolv.conf")
settings.write_text("nameserver 127.0.0.1\nsearch .\noptions timeout:1 attempts:1\n")
subprocess.run(["mount", "--bind", settings, "/etc/resolv.conf"], check=True)


def reset(listener):
    while True:
        connection, _ = listener.accept()
        connection.recv(5)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.close()


threading.Thread(target=reset, args=[socket.create_server(("127.0.0.1", 8002))]).start()
full = socket.create_server(("127.0.0.1", 8003), backlog=0)
filler = socket.create_connection(("127.0.0.1", 8003))
names = socket.socket(type=socket.SOCK_DGRAM)
names.bind(("127.0.0.1", 53))
print("ready", flush=True)
while True:
    query, asker = names.recvfrom(512)
    question = query[12 : query.index(0, 12) + 5]
    code = CODES.get(question[1 : 1 + question[0]])
    if code is not None:
        has_address = code == 0 and question[-4:-2] == b"\0\1"
        answer = struct.pack("!HHHIH4B", 0xC00C, 1, 1, 60, 4, 127, 0, 0, 1) * has_address
        head = query[:2] + struct.pack("!5H", 0x8180 | code, 1, has_address, 0, 0)
        names.sendto(head + question + answer, asker)
