"""A small agent in the shapes that real ones take. It starts quickly, even on an emulated machine.

agent.py call LABEL [wait]   starts a server on stdio and calls it; `wait` waits for a line before and after
agent.py screen LABEL F TEXT makes it in raw mode, waits for TEXT in the file F, and then for a key
agent.py daemon SOCKET WORD  makes a call for each connection; WORD is on its server's command line
agent.py ask SOCKET LABEL    has the daemon make the call
agent.py server              answers
"""

import json
import os
import socket
import subprocess
import sys
import termios
import time
import tty
from pathlib import Path


def serve():
    for line in sys.stdin:
        request = json.loads(line)
        result = {"content": [{"type": "text", "text": request["params"]["name"]}]}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)


def start_server(word=""):
    command = [sys.executable, Path(__file__).resolve(), "server", word]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def call(server, label, padding=0):
    params = {"name": label, "arguments": {"text": "x" * padding}}
    request = {"jsonrpc": "2.0", "id": label, "method": "tools/call", "params": params}
    print(json.dumps(request), file=server.stdin, flush=True)
    assert label in server.stdout.readline()


def screen(label, evidence, until):
    saved = termios.tcgetattr(0)
    tty.setraw(0)
    os.write(1, b"<screen>")
    server = start_server()
    call(server, label, 50000)
    server.communicate()
    # A record reaches the transcript when it reaches the evidence, so its line has had its chance.
    while until not in Path(evidence).read_text():
        time.sleep(0.05)
    time.sleep(0.2)
    os.write(1, b"<drawn>")
    os.read(0, 1)
    os.write(1, b"</screen>")
    termios.tcsetattr(0, termios.TCSAFLUSH, saved)


def daemon(path, word):
    listener, server = socket.create_server(path, family=socket.AF_UNIX), None
    print("listening", flush=True)
    while True:
        with listener.accept()[0] as connection:
            server = server or start_server(word)
            call(server, connection.recv(100).decode())
            connection.send(b"done")


def main(mode, *arguments):
    if mode == "call":
        server = start_server()
        if arguments[1:]:
            call(server, "before")
            print("server", server.pid, flush=True)
            sys.stdin.readline()
        call(server, arguments[0])
        if arguments[1:]:
            sys.stdin.readline()
        server.communicate()
    elif mode == "ask":
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(arguments[0])
            connection.send(arguments[1].encode())
            assert connection.recv(100) == b"done"
    elif mode == "server":
        serve()
    else:
        {"screen": screen, "daemon": daemon}[mode](*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
