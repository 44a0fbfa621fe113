//! Processes that hang or spin, and ones that only wait for work.

use std::fs;

use mcptrace_tests::*;
use tempfile::TempDir;

use super::{assert_says, attach, causes, diagnosis, rows, words, workloads};

/// Watches until a wait of this kind has become slow.
fn watch(pid: u32, kind: &str) -> Trace {
    let mut tracer = attach(pid);
    tracer.wait_record(kind, |record| record["op"] == "slow" && record["wait"]["kind"] == kind);
    tracer.stop()
}

fn is_asleep(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") S ")
}

#[test]
fn a_process_that_already_hangs_on_standard_error_names_the_holder() {
    let folder = TempDir::new().unwrap();
    for (workload, channel) in workloads("stderr", folder.path()).iter().zip(["pipe", "socket"]) {
        let [mut parent, _] = workloads("neglect", folder.path());
        let mut parent = Process::spawn(parent.arg(channel).args(words(workload)));
        let pid = parent.wait_line("ready ").parse().unwrap();
        wait_until("the write to block", || is_asleep(pid));
        let trace = watch(pid, "pipe");
        let [cause] = &causes(&diagnosis(&trace.path), "freeze")[..] else {
            panic!("{}", trace.run.stdout)
        };
        let pipe = format!(
            "writing to standard error, a pipe that pid {} (python) holds and does not read",
            parent.pid()
        );
        assert_says(cause, &["is blocked", &pipe]);
        assert_says(&mcptrace!("check", trace.path).exits(1).stdout, &["stderr_blocked"]);
    }
}

#[test]
fn a_lock_names_its_holder() {
    let folder = TempDir::new().unwrap();
    let [mut workload, _] = workloads("lock", folder.path());
    let mut parent = Process::spawn(&mut workload);
    let pid = parent.wait_line("ready ").parse().unwrap();
    wait_until("the lock to block", || is_asleep(pid));
    let lock = format!(
        "a lock on {}/lock, which pid {} (python) holds",
        folder.path().display(),
        parent.pid()
    );
    assert_says(&watch(pid, "lock").run.stdout, &["is blocked at least", &lock]);
}

#[test]
fn a_busy_loop_is_reported_as_one() {
    let folder = TempDir::new().unwrap();
    for mut workload in workloads("busy", folder.path()) {
        let mut process = Process::spawn(&mut workload);
        process.wait_line("ready ");
        assert_says(&watch(process.pid(), "busy").run.stdout, &["is in a busy loop"]);
    }
}

#[test]
fn a_healthy_server_gets_a_clean_answer() {
    for sdk in Sdk::OFFICIAL {
        let mut session = Reference::natural(sdk).start();
        let pid = session.server_pid();
        // A loaded machine can make any call slow.
        let mut tracer = Tracer::start("diagnose", |tracer| {
            tracer.args(["--slow", "2s", "--pid", &pid.to_string()])
        });
        session.run();
        tracer.wait_record("an idle wait", |record| {
            record["op"] == "slow" && record["wait"]["thread"] == pid
        });
        let trace = tracer.stop();
        let found = diagnosis(&trace.path);
        assert!(rows(&found["causes"]).is_empty(), "{sdk:?}: {}", trace.run.stdout);
        assert!(rows(&found["freeze"]["slow"]).iter().any(|wait| wait["idle"] == true));
        assert!(of_type(&trace.records, "message").len() > 128);
    }
}
