//! The same probe object on older kernels, whose verifiers are stricter.

use mcptrace_tests::{Kernel, Machine, cmd, of_type, paths, read_records};

use crate::{assert_complete, lines, request, texts};

fn traces_on(kernel: Kernel) {
    let folder = tempfile::tempdir().unwrap();
    let messages = [request(1, 10), request(2, 2 << 20)];
    let (sent, evidence) = (folder.path().join("sent"), folder.path().join("live.jsonl"));
    std::fs::write(&sent, lines(&messages)).unwrap();
    let guest = Machine { files: vec![(sent, "/sent".into())], ..Machine::new(kernel) }.boot();
    guest.run("mcptrace doctor").ok();

    guest.run("mcptrace demo --output-dir /tmp/demo").ok();
    guest.fetch("/tmp/demo/live.jsonl", &evidence);
    let records = read_records(&evidence);
    assert_complete(&records);
    assert_eq!((texts(&records).len(), of_type(&records, "noise").len()), (11, 1));

    let mut live = cmd!("mcptrace", "live", "-o", "/tmp/large.jsonl", "--", "/usr/bin/python3");
    let job = guest.spawn(
        live.arg(paths::workload("live/wire.py")).args(["pipe", "writev", "readv", "/sent"]),
    );
    job.proceed();
    job.proceed();
    job.wait().ok();
    let evidence = folder.path().join("large.jsonl");
    guest.fetch("/tmp/large.jsonl", &evidence);
    assert!(texts(&read_records(&evidence)) == messages);
}

#[test]
fn linux_6_1() {
    traces_on(Kernel::V6_1);
}

#[test]
fn linux_6_12() {
    traces_on(Kernel::V6_12);
}
