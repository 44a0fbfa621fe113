//! The same probe object on older kernels, whose verifiers are stricter.

use mcptrace_tests::{Kernel, Machine, cmd, of_type, paths, read_records};

use crate::{assert_complete, lines, request, texts};

/// An i386 program that calls `getpid` and exits.
fn thirty_two_bit_program() -> Vec<u8> {
    let (base, code) = (0x0804_8000, *b"\xb8\x14\0\0\0\xcd\x80\xb8\x01\0\0\0\x31\xdb\xcd\x80");
    let header = [0x464c_457f, 0x01_0101, 0, 0, 0x3_0002, 1, base + 84, 52, 0, 0, 0x20_0034, 1, 0];
    let segment = [1, 0, base, base, 100, 100, 5, 0x1000];
    header.into_iter().chain(segment).flat_map(u32::to_le_bytes).chain(code).collect()
}

fn traces_on(kernel: Kernel) {
    let folder = tempfile::tempdir().unwrap();
    let messages = [request(1, 10), request(2, 2 << 20)];
    let (sent, evidence) = (folder.path().join("sent"), folder.path().join("live.jsonl"));
    std::fs::write(&sent, lines(&messages)).unwrap();
    let program = folder.path().join("i386");
    std::fs::write(&program, thirty_two_bit_program()).unwrap();
    let files = vec![(sent, "/sent".into()), (program, "/i386".into())];
    let guest = Machine { files, ..Machine::new(kernel) }.boot();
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

    let run =
        guest.run("chmod +x /i386; mcptrace live -q -o /tmp/i386 -- /i386 && cat /tmp/i386").ok();
    assert_eq!(of_type(&run.records(), "gap")[0]["reason"], "compat_process");
}

#[test]
fn linux_6_1() {
    traces_on(Kernel::V6_1);
}

#[test]
fn linux_6_12() {
    traces_on(Kernel::V6_12);
}
