//! Pid namespaces and separate roots, made with `unshare`.

use std::fs;

use mcptrace_tests::{
    Http, Process, Replies, Run, Sdk, Tracer, binary, cmd, messages, of_type, paths, read_records,
};
use serde_json::Value;
use tempfile::TempDir;

use crate::{assert_exact, set, values};

const UNSHARE: [&str; 4] = ["--pid", "--fork", "--kill-child", "--mount-proc"];
const REQUEST: &str = r#"{"jsonrpc":"2.0","id":1,"method":"tools/list"}"#;

fn only_child(pid: u32) -> u32 {
    fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap().trim().parse().unwrap()
}

fn pids_of(records: &[Value], pid: u64) -> Vec<Option<u64>> {
    let own = of_type(records, "process").into_iter().filter(|process| process["pid"] == pid);
    own.map(|process| process["container_pid"].as_u64()).collect()
}

/// Runs the client `$1` against `$2` in a root at `$0`, in which libssl is another file than any that the host has.
const IN_OWN_ROOT: &str = r#"
    set -e
    mount -t tmpfs root "$0"; cd "$0"
    mkdir usr own old
    mount --rbind /usr usr
    ln -s usr/lib lib; ln -s usr/lib64 lib64
    cp /usr/lib/x86_64-linux-gnu/libssl.so.3 "$1" own
    pivot_root . old
    LD_LIBRARY_PATH=/own LD_PRELOAD=libssl.so.3 exec /usr/bin/python3 /own/clients.py late_tls "$2"
"#;

#[test]
fn a_target_in_a_container_is_read_through_its_own_libssl() {
    let (server, root) = (Http::tls(Sdk::Go, Replies::Json).start(), TempDir::new().unwrap());
    let mut unshare = cmd!("unshare");
    unshare.args(UNSHARE).args(["sh", "-c", IN_OWN_ROOT]).arg(root.path());
    let mut container =
        Process::spawn(unshare.arg(paths::workload("web/clients.py")).arg(&server.url));
    container.wait_line("start");
    let pid = only_child(container.pid());
    assert!(fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().contains(" /own/libssl.so.3"));
    let tracer = Tracer::attach(&[pid], &[]);
    container.wait().ok();
    let trace = tracer.wait();
    assert_exact(&trace, &server.truth());
    assert_eq!(values(&trace.records, "message", "sender"), set([&pid.to_string(), "null"]));
    assert_eq!(pids_of(&trace.records, pid.into())[0], Some(1));
}

#[test]
fn a_tracer_in_a_container_gives_the_pids_that_it_sees() {
    let (server, folder) = (Http::tls(Sdk::Go, Replies::Json).start(), TempDir::new().unwrap());
    // The target shares the tracer's namespace, and then has one more of its own.
    for nested in [false, true] {
        let evidence = folder.path().join(format!("{nested}.jsonl"));
        let mut unshare = cmd!("unshare");
        unshare.args(UNSHARE).arg(binary()).args(["live", "-o"]).arg(&evidence).arg("--");
        if nested {
            unshare.args(["unshare", "--pid", "--fork"]);
        }
        // `/proc` is the tracer's, so its `self` is the pid that the tracer should give.
        let script =
            r#"read pid rest </proc/self/stat; echo $pid $$; exec python3 -c "$2" "$0" "$1""#;
        let post = "import sys, http.client as h; c = h.HTTPConnection(sys.argv[1]); \
            c.request('POST', '/mcp', sys.argv[2]); c.getresponse().read()";
        let plain = Http::plain(Sdk::Go, Replies::Json).start();
        let address = plain.url.split('/').nth(2).unwrap();
        let run = Run::of(unshare.args(["sh", "-c", script, address, REQUEST, post])).ok();
        let [seen, own] =
            [0, 1].map(|at| run.stdout.split_whitespace().nth(at).unwrap().parse::<u64>().unwrap());
        let records = read_records(&evidence);
        assert_eq!(
            messages(&records),
            plain.truth().all().into_iter().map(String::into_bytes).collect::<Vec<_>>()
        );
        assert_eq!(of_type(&records, "message")[0]["sender"], seen);
        assert_eq!(pids_of(&records, seen).pop().unwrap(), nested.then_some(own));
    }

    // Uprobes take a pid too.
    let evidence = folder.path().join("tls.jsonl");
    let mut unshare = cmd!("unshare");
    unshare.args(UNSHARE).arg(binary()).args(["live", "-o"]).arg(&evidence);
    Run::of(unshare.args(["--", "curl", "-sk", "--json", REQUEST, &server.url])).ok();
    mcptrace_tests::assert_same_messages(
        &messages(&read_records(&evidence)),
        &server.truth().all(),
    );
}
