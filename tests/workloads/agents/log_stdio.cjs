// Preloaded into a stdio server, this makes it keep its own log of the wire in the folder WIRE_LOG.
const fs = require("node:fs");

const log = (name, data) => fs.appendFileSync(`${process.env.WIRE_LOG}/${name}`, data);

// A listener of its own would start the flow of input before the server listens.
const emit = process.stdin.emit.bind(process.stdin);
process.stdin.emit = (event, ...rest) => {
  if (event === "data") log("to_server.jsonl", rest[0]);
  return emit(event, ...rest);
};

const write = process.stdout.write.bind(process.stdout);
process.stdout.write = (data, ...rest) => {
  log("to_client.jsonl", data);
  return write(data, ...rest);
};
