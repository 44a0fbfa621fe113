"""The reference server on the official Python SDK, 1.x or 2.x: on stdio, or on loopback HTTP.

On HTTP it prints `listening {json}` once it accepts connections.
"""

import argparse
import json
import os
import socket
from pathlib import Path

import mcp

SECOND_SDK = hasattr(mcp, "Client")
if SECOND_SDK:
    from mcp.server.mcpserver import MCPServer as Server
else:
    from mcp.server.fastmcp import FastMCP as Server

server = Server("reference", log_level="WARNING")


@server.tool()
def echo(message: str) -> str:
    """Returns the message."""
    return message


@server.tool(structured_output=False)
def blob(size: int) -> str:
    """Returns that many characters."""
    return ("0123456789" * (size // 10 + 1))[:size]


def logged(app, folder):
    """Appends each message in a request or response body to a file for its direction."""

    def log(name, line):
        if line.startswith(b"{"):
            with open(folder / name, "ab") as file:
                file.write(line.rstrip() + b"\n")

    async def logging_app(scope, receive, send):
        request = response = b""

        async def logging_receive():
            nonlocal request
            event = await receive()
            if event["type"] == "http.request":
                request += event.get("body", b"")
                if not event.get("more_body"):
                    log("to_server.jsonl", request)
                    request = b""
            return event

        async def logging_send(event):
            nonlocal response
            if event["type"] == "http.response.body":
                end = b"" if event.get("more_body") else b"\n"
                *lines, response = (response + event.get("body", b"") + end).split(b"\n")
                for line in lines:
                    log("to_client.jsonl", line.removeprefix(b"data: "))
            await send(event)

        await app(scope, logging_receive, logging_send)

    return logging_app


def http_app(style):
    if style == "legacy-sse":
        return server.sse_app()
    if SECOND_SDK:
        return server.streamable_http_app(json_response=style == "json")
    server.settings.json_response = style == "json"
    return server.streamable_http_app()


def serve_http(options):
    import uvicorn

    app = http_app(options.http)
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    class Announcing(uvicorn.Server):
        async def startup(self, sockets=None):
            await super().startup(sockets)
            facts = {"pid": os.getpid(), "port": listener.getsockname()[1]}
            print("listening", json.dumps(facts), flush=True)

    config = uvicorn.Config(
        logged(app, options.log) if options.log else app,
        log_level="warning",
        timeout_keep_alive=600,
        ssl_certfile=options.cert,
        ssl_keyfile=options.key,
    )
    Announcing(config).run([listener])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--http", choices=["sse", "json", "legacy-sse"])
    parser.add_argument("--cert")
    parser.add_argument("--key")
    parser.add_argument("--log", type=Path, help="a folder for the log of message bodies")
    options = parser.parse_args()
    if options.http:
        serve_http(options)
    else:
        server.run()
