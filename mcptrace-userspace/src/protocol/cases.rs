//! The one table of framing cases, which the framer and the carver must both pass.

use proptest::test_runner::{Config, RngSeed};

use super::Fault::{self, *};

/// Settings that make a property test repeatable.
pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0x6d63_7074),
        failure_persistence: None,
        ..Config::default()
    }
}

pub struct Case {
    pub name: &'static str,
    pub wire: Vec<u8>,
    /// Every whole message in `wire`, in order, with the faults that it has on a stream.
    pub messages: Vec<(Vec<u8>, Vec<Fault>)>,
}

pub const REPLY: &[u8] =
    br#"{"jsonrpc":"2.0","id":1,"result":{"content":[{"type":"text","text":"ok"}]}}"#;
pub const REQUEST: &[u8] =
    br#"{"method":"tools/call","params":{"name":"echo"},"jsonrpc":"2.0","id":"a"}"#;

pub fn all() -> Vec<Case> {
    let case = |name, wire: &[&[u8]], messages: &[(&[u8], &[Fault])]| Case {
        name,
        wire: wire.concat(),
        messages: messages.iter().map(|(raw, faults)| (raw.to_vec(), faults.to_vec())).collect(),
    };
    let line = |name, raw: &[u8], faults: &[Fault]| case(name, &[raw, b"\n"], &[(raw, faults)]);
    let (reply, request) = ((REPLY, &[][..]), (REQUEST, &[][..]));
    let half = &REPLY[..40];
    vec![
        case("two lines", &[REQUEST, b"\n", REPLY, b"\n"], &[request, reply]),
        case("twice", &[REPLY, b"\n", REPLY, b"\n"], &[reply, reply]),
        case("blank lines and indentation", &[b"\n\n  ", REPLY, b" \n\n"], &[reply]),
        line("spacing", br#"{ "id" : 2 , "jsonrpc" : "2.0" , "method" : "tools/list" }"#, &[]),
        line(
            "structure in a string",
            br#"{"jsonrpc":"2.0","id":3,"result":{"t":"}\"{\\\n]"}}"#,
            &[],
        ),
        line("Korean", r#"{"jsonrpc":"2.0","id":4,"result":{"t":"안녕 🙂"}}"#.as_bytes(), &[]),
        line(
            "an error with no id",
            br#"{"jsonrpc":"2.0","error":{"code":-32700,"message":"x"}}"#,
            &[],
        ),
        line(
            "pretty",
            b"{\n  \"jsonrpc\": \"2.0\",\n  \"id\": 5,\n  \"result\": {}\n}",
            &[Multiline],
        ),
        line(
            "not UTF-8",
            b"{\"jsonrpc\":\"2.0\",\"id\":6,\"result\":{\"t\":\"caf\xe9\"}}",
            &[InvalidUtf8],
        ),
        line(
            "half a pair",
            br#"{"jsonrpc":"2.0","id":7,"result":{"t":"\udcaf"}}"#,
            &[LoneSurrogate],
        ),
        case("byte-order mark", &[b"\xef\xbb\xbf", REPLY, b"\n"], &[(REPLY, &[Bom])]),
        case("noise before", &[b"working...", REPLY, b"\n"], &[(REPLY, &[NoiseBefore])]),
        case("brackets before", &[b"[1/2] {x} ", REPLY, b"\n"], &[(REPLY, &[NoiseBefore])]),
        case("noise after", &[REPLY, b" done\n"], &[(REPLY, &[NoiseAfter])]),
        case("no newline", &[REPLY], &[(REPLY, &[Unterminated])]),
        case("no newline between", &[REQUEST, REPLY, b"\n"], &[(REQUEST, &[Unterminated]), reply]),
        case(
            "Content-Length",
            &[b"Content-Length: 75\r\n\r\n", REPLY],
            &[(REPLY, &[ContentLength])],
        ),
        case(
            "batch",
            &[b"[", REQUEST, b", ", REPLY, b"]\n"],
            &[(REQUEST, &[Batch]), (REPLY, &[Batch])],
        ),
        case("banner", &[b"Server ready {\n", REPLY, b"\n"], &[reply]),
        case("a log line in JSON", &[b"{\"level\":\"info\"}\n", REPLY, b"\n"], &[reply]),
        case("CRLF", &[REPLY, b"\r\n"], &[(REPLY, &[Crlf])]),
        case("half, then the end", &[half], &[]),
        case("half, then a line", &[half, b"\n", REQUEST, b"\n"], &[request]),
        case("cut where a value is due", &[&REPLY[..33], b"\n", REQUEST, b"\n"], &[request]),
        case("a tail, then a line", &[&REPLY[40..], b"\n", REQUEST, b"\n"], &[request]),
        case("a schema", &[br#"{"jsonrpc":{"const":"2.0"},"id":{"type":"string"}}"#, b"\n"], &[]),
    ]
}
