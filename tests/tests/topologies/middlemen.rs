//! Real bridges and proxies between the official SDKs, against the server's own log.

use std::fs;
use std::path::Path;

use mcptrace_tests::{
    Http, Process, Replies, Sdk, Trace, Tracer, assert_same_messages, cmd, messages, paths,
};
use serde_json::Value;
use tempfile::TempDir;

use crate::{assert_healthy, sessions, shape, tool_calls};

/// Runs the workload through a bridge or proxy, and traces those of `client`, `middle` and `server` that are named.
fn through(name: &str, traced: &[&str]) -> (Trace, TempDir) {
    let (folder, script) = (TempDir::new().unwrap(), paths::workload("topologies/through.py"));
    let mut stage = Process::spawn(&mut cmd!(
        "unshare",
        "--net",
        "/usr/bin/python3",
        script,
        name,
        paths::cache(),
        folder.path()
    ));
    let pids: Value = serde_json::from_str(&stage.wait_line("pids ")).unwrap();
    let pids: Vec<_> = traced.iter().map(|role| pids[role].as_u64().unwrap() as u32).collect();
    let tracer = Tracer::attach(&pids, &[]);
    stage.send("\n");
    assert_eq!(stage.wait_line("status "), "0", "{}", stage.stderr());
    let trace = tracer.stop();
    stage.wait().ok();
    (trace, folder)
}

fn logged(folder: &Path) -> Vec<String> {
    let log = ["to_server.jsonl", "to_client.jsonl"]
        .map(|name| fs::read_to_string(folder.join(name)).unwrap());
    log.iter().flat_map(|log| log.lines()).map(String::from).collect()
}

/// The messages of all the sessions on one transport.
fn on(trace: &Trace, transport: &str) -> Vec<Vec<u8>> {
    let records: Vec<_> =
        trace.records.iter().filter(|record| record["transport"] == transport).cloned().collect();
    messages(&records)
}

#[test]
fn mcp_remote_is_whole_on_both_sides() {
    let (trace, folder) = through("mcp-remote", &["client"]);
    assert_same_messages(&on(&trace, "stdio"), &logged(&folder.path().join("stdio")));
    // The server also logs its errors to the bridge's probes for OAuth metadata, which are of no session.
    let mut truth = logged(folder.path());
    truth.retain(|message| !message.ends_with(r#""id":null}"#));
    assert_same_messages(&on(&trace, "http"), &truth);
    assert_healthy(&trace);
    assert_eq!(tool_calls(&trace), 8);
}

#[test]
fn supergateway_is_whole_on_both_sides() {
    let (trace, folder) = through("supergateway", &["client", "middle"]);
    assert_same_messages(&on(&trace, "stdio"), &logged(folder.path()));
    let replies = |session: &Vec<Value>| {
        session.iter().filter(|message| message["kind"] == "response").count()
    };
    // The handshake, the list of tools and the calls.
    assert_eq!(sessions(&trace.records).iter().map(replies).collect::<Vec<_>>(), [10, 10]);
    assert_healthy(&trace);
    assert_eq!(tool_calls(&trace), 8);
}

#[track_caller]
fn assert_two_whole_sessions(trace: &Trace, truth: &[String]) {
    let sessions = sessions(&trace.records);
    assert_eq!(sessions.len(), 2);
    sessions.iter().for_each(|session| assert_same_messages(&messages(session), truth));
    assert_healthy(trace);
    assert_eq!(tool_calls(trace), 8);
}

#[test]
fn a_reverse_proxy_that_keeps_the_host_and_the_session_id_has_a_session_on_each_side() {
    for proxy in ["nginx", "haproxy"] {
        for traced in [&["middle"][..], &["client", "server"], &["client", "middle", "server"]] {
            let (trace, folder) = through(proxy, traced);
            assert_two_whole_sessions(&trace, &logged(folder.path()));
        }
    }
}

#[test]
fn tls_through_a_connect_tunnel_is_one_session_at_each_traced_end() {
    for (traces_proxy, traces_server) in [(false, false), (true, false), (false, true)] {
        let server = Http::tls(Sdk::TypeScript, Replies::Sse).start();
        let mut proxy = Process::spawn(&mut shape(&["tunnel"]));
        let url = format!("http://127.0.0.1:{}", proxy.wait_line("listening "));
        let client = mcptrace_tests::Client::start(
            server.client_command(Sdk::Python1, 8, 0).env("HTTPS_PROXY", url),
        );
        let pids = [
            Some(client.pid()),
            traces_proxy.then(|| proxy.pid()),
            traces_server.then(|| server.pid()),
        ];
        let tracer = Tracer::attach(&pids.into_iter().flatten().collect::<Vec<_>>(), &[]);
        client.finish();
        let (trace, truth) = (tracer.stop(), server.truth().all());
        if traces_server {
            assert_two_whole_sessions(&trace, &truth);
        } else {
            let [session] = &sessions(&trace.records)[..] else { panic!("{}", trace.run.stdout) };
            assert_same_messages(&messages(session), &truth);
            assert_healthy(&trace);
        }
    }
}
