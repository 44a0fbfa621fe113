//! Tracing with the least capabilities that the manual names, as a user who is not root.

use std::fs;
use std::os::unix::fs::chown;
use std::process::Command;

use mcptrace_tests::{
    Http, Process, Replies, Run, Sdk, binary, cmd, messages, of_type, read_records,
};
use serde_json::Value;
use tempfile::TempDir;

use crate::{Wire, assert_complete, lines, request, texts};

/// A folder of `nobody`'s, with a copy of the binary.
struct Home(TempDir);

impl Home {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        // Written by another process: a child forked here meanwhile would hold the file open, and it could not run.
        Run::of(&mut cmd!("cp", binary(), folder.path().join("mcptrace"))).ok();
        chown(&folder, Some(65534), None).unwrap();
        Self(folder)
    }

    fn mcptrace(&self, capabilities: &str) -> Command {
        let mut command = cmd!("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups");
        for set in ["inh-caps", "ambient-caps", "bounding-set"] {
            command.arg(format!("--{set}=-all,{capabilities}"));
        }
        command.arg("./mcptrace").current_dir(&self.0);
        command
    }

    /// The evidence of a trace of `pid` during `work`.
    fn trace(&self, capabilities: &str, pid: u32, work: impl FnOnce()) -> Vec<Value> {
        let path = self.0.path().join(format!("{pid}.jsonl"));
        let mut live = self.mcptrace(capabilities);
        let mut tracer =
            Process::spawn(live.args(["live", "--pid", &pid.to_string(), "-o"]).arg(&path));
        tracer.wait_for("the header", |_| fs::read(&path).ok().filter(|bytes| !bytes.is_empty()));
        work();
        tracer.wait().ok();
        read_records(path)
    }
}

#[test]
fn plain_streams_need_bpf_and_perfmon() {
    let (home, sent) = (Home::new(), [request(1, 0), request(2, 100_000)]);
    for transport in ["pipe", "tcp"] {
        let wire = Wire::start([transport, "write", "read"], &[&lines(&sent)]);
        let records = home.trace("+bpf,+perfmon", wire.writer(), || drop(wire.process.wait().ok()));
        assert!(texts(&records) == sent);
        assert_complete(&records);
    }
    Run::of(home.mcptrace("+bpf,+perfmon").arg("doctor")).ok();
    for one in ["+bpf", "+perfmon"] {
        let run = Run::of(home.mcptrace(one).args(["live", "--", "true"])).exits(125);
        assert!(run.stderr.contains("permission denied; run with sudo"), "{one}: {}", run.stderr);
    }
}

#[test]
fn tls_needs_more_and_is_a_gap_without_it() {
    let home = Home::new();
    let server = Http { sdk: Sdk::Python1, replies: Replies::Json, tls: true, log: false }.start();
    let trace = |capabilities| {
        let client = server.client(Sdk::Python1, 2, 0);
        home.trace(capabilities, client.pid(), || client.finish())
    };
    let records = trace("+bpf,+perfmon");
    assert!(messages(&records).is_empty() && !of_type(&records, "gap").is_empty());
    let records = trace("+sys_admin,+sys_ptrace,+dac_read_search");
    assert_eq!(messages(&records).len(), 9);
    assert_complete(&records);
}
