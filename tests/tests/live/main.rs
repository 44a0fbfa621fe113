//! `mcptrace live`, `doctor` and `demo` on the line transports, with the probes loaded.

mod commands;
mod endings;
mod following;
mod guests;
mod long;
mod loss;
mod mishaps;
mod privileges;
mod sdks;
mod streams;

use std::fs;

use mcptrace_tests::{Process, Trace, Tracer, cmd, of_type, paths};
use serde_json::{Value, json};
use tempfile::TempDir;

/// A writer and its child, the reader, which wait to be told to go on.
struct Wire {
    process: Process,
    reader: u32,
    sent: usize,
    _folder: TempDir,
}

impl Wire {
    /// `route` is the transport, and the calls that send and receive.
    fn start(route: [&str; 3], parts: &[&[u8]]) -> Self {
        let folder = TempDir::new().unwrap();
        let mut command = cmd!("/usr/bin/python3", paths::workload("live/wire.py"));
        command.args(route);
        for (number, part) in parts.iter().enumerate() {
            let path = folder.path().join(number.to_string());
            fs::write(&path, part).unwrap();
            command.arg(path);
        }
        let mut process = Process::spawn(&mut command);
        let reader = process.wait_line("reader").split(' ').next_back().unwrap().parse().unwrap();
        Self { process, reader, sent: 0, _folder: folder }
    }

    fn writer(&self) -> u32 {
        self.process.pid()
    }

    /// Traces exactly these processes.
    fn trace(pids: &[u32], options: &[&str]) -> Tracer {
        Tracer::attach(pids, &[&["--no-children", "--no-tls"], options].concat())
    }

    fn send_next(&mut self) {
        self.process.send("\n");
        self.process.wait_line(&format!("sent{}", self.sent));
        self.sent += 1;
    }

    /// Sends the rest, and lets the trace end with its targets.
    fn finish(self, tracer: Tracer) -> Trace {
        self.process.wait().ok();
        let trace = tracer.wait();
        assert_eq!(trace.run.status, 0, "{}", trace.run.stderr);
        trace
    }
}

fn request(id: usize, padding: usize) -> String {
    let params = json!({"name": "echo", "arguments": {"text": "x".repeat(padding)}});
    json!({"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}).to_string()
}

fn lines(messages: &[String]) -> Vec<u8> {
    messages.iter().flat_map(|message| [message.as_bytes(), b"\n"]).collect::<Vec<_>>().concat()
}

fn summary(records: &[Value]) -> &Value {
    records.last().filter(|last| last["type"] == "summary").expect("a summary, last")
}

#[track_caller]
fn assert_complete(records: &[Value]) {
    assert_eq!(of_type(records, "gap"), Vec::<&Value>::new());
    assert_eq!(summary(records)["coverage"]["status"], "complete");
}

/// The captured messages as text, in order.
fn texts(records: &[Value]) -> Vec<String> {
    mcptrace_tests::messages(records)
        .into_iter()
        .map(|raw| String::from_utf8(raw).unwrap())
        .collect()
}
