//! A shortcut for writing the message records of a live capture. It gives the same bytes as the general serialiser,
//! which looks at a long text one byte at a time.

use std::io::Write;

use serde::Serialize;

use super::Message;
use crate::protocol::json::plain_text;

/// Appends the record, without a newline. False, with nothing appended, if it has a rare member.
pub fn write(line: &mut Vec<u8>, seq: u64, message: &Message) -> bool {
    let Message {
        kind,
        id,
        method,
        length,
        sha256,
        time,
        session,
        sender,
        receiver,
        direction,
        transport,
        tls,
        faults,
        hops,
        exchange,
        sse_event: None,
        forwards: None,
        locations,
        raw: Some(raw),
        raw_base64: None,
        reduced: None,
    } = message
    else {
        return false;
    };
    if !hops.is_empty() || !locations.is_empty() {
        return false;
    }
    line.extend_from_slice(br#"{"type":"message""#);
    macro_rules! members {
        ($($name:ident $(if $is_there:ident)?),+) => {$(
            if true $(&& $name.$is_there())? {
                line.extend_from_slice(concat!(",\"", stringify!($name), "\":").as_bytes());
                value(line, &$name);
            }
        )+};
    }
    members!(
        seq, kind, id if is_some, method if is_some, length, sha256, time if is_some, session if is_some, sender,
        receiver, direction, transport if is_some, tls if is_some, faults, exchange if is_some
    );
    line.extend_from_slice(br#","raw":""#);
    escape(line, raw.as_bytes());
    line.extend_from_slice(br#""}"#);
    true
}

fn value(line: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(line, value).expect("a Vec takes every write");
}

fn escape(line: &mut Vec<u8>, mut text: &[u8]) {
    loop {
        let (plain, rest) = text.split_at(plain_text(text));
        line.extend_from_slice(plain);
        let Some((&byte, rest)) = rest.split_first() else { return };
        match byte {
            b'"' | b'\\' => line.extend_from_slice(&[b'\\', byte]),
            b'\x08' => line.extend_from_slice(br"\b"),
            b'\t' => line.extend_from_slice(br"\t"),
            b'\n' => line.extend_from_slice(br"\n"),
            b'\x0c' => line.extend_from_slice(br"\f"),
            b'\r' => line.extend_from_slice(br"\r"),
            _ => write!(line, r"\u{byte:04x}").expect("a Vec takes every write"),
        }
        text = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::evidence::{Direction, Time, Transport};
    use crate::protocol::{Fault, Id, Kind};

    #[test]
    fn it_writes_what_the_general_serialiser_writes() {
        let mut random = fastrand::Rng::with_seed(1);
        for seq in 0..2000 {
            let mut raw = String::new();
            for _ in 0..random.usize(..8) {
                raw += &random.choice(["x", "é", "😀"]).unwrap().repeat(random.usize(..80));
                raw.push(random.char('\0'..='\x7f'));
            }
            let mut maybe = || random.bool().then_some(());
            let message = Message {
                id: maybe().and_then(|()| Id::from_token(br#""a\"1""#)),
                method: maybe().map(|()| "tools/\ncall".into()),
                time: maybe().map(|()| Time(1_700_000_000_000_000_001)),
                session: maybe().map(|()| "s1".into()),
                sender: maybe().map(|()| 7),
                receiver: maybe().map(|()| 8),
                direction: maybe().map(|()| Direction::ToServer),
                transport: maybe().map(|()| Transport::Http),
                tls: maybe().map(|()| true),
                faults: maybe().map(|()| Fault::Crlf).into_iter().collect(),
                exchange: maybe().map(|()| 3),
                raw: Some(raw),
                ..Message::without_content(Kind::Request)
            };
            let mut line = Vec::new();
            assert!(write(&mut line, seq, &message));
            let members = serde_json::to_string(&message).unwrap();
            let expected = format!(r#"{{"type":"message","seq":{seq},{}"#, &members[1..]);
            assert_eq!(String::from_utf8(line).unwrap(), expected);
        }
    }
}
