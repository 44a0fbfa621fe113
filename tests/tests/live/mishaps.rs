//! Whatever befalls the tracer or its terminal, the target never notices and the evidence reads.

use std::io::Read;
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::Duration;
use std::{fs, thread};

use mcptrace_tests::{
    Process, Run, Usage, binary, cmd, mcptrace, of_type, paths, read_records, wait_for, wait_until,
};

use crate::{Wire, assert_complete, lines, request, texts};

#[test]
fn a_tracer_killed_at_any_moment_leaves_no_probe() {
    let folder = tempfile::tempdir().unwrap();
    let mut target =
        Process::spawn(&mut cmd!("/usr/bin/python3", paths::workload("live/churn.py"), "0", "500"));
    target.wait_line("ready");
    target.send("\n");
    let mut random = fastrand::Rng::with_seed(9);
    for round in 0..12 {
        let path = folder.path().join(round.to_string());
        let mut live = cmd!(binary(), "live", "-q", "-o", path, "--pid", target.pid().to_string());
        let mut tracer = Process::spawn(&mut live);
        // Half are killed while they load and attach, and half while they write.
        let usage = tracer.wait_for("a program", |tracer| {
            let begun = round % 2 == 0 || fs::metadata(&path).is_ok_and(|file| file.len() > 9999);
            Usage::of(tracer.pid()).filter(|usage| begun && !usage.programs.is_empty())
        });
        assert!(usage.left_a_program());
        thread::sleep(Duration::from_millis(random.u64(..150)));
        tracer.signal(libc::SIGSTOP);
        let usage = Usage::of(tracer.pid()).unwrap();
        tracer.signal(libc::SIGKILL);
        tracer.wait().exits(128 + libc::SIGKILL);
        wait_until("the probes to go", || !usage.left_a_program());

        let written = fs::read_to_string(&path).unwrap_or_default();
        if let Some((whole, _)) = written.rsplit_once('\n') {
            let shown = mcptrace!("show", "--json", path).ok();
            assert!(shown.stderr.contains("unsealed"), "{}", shown.stderr);
            let messages = |text: &str| text.matches(r#""type":"message""#).count();
            assert!(messages(&shown.stdout) >= messages(whole));
        }
    }
    // It checks every byte that it receives.
    target.wait().ok();
}

/// A tracer that has sealed its evidence at `path`, and whose transcript nothing has read; and what was sent.
fn stalled(path: &Path) -> (Child, Vec<String>) {
    let messages: Vec<_> = (0..5000).map(|id| request(id, 50)).collect();
    let wire = Wire::start(["pipe", "lines", "read"], &[&lines(&messages)]);
    let mut live = cmd!(binary(), "live", "-o", path, "--pid", wire.writer().to_string());
    let tracer = live.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let holds = |text: &str| fs::read_to_string(path).is_ok_and(|all| all.contains(text));
    wait_until("the header", || holds("header"));
    wire.process.wait().ok();
    wait_until("the summary, while nothing reads the transcript", || holds("summary"));
    (tracer, messages)
}

#[test]
fn a_signal_ends_the_wait_for_a_stalled_terminal() {
    let folder = tempfile::tempdir().unwrap();
    let (mut tracer, _) = stalled(&folder.path().join("live.jsonl"));
    Run::of(&mut cmd!("sh", "-c", format!("kill {}", tracer.id()))).ok();
    assert!(wait_for("the tracer to end", || tracer.try_wait().unwrap()).success());
}

#[test]
fn a_stalled_terminal_costs_no_evidence() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("live.jsonl");
    let (mut tracer, messages) = stalled(&path);
    let mut transcript = String::new();
    tracer.stdout.take().unwrap().read_to_string(&mut transcript).unwrap();
    assert!(tracer.wait().unwrap().success());
    assert_eq!(transcript.matches("-> #").count(), messages.len());
    let records = read_records(&path);
    assert!(texts(&records) == messages);
    assert_complete(&records);
}

#[test]
fn a_target_killed_in_the_middle_of_a_message_leaves_a_fragment() {
    let (whole, cut) = (request(1, 0), request(2, 100));
    let sent = format!("{whole}\n{}", &cut[..120]);
    let mut wire = Wire::start(["pipe", "write", "read"], &[sent.as_bytes()]);
    let tracer = Wire::trace(&[wire.writer(), wire.reader], &[]);
    wire.send_next();
    wire.process.signal(libc::SIGKILL);
    let records = tracer.wait().records;
    assert_eq!(texts(&records), [whole]);
    let [fragment] = of_type(&records, "fragment")[..] else { panic!("{records:?}") };
    assert_eq!([&fragment["raw"], &fragment["missing"]], [&cut[..120], "tail"]);
    assert_eq!(fragment["id"], 2);
    assert_complete(&records);
}
