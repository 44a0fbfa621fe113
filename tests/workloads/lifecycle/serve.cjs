// A stdio server with one habit, which its first argument names. The rest are the habit's words.
const [habit, ...words] = process.argv.slice(2);
if (habit === "requires") require(words.join(" "));
if (habit === "logs") console.error(words.join(" "));

const send = (id, result) => console.log(JSON.stringify({ jsonrpc: "2.0", id, result }));
require("node:readline")
  .createInterface({ input: process.stdin })
  .on("line", (line) => {
    const { id, method } = JSON.parse(line);
    if (method === "initialize") {
      const serverInfo = { name: `node-${habit}`, version: "1" };
      send(id, { protocolVersion: "2025-11-25", capabilities: { tools: {} }, serverInfo });
    } else if (method === "tools/call" && habit !== "ignores") {
      setTimeout(() => send(id, { content: [] }), habit === "sleeps" ? 600_000 : 0);
    }
  });
