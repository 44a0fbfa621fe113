"""Runs the reference client and server with a real bridge or proxy between them. It needs root.

usage: through.py mcp-remote|supergateway|nginx|haproxy CACHE FOLDER
It must run in a network namespace of its own. It starts all that listens, prints the pids, and
runs the client after a line on its input. FOLDER gets the server's own log of the messages.
"""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

SDK = Path(__file__).resolve().parents[1] / "sdk"
FRONT = 8080
NGINX = """daemon off; master_process off; pid {folder}/nginx.pid; error_log {folder}/nginx.log;
events {{}}
http {{
    access_log off; client_body_temp_path {folder}/body; proxy_temp_path {folder}/proxy;
    server {{
        listen 127.0.0.1:{front};
        location / {{
            proxy_pass http://127.0.0.1:{back}; proxy_http_version 1.1; proxy_buffering off;
            proxy_set_header Host $http_host;
        }}
    }}
}}
"""
HAPROXY = """defaults
    mode http
    timeout connect 60s
    timeout client 60s
    timeout server 60s
listen mcp
    bind 127.0.0.1:{front}
    server only 127.0.0.1:{back}
"""


def wait_until_listening(process):
    while process.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", FRONT)) == 0:
                return
        time.sleep(0.05)
    sys.exit("the bridge or proxy ended")


def main(name, cache, folder):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this needs its own namespace"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ["HOME"] = str(folder / "home")
    node, modules = str(cache / "node/node"), cache / "bridges/node_modules"
    client = [cache / "python-1.30/bin/python", SDK / "client.py", "--calls", "8"]
    front = ["--url", f"http://127.0.0.1:{FRONT}/mcp"]
    quiet = {"stdout": subprocess.DEVNULL, "stdin": subprocess.PIPE}
    pids, started = {}, []
    if name == "supergateway":
        script = f"{cache}/node/node_modules/@modelcontextprotocol/server-everything/dist/index.js"
        server = f"sh {SDK}/launch.sh {folder} tee {node} {script} stdio"
        options = ["--outputTransport", "streamableHttp", "--stateful", "--port", str(FRONT)]
        middle = [node, modules / ".bin/supergateway", "--stdio", server, *options]
    else:
        command = [node, SDK / "server.cjs", "--http", "sse", "--log", folder]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        back = json.loads(started[0].stdout.readline().removeprefix(b"listening "))["port"]
        pids["server"], settings = started[0].pid, folder / "settings"
        text = NGINX if name == "nginx" else HAPROXY
        settings.write_text(text.format(folder=folder, front=FRONT, back=back))
        middle = {
            "nginx": ["/usr/sbin/nginx", "-e", "stderr", "-c", settings],
            "haproxy": ["/usr/sbin/haproxy", "-db", "-f", settings],
        }.get(name)
    if middle:
        started.append(subprocess.Popen(middle, **quiet))
        wait_until_listening(started[-1])
        pids["middle"] = started[-1].pid
    else:
        bridge = [node, modules / ".bin/mcp-remote", f"http://127.0.0.1:{back}/mcp", "--allow-http"]
        (folder / "stdio").mkdir()
        front = ["--", "sh", SDK / "launch.sh", folder / "stdio", "tee", *bridge]
    running = subprocess.Popen([*client, *front], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    running.stdout.readline()
    print("pids", json.dumps({**pids, "client": running.pid}), flush=True)
    sys.stdin.readline()
    running.communicate()
    print("status", running.returncode, flush=True)
    sys.stdin.readline()
    for process in started:
        process.kill()


main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
