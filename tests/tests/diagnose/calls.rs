//! Activity under the MCP call that caused it.

use mcptrace_tests::*;
use serde_json::json;

use super::{assert_says, diagnosis, row};

/// Opens a file for each request, but takes the second and the third together. It then sleeps on the fourth.
const SERVER: &str = r#"
reply() { echo "{\"jsonrpc\":\"2.0\",\"id\":$1,\"result\":{\"content\":[]}}"; }
read -r request; cat /absent/alone; reply 1
read -r request; read -r request; cat /absent/shared; reply 2; reply 3
read -r request; sleep 1; reply 4
"#;

#[test]
fn one_open_call_is_named_and_overlapping_calls_are_listed() {
    let mut tracer =
        Tracer::launch(&cmd!("sh", "-c", r#"cat | sh -c "$0" | cat"#, SERVER), &["--activity"]);
    for ids in [&[1][..], &[2, 3], &[4]] {
        for id in ids {
            let request = json!({"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": {"name": "read_file"}});
            tracer.process.send(format!("{request}\n"));
        }
        tracer.process.wait_line(&format!(r#"{{"jsonrpc":"2.0","id":{}"#, ids[ids.len() - 1]));
    }
    let trace = tracer.wait();
    let lines = [
        "#1  tools/call read_file → open /absent/alone: ENOENT",
        "one of 2 overlapping calls (s1 #2, s1 #3) → open /absent/shared: ENOENT",
        "#4  tools/call read_file → exec /usr/bin/sleep",
        " s sleeping",
    ];
    assert_says(&trace.run.stderr, &lines);
    let failures = &diagnosis(&trace.path)["permissions"];
    assert_eq!(
        row(failures, "path", "/absent/alone")["calls"],
        json!(["tools/call read_file (s1 #1)"])
    );
    let shared = row(failures, "path", "/absent/shared");
    assert_eq!(shared["calls"], json!([]));
    assert_eq!(
        shared["candidates"],
        json!(["tools/call read_file (s1 #2)", "tools/call read_file (s1 #3)"])
    );
}
