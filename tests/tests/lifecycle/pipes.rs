//! Requests and replies that are lost between a client and its stdio server, and a server that will not end.

use mcptrace_tests::Run;

use crate::*;

/// The rules of the findings that stand under a cause.
fn symptoms(evidence: &Path, cause: &Value) -> Vec<Value> {
    let under = findings(evidence).into_iter().filter(|it| it["caused_by"] == cause["id"]);
    under.map(|finding| finding["rule"].clone()).collect()
}

#[test]
fn a_child_that_reads_a_request_is_named() {
    let trace = Parent::Python.trace(json!([{"start": python("lends-input", "")}]));
    let found =
        assert_causes(&trace.path, &[("stdin_stolen", &["(head -n 1, pid", "tools/call more"])]);
    assert_eq!(symptoms(&trace.path, &found[0]), ["unanswered"]);
}

#[test]
fn a_server_that_has_its_children_read_for_it_is_healthy() {
    let script = r#"head -n 1 >/dev/null
        echo '{"jsonrpc":"2.0","id":0,"result":{"protocolVersion":"2025-11-25","capabilities":{"tools":{}},"serverInfo":{"name":"shell","version":"1"}}}'
        head -n 2 >/dev/null
        echo '{"jsonrpc":"2.0","id":1,"result":{"content":[]}}'"#;
    let trace = Parent::Python.trace(json!([{"start": ["sh", "-c", script]}]));
    assert_eq!(of_type(&trace.records, "message").len(), 5);
    assert_causes(&trace.path, &[]);
}

#[test]
fn a_reply_that_leaves_with_the_close_was_not_flushed() {
    let mut tracer =
        Parent::Python.launch(json!([{"start": python("buffers", ""), "until": "initialize"}]));
    tracer.wait_record("the idle server", |record| record["type"] == "idle");
    let found =
        assert_causes(&finish(tracer).path, &[("reply_not_flushed", &["reply to initialize"])]);
    assert_eq!(found[0]["confidence"], "high");
}

#[test]
fn a_server_that_drops_a_request_is_told_from_one_that_is_slow() {
    let step = |server| json!({"start": server, "until": "call", "end": libc::SIGKILL});
    // The slow ones go first, so they have been looked at by the time that the others are found.
    let servers =
        [python("sleeps", ""), node("sleeps", ""), python("ignores", ""), node("ignores", "")];
    let mut tracer = Parent::Python.launch(servers.map(step).into());
    let first = tracer.wait_record("an idle server", |record| record["type"] == "idle");
    tracer.wait_record("another", |it| it["type"] == "idle" && it["pid"] != first["pid"]);
    let trace = finish(tracer);
    let found = assert_causes(
        &trace.path,
        &[
            ("request_ignored", &["serve.py ignores", "tools/call work", "went back to reading"]),
            ("request_ignored", &["serve.cjs ignores"]),
            ("unanswered", &["tools/call work"]),
            ("unanswered", &["tools/call work"]),
        ],
    );
    assert_eq!(symptoms(&trace.path, &found[0]), ["unanswered"]);
}

#[test]
fn a_server_that_outlives_its_client_is_reported_while_it_runs() {
    let steps = json!([
        {"start": python("stays", ""), "end": "leave"},
        {"start": in_shell("", python("works", "")), "end": "leave"},
    ]);
    let mut tracer = Parent::Python.launch(steps);
    let orphan = tracer.process.wait_line("left").split(' ').next_back().unwrap().to_string();
    tracer.process.wait_for("the finding", |live| live.stderr().contains("outlived").then_some(()));
    Run::of(&mut cmd!("sh", "-c", "kill $0", orphan)).ok();
    let said = ["serve.py stays", "outlived its client", "It ended"];
    assert_causes(&finish(tracer).path, &[("server_orphaned", &said)]);
}
