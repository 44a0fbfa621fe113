// Drives an MCP server through the official TypeScript SDK, as driver.py does through Python's.
const { createInterface } = require("node:readline");
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StdioClientTransport } = require("@modelcontextprotocol/sdk/client/stdio.js");
const { StreamableHTTPClientTransport } = require("@modelcontextprotocol/sdk/client/streamableHttp.js");
const types = require("@modelcontextprotocol/sdk/types.js");

const PATIENT = { timeout: 600_000 };

async function main(kind, first, ...rest) {
  const transport =
    kind === "stdio"
      ? new StdioClientTransport({ command: first, args: rest })
      : new StreamableHTTPClientTransport(new URL(first), {
          requestInit: { headers: { Authorization: `Bearer ${rest[0]}` } },
        });
  let revision;
  const setVersion = transport.setProtocolVersion?.bind(transport);
  transport.setProtocolVersion = (version) => {
    revision = version;
    setVersion?.(version);
  };
  const client = new Client({ name: "driver", version: "1.0.0" });
  client.setNotificationHandler(types.ResourceUpdatedNotificationSchema, ({ params }) => console.log("updated", params.uri));
  client.setNotificationHandler(types.ResourceListChangedNotificationSchema, () => console.log("list_changed"));
  await client.connect(transport, PATIENT);
  const operations = {
    tools: () => client.listTools({}, PATIENT),
    call: (name, args) => client.callTool({ name, arguments: args }, undefined, PATIENT),
    resources: () => client.listResources({}, PATIENT),
    read: (uri) => client.readResource({ uri }, PATIENT),
    subscribe: (uri) => client.subscribeResource({ uri }, PATIENT),
  };
  let number = 0;
  console.log("0", JSON.stringify({ revision, instructions: client.getInstructions() }));
  for await (const line of createInterface({ input: process.stdin })) {
    const [operation, ...args] = JSON.parse(line);
    const answer = await operations[operation](...args).catch((error) => ({ exception: error.message }));
    console.log(`${++number}`, JSON.stringify(answer));
  }
  await client.close();
}

main(...process.argv.slice(2));
