"""A client and its servers on loopback, with the one trouble that the argument names."""

import json
import multiprocessing
import sys
import time
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TROUBLE = sys.argv[1]
JSON, EVENTS = "application/json", "text/event-stream"
PEER = {"name": "troubles", "version": "1"}
AGREED = {"protocolVersion": "2025-11-25", "capabilities": {}}
HELLO = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": AGREED | {"clientInfo": PEER}}
WELCOME = json.dumps({"jsonrpc": "2.0", "id": 1, "result": AGREED | {"serverInfo": PEER}})
RESOURCE = "/.well-known/oauth-protected-resource"
ISSUER = "/.well-known/oauth-authorization-server"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def answer(self, status, body="", kind=JSON, headers=()):
        """With no body it begins a chunked response."""
        self.send_response(status)
        length = ("Transfer-Encoding", "chunked") if body is None else ("Content-Length", len(body))
        for name, value in [("Content-Type", kind), length, *headers]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((body or "").encode())


class Server(Handler):
    def do_GET(self):
        base = f"http://{self.headers['Host']}"
        endpoints = {f"{n}_endpoint": f"{base}/oauth/{n}" for n in ("registration", "token")}
        if self.path == "/sse":
            self.answer(200, None, EVENTS)
            event = b"event: endpoint\ndata: /post?sessionId=1\n\n"
            self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))
            self.rfile.read()
        elif self.path == RESOURCE:
            self.answer(200, json.dumps({"resource": base, "authorization_servers": [base]}))
        elif self.path == ISSUER:
            self.answer(200, json.dumps({"issuer": base} | endpoints))
        else:
            self.answer(404)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/oauth/registration":
            self.answer(201, '{"client_id":"c"}')
        elif self.path == "/oauth/token" and TROUBLE == "token":
            self.answer(400, '{"error":"invalid_grant"}')
        elif self.path == "/oauth/token":
            self.answer(200, '{"access_token":"issued-token","token_type":"Bearer"}')
        elif TROUBLE in ("token", "none") and "Authorization" not in self.headers:
            self.answer(401, headers=[("WWW-Authenticate", 'Bearer realm="mcp"')])
        elif TROUBLE == "event":
            self.answer(200, f"event: result\ndata: {WELCOME}\n\n", EVENTS)
        elif TROUBLE == "infinity":
            self.answer(200, WELCOME.replace('"1"', "Infinity"))
        elif TROUBLE == "cut":
            self.answer(200, None, EVENTS)
            self.close_connection = True
        else:
            self.answer(200, WELCOME)


class Proxy(Handler):
    """Waits for a full buffer before it passes anything on."""

    def do_GET(self):
        upstream = HTTPConnection(ADDRESS)
        upstream.request("GET", self.path, headers={"Accept": EVENTS})
        response = upstream.getresponse()
        self.answer(200, None, EVENTS)
        response.read(8192)


def serve(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        fork = multiprocessing.get_context("fork")
        fork.Process(target=server.serve_forever, daemon=True).start()
        return f"127.0.0.1:{server.server_port}"


def request(path, body=None, **headers):
    connection = HTTPConnection(ADDRESS)
    headers = {"Content-Type": JSON, "Accept": f"{JSON}, {EVENTS}"} | headers
    connection.request("GET" if body is None else "POST", path, body, headers)
    response = connection.getresponse()
    try:
        response.read()
    except HTTPException:
        pass
    return response.status


ADDRESS = serve(Server)
if TROUBLE == "buffered":
    stream = HTTPConnection(serve(Proxy))
    stream.request("GET", "/sse", headers={"Accept": EVENTS})
    response = stream.getresponse()
    time.sleep(2)
    stream.close()
elif request("/mcp", json.dumps(HELLO)) == 401:
    for document in (f"{RESOURCE}/mcp", RESOURCE, ISSUER):
        request(document)
    request("/oauth/registration", '{"redirect_uris":["http://127.0.0.1/back"]}')
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    if request("/oauth/token", "grant_type=authorization_code&code=a", **form) == 200:
        request("/mcp", json.dumps(HELLO), Authorization="Bearer issued-token")
