// Processes with a planted cause: `planted.cjs SCENARIO FOLDER`. `planted.py` does the same in Python.
const { execFileSync } = require("node:child_process");
const dns = require("node:dns/promises");
const fs = require("node:fs");
const net = require("node:net");

const NOBODY = 65534;

function attempt(action) {
  try {
    action();
  } catch {}
}

function visit(host, port) {
  return new Promise((resolve) => {
    const socket = net.connect({ host, port }, () => socket.write("hello"));
    if (port === 8003) socket.setTimeout(700, () => socket.destroy());
    socket.on("error", () => {}).on("close", resolve);
  });
}

const scenarios = {
  files() {
    fs.writeFileSync("draft", "private words ".repeat(100));
    fs.renameSync("draft", "final");
    fs.readFileSync("final");
    fs.unlinkSync("final");
    execFileSync("/bin/echo", ["planted"]);
  },
  permissions() {
    attempt(() => require("no-such-module"));
    process.setgid(NOBODY);
    process.setuid(NOBODY);
    attempt(() => fs.openSync("vault/key", "r"));
    attempt(() => fs.openSync("readonly", "w"));
    attempt(() => fs.openSync("missing.conf", "r"));
    attempt(() => fs.chmodSync("readonly", 0o666));
  },
  async network() {
    await visit("good.test", 8001);
    await visit("127.0.0.1", 8002);
    await visit("127.0.0.1", 8003);
    await visit("192.0.2.1", 80);
    await dns.resolve4("absent.test").catch(() => {});
    for (const name of ["broken.test", "silent.test"]) await dns.lookup(name).catch(() => {});
  },
  stderr() {
    process.setuid(NOBODY);
    console.log("ready", String(process.pid));
    process.stderr.write("x".repeat(1 << 20));
  },
  busy() {
    console.log("ready", String(process.pid));
    for (;;);
  },
};

process.chdir(process.argv[3]);
scenarios[process.argv[2]]();
