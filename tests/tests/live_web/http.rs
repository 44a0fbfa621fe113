//! Sessions, failures and bad input over plain HTTP. The test is the client of a scripted server, which is traced.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use mcptrace_tests::{
    Http, PATIENCE, Process, Replies, Sdk, Tracer, assert_same_messages, cmd, mcptrace, messages,
    of_type, paths,
};
use serde_json::{Value, json};

use crate::{set, small_client, values};

const NOTIFICATION: &str = r#"{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}"#;
const LAST_CHUNK: &str = "\r\n0\r\n\r\n";

struct Server {
    process: Process,
    address: String,
}

impl Server {
    fn start() -> Self {
        let mut process = Process::spawn(&mut cmd!("python3", paths::workload("web/scripted.py")));
        Self { address: format!("127.0.0.1:{}", process.wait_line("listening ")), process }
    }

    fn trace(&self) -> Tracer {
        Tracer::attach(&[self.process.pid()], &[])
    }

    /// `headers` go with each request.
    fn connect(&self, headers: &str) -> Connection {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Connection { stream, headers: format!("Host: here\r\n{headers}") }
    }
}

struct Connection {
    stream: TcpStream,
    headers: String,
}

impl Connection {
    fn send(&mut self, method: &str, body: &str) {
        let head = format!("{method} /mcp?key=private-query HTTP/1.1\r\n{}", self.headers);
        let text = format!("{head}Content-Length: {}\r\n\r\n{body}", body.len());
        self.stream.write_all(text.as_bytes()).unwrap();
    }

    fn read_until(&mut self, done: impl Fn(&[u8]) -> bool) {
        let (mut all, mut buffer) = (Vec::new(), vec![0; 1 << 20]);
        while !done(&all) {
            let length = self.stream.read(&mut buffer).unwrap();
            assert_ne!(length, 0, "the server hung up");
            all.extend(&buffer[..length]);
        }
    }

    /// Sends a request, and reads its response to the end.
    fn exchange(&mut self, method: &str, body: &str) {
        self.send(method, body);
        self.read_until(|bytes| {
            let head = String::from_utf8_lossy(&bytes[..bytes.len().min(512)]);
            let whole = head.split_once("\r\n\r\n").and_then(|(head, _)| {
                let length = head.lines().find_map(|line| line.strip_prefix("Content-Length: "))?;
                Some(head.len() + 4 + length.parse::<usize>().unwrap())
            });
            whole.map_or(bytes.ends_with(LAST_CHUNK.as_bytes()), |whole| bytes.len() == whole)
        });
    }

    fn call(&mut self, id: u32, tool: &str) {
        self.exchange("POST", &request(id, tool));
    }
}

fn request(id: u32, tool: &str) -> String {
    format!(r#"{{"jsonrpc":"2.0","id":{id},"method":"tools/call","params":{{"name":"{tool}"}}}}"#)
}

fn result(id: u32) -> String {
    format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{{"content":[]}}}}"#)
}

/// The server may be slower to return from its write than this test is to read the reply.
fn stop_after(mut tracer: Tracer, id: u32) -> mcptrace_tests::Trace {
    tracer.wait_record("the last reply", |record| record["raw"] == result(id));
    tracer.stop()
}

#[test]
fn a_failed_exchange_shows_against_its_call_and_without_credentials() {
    let server = Server::start();
    let tracer = server.trace();
    let credentials =
        "Authorization: Bearer private-token\r\nCookie: b=private-cookie\r\nX-Key: private-key\r\n";
    server.connect(credentials).call(1, "open");
    let mut client = server.connect(&format!("{credentials}Mcp-Session-Id: session-1\r\n"));
    for (id, tool) in [(2, "denied"), (3, "expired"), (4, "proxied"), (5, "gzip")] {
        client.call(id, tool);
    }
    let trace = stop_after(tracer, 5);

    let exchanges = of_type(&trace.records, "http");
    let outcomes: Value =
        exchanges.iter().map(|http| json!([http["ids"][0], http["status"]])).collect();
    assert_eq!(outcomes, json!([[1, 200], [2, 401], [3, 404], [4, 502], [5, 200]]));
    assert_eq!(values(&trace.records, "http", "path"), set(["/mcp?key="]));
    assert_eq!(values(&trace.records, "http", "session"), set(["s1"]));
    assert!(!fs::read_to_string(&trace.path).unwrap().contains("private-"));
    let shown = mcptrace!("show", trace.path).ok().stdout;
    for (call, status) in [("#2", "401"), ("#3", "404"), ("#4", "502")] {
        assert!(
            shown
                .lines()
                .any(|line| line.contains(call) && line.contains(&format!("HTTP {status}"))),
            "{shown}"
        );
    }
    assert!(
        shown.contains("<title>502 Bad Gateway") && !shown.contains("unanswered for"),
        "{shown}"
    );
}

#[test]
fn a_refusal_that_comes_before_the_body_is_read_shows_against_its_call() {
    let server = Server::start();
    let mut tracer = server.trace();
    for (id, session) in [(1, ""), (2, "Mcp-Session-Id: session-9\r\n")] {
        let (mut client, body) = (server.connect(""), request(id, "plain"));
        let head = format!(
            "POST /mcp HTTP/1.1\r\n{session}Refuse: yes\r\nContent-Length: {}\r\n\r\n",
            body.len()
        );
        client.stream.write_all(head.as_bytes()).unwrap();
        client.read_until(|bytes| bytes.ends_with(b"\r\n\r\n"));
        client.stream.write_all(body.as_bytes()).unwrap();
        tracer.wait_record("the request", |record| record["raw"] == body);
    }
    let trace = tracer.stop();
    let shown = mcptrace!("show", trace.path).ok().stdout;
    for call in ["#1", "#2"] {
        assert!(
            shown.lines().any(|line| line.contains(call) && line.contains("HTTP 403")),
            "{shown}"
        );
    }
}

#[test]
fn a_reply_on_a_resumed_stream_answers_its_call() {
    let server = Server::start();
    let tracer = server.trace();
    let session = "Mcp-Session-Id: session-9\r\n";
    server.connect(session).call(7, "interrupted");
    server.connect(&format!("{session}Last-Event-ID: 7\r\n")).exchange("GET", "");
    let records = stop_after(tracer, 7).records;
    assert_same_messages(&messages(&records), &[request(7, "interrupted"), result(7)]);
    assert_eq!(values(&records, "message", "session"), set(["s1"]));
    assert_eq!(of_type(&records, "http")[1]["request_headers"]["last-event-id"], "7");
    assert!(
        ["close", "gap", "noise"].iter().all(|kind| of_type(&records, kind).is_empty()),
        "{records:#?}"
    );
}

#[test]
fn an_event_stream_that_was_open_before_the_attach_is_read() {
    let server = Server::start();
    let [mut stream, mut client] =
        [(); 2].map(|()| server.connect("Mcp-Session-Id: session-9\r\n"));
    stream.send("GET", "");
    stream.read_until(|bytes| bytes.ends_with(b"\n\n\r\n"));
    client.call(1, "plain");
    let tracer = server.trace();
    client.call(2, "notify");
    client.call(3, "notify");
    let records = stop_after(tracer, 3).records;
    let expected = [
        request(2, "notify"),
        result(2),
        request(3, "notify"),
        result(3),
        NOTIFICATION.into(),
        NOTIFICATION.into(),
    ];
    let mut found = messages(&records);
    // The server's write of the first reply may return after the attach.
    found.retain(|message| *message != result(1).as_bytes());
    assert_same_messages(&found, &expected);
    assert_eq!(values(&records, "message", "session"), set(["s1"]));
}

#[test]
fn two_clients_with_the_same_ids_are_two_sessions() {
    for http in [
        Http::tls(Sdk::TypeScript, Replies::Sse),
        Http::plain(Sdk::TypeScript, Replies::LegacySse),
        Http::tls(Sdk::Python2, Replies::Json),
    ] {
        let server = http.start();
        let tracer = Tracer::attach(&[server.pid()], &[]);
        let clients = [(); 2].map(|()| server.client(http.sdk, 8, 0));
        std::thread::scope(|scope| {
            clients.map(|client| scope.spawn(|| client.finish())).map(|run| run.join().unwrap())
        });
        let records = tracer.stop().records;
        assert_same_messages(&messages(&records), &server.truth().all());
        assert_eq!(values(&records, "message", "session"), set(["s1", "s2"]), "{http:?}");
        let [first, second] = ["s1", "s2"].map(|session| {
            let own = of_type(&records, "message")
                .into_iter()
                .filter(|message| message["session"] == session);
            own.map(|message| format!("{} {}", message["kind"], message["id"])).collect::<Vec<_>>()
        });
        assert_same_messages(&first, &second);
    }
}

#[test]
fn bad_input_costs_only_its_own_stream() {
    let server = Server::start();
    let mut tracer = server.trace();
    let mut crowd = small_client("idle", &format!("http://{}", server.address));
    crowd.send("\n");
    crowd.wait_line("idle");
    let session = "Mcp-Session-Id: session-9\r\n";
    let (mut good, mut expected) = (server.connect(session), Vec::new());
    for (id, tool) in [(1, "malformed"), (3, "endless"), (5, "bomb")] {
        server.connect(session).call(id, tool);
        good.call(id + 1, "plain");
        expected.extend([request(id, tool), request(id + 1, "plain"), result(id + 1)]);
    }
    tracer.wait_record("the last reply", |record| record["raw"] == result(6));
    let status = fs::read_to_string(format!("/proc/{}/status", tracer.process.pid())).unwrap();
    let records = tracer.stop().records;

    assert_same_messages(&messages(&records), &expected);
    let gaps: Value =
        of_type(&records, "gap").iter().map(|gap| json!([gap["reason"], gap["session"]])).collect();
    assert_eq!(
        gaps,
        json!([["malformed_http", "s1"], ["malformed_http", "s1"], ["message_too_large", "s1"]])
    );
    // The bomb holds 4 GiB. The ring, which is mapped twice, counts here too.
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    assert!(peak.trim_end_matches("kB").trim().parse::<u64>().unwrap() < 640 << 10, "{peak}");
}

#[test]
fn a_stream_used_through_io_uring_is_a_gap() {
    let server = Server::start();
    let client = small_client("uring", &format!("http://{}", server.address));
    let tracer = Tracer::attach(&[client.pid()], &[]);
    client.wait().ok();
    let records = tracer.wait().records;
    let gaps: Value =
        of_type(&records, "gap").iter().map(|gap| json!([gap["reason"], gap["peer"]])).collect();
    assert_eq!(gaps, json!([["io_uring", server.address]]));
}
