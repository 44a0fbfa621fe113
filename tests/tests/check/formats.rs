//! The text, SARIF and JUnit forms of one result.

use std::path::{Path, PathBuf};

use mcptrace_tests::*;
use serde_json::{Value, json};

use super::{findings, text};

const HOSTILE: &str = "]]><a href=\"x\">&\u{1b}[2J\u{ffff}[here](https://a.example) {0}";

/// Three sessions of one server answer under a wrong id, and a tool of another fails with hostile text.
fn evidence(folder: &Path) -> PathBuf {
    let path = folder.join("a b.jsonl");
    let mut file = Synthetic::create(&path);
    let call = |id| json!({"id": id, "method": "tools/call", "params": {"name": "add"}});
    for session in 1..=3 {
        file.session(session, "sums");
        let client = json!({"name": "c", "version": "1"});
        let hello =
            json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client});
        file.message(session, 0, json!({"id": session, "method": "initialize", "params": hello}));
        file.message(session, 1, json!({"id": 90 + session, "result": {}}));
    }
    file.session(4, HOSTILE);
    file.message(4, 0, call(1));
    let content = json!([{"type": "text", "text": HOSTILE}]);
    file.message(4, 20_000_000, json!({"id": 1, "result": {"isError": true, "content": content}}));
    file.seal();
    path
}

fn empty(folder: &Path) -> PathBuf {
    let path = folder.join("empty.jsonl");
    Synthetic::create(&path).seal();
    path
}

#[test]
fn the_text_has_one_entry_for_each_cause() {
    let folder = tempfile::tempdir().unwrap();
    let path = evidence(folder.path());
    let shown = mcptrace!("check", path).exits(1).stdout;
    let entries: Vec<_> = shown.split("\n\n").collect();
    assert_eq!(entries.len(), 3, "{shown}");
    for words in [
        "HIGH   orphan_response",
        "sums (sessions s1, s2, s3)",
        "3 unanswered calls, 3 failed handshakes",
    ] {
        assert!(entries[0].contains(words), "{shown}");
    }
    assert!(entries[2].starts_with("10 findings, shown as 2 entries."), "{shown}");
    assert_eq!(findings(&path).iter().filter(|finding| finding["caused_by"].is_u64()).count(), 6);
}

#[test]
fn sarif_meets_its_schema_and_points_at_the_records() {
    let folder = tempfile::tempdir().unwrap();
    let path = evidence(folder.path());
    let log = mcptrace!("check", path, "--format", "sarif").exits(1).stdout;
    let nothing = mcptrace!("check", empty(folder.path()), "--format", "sarif").ok().stdout;
    let schema = paths::installed("report-schemas/sarif-2.1.0-rtm.5.json");
    let mut validate = cmd!(paths::tools_python(), paths::workload("validate_schema.py"), schema);
    Run::with_input(&mut validate, format!("{log}{nothing}").as_bytes()).ok();

    let log: Value = log.parse().unwrap();
    let results = log["runs"][0]["results"].as_array().unwrap();
    assert_eq!(results.iter().filter(|result| result["level"] == "error").count(), 3);
    assert!(results.iter().all(|result| !text(&result["message"]["text"]).contains("](")));
    let place = &results[0]["locations"][0]["physicalLocation"];
    assert!(text(&place["artifactLocation"]["uri"]).ends_with("/a%20b.jsonl"), "{place}");
    let line = place["region"]["startLine"].as_u64().unwrap() as usize;
    assert_eq!(read_records(&path)[line - 1]["id"], 91);
}

#[test]
fn junit_meets_its_schema_and_fails_as_the_command_does() {
    let folder = tempfile::tempdir().unwrap();
    let schema = paths::installed("report-schemas/junit-10.xsd");
    for (path, status, outcomes) in
        [(evidence(folder.path()), 1, "2 1 1"), (empty(folder.path()), 0, "1 0 0")]
    {
        let report =
            mcptrace!("check", path, "--format", "junit", "--fail-on", "high").exits(status).stdout;
        let counts = "concat(count(//testcase), ' ', count(//failure), ' ', count(//skipped))";
        Run::with_input(
            &mut cmd!("xmllint", "--noout", "--schema", schema, "-"),
            report.as_bytes(),
        )
        .ok();
        let read = Run::with_input(&mut cmd!("xmllint", "--xpath", counts, "-"), report.as_bytes());
        assert_eq!(read.ok().stdout.trim(), outcomes);
    }
}
