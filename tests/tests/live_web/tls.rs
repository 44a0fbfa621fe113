//! TLS that is joined late, loaded late, overtaken, or cannot be read.

use mcptrace_tests::{
    Http, HttpServer, Process, Replies, Run, Sdk, Tracer, assert_same_messages, cmd, messages,
    of_type, paths,
};
use serde_json::{Value, json};

use crate::{assert_exact, set, small_client, values};

fn server() -> HttpServer {
    Http::tls(Sdk::GoStripped, Replies::Json).start()
}

fn address(server: &HttpServer) -> &str {
    server.url.split('/').nth(2).unwrap()
}

#[test]
fn curl_is_read_from_its_first_byte() {
    for (option, version) in [("--http1.1", "1.1"), ("--http2", "2")] {
        let server = server();
        let body = r#"{"jsonrpc":"2.0","id":1,"method":"tools/list"}"#;
        let trace =
            Tracer::launch(&cmd!("curl", "-sk", option, "--json", body, server.url), &[]).wait();
        assert_exact(&trace, &server.truth());
        assert_eq!(values(&trace.records, "http", "version"), set([version]));
        assert_eq!(of_type(&trace.records, "session")[0]["server"]["address"], address(&server));
    }
}

#[test]
fn a_library_that_is_loaded_after_the_attach_is_probed() {
    let server = server();
    let mut client = small_client("late_tls", &server.url);
    let mut tracer = Tracer::attach(&[client.pid()], &[]);
    client.send("\n");
    tracer.wait_record("a reply", |record| record["kind"] == "response");
    client.wait().ok();
    let records = tracer.wait().records;

    // The client races the probes. What it said before they were in place must be a gap.
    let (sent, found) = (server.truth().all(), messages(&records));
    assert!(found.iter().all(|message| sent.iter().any(|text| text.as_bytes() == message)));
    assert_eq!(found.last().unwrap(), sent.last().unwrap().as_bytes());
    let late = values(&records, "gap", "reason").contains("tls_attached_late");
    assert!(late || found.len() == sent.len(), "{records:#?}");
}

#[test]
fn a_read_that_was_blocked_in_openssl_before_the_attach_is_a_gap() {
    let server = server();
    let mut client = small_client("blocked_tls", &server.url);
    client.send("\n");
    client.wait_line("connected");
    let signal =
        |name| Run::of(&mut cmd!("sh", "-c", format!("kill -{name} {}", server.pid()))).ok();
    signal("STOP");
    client.send("\n");
    client.wait_for("a read of its socket", |client| {
        std::fs::read_to_string(format!("/proc/{}/syscall", client.pid()))
            .ok()
            .filter(|call| call.starts_with("0 0x3 "))
    });
    let tracer = Tracer::attach(&[client.pid()], &[]);
    signal("CONT");
    client.wait().ok();
    assert_eq!(values(&tracer.wait().records, "gap", "reason"), set(["tls_attached_late"]));
}

#[test]
fn http2_that_is_joined_late_gives_whole_bodies() {
    let server = server();
    let mut client =
        Process::spawn(&mut cmd!(paths::node(), paths::workload("web/http2.cjs"), server.url));
    client.wait_line("midway");
    let before = server.truth();
    let tracers = [client.pid(), server.pid()].map(|pid| Tracer::attach(&[pid], &[]));
    client.wait().ok();
    let truth = server.truth();
    let expected =
        [&truth.to_server[before.to_server.len()..], &truth.to_client[before.to_client.len()..]]
            .concat();
    for mut tracer in tracers {
        tracer.wait_record("the last reply", |record| record["raw"] == *expected.last().unwrap());
        let records = tracer.stop().records;
        assert_same_messages(&messages(&records), &expected);
        assert_eq!(values(&records, "message", "session"), set(["s1"]));
        assert_eq!(values(&records, "gap", "reason"), set(["hpack_unknown"]));
        for message in of_type(&records, "message") {
            assert_eq!(
                message["direction"] == "to_server",
                message["kind"] == "request",
                "{message}"
            );
        }
    }
}

#[test]
fn a_go_write_is_captured_once_though_the_reply_the_close_and_the_exit_overtake_it() {
    let server = server();
    let client = cmd!(paths::installed("go-held/stripped"), address(&server));
    let trace = Tracer::launch(&client, &[]).wait();
    let truth = server.truth();
    assert_eq!(truth.to_server.len(), 64);
    assert_exact(&trace, &truth);
    assert_eq!(of_type(&trace.records, "session")[0]["server"]["address"], address(&server));
    assert_eq!(of_type(&trace.records, "close"), [] as [&Value; 0]);
}

#[test]
fn tls_that_cannot_be_read_is_one_gap_with_its_peer() {
    let server = server();
    let java = cmd!("java", paths::workload("tls/Client.java"), server.url);
    let unprobed = server.client_command(Sdk::Go, 8, 0);
    for (client, options) in [(&java, &[][..]), (&unprobed, &["--no-tls"])] {
        let records = Tracer::launch(client, options).wait().records;
        let gaps: Value = of_type(&records, "gap")
            .iter()
            .map(|gap| json!([gap["reason"], gap["peer"]]))
            .collect();
        assert_eq!(gaps, json!([["tls_unreadable", address(&server)]]), "{client:?}");
        assert_eq!(records.last().unwrap()["coverage"]["status"], "partial");
    }
}
