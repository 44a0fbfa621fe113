// http2.cjs URL: opens a session over HTTP/2, waits for a line, then makes overlapping calls on the same connection.
const { once } = require("node:events");
const http2 = require("node:http2");

const url = new URL(process.argv[2]);
const connection = http2.connect(url.origin, { rejectUnauthorized: false });
const headers = { ":method": "POST", ":path": url.pathname, "content-type": "application/json" };

async function call(id, method) {
  const stream = connection.request(headers).end(JSON.stringify({ jsonrpc: "2.0", id, method }));
  const [response] = await once(stream, "response");
  headers["mcp-session-id"] ??= response["mcp-session-id"];
  await once(stream.resume(), "end");
}

async function main() {
  await call(1, "initialize");
  await call(2, "tools/list");
  console.log("midway");
  await once(process.stdin.resume(), "end");
  await Promise.all([3, 4, 5].map((id) => call(id, "tools/list")));
  await call(6, "tools/list");
  connection.close();
}

main();
