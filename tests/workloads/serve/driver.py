"""Drives an MCP server through the official Python SDK, 1.x or 2.x.

Usage: driver.py stdio COMMAND...  or  driver.py http URL TOKEN

Each line of input is [operation, argument...]. Its answer is one line, `NUMBER {json}`. Each
notification about resources is a line too: `updated URI` or `list_changed`.
"""

import contextlib
import json
import sys

import anyio
import mcp
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

STATELESS = hasattr(mcp, "Client")
if STATELESS:
    import httpx2 as httpx
    from mcp import MCPError as ProtocolError
else:
    import httpx
    from mcp import McpError as ProtocolError


def plain(result):
    return result.model_dump(mode="json", by_alias=True, exclude_unset=True)


def transport(kind, first, *rest):
    if kind == "stdio":
        return stdio_client(mcp.StdioServerParameters(command=first, args=list(rest)))
    client = httpx.AsyncClient(headers={"Authorization": f"Bearer {rest[0]}"}, timeout=600)
    return streamable_http_client(first, http_client=client)


async def on_message(message):
    method = getattr(getattr(message, "root", None), "method", None)
    if method == "notifications/resources/updated":
        print("updated", message.root.params.uri, flush=True)
    elif method == "notifications/resources/list_changed":
        print("list_changed", flush=True)


@contextlib.asynccontextmanager
async def connect():
    if STATELESS:
        async with mcp.Client(transport(*sys.argv[1:])) as client:
            yield client, client.protocol_version, client.instructions
        return
    async with (
        transport(*sys.argv[1:]) as (read, write, *_),
        mcp.ClientSession(read, write, message_handler=on_message) as session,
    ):
        hello = await session.initialize()
        yield session, hello.protocolVersion, hello.instructions


async def listen(client, uri, task_status):
    async with client.listen(resources_list_changed=True, resource_subscriptions=[uri]) as events:
        task_status.started()
        async for event in events:
            print(
                *(["updated", event.uri] if hasattr(event, "uri") else ["list_changed"]), flush=True
            )


async def perform(client, tasks, operation, *arguments):
    if operation == "subscribe" and STATELESS:
        return await tasks.start(listen, client, *arguments)
    methods = {
        "tools": client.list_tools,
        "call": client.call_tool,
        "resources": client.list_resources,
        "read": client.read_resource,
        "subscribe": client.subscribe_resource,
    }
    return plain(await methods[operation](*arguments))


async def main():
    async with connect() as (client, revision, instructions), anyio.create_task_group() as tasks:
        print(0, json.dumps({"revision": revision, "instructions": instructions}), flush=True)
        number = 0
        while line := await anyio.to_thread.run_sync(sys.stdin.readline):
            number += 1
            try:
                answer = await perform(client, tasks, *json.loads(line))
            except ProtocolError as error:
                answer = {"exception": str(error)}
            print(number, json.dumps(answer), flush=True)
        tasks.cancel_scope.cancel()


anyio.run(main)
