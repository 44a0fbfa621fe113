//! What both sides know of a message: its bytes' hash, its role, and its value however it is spelled.

use serde_json::Value;
use sha2::{Digest as _, Sha256};

use crate::evidence::{Digest, Message};
use crate::protocol::{Id, Kind, mcp};

pub struct Content {
    pub sha256: Digest,
    /// The hash that a scan gives these bytes. It reads what is not UTF-8 as Latin-1.
    pub as_scanned: Digest,
    pub kind: Kind,
    pub id: Option<Id>,
    pub method: Option<String>,
    /// The same for every spelling of one JSON value. `None` where it was not needed, or not readable.
    pub value: Option<Digest>,
}

impl Content {
    pub fn of(message: Message, with_value: bool) -> Self {
        let value = with_value.then(|| value_digest(message.bytes())).flatten();
        let latin1 = || message.bytes().iter().copied().map(char::from).collect::<String>();
        let as_scanned = if message.raw_base64.is_some() {
            Digest::of(latin1().as_bytes())
        } else {
            message.sha256
        };
        let Message { sha256, kind, id, method, .. } = message;
        Self { sha256, as_scanned, kind, id, method, value }
    }

    /// Whether the two could be one message. Each end numbers its own requests, so two that go
    /// opposite ways share an id by chance.
    pub fn has_role_of(&self, other: &Self) -> bool {
        let way = |content: &Self| content.method.as_deref().and_then(mcp::direction_of);
        self.kind.is_reply() == other.kind.is_reply()
            && way(self).zip(way(other)).is_none_or(|(a, b)| a == b)
    }
}

fn value_digest(bytes: &[u8]) -> Option<Digest> {
    let mut value: Value = serde_json::from_slice(bytes).ok()?;
    value.sort_all_objects();
    drop_zero_decimals(&mut value);
    let mut hash = Sha256::new();
    serde_json::to_writer(&mut hash, &value).ok()?;
    Some(Digest(hash.finalize().into()))
}

/// Python writes `1.0` where JavaScript writes `1`.
fn drop_zero_decimals(value: &mut Value) {
    const LARGEST_EXACT: f64 = (1u64 << 53) as f64;
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_zero_decimals),
        Value::Object(members) => members.values_mut().for_each(drop_zero_decimals),
        Value::Number(number) => {
            if let Some(whole) =
                number.as_f64().filter(|x| x.fract() == 0.0 && x.abs() < LARGEST_EXACT)
            {
                *number = (whole as i64).into();
            }
        }
        _ => {}
    }
}
