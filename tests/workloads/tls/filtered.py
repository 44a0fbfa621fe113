"""filtered.py PORT: makes one MCP call over TLS, under a seccomp filter that kills it for the system
call with which a uretprobe returns. Prints whether a uretprobe was on its write.
"""

import ctypes
import socket
import ssl
import struct
import sys

URETPROBE = 335


def install_filter():
    load_number, jump_if_equal, answer, kill, allow = 0x20, 0x15, 0x06, 0x80000000, 0x7FFF0000
    steps = [(load_number, 0, 0, 0), (jump_if_equal, 0, 1, URETPROBE)]
    steps += [(answer, 0, 0, kill), (answer, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    set_seccomp, filter_mode = 22, 2
    assert ctypes.CDLL(None).prctl(set_seccomp, filter_mode, program) == 0


def has_uretprobe():
    """A uretprobe replaces a return address on the stack with the start of the kernel's page."""
    with open("/proc/self/maps") as maps:
        ranges = {line.split()[-1]: line.split()[0].split("-") for line in maps}
    start, end = (int(address, 16) for address in ranges["[stack]"])
    page = ranges.get("[uprobes]")
    return bool(page) and struct.pack("P", int(page[0], 16)) in ctypes.string_at(start, end - start)


install_filter()
seen = []
context = ssl._create_unverified_context()
# OpenSSL calls this from inside each read and write.
context._msg_callback = lambda *_: seen.append(has_uretprobe())
connection = context.wrap_socket(socket.create_connection(("127.0.0.1", int(sys.argv[1]))))
body = b'{"jsonrpc":"2.0","id":1,"method":"tools/list"}'
seen.clear()
connection.sendall(
    b"POST /mcp HTTP/1.1\r\nHost: here\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
)
assert seen
print("uretprobe" if any(seen) else "no uretprobe")
assert connection.recv(4096)
