"""An HTTP server on loopback that answers each call as its tool's name says, well or badly."""

import asyncio
import gzip
import itertools
import json
import resource

PAGE = b"<html>\n<title>502 Bad Gateway</title>\n</html>\n"
numbers = itertools.count(1)
streams = []


def whole(status, body, *headers):
    lines = [f"HTTP/1.1 {status}", f"Content-Length: {len(body)}", *headers, "", ""]
    return "\r\n".join(lines).encode() + body


def result(identifier):
    return b'{"jsonrpc":"2.0","id":%d,"result":{"content":[]}}' % identifier


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def events(data):
    head = (
        b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
    )
    return head + chunk(data)


def answer(request):
    good, json_type = result(request["id"]), "Content-Type: application/json"
    match request["params"]["name"]:
        case "open":
            session = f"Mcp-Session-Id: session-{next(numbers)}"
            return whole("200 OK", good, json_type, session, "Set-Cookie: a=private-cookie")
        case "denied":
            return whole("401 Unauthorized", b'{"error":"invalid_token"}', json_type)
        case "expired":
            return whole("404 Not Found", b"")
        case "proxied":
            return whole("502 Bad Gateway", PAGE, "Content-Type: text/html")
        case "interrupted":
            return events(b"id: %d\ndata:\n\n" % request["id"]) + chunk(b"")
        case "notify":
            note = b'{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}'
            streams[-1].write(chunk(b"event: message\ndata: %s\n\n" % note))
        case "gzip":
            return whole("200 OK", gzip.compress(good), json_type, "Content-Encoding: gzip")
        case "bomb":
            bomb = gzip.compress(b'{"result":"') + gzip.compress(b"0" * 2**24) * 256
            return whole("200 OK", bomb, json_type, "Content-Encoding: gzip")
        case "malformed":
            return events(b": fine\n\n") + b"no size\r\n" + chunk(b"")
        case "endless":
            return b"HTTP/1.1 200 OK\r\nEndless: " + b"x" * 2**23 + b"\r\n" + chunk(b"")
    return whole("200 OK", good, json_type)


async def serve(reader, writer):
    try:
        while True:
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            headers = dict(line.split(": ", 1) for line in head.strip().split("\r\n")[1:])
            if "Refuse" in headers:
                writer.write(whole("403 Forbidden", b""))
                await reader.readexactly(int(headers["Content-Length"]))
            elif head.startswith("POST"):
                body = await reader.readexactly(int(headers["Content-Length"]))
                writer.write(answer(json.loads(body)))
            elif resumed := headers.get("Last-Event-ID"):
                writer.write(events(b"id: last\ndata: %s\n\n" % result(int(resumed))) + chunk(b""))
            else:
                streams.append(writer)
                writer.write(events(b": open\n\n"))
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=4096)
    print("listening", server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


asyncio.run(main())
