//! A server's standard error is recorded, within bounds, and nobody else's is.

use std::collections::{BTreeMap, BTreeSet};

use crate::*;

#[test]
fn every_kind_of_file_is_recorded_with_its_session() {
    let kinds = ["pipe", "socket", "file", "terminal", "null"];
    let steps = kinds.iter().flat_map(|kind| {
        [python("logs", kind), node("logs", &format!("node: {kind}"))]
            .map(|server| json!({"start": server, "stderr": kind}))
    });
    let trace = Parent::Python.trace(steps.collect());
    let mut found = BTreeMap::<_, String>::new();
    for log in of_type(&trace.records, "log") {
        *found.entry(log["session"].as_str().unwrap()).or_default() += log["raw"].as_str().unwrap();
    }
    let written = |kind| [format!("in pieces: {kind}\nfrom a child\n"), format!("node: {kind}\n")];
    let expected: BTreeSet<_> = kinds.into_iter().flat_map(written).collect();
    assert_eq!(found.into_values().collect::<BTreeSet<_>>(), expected);
    assert_causes(&trace.path, &[]);
}

#[test]
fn a_wrappers_lines_are_the_servers_and_other_programs_are_left_out() {
    let trace = Parent::Node.trace(json!([
        {"run": ["sh", "-c", "echo a tool >&2; exit 1"]},
        {"start": in_shell("echo installing >&2;", python("works", ""))},
        {"run": ["ls", "/absent"]},
    ]));
    assert_eq!(logged(&trace.records), "installing\n");
}

#[test]
fn output_that_shares_a_file_with_standard_error_is_no_log() {
    let merged = in_shell("exec 2>&1;", python("works", ""));
    let trace = Parent::Python.trace(json!([{"start": merged}]));
    assert_eq!(
        (logged(&trace.records).as_str(), of_type(&trace.records, "message").len()),
        ("", 5)
    );
}

#[test]
fn a_flood_is_bounded_and_accounted_for_and_its_end_is_kept() {
    let trace = Parent::Python.trace(json!([{"start": python("floods", "the last words")}]));
    let flood: String = (0..50_000).map(|number| format!("line {number} of the flood\n")).collect();
    let written = flood + "the last words";
    let mut at = 0;
    for log in of_type(&trace.records, "log") {
        at += log["skipped"].as_u64().unwrap_or(0) as usize;
        let line = log["raw"].as_str().unwrap();
        assert_eq!(&written[at..at + line.len()], line);
        at += line.len();
    }
    assert_eq!(at, written.len());
    assert!(logged(&trace.records).len() < written.len() / 2);
    assert_eq!(of_type(&trace.records, "gap"), Vec::<&Value>::new());
    assert_causes(&trace.path, &[("server_crashed", &["49999 of the flood / the last words"])]);
}

#[test]
fn the_end_of_a_flood_is_written_while_the_server_still_runs() {
    let server = python("floods-and-hangs", "stuck here");
    let mut tracer =
        Parent::Python.launch(json!([{"start": server, "until": "call", "end": libc::SIGKILL}]));
    tracer.wait_record("the last line", |record| record["raw"] == "stuck here\n");
    assert_eq!(logged(&finish(tracer).records).matches("stuck here").count(), 1);
}

#[test]
fn last_words_are_masked_and_can_be_turned_off() {
    let token = format!("ghp_{}", "Zq7x".repeat(9));
    let script = "echo \"bad token ghp_$0\" >&2; read line; exit 3";
    let steps = json!([{"start": ["sh", "-c", script, "Zq7x".repeat(9)]}]);
    let trace = Parent::Python.trace(steps.clone());
    assert_eq!(logged(&trace.records), format!("bad token {token}\n"));
    let found = mcptrace!("check", trace.path).exits(1).stdout;
    assert!(found.contains("bad token") && !found.contains(&token), "{found}");
    assert!(!trace.run.stderr.contains(&token), "{}", trace.run.stderr);

    let quiet = finish(Tracer::launch(&Parent::Python.command(&steps), &["--no-stderr"]));
    assert_eq!(logged(&quiet.records), "");
    assert_causes(&quiet.path, &[("server_crashed", &["status 3"])]);
}
