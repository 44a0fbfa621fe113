"""Makes one mistake against the Streamable HTTP server at a URL: misuse.py URL MISTAKE."""

import http.client
import json
import sys
from urllib.parse import urlsplit

URL, MISTAKE = urlsplit(sys.argv[1]), sys.argv[2]
HEADERS = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
HELLO = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "misuse", "version": "1"},
}
IN_HANDSHAKE = {
    "accept": {"Accept": "application/json"},
    "content-type": {"Content-Type": "text/plain"},
    "host": {"Host": "gateway.test"},
    "origin": {"Origin": "http://page.test"},
    "path": {},
}
AFTERWARDS = {
    "no-session": {"Mcp-Session-Id": None},
    "other-session": {"Mcp-Session-Id": "0" * 32},
    "revision": {"MCP-Protocol-Version": "2020-02-02"},
}


def post(message, headers):
    connection = http.client.HTTPConnection(URL.netloc)
    headers = {name: value for name, value in (HEADERS | headers).items() if value}
    path = "/rpc" if MISTAKE == "path" else URL.path
    connection.request("POST", path, json.dumps({"jsonrpc": "2.0"} | message), headers)
    response = connection.getresponse()
    response.read()
    return response


welcome = post({"id": 0, "method": "initialize", "params": HELLO}, IN_HANDSHAKE.get(MISTAKE, {}))
if MISTAKE in AFTERWARDS:
    session = {"Mcp-Session-Id": welcome.getheader("Mcp-Session-Id")}
    post({"method": "notifications/initialized"}, session)
    post({"id": 1, "method": "tools/list"}, session | AFTERWARDS[MISTAKE])
