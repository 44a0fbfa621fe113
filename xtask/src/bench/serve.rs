//! The rows for `serve`: what the server adds to a query, and what a capture costs other calls.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use mcptrace_tests::{Process, Synthetic, binary, cmd};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Bench, Samples, Target, interleave, time};

const QUERY: &str = "stats on 200,000 messages";
const BESIDE: &str = "a call beside a running capture";

/// Sends itself a request every millisecond, through a pipe.
const TALKER: &str = r#"
import os, time
read, write = os.pipe()
while True:
    os.write(write, b'{"jsonrpc":"2.0","id":1,"method":"tools/list"}\n')
    os.read(read, 4096)
    time.sleep(0.001)
"#;

pub fn run(bench: &mut Bench) -> Result<()> {
    let folder = TempDir::new()?;
    let evidence = folder.path().join("live.jsonl");
    if bench.wants(QUERY) {
        write_calls(&evidence, 100_000);
        let mut server = Server::start(folder.path())?;
        let mut command = cmd!(binary(), "stats", evidence, "--json");
        let [served, direct] =
            interleave(9, "s", [&mut || server.time_stats(&evidence), &mut || time(&mut command)])?;
        bench.ratio(QUERY, &served, ("the command", &direct), Target::AtMost(1.2));
    }
    if bench.wants(BESIDE) {
        write_calls(&evidence, 1000);
        let talker = Process::spawn(&mut cmd!("python3", "-c", TALKER));
        let server = std::cell::RefCell::new(Server::start(folder.path())?);
        let typical = || {
            let times = (0..25).map(|_| server.borrow_mut().time_stats(&evidence));
            Ok(Samples::new("s", times.collect::<Result<Vec<_>>>()?).median() * 1000.0)
        };
        let mut beside = || {
            let id = server.borrow_mut().attach(talker.pid())?;
            let median = typical();
            let closed = server.borrow_mut().call("capture_close", json!({"id": id}))?;
            ensure!(
                closed["summary"]["counts"]["messages"].as_u64() > Some(0),
                "the capture was idle: {closed}"
            );
            median
        };
        let [beside, alone] = interleave(7, "ms", [&mut beside, &mut || typical()])?;
        bench.ratio(BESIDE, &beside, ("with none", &alone), Target::AtMost(1.2));
    }
    Ok(())
}

fn write_calls(path: &Path, calls: u64) {
    let mut file = Synthetic::create(path);
    file.busy_day(calls);
    file.seal();
}

/// A server on stdio, spoken to directly so that no SDK's own time is counted.
struct Server {
    child: Child,
    replies: BufReader<ChildStdout>,
}

impl Server {
    fn start(folder: &Path) -> Result<Self> {
        let mut command = cmd!(
            binary(),
            "serve",
            "--profile=capture",
            "--allow-dir",
            folder,
            "--data-dir",
            folder.join("data")
        );
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        Ok(Self { replies: BufReader::new(child.stdout.take().context("no pipe")?), child })
    }

    /// Gives the envelope's data.
    fn call(&mut self, tool: &str, arguments: Value) -> Result<Value> {
        let meta = json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}});
        let params = json!({"name": tool, "arguments": arguments, "_meta": meta});
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params});
        self.child
            .stdin
            .as_mut()
            .context("no pipe")?
            .write_all(format!("{request}\n").as_bytes())?;
        let mut line = String::new();
        self.replies.read_line(&mut line)?;
        let mut reply: Value = serde_json::from_str(&line)?;
        ensure!(reply["result"]["isError"] == false, "{tool} failed: {line}");
        Ok(reply["result"]["structuredContent"]["data"].take())
    }

    fn time_stats(&mut self, evidence: &Path) -> Result<f64> {
        let started = Instant::now();
        self.call("stats", json!({"inputs": [evidence]}))?;
        Ok(started.elapsed().as_secs_f64())
    }

    fn attach(&mut self, pid: u32) -> Result<Value> {
        let id = self.call("capture_start", json!({"kind": "attach", "pids": [pid]}))?["id"].take();
        let capture = self.call("captures", json!({"id": id, "wait_until": "running"}))?;
        ensure!(capture[0]["state"] == "running", "the capture did not start: {capture}");
        Ok(id)
    }
}

impl Drop for Server {
    /// `wait` closes the server's input first, which ends it.
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}
