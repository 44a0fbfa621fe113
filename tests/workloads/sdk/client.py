"""The reference client on the official Python SDK, 1.x or 2.x.

It initializes, lists the tools and makes echo calls. At each stage (start, connected, done) it
prints one line, `STAGE {json}`, and waits for a line or the end of its standard input.
"""

import argparse
import contextlib
import ctypes
import hashlib
import json
import os
import ssl
import sys
import time

import anyio
import mcp
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

SECOND_SDK = hasattr(mcp, "Client")
if SECOND_SDK:
    import httpx2 as httpx
else:
    import httpx

TEXTS = [
    "hello",
    "안녕하세요 🌍",
    'she said "yes" \\ no',
    "line one\nline two {braces} }{",
    "X" * 2048,
    "the same text",
    "the same text",
    "  spaces\tand\ttabs  ",
]
LAST_TEXT = "the last one"

retained = []


def pause(stage, **facts):
    print(stage, json.dumps({"pid": os.getpid(), **facts}), flush=True)
    sys.stdin.readline()


def retain_frames():
    """Keeps each line that crosses the server's pipes in a bytes object of its own."""
    open_process = anyio.open_process

    async def open_and_tap(*args, **kwargs):
        process = await open_process(*args, **kwargs)
        send, receive = process.stdin.send, process.stdout.receive
        unfinished = b""

        async def tapped_send(data):
            retained.extend(data.splitlines())
            await send(data)

        async def tapped_receive(*args):
            nonlocal unfinished
            data = await receive(*args)
            *lines, unfinished = (unfinished + data).split(b"\n")
            retained.extend(lines)
            return data

        process.stdin.send, process.stdout.receive = tapped_send, tapped_receive
        return process

    anyio.open_process = open_and_tap


def never_sent():
    params = {"name": "echo", "arguments": {"message": "never sent"}}
    request = {"jsonrpc": "2.0", "id": 900001, "method": "tools/call", "params": params}
    return json.dumps(request, separators=(",", ":")).encode()


def describe(frame):
    address = ctypes.cast(ctypes.c_char_p(frame), ctypes.c_void_p).value
    return {"address": address, "length": len(frame), "sha256": hashlib.sha256(frame).hexdigest()}


def transport(options):
    if not options.url:
        program, *args = options.server
        return stdio_client(
            mcp.StdioServerParameters(command=program, args=args, env=dict(os.environ))
        )
    verify = ssl.create_default_context(cafile=options.ca) if options.ca else False

    def http_client(**settings):
        return httpx.AsyncClient(**{**settings, "verify": verify, "timeout": 600})

    large = {"max_sse_event_size": None} if SECOND_SDK else {}
    if options.url.endswith("/sse"):
        return sse_client(options.url, httpx_client_factory=http_client, **large)
    return streamable_http_client(options.url, http_client=http_client(), **large)


@contextlib.asynccontextmanager
async def connect(options):
    if SECOND_SDK and options.url and options.url.endswith("/mcp"):
        pause("connected")
        async with mcp.Client(transport(options)) as client:
            yield client
        return
    async with transport(options) as (read, write, *_), mcp.ClientSession(read, write) as session:
        pause("connected")
        await session.initialize()
        yield session


async def main(options):
    if options.retain:
        retain_frames()
        retained.append(never_sent())
    pause("start")
    async with connect(options) as session:
        await session.list_tools()
        for turn in range(options.turns + 1):
            started = time.perf_counter()
            for index in range(options.calls):
                text = LAST_TEXT if index == options.calls - 1 else TEXTS[index % len(TEXTS)]
                result = await session.call_tool("echo", {"message": text})
                assert result.content[0].text.endswith(text), result
            seconds = time.perf_counter() - started
            if turn < options.turns:
                pause(f"turn{turn}", seconds=seconds, frames=[])
        if options.large:
            result = await session.call_tool("blob", {"size": options.large})
            assert len(result.content[0].text) == options.large
        pause("done", seconds=seconds, frames=[describe(frame) for frame in retained])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=64)
    parser.add_argument("--turns", type=int, default=0, help="first make the calls this many times")
    parser.add_argument("--large", type=int, default=0, help="also ask for this many bytes")
    parser.add_argument("--retain", action="store_true", help="keep every frame, and a decoy")
    parser.add_argument("--url")
    parser.add_argument("--ca", help="the certificate to trust")
    parser.add_argument("server", nargs="*", help="the command of a stdio server")
    anyio.run(main, parser.parse_args())
