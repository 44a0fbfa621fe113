//! The official Python server's own refusals, each explained by the first finding.

use mcptrace_tests::*;

use super::{findings, text};

#[test]
fn each_mistake_of_a_client_is_named() {
    let server = Http::plain(Sdk::Python1, Replies::Sse).start();
    for (mistake, status, words) in [
        ("accept", 406, "does not name text/event-stream"),
        ("content-type", 400, "Content-Type: text/plain"),
        ("host", 421, "Host: gateway.test"),
        ("path", 404, "path /rpc"),
        ("no-session", 400, "Mcp-Session-Id"),
        ("other-session", 404, "expired"),
        ("revision", 400, "MCP-Protocol-Version: 2020-02-02"),
    ] {
        let client = cmd!("python3", paths::workload("check/misuse.py"), server.url, mistake);
        let trace = Tracer::launch(&client, &["--no-tls"]).wait();
        let found = findings(&trace.path);
        let summary = text(&found[0]["summary"]);
        assert!(
            summary.contains(&format!("status {status}")) && summary.contains(words),
            "{found:#?}"
        );
        assert!(found[1..].iter().all(|other| other["caused_by"] == found[0]["id"]), "{found:#?}");
    }
}
