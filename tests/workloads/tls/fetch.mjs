// fetch.mjs URL...: makes MCP calls with the runtime's own fetch, to each stateless server in turn and then to all at
// once. Some requests close their connection, so the runtime's next connection is likely to reuse its memory.
import process from "node:process";

let id = 0;

async function call(url, size, headers) {
  const params = { name: "echo", arguments: { message: `${++id}`.padEnd(size, "é.") } };
  const body = JSON.stringify({ jsonrpc: "2.0", id, method: "tools/call", params });
  const response = await fetch(url, { method: "POST", body, headers: { "content-type": "application/json", ...headers } });
  if (!(await response.json()).result) throw new Error(`no result from ${url}`);
}

// An agent loads its own code for far longer than this. On a loaded machine, the tracer needs a moment to pause it.
await new Promise((resolve) => setTimeout(resolve, 150));

const urls = process.argv.slice(2);
for (const size of [10, 300, 70000]) {
  for (const url of urls) await call(url, size, { connection: "close" });
  for (const url of urls) await call(url, size);
  await Promise.all([...urls, ...urls].map((url) => call(url, size)));
}
