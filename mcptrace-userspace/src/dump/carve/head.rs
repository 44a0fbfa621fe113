//! Supplies the head of a message whose first bytes were overwritten.
//!
//! An allocator keeps its links in the first 8 to 32 bytes of a freed block. SDKs begin their messages in few ways, so
//! what is left of the beginning usually shows which it was.

use crate::protocol::scanner::{Scan, Scanner};
use crate::protocol::{Envelope, Kind};

const HEADS: &[&str] = &[
    r#"{"jsonrpc":"2.0","id":"#,
    r#"{"jsonrpc":"2.0",""#,
    r#"{"jsonrpc": "2.0", "id":"#,
    r#"{"jsonrpc": "2.0", ""#,
    r#"{"method":"tools/call","params":{"name":""#,
    r#"{"method":"tools/call",""#,
    r#"{"method":"tools/list",""#,
    r#"{"method":"initialize","params":{"protocolVersion":""#,
    r#"{"method":"notifications/initialized",""#,
    r#"{"method":"notifications/progress",""#,
    r#"{"method":"notifications/message",""#,
    r#"{"method":"notifications/cancelled",""#,
    r#"{"method":"resources/read",""#,
    r#"{"method":"resources/list",""#,
    r#"{"method":"resources/templates/list",""#,
    r#"{"method":"prompts/get",""#,
    r#"{"method":"prompts/list",""#,
    r#"{"method":"completion/complete",""#,
    r#"{"method":"sampling/createMessage",""#,
    r#"{"method":"elicitation/create",""#,
    r#"{"result":{"content":[{"type":""#,
    r#"{"result":{"contents":[{"uri":""#,
    r#"{"result":{"tools":[{"name":""#,
    r#"{"result":{"prompts":[{"name":""#,
    r#"{"result":{"resources":[{""#,
    r#"{"result":{"messages":[{"role":""#,
    r#"{"result":{"protocolVersion":""#,
];
/// How far after the first quote of a fragment a head may end.
const WINDOW: usize = 64;
/// How many of the best fits are parsed.
const TRIES: usize = 4;

pub struct Reconstruction {
    /// The bytes at the start of the fragment that are the allocator's, though they passed for text.
    pub junk: usize,
    /// What goes in their place.
    pub head: &'static str,
    pub envelope: Envelope,
}

/// Finds the head that fits most of the start of `text`, and with which all of it is one message.
pub fn supply(text: &[u8], max_depth: usize) -> Option<Reconstruction> {
    let quote = memchr::memchr(b'"', text)?;
    let window = &text[quote..text.len().min(quote + WINDOW)];
    let mut fits = Vec::new();
    for end in memchr::memchr2_iter(b'"', b':', window).map(|at| quote + at + 1) {
        for head in HEADS {
            let pairs = head.bytes().rev().zip(text[..end].iter().rev());
            let kept = pairs.take_while(|(expected, byte)| expected == *byte).count();
            let lost = head.len() - kept;
            // A head that supplies a method or a result's key needs more proof than `,"`.
            let proof = if head.starts_with(r#"{"jsonrpc"#) { 2 } else { 6 };
            if kept >= proof && lost > 0 {
                fits.push((end - kept, &head[..lost]));
            }
        }
    }
    // The fit that starts first explains most; an allocator overwrites whole words.
    fits.sort_by_key(|(junk, head)| (*junk, head.len() % 8 != 0));
    fits.dedup();
    fits.into_iter().take(TRIES).find_map(|(junk, head)| {
        let whole = [head.as_bytes(), &text[junk..]].concat();
        (Scanner::new(max_depth).feed(&whole) == Scan::Done(whole.len())).then_some(())?;
        let envelope = Envelope::parse(&whole).filter(keeps_its_id)?;
        Some(Reconstruction { junk, head, envelope })
    })
}

/// A request that lost its id with its head would otherwise pass for a notification.
fn keeps_its_id(envelope: &Envelope) -> bool {
    match (&envelope.kind, &envelope.method) {
        (Kind::Notification, Some(method)) => method.starts_with("notifications/"),
        _ => envelope.id.is_some(),
    }
}
