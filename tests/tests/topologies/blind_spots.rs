//! What cannot be seen is never called complete, and the closing lines say what to do.

use std::fs;

use mcptrace_tests::{Process, Trace, Tracer, cmd, mcptrace, of_type, paths};
use serde_json::json;

use crate::{reasons, shape};

const REQUEST: &str = r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"add"}}"#;

/// Runs a shell script in which `"$@"` is a server and `$FILE` holds these requests.
fn script(script: &str, requests: &str) -> Trace {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!("{requests}\n")).unwrap();
    let mut shell =
        cmd!("sh", "-c", script, "sh", "/usr/bin/python3", paths::workload("topologies/shapes.py"));
    Tracer::launch(shell.env("FILE", file.path()), &["--no-tls"]).wait()
}

/// A server that reads whole lines, as real ones do.
const SERVER: &str = r#"python3 -uc 'for _ in open(0): print("{\"jsonrpc\":\"2.0\",\"id\":1,\"result\":{\"content\":[]}}")'"#;

#[test]
fn a_server_on_files_or_a_terminal_is_a_gap() {
    let on_terminal = format!(
        "cat $FILE | python3 -c 'import pty, sys; pty.spawn(sys.argv[1:])' {}",
        SERVER.replace("open(0)", "[input()]")
    );
    for (run, reason) in [
        (format!("{SERVER} <$FILE >$FILE.out; rm $FILE.out"), "input_not_piped"),
        (format!("cat $FILE | {SERVER} >/dev/null"), "output_not_piped"),
        (on_terminal, "input_not_piped"),
    ] {
        let trace = script(&run, REQUEST);
        assert!(
            reasons(&trace.records).as_array().unwrap().contains(&json!(reason)),
            "{run}\n{}",
            trace.run.stderr
        );
        assert!(trace.run.stderr.contains("| cat"), "{}", trace.run.stderr);
    }
}

#[test]
fn piping_both_streams_as_advised_is_complete() {
    let trace = script(&format!("cat <$FILE | {SERVER} | cat >/dev/null"), REQUEST);
    assert_eq!(
        (of_type(&trace.records, "message").len(), reasons(&trace.records)),
        (2, &json!([]))
    );
}

#[test]
fn json_rpc_that_stays_undecided_is_a_gap() {
    let trace = script(
        r#"cat $FILE | "$@" plain | cat >/dev/null"#,
        r#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#,
    );
    assert_eq!(reasons(&trace.records), &json!(["undecided"]));
    assert!(trace.run.stderr.contains("from its start"), "{}", trace.run.stderr);
}

#[test]
fn a_request_body_that_leaves_by_sendfile_is_a_gap_unless_the_server_is_traced() {
    for traces_server in [false, true] {
        let mut server = Process::spawn(&mut cmd!("python3", paths::workload("web/scripted.py")));
        let port = server.wait_line("listening ");
        let client = shape(&["sendfile", &port]);
        let mut client = Process::spawn(
            cmd!("sh", "-c", r#"read go; exec "$@""#, "sh", client.get_program())
                .args(client.get_args()),
        );
        let tracer = Tracer::attach(
            &[client.pid(), server.pid()][..1 + usize::from(traces_server)],
            &["--no-tls"],
        );
        client.send("\n");
        client.wait().ok();
        let trace = tracer.stop();
        let expected = if traces_server { (2, json!([])) } else { (1, json!(["splice"])) };
        assert_eq!(
            (of_type(&trace.records, "message").len(), reasons(&trace.records).clone()),
            expected
        );
        let findings = mcptrace!("check", trace.path, "--json").json();
        assert!(
            findings["data"]
                .as_array()
                .unwrap()
                .iter()
                .all(|finding| finding["confidence"] != "high"),
            "{findings}"
        );
    }
}
