// A client that takes the steps which its argument lists in JSON. parent.py describes them.
const { execFile, spawn } = require("node:child_process");
const net = require("node:net");
const readline = require("node:readline");

const clientInfo = { name: "parent", version: "1" };
const hello = { protocolVersion: "2025-11-25", capabilities: {}, clientInfo };

function start({ start: [program, ...words], cwd, path }, done) {
  const env = path ? { PATH: path } : process.env;
  const server = spawn(program, words, { cwd, env, stdio: ["pipe", "pipe", "inherit"] });
  const send = (members) => server.stdin.write(`${JSON.stringify({ jsonrpc: "2.0", ...members })}\n`);
  server.on("error", done).on("close", done);
  server.on("spawn", () => {
    server.stdin.on("error", () => {});
    send({ id: 0, method: "initialize", params: hello });
    readline.createInterface({ input: server.stdout }).on("line", (line) => {
      if (JSON.parse(line).id !== 0) return server.stdin.end();
      send({ method: "notifications/initialized" });
      send({ id: 1, method: "tools/call", params: { name: "work" } });
    });
  });
}

// It tries the step's "first" address before the other, as it would the addresses of one name.
function connect({ connect: [host, port], first }, done) {
  const addresses = [first, host].filter(Boolean).map((address) => ({ address, family: 4 }));
  const lookup = (_name, _options, found) => process.nextTick(found, null, addresses);
  const socket = net.connect({ host: "tools.test", port, lookup, autoSelectFamily: true });
  socket.on("error", done).on("connect", () => done(socket.destroy()));
}

const run = ({ run: [program, ...words] }, done) => execFile(program, words, done);

(async () => {
  for (const step of JSON.parse(process.argv[2])) {
    await new Promise((done) => (step.run ? run : step.connect ? connect : start)(step, done));
  }
})();
