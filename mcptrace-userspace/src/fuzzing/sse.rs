//! Server-sent events: no split changes the parts, and each message that a client would get is among them.

use super::http::{decode, messages};
use super::{Choices, JSON_RPC, REPLY, REQUEST, Target};

pub const SSE: Target = Target {
    check,
    seeds,
    words: &[
        JSON_RPC,
        REPLY,
        b"data:|data: |event: message|event: endpoint|id: 1|retry: 5|\n\n|\r\r",
    ],
};

const HEAD: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n";

fn seeds() -> Vec<Vec<u8>> {
    let streams: [&[&[u8]]; 2] = [
        &[b"\0\xef\xbb\xbf: hi\n\nid: 1\nevent: endpoint\ndata: /a\n\ndata:", REQUEST, b"\n\n"],
        &[b"\x09event: message\r\ndata: ", &REPLY[..17], b"\rdata\ndata:", &REPLY[17..], b"\r\r"],
    ];
    streams.map(<[_]>::concat).into()
}

fn check(input: &[u8]) -> usize {
    let mut choices = Choices(input);
    let (seed, stream) = (choices.byte(), choices.0);
    let response = [HEAD, stream].concat();
    let whole = decode(&[(1, &response)], None);
    assert_eq!(decode(&[(1, &response)], Some(seed)), whole, "a split changes nothing");
    let mut found = messages(&whole).into_iter();
    let sent: Vec<_> = events(stream).into_iter().filter(|data| is_message(data)).collect();
    for data in &sent {
        assert!(found.any(|(_, bytes)| bytes == data.trim_ascii()), "no message is missed");
    }
    sent.len()
}

/// The data of each `message` event, by the steps of the HTML standard, "Interpreting an event stream".
fn events(stream: &[u8]) -> Vec<Vec<u8>> {
    let mut rest = stream.strip_prefix(b"\xef\xbb\xbf").unwrap_or(stream);
    let (mut events, mut data, mut kind) = (Vec::new(), Vec::new(), &b""[..]);
    while let Some(end) = rest.iter().position(|byte| b"\r\n".contains(byte)) {
        let line = &rest[..end];
        rest = rest[end..].strip_prefix(b"\r\n").unwrap_or(&rest[end + 1..]);
        let mut halves = line.splitn(2, |&byte| byte == b':');
        let (name, value) = (halves.next().unwrap_or_default(), halves.next().unwrap_or_default());
        let value = value.strip_prefix(b" ").unwrap_or(value);
        match name {
            _ if line.is_empty() => {
                let (data, kind) = (std::mem::take(&mut data), std::mem::take(&mut kind));
                events.extend(matches!(kind, b"" | b"message").then_some(data));
            }
            b"data" => data.extend([value, b"\n"].concat()),
            b"event" => kind = value,
            _ => {}
        }
    }
    events
}

fn is_message(data: &[u8]) -> bool {
    let Ok(value) = serde_json::from_slice::<serde_json::Value>(data) else { return false };
    let is_call = value["method"].is_string();
    let is_result = value.get("method").is_none() && value.get("result").is_some();
    let has_id = value["id"].is_string() || value["id"].is_number();
    value["jsonrpc"] == "2.0" && has_id && (is_call || is_result)
}
