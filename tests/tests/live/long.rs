//! Captures that are left on: reused pids and inodes, and evidence that rotates.

use std::fs;
use std::path::Path;

use mcptrace_tests::{
    Process, Run, Soak, assert_schema, binary, cmd, mcptrace, of_type, read_records,
};

use crate::{Wire, lines, request, summary, texts};

#[test]
fn reused_pids_and_inodes_never_mix_two_sessions() {
    let (_, files) = Soak { sessions: 100, calls: 150, rotate: "2MiB" }.run();
    assert!(files > 3);
}

fn names(folder: &Path) -> Vec<String> {
    let name = |file: fs::DirEntry| file.file_name().into_string().unwrap();
    let mut names: Vec<_> = fs::read_dir(folder).unwrap().flatten().map(name).collect();
    names.sort();
    names
}

#[test]
fn rotation_keeps_the_last_files_and_each_reads_alone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("live.jsonl");
    // Two fill a file.
    let messages: Vec<_> = (0..11).map(|id| request(id, 30_000)).collect();
    let wire = Wire::start(["pipe", "lines", "read"], &[&lines(&messages)]);
    let mut live = cmd!(binary(), "live", "-o", path, "--rotate", "50kB", "--keep", "3", "--pid");
    let mut tracer = Process::spawn(live.arg(wire.writer().to_string()));
    tracer.wait_for("the evidence", |_| fs::read(&path).ok().filter(|bytes| !bytes.is_empty()));
    wire.process.wait().ok();
    let transcript = tracer.wait().ok().stdout;
    assert_eq!(transcript.matches("-> #").count(), 11, "{transcript}");

    let kept = names(folder.path());
    assert_eq!(kept, ["live.000004.jsonl", "live.000005.jsonl", "live.jsonl"]);
    for ((name, part), expected) in kept.iter().zip(4..).zip(messages[6..].chunks(2)) {
        let file = folder.path().join(name);
        let records = read_records(&file);
        assert_schema(&records);
        assert!(texts(&records) == expected, "{name}");
        assert_eq!(records[0]["part"], part);
        assert_eq!(summary(&records)["continued"] == true, part < 6);
        assert!(
            !of_type(&records, "session").is_empty() && !of_type(&records, "process").is_empty()
        );
        let shown = mcptrace!("show", file).ok();
        assert_eq!(shown.stderr, "");
        // Its calls may be answered in the next file.
        assert_eq!(shown.stdout.contains("unanswered"), part == 6, "{}", shown.stdout);
    }

    fs::remove_file(&path).unwrap();
    let again = ["live", "--no-tls", "--rotate", "50kB", "-o", path.to_str().unwrap()];
    let refused = Run::of(cmd!(binary()).args(again).args(["--", "true"]));
    assert!(refused.exits(125).stderr.contains("live.000004.jsonl: it exists"));
    for _ in 0..2 {
        Run::of(cmd!(binary()).args(again).args(["--force", "--", "true"])).ok();
    }
    assert_eq!(names(folder.path())[2..], ["live.000006.jsonl", "live.jsonl"]);
}
