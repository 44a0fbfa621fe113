"""A stdio client and its server that start far sooner than the SDK's, for an emulated machine.

The client prints its children's pids and the messages, then waits. One server is on pipes. The other stays idle on
socket pairs, which is how Node starts one.
"""

import socket
import subprocess
import sys

REQUEST = '{"jsonrpc":"2.0","id":1,"method":"tools/list"}'
REPLY = '{"jsonrpc":"2.0","id":1,"result":{"tools":[]}}'

if sys.argv[1:] == ["server"]:
    import pydantic_core  # noqa: F401 - the one extension that the SDK loads

    for _ in sys.stdin:
        print(REPLY, flush=True)
else:
    pipe = subprocess.PIPE
    piped = subprocess.Popen([*sys.orig_argv, "server"], stdin=pipe, stdout=pipe, text=True)
    (_input, its_input), (_output, its_output) = socket.socketpair(), socket.socketpair()
    with its_input, its_output:
        wrapped = ["sh", "-c", "sh -c 'read line' idle-mcp; exit", "mcp-wrapper"]
        wrapper = subprocess.Popen(wrapped, stdin=its_input, stdout=its_output)
    print(REQUEST, file=piped.stdin, flush=True)
    print("done", piped.pid, wrapper.pid, REQUEST, piped.stdout.readline(), flush=True)
    sys.stdin.readline()
