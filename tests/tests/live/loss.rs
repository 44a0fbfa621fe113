//! What is missed is counted to the byte, and framing recovers.

use mcptrace_tests::{Process, Tracer, cmd, of_type};
use serde_json::{Value, json};

use crate::{Wire, lines, request, summary, texts};

/// The bytes that records hold or stand for, and the bytes that gaps count.
fn captured_and_lost(records: &[Value]) -> (usize, usize) {
    let whole: usize = texts(records).iter().map(|message| message.len() + 1).sum();
    let pieces = [of_type(records, "fragment"), of_type(records, "noise")].concat();
    let pieces: usize = pieces.iter().map(|piece| piece["raw"].as_str().unwrap().len()).sum();
    let lost: u64 = of_type(records, "gap").iter().filter_map(|gap| gap["bytes"].as_u64()).sum();
    assert_eq!(summary(records)["counts"]["lost_bytes"], lost);
    (whole + pieces, lost as usize)
}

#[test]
fn a_tiny_ring_loses_what_does_not_fit() {
    let small = |id| request(id, 10);
    // A slot for the large message is larger than the whole ring.
    let parts = [
        lines(&[small(1)]),
        lines(&[request(2, 20_000)]),
        lines(&[small(3)]),
        lines(&[request(4, 9000)]),
    ];
    let mut wire = Wire::start(["pipe", "write", "read"], &parts.each_ref().map(Vec::as_slice));
    let mut tracer = Wire::trace(&[wire.writer()], &["--ring-size", "4KiB"]);
    wire.send_next();
    tracer.wait_record("the first message", |record| record["id"] == 1);
    let records = wire.finish(tracer).records;
    assert_eq!(texts(&records), [small(1), small(3)]);
    assert_eq!(captured_and_lost(&records).1, parts[1].len() + parts[3].len());
    assert_eq!(
        summary(&records)["coverage"],
        json!({"status": "partial", "reasons": ["ring_full"]})
    );
}

#[test]
fn a_stopped_tracer_does_not_hold_the_target_up() {
    let messages: Vec<_> = (0..3000).map(|id| request(id, id % 7 * 500)).collect();
    let parts = [lines(&messages[..1]), lines(&messages[1..2998]), lines(&messages[2998..])];
    for (send, both) in [("lines", false), ("write", false), ("lines", true)] {
        let mut wire = Wire::start(["pipe", send, "read"], &parts.each_ref().map(Vec::as_slice));
        let pids = [wire.writer(), wire.reader];
        let mut tracer =
            Wire::trace(&pids[..1 + usize::from(both)], &["--ring-size", "256KiB", "--quiet"]);
        wire.send_next();
        tracer.wait_record("the first message", |record| record["id"] == 0);
        tracer.process.signal(libc::SIGSTOP);
        wire.send_next();
        tracer.process.signal(libc::SIGCONT);
        tracer.wait_record("the gap", |record| record["reason"] == "ring_full");
        let records = wire.finish(tracer).records;

        let (captured, lost) = captured_and_lost(&records);
        assert!(lost > 0);
        assert_eq!(captured + lost, parts.concat().len(), "{send}, both ends: {both}");
        let found = texts(&records);
        assert!(found.iter().all(|message| messages.contains(message)));
        assert!(found.ends_with(&messages[2998..]));
    }
}

#[test]
fn sendfile_on_an_mcp_stream_is_a_gap_unless_the_reader_is_traced() {
    let messages = [request(1, 10), request(2, 10)];
    let wire = Wire::start(["pipe", "sendfile", "read"], &[&lines(&messages)]);
    let tracer = Wire::trace(&[wire.writer(), wire.reader], &[]);
    let records = wire.finish(tracer).records;
    assert_eq!((texts(&records), captured_and_lost(&records).1), (messages.to_vec(), 0));

    let wire = Wire::start(["pipe", "mixed", "read"], &[&lines(&messages)]);
    let tracer = Wire::trace(&[wire.writer()], &[]);
    let records = wire.finish(tracer).records;
    assert_eq!(
        (texts(&records), captured_and_lost(&records).1),
        (messages[..1].to_vec(), messages[1].len() + 1)
    );
    assert_eq!(summary(&records)["coverage"]["reasons"], json!(["splice"]));
}

#[test]
fn each_limit_holds_just_under_and_costs_one_message_just_over() {
    let (large, small) = (request(2, 200_000), request(3, 0));
    let bytes = lines(&[request(1, 0), large.clone(), small]);
    let (fits, too_small) = (large.len().to_string(), (large.len() - 1).to_string());
    for (flag, under, over, reason) in [
        ("--max-message", &*fits, &*too_small, "message_too_large"),
        ("--max-held", "512KiB", "128KiB", "held_limit"),
    ] {
        let wire = Wire::start(["pipe", "write", "read"], &[&bytes]);
        let [roomy, tight] =
            [under, over].map(|limit| Wire::trace(&[wire.writer()], &[flag, limit]));
        assert_eq!(texts(&wire.finish(roomy).records).len(), 3);
        let records = tight.wait().records;
        assert_eq!((texts(&records).len(), captured_and_lost(&records).1), (2, large.len() + 1));
        assert_eq!(summary(&records)["coverage"]["reasons"], json!([reason]));
    }
}

#[test]
fn a_child_that_the_table_has_no_room_for_is_named() {
    let script = "echo ready; read go; sh -c 'echo child $$'; exit";
    let mut shell = Process::spawn(&mut cmd!("sh", "-c", script));
    shell.wait_line("ready");
    let tracer = Tracer::attach(&[shell.pid()], &["--max-targets", "1"]);
    shell.send("\n");
    let child = shell.wait_line("child ");
    shell.wait().ok();
    let records = tracer.wait().records;
    let [gap] = of_type(&records, "gap")[..] else { panic!("{records:?}") };
    assert_eq!(gap["reason"], "too_many_targets");
    assert!(gap["detail"].as_str().unwrap().contains(&format!("process {child} ")), "{gap}");
}
