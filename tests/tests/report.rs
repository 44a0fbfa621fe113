//! `report`, in real Chromium.

use std::path::Path;
use std::{env, fs};

use mcptrace_tests::*;
use serde_json::{Value, json};

const MARKUP: &str = "</script><img src=x onerror=alert(1)><!--<b>";

fn browse(report: &Path, search: &str) -> Value {
    let folders = env::var_os("PATH").unwrap_or_default();
    let chromium = env::split_paths(&folders)
        .map(|folder| folder.join("chromium"))
        .find(|path| path.is_file());
    let chromium = chromium.expect("chromium is missing; run `cargo xtask setup`");
    let seen = Run::of(&mut cmd!(
        paths::node(),
        paths::workload("browse_report.cjs"),
        chromium,
        report,
        search
    ))
    .ok()
    .json();
    assert_eq!((&seen["problems"], &seen["injected"]), (&json!([]), &json!(0)));
    assert_eq!(seen["requests"], json!([format!("file://{}", report.display())]));
    seen
}

#[track_caller]
fn assert_says(seen: &Value, texts: &[&str]) {
    let seen = seen.to_string();
    texts.iter().for_each(|text| assert!(seen.contains(text), "{text} is not in {seen}"));
}

#[test]
fn a_report_links_findings_to_messages_and_keeps_captured_text_as_text() {
    let folder = tempfile::tempdir().unwrap();
    let [live, image, memory, report] = ["live.jsonl", "image.raw", "memory.jsonl", "report.html"]
        .map(|name| folder.path().join(name));
    let token = format!("ghp_{}", "a1B2c3D4e".repeat(4));
    let request =
        json!({"id": 1, "method": "tools/call", "params": {"name": MARKUP}, "jsonrpc": "2.0"});
    let mut file = Synthetic::create(&live);
    file.session(1, MARKUP);
    file.message(1, 0, request.clone());
    let text = format!("\u{202e}{MARKUP} {token} {}", "long ".repeat(4000));
    file.message(
        1,
        2500,
        json!({"id": 1, "result": {"isError": true, "content": [{"text": text}]}}),
    );
    file.record("gap", json!({"reason": "ring_full", "detail": MARKUP, "bytes": 77}));
    file.seal();
    fs::write(
        &image,
        format!(
            "\0{request}\0{}\0",
            json!({"jsonrpc": "2.0", "id": 900001, "method": "tools/list"})
        ),
    )
    .unwrap();
    mcptrace!("dump", image, "-o", memory).ok();
    mcptrace!("report", live, memory, "-o", report).ok();
    assert!(!fs::read_to_string(&report).unwrap().contains("ghp_"));

    let seen = browse(&report, "ONERROR=alert(1)");
    assert_eq!(
        seen["sections"],
        json!([
            "Coverage",
            "Sessions",
            "Timeline",
            "Latency by tool",
            "Findings",
            "Live capture against memory",
            "Calls and messages"
        ])
    );
    assert_says(&seen["coverage"], &["partial", "ring_full", "77 bytes lost", "1 message cut"]);
    assert_says(&seen["sessions"], &[MARKUP]);
    assert_says(&seen["tools"], &[MARKUP, "2.5 ms"]);
    assert_says(&seen["findings"], &["secret_in_result", "tool_error"]);
    assert_says(&seen["comparison"], &["confirmed", "memory_only", "900001"]);
    assert_says(&seen["cited"], &["request, seq 2"]);
    assert_says(&seen["clicked"], &["tool_error"]);
    assert_says(&seen["opened"], &[MARKUP, "[masked]", "u{202e}", "shortened from"]);
    assert_eq!(
        (&seen["range"], &seen["failed"], &seen["found"]),
        (&json!("1 to 4 of 4"), &json!("1 to 1 of 1"), &json!("1 to 3 of 3"))
    );

    mcptrace!("report", live, "-o", report, "--force", "--reveal").ok();
    assert!(fs::read_to_string(&report).unwrap().contains(&token));
}

#[test]
fn a_hundred_thousand_messages_make_a_small_page() {
    let folder = tempfile::tempdir().unwrap();
    let [live, report] = ["live.jsonl", "report.html"].map(|name| folder.path().join(name));
    let mut file = Synthetic::create(&live);
    file.busy_day(50_000);
    file.seal();
    mcptrace!("report", live, "-o", report).ok();
    let seen = browse(&report, "/srv/file-49999");
    assert_says(&seen["coverage"], &["complete", "100,000 messages"]);
    assert_eq!(
        (&seen["range"], &seen["found"]),
        (&json!("1 to 100 of 50,000"), &json!("1 to 1 of 1"))
    );
    assert!(seen["elements"].as_u64().unwrap() < 5000, "{}", seen["elements"]);
}
