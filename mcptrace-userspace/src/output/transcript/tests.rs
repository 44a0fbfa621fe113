use super::*;
use crate::analysis::fixture::*;
use crate::evidence::{End, Fragment, Http, Message, Missing, Noise, Process, Session, Transport};
use crate::protocol::{Fault, Id};

/// The lines without their clock times, which depend on the time zone.
fn render(options: Options, records: Vec<Record>) -> Vec<String> {
    let (mut transcript, mut out) = (Transcript::new(options), Vec::new());
    entries(records).iter().for_each(|entry| transcript.record(entry, &mut out).unwrap());
    let untimed = |line: &str| line[if line.get(2..3) == Some(":") { 13 } else { 0 }..].to_owned();
    String::from_utf8(out).unwrap().lines().map(untimed).collect()
}

#[test]
fn a_session_reads_at_a_glance() {
    let end = |pid, comm: &str| End { pid: Some(pid), comm: Some(comm.into()), ..End::default() };
    let server = End {
        name: Some("weather".into()),
        version: Some("1.2.0".into()),
        ..end(SERVER, "python")
    };
    let (transport, revision) = (Some(Transport::Stdio), Some("2025-11-25".into()));
    let lines = render(
        Options::default(),
        records![
            Session {
                session: "s1".into(),
                transport,
                client: end(CLIENT, "node"),
                server,
                revision,
                ..Session::default()
            },
            sent(
                0,
                r#""id":7,"method":"tools/call","params":{"name":"login","arguments":{"password":"pw"}}"#
            ),
            ok(14, 7),
            call(20, 8, "read"),
            got(23, r#""id":8,"result":{"content":[{"text":"no such file"}],"isError":true}"#),
            call(30, 9, "read"),
            Message { faults: vec![Fault::Bom], ..ok(31, 9) },
            call(40, 10, "hang"),
            Noise {
                time: at(12_040),
                session: Some("s1".into()),
                sender: Some(SERVER),
                ..Noise::default()
            }
            .with_bytes(b"hi\xff".into()),
        ],
    );
    assert_eq!(
        lines,
        [
            "s1  stdio  node[10] <-> python[20]  weather 1.2.0, MCP 2025-11-25",
            r#"s1 -> #7  tools/call login {"password":"[masked]"}"#,
            "s1 <- #7  ok 14 ms, 36 B",
            "s1 -> #8  tools/call read",
            r#"s1 <- #8  TOOL ERROR 3.0 ms "no such file""#,
            "s1 -> #9  tools/call read",
            r#"s1 <- #9  MALFORMED 1.0 ms {"jsonrpc":"2.0","id":9,"result":{}}"#,
            "s1 !! #9  reply starts with a byte-order mark; clients will drop it",
            "s1 -> #10 tools/call hang",
            "s1 .. #10 unanswered for 10 s: tools/call hang",
            r#"s1 !! noise from python[20], not a message: "hi\xff""#,
            "s1 .. #10 unanswered for 12 s when the capture ended: tools/call hang",
            "4 calls: 1 ok, 1 failed, 1 malformed, 1 unanswered. 1 piece of noise. 0 bytes lost.",
        ]
    );
}

#[test]
fn progress_and_cancellation_are_no_hang() {
    let lines = render(
        Options::default(),
        records![
            sent(
                0,
                r#""id":1,"method":"tools/call","params":{"name":"a","_meta":{"progressToken":5}}"#
            ),
            got(
                8_000,
                r#""method":"notifications/progress","params":{"progressToken":5,"progress":1,"total":2}"#
            ),
            sent(
                16_000,
                r#""method":"notifications/cancelled","params":{"requestId":1,"reason":"bored"}"#
            ),
            sent(90_000, r#""method":"notifications/initialized""#),
        ],
    );
    assert_eq!(
        lines[1..],
        [
            "s1 <- #1  progress 1/2",
            r#"s1 -> #1  cancelled after 16 s "bored""#,
            "s1 -> notifications/initialized",
            "1 call: 1 cancelled. 0 bytes lost.",
        ]
    );
}

#[test]
fn captured_text_cannot_drive_the_terminal() {
    let hostile = || {
        records![
            Message { session: Some("\x1b[2J".into()), ..call(0, 1, r"\u001b]0;x\u0007\u202e\n") },
            Noise::default().with_bytes("\x1b[31m\u{9b}\r\u{2066}".into()),
            crate::evidence::Gap::new("\x1b".into(), "\x1b"),
        ]
    };
    let plain = render(Options::default(), hostile()).concat();
    assert!(plain.chars().all(|c| matches!(c, ' '..='~')), "{plain}");
    let colored = render(Options { color: true, reveal: true }, hostile());
    assert!(colored.iter().all(|line| line.matches('\x1b').count() == 2), "{colored:?}");
}

#[test]
fn pieces_in_memory_stand_apart() {
    let request = in_memory(Some(7), call(0, 1, "a"));
    let piece = Fragment {
        missing: Some(Missing::Tail),
        locations: request.locations.clone(),
        ..Fragment::default()
    };
    let lines = render(
        Options::default(),
        records![piece.with_bytes(b"{\"id\"".into()), request, in_memory(None, ok(0, 1))],
    );
    assert_eq!(
        lines,
        [
            "pid 7  #1  tools/call a  [utf-8]",
            "no owner  #1  ok 36 B  [utf-8]",
            "Fragments, which are not whole messages:",
            "pid 7  5 B with no end: {\"id\"  [utf-8]",
            "2 messages, 1 pair by id; 1 fragment, 0 of them reconstructed. Bytes in memory do not prove that a message was sent.",
        ]
    );
}

#[test]
fn relays_and_http_failures_show_against_their_call() {
    let failure = |id: &str, status, content: &str| Http {
        time: at(5),
        session: Some("s1".into()),
        method: Some("POST".into()),
        path: Some("/mcp".into()),
        status: Some(status),
        ids: Id::from_token(id.as_bytes()).into_iter().collect(),
        request_headers: [("mcp-session-id".into(), "a".into())].into(),
        response_headers: [("content-type".into(), content.into())].into(),
        ..Http::default()
    };
    let lines = render(
        Options::default(),
        records![
            Process { pid: 15, comm: "tee".into(), ..Process::default() },
            Message { hops: vec![15], ..call(0, 1, "a") },
            failure("1", 401, "application/json"),
            call(1, 2, "a"),
            failure("2", 404, "application/json"),
            call(2, 3, "a"),
            failure("3", 502, "text/html"),
        ],
    );
    for expected in [
        "s1 -> #1  tools/call a (via tee[15])",
        "s1 <- #1  HTTP 401 for POST /mcp; the credentials are missing or were refused",
        "s1 <- #2  HTTP 404 for POST /mcp; the session has expired or is unknown",
        "s1 <- #3  HTTP 502 for POST /mcp; the body is an HTML page, perhaps a proxy's",
        "3 calls: 3 failed. 0 bytes lost.",
    ] {
        assert!(lines.iter().any(|line| line == expected), "no {expected:?} in {lines:#?}");
    }
}
