"""Asks the server that the arguments start for everything that it declares, twice, with the official client."""

import asyncio
import sys

from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client


async def main():
    server = StdioServerParameters(command=sys.argv[1], args=sys.argv[2:])
    async with stdio_client(server) as streams, ClientSession(*streams) as session:
        declared = (await session.initialize()).capabilities
        for _ in range(2):
            await session.list_tools()
            if declared.prompts:
                await session.list_prompts()
            if declared.resources:
                await session.list_resources()
                await session.list_resource_templates()


asyncio.run(main())
