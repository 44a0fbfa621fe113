// Reads the lines of mutants.py, and adds whether the official TypeScript client accepts each result.
const { readFileSync } = require("node:fs");
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { JSONRPCMessageSchema } = require("@modelcontextprotocol/sdk/types.js");

const ASK = {
  "tools/list": (client) => client.listTools(),
  "tools/call": (client) => client.callTool({ name: "unlisted" }),
  "prompts/list": (client) => client.listPrompts(),
  "prompts/get": (client) => client.getPrompt({ name: "a" }),
  "resources/list": (client) => client.listResources(),
  "resources/templates/list": (client) => client.listResourceTemplates(),
  "resources/read": (client) => client.readResource({ uri: "file:///a" }),
};

async function main() {
  const welcome = { protocolVersion: "2025-11-25", capabilities: {}, serverInfo: { name: "s", version: "1" } };
  let result = welcome;
  // Like the SDK's own transports, it parses each message before the client has it.
  const transport = {
    start: async () => {},
    close: async () => {},
    send: async ({ id }) => {
      if (id !== undefined) transport.onmessage(JSONRPCMessageSchema.parse({ jsonrpc: "2.0", id, result }));
    },
  };
  const client = new Client({ name: "judge", version: "1" });
  await client.connect(transport);
  for (const line of readFileSync(0, "utf8").trim().split("\n")) {
    const mutant = JSON.parse(line);
    if (mutant.kind !== "result" || !ASK[mutant.method]) continue;
    result = mutant.value;
    const typescript = await ASK[mutant.method](client).then(() => true, () => false);
    console.log(JSON.stringify({ ...mutant, typescript }));
  }
  process.stdout.write("", () => process.exit(0));
}

main();
