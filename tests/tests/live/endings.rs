//! However a capture ends, the target goes on and the evidence reads.

use std::os::unix::fs::MetadataExt;
use std::time::Instant;
use std::{fs, thread};

use mcptrace_tests::{PATIENCE, Process, Run, Tracer, binary, cmd, mcptrace, read_records};

use crate::{Wire, assert_complete, lines, request, summary, texts};

/// Under `nohup`, children would inherit an ignored SIGHUP. A handled one is reset by `exec`.
fn let_children_hear_hang_ups() {
    extern "C" fn do_nothing(_: libc::c_int) {}
    // SAFETY: the handler does nothing.
    unsafe { libc::signal(libc::SIGHUP, do_nothing as *const () as libc::sighandler_t) };
}

#[test]
fn signals_drain_the_ring_and_seal() {
    let_children_hear_hang_ups();
    let messages = [request(1, 0), request(2, 0)];
    let mut wire = Wire::start(["pipe", "write", "read"], &[&lines(&messages)]);
    let tracers = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP]
        .map(|signal| (signal, Wire::trace(&[wire.writer()], &[])));
    // Stopped, a tracer can only find the messages in the ring after it has the signal.
    tracers.iter().for_each(|(_, tracer)| tracer.process.signal(libc::SIGSTOP));
    wire.send_next();
    for (signal, tracer) in tracers {
        tracer.process.signal(signal);
        tracer.process.signal(libc::SIGCONT);
        let trace = tracer.wait();
        assert_eq!((trace.run.status, texts(&trace.records)), (0, messages.to_vec()));
        assert_complete(&trace.records);
        assert_eq!(fs::metadata(&trace.path).unwrap().mode() & 0o777, 0o600);
    }
    wire.process.wait().ok();
}

#[test]
fn a_signal_at_any_moment_of_the_ending_changes_nothing() {
    let mut wire = Wire::start(["pipe", "write", "read"], &[&lines(&[request(1, 0)])]);
    let mut tracer = Wire::trace(&[wire.writer()], &[]);
    wire.send_next();
    let deadline = Instant::now() + PATIENCE;
    while tracer.process.is_running() {
        assert!(Instant::now() < deadline, "the tracer does not end");
        tracer.process.signal(libc::SIGINT);
        thread::yield_now();
    }
    let trace = tracer.wait();
    assert_complete(&trace.records);
    assert!(trace.run.ok().stdout.ends_with("0 bytes lost.\n"));
}

#[test]
fn a_duration_ends_the_capture_and_not_the_target() {
    let mut wire = Wire::start(["pipe", "write", "read"], &[]);
    assert_complete(&Wire::trace(&[wire.writer()], &["--duration", "100ms"]).wait().records);
    assert!(wire.process.is_running());
}

#[test]
fn after_sigkill_the_evidence_reads_as_unsealed() {
    let mut wire = Wire::start(["pipe", "write", "read"], &[&lines(&[request(1, 0)])]);
    let mut tracer = Wire::trace(&[wire.writer()], &[]);
    wire.send_next();
    tracer.wait_record("the message", |record| record["id"] == 1);
    tracer.process.signal(libc::SIGKILL);
    let trace = tracer.wait();
    let shown = mcptrace!("show", trace.path).ok();
    assert!(
        shown.stdout.contains("tools/call") && shown.stderr.contains("unsealed"),
        "{}",
        shown.stderr
    );
    wire.process.wait().ok();
}

#[test]
fn a_full_disk_is_an_error_and_what_was_written_reads() {
    let folder = tempfile::tempdir().unwrap();
    let messages: Vec<_> = (0..200).map(|id| request(id, 1000)).collect();
    let wire = Wire::start(["pipe", "write", "read"], &[&lines(&messages)]);
    let script = r#"mount -t tmpfs -o size=64k none "$1"; "$0" live -o "$1/e" --pid "$2" 2>&1; echo "status $?"; "$0" show "$1/e""#;
    let mut shell = Process::spawn(&mut cmd!(
        "unshare",
        "-m",
        "sh",
        "-c",
        script,
        binary(),
        folder.path(),
        wire.writer().to_string()
    ));
    shell.wait_line("mcptrace: tracing");
    wire.process.wait().ok();
    let run = shell.wait().ok();
    let (traced, shown) = run.stdout.split_once("status 2\n").expect("exit status 2");
    assert!(traced.contains("No space left on device"), "{traced}");
    assert!(shown.contains("#10 ") && run.stderr.contains("unsealed"), "{shown}");
}

#[test]
fn a_closed_pipe_is_quiet_and_lets_the_file_finish() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("live.jsonl");
    let messages = [request(1, 0), request(2, 0)];
    let wire = Wire::start(["pipe", "write", "read"], &[&lines(&messages)]);
    let script = r#"{ "$0" live --json -o "$1" --pid "$2"; echo "status $?" >&2; } | { head -n 1; exec <&-; echo gone; }"#;
    let mut shell =
        Process::spawn(&mut cmd!("sh", "-c", script, binary(), path, wire.writer().to_string()));
    shell.wait_line("gone");
    wire.process.wait().ok();
    assert!(shell.wait().stderr.ends_with("Ctrl-C stops\nstatus 0\n"));
    assert_eq!(texts(&read_records(&path)), messages);
}

#[test]
fn a_command_runs_as_the_user_who_ran_sudo_and_gives_its_status() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("live.jsonl");
    let mut live =
        cmd!(binary(), "live", "-o", path, "--", "sh", "-c", "cat; id -u; id -G; exit 7");
    let run = Run::with_input(live.env("SUDO_UID", "65534").env("SUDO_GID", "65534"), b"input\n")
        .exits(7);
    assert_eq!(run.stdout, "input\n65534\n65534\n");
    assert_eq!(fs::metadata(&path).unwrap().uid(), 65534);
}

#[test]
fn a_signal_is_passed_on_to_a_command() {
    let mut tracer = Tracer::launch(&cmd!("sleep", "600"), &[]);
    tracer.wait_record("the exec", |record| record["event"] == "exec");
    tracer.process.signal(libc::SIGTERM);
    let trace = tracer.wait();
    assert_eq!(trace.run.status, 128 + libc::SIGTERM);
    assert_eq!(summary(&trace.records)["coverage"]["status"], "complete");
}

#[test]
fn a_command_that_outlasts_its_capture_still_gets_signals_and_gives_its_status() {
    let script = "trap 'exit 7' TERM; echo ready; while :; do sleep 0.05; done";
    let mut tracer = Tracer::launch(&cmd!("sh", "-c", script), &["--duration", "100ms"]);
    tracer.process.wait_line("ready");
    tracer.wait_record("the summary", |record| record["type"] == "summary");
    tracer.process.signal(libc::SIGTERM);
    tracer.wait().run.exits(7);
}

#[test]
fn under_nohup_a_hang_up_ends_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("live.jsonl");
    let messages = [request(1, 0)];
    let mut wire = Wire::start(["pipe", "write", "read"], &[&lines(&messages)]);
    let mut live = cmd!("nohup", binary(), "live", "-o", path, "--pid", wire.writer().to_string());
    let mut tracer = Process::spawn(&mut live);
    tracer.wait_for("the header", |_| fs::read(&path).ok().filter(|text| !text.is_empty()));
    tracer.signal(libc::SIGHUP);
    let status = fs::read_to_string(format!("/proc/{}/status", tracer.pid())).unwrap();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:\t")).unwrap();
    assert_eq!(u64::from_str_radix(ignored, 16).unwrap() >> (libc::SIGHUP - 1) & 1, 1);
    wire.send_next();
    wire.process.wait().ok();
    tracer.wait().ok();
    assert_eq!(texts(&read_records(&path)), messages);
}
