// The reference client on the official TypeScript SDK. It behaves as client.py does, but cannot
// tell the addresses of the frames that it retains.
const { createHash } = require("node:crypto");
const { createInterface } = require("node:readline");
const { parseArgs } = require("node:util");
const assert = require("node:assert");
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { SSEClientTransport } = require("@modelcontextprotocol/sdk/client/sse.js");
const { StdioClientTransport } = require("@modelcontextprotocol/sdk/client/stdio.js");
const { StreamableHTTPClientTransport } = require("@modelcontextprotocol/sdk/client/streamableHttp.js");

const TEXTS = [
  "hello",
  "안녕하세요 🌍",
  'she said "yes" \\ no',
  "line one\nline two {braces} }{",
  "X".repeat(2048),
  "the same text",
  "the same text",
  "  spaces\tand\ttabs  ",
];
const LAST_TEXT = "the last one";
const PATIENT = { timeout: 600_000 };

const { values: options, positionals: server } = parseArgs({
  allowPositionals: true,
  options: {
    calls: { type: "string", default: "64" },
    large: { type: "string", default: "0" },
    retain: { type: "boolean" },
    turns: { type: "string", default: "0" },
    url: { type: "string" },
  },
});
const input = createInterface({ input: process.stdin })[Symbol.asyncIterator]();
const retained = [];

async function pause(stage, facts = {}) {
  console.log(stage, JSON.stringify({ pid: process.pid, ...facts }));
  await input.next();
}

function retainFrames(child) {
  const write = child.stdin.write.bind(child.stdin);
  child.stdin.write = (line, ...rest) => {
    retained.push(Buffer.from(line.trimEnd()));
    return write(line, ...rest);
  };
  let unfinished = Buffer.alloc(0);
  child.stdout.on("data", (data) => {
    unfinished = Buffer.concat([unfinished, data]);
    for (let end; (end = unfinished.indexOf("\n")) >= 0; unfinished = unfinished.subarray(end + 1)) {
      retained.push(unfinished.subarray(0, end));
    }
  });
  const params = { name: "echo", arguments: { message: "never sent" } };
  retained.push(Buffer.from(JSON.stringify({ jsonrpc: "2.0", id: 900001, method: "tools/call", params })));
}

function makeTransport() {
  if (!options.url) {
    return new StdioClientTransport({ command: server[0], args: server.slice(1), env: process.env });
  }
  const Transport = options.url.endsWith("/sse") ? SSEClientTransport : StreamableHTTPClientTransport;
  return new Transport(new URL(options.url));
}

async function main() {
  await pause("start");
  const transport = makeTransport();
  const start = transport.start.bind(transport);
  transport.start = async () => {
    await start();
    if (options.retain) retainFrames(transport._process);
    await pause("connected");
  };
  const client = new Client({ name: "reference-client", version: "1.0.0" });
  await client.connect(transport, PATIENT);
  await client.listTools({}, PATIENT);
  const call = async (name, args) => (await client.callTool({ name, arguments: args }, undefined, PATIENT)).content[0].text;

  const calls = Number(options.calls);
  const timeCalls = async () => {
    const started = performance.now();
    for (let index = 0; index < calls; index++) {
      const message = index === calls - 1 ? LAST_TEXT : TEXTS[index % TEXTS.length];
      assert((await call("echo", { message })).endsWith(message));
    }
    return (performance.now() - started) / 1000;
  };
  for (let turn = 0; turn < Number(options.turns); turn++) {
    await pause(`turn${turn}`, { seconds: await timeCalls(), frames: [] });
  }
  const seconds = await timeCalls();
  const size = Number(options.large);
  if (size) assert.equal((await call("blob", { size })).length, size);

  const describe = (frame) => ({ length: frame.length, sha256: createHash("sha256").update(frame).digest("hex") });
  await pause("done", { seconds, frames: retained.map(describe) });
  await transport.terminateSession?.();
  await client.close();
  process.exit(0);
}

main();
