"""Uses real servers from npm and PyPI with the official client, and prints each one's name.

    real_servers.py CACHE [NAME]...

Some of them call their makers as they start, so run this only in a network namespace with nothing
but loopback. Each server gets an empty HOME. Those that need an account are only listed.
"""

import asyncio
import http.server
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client

CACHE = Path(sys.argv[1])
CHROMIUM = "/usr/bin/chromium"


class Page(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(b"<title>Sign in</title><label>Password: <input type=password></label>")

    def log_message(self, *_):
        pass


def npm(script, *arguments, folder="servers"):
    return [CACHE / "node/node", CACHE / folder / "node_modules" / script, *arguments]


def reference(name, *arguments, folder="servers"):
    return npm(f"@modelcontextprotocol/server-{name}/dist/index.js", *arguments, folder=folder)


def pypi(name, *arguments):
    return [CACHE / f"python-servers/bin/mcp-server-{name}", *arguments]


def servers(home, url):
    """Each server's command, and the tools to call with their arguments."""
    note = str(home / "note.txt")
    thought = {"thought": "a", "thoughtNumber": 1, "totalThoughts": 1, "nextThoughtNeeded": False}
    entity = {"name": "Ada", "entityType": "person", "observations": ["writes notes"]}
    return {
        "everything": (
            reference("everything", "stdio", folder="node"),
            {
                "get-tiny-image": {},
                "get-resource-links": {"count": 2},
                "get-resource-reference": {},
                "get-annotated-message": {"messageType": "success", "includeImage": True},
                "get-structured-content": {"location": "Chicago"},
                "trigger-long-running-operation": {"duration": 0.3, "steps": 3},
            },
        ),
        "filesystem": (
            reference("filesystem", home, folder="node"),
            {
                "write_file": {"path": note, "content": "token = lexer.next()\n"},
                "read_text_file": {"path": note},
                "directory_tree": {"path": str(home)},
            },
        ),
        "memory": (
            reference("memory"),
            {"create_entities": {"entities": [entity]}, "read_graph": {}},
        ),
        "sequential-thinking": (reference("sequential-thinking"), {"sequentialthinking": thought}),
        "playwright": (
            npm("@playwright/mcp/cli.js", "--headless", "--no-sandbox", "--isolated")
            + ["--executable-path", CHROMIUM],
            {"browser_navigate": {"url": url}, "browser_take_screenshot": {}, "browser_close": {}},
        ),
        "chrome-devtools": (
            npm(".bin/chrome-devtools-mcp", "--headless", "--isolated", "--no-usage-statistics")
            + ["--executablePath", CHROMIUM, "--chromeArg=--no-sandbox"],
            {"new_page": {"url": url}, "list_pages": {}},
        ),
        "context7": (npm(".bin/context7-mcp"), {}),
        "notion": (npm(".bin/notion-mcp-server"), {}),
        "time": (pypi("time"), {"get_current_time": {"timezone": "UTC"}}),
        "git": (pypi("git"), {"git_status": {"repo_path": str(home)}}),
        "fetch": (
            pypi("fetch", "--ignore-robots-txt", "--allow-private-ips"),
            {"fetch": {"url": url, "raw": True}},
        ),
    }


async def use(command, calls, home):
    environment = {"HOME": str(home), "MEMORY_FILE_PATH": str(home / "memory.jsonl")}
    program, *arguments = map(str, command)
    server = StdioServerParameters(command=program, args=arguments, env=environment, cwd=home)
    async with stdio_client(server) as streams, ClientSession(*streams) as session:
        declared = (await session.initialize()).capabilities
        await session.list_tools()
        if declared.prompts:
            await session.list_prompts()
        if declared.resources:
            for resource in (await session.list_resources()).resources[:2]:
                await session.read_resource(resource.uri)
        for tool, arguments in calls.items():
            result = await session.call_tool(tool, arguments)
            if result.isError:
                sys.exit(f"{tool} failed: {result.content}")


def main():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("run this in a network namespace that has only loopback")
    site = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Page)
    threading.Thread(target=site.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{site.server_port}/"
    for name in sys.argv[2:] or servers(Path(), url):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
            subprocess.run(["git", "init", "-q", home], check=True)
            asyncio.run(use(*servers(Path(home), url)[name], Path(home)))
        print(name, flush=True)


main()
