//! What makes a JSON object a JSON-RPC 2.0 message.

use std::borrow::Cow;
use std::fmt;
use std::hash::{Hash, Hasher};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::json;
use crate::code::code;

code! {
    /// The role of a message.
    Kind {
        Request = "request",
        Notification = "notification",
        Response = "response",
        Error = "error",
    }
}

impl Kind {
    /// Whether this answers a request.
    pub fn is_reply(&self) -> bool {
        matches!(self, Self::Response | Self::Error)
    }
}

code! {
    /// Something wrong with the framing or the text of a message.
    Fault {
        /// A byte-order mark stands before it.
        Bom = "bom",
        /// Other text stands before it on its line.
        NoiseBefore = "noise_before",
        /// Other text follows it on its line.
        NoiseAfter = "noise_after",
        /// No newline followed it; in SSE, no blank line.
        Unterminated = "unterminated",
        /// It was framed by a `Content-Length` header, as in LSP.
        ContentLength = "content_length",
        /// It spans several lines on a transport that takes one line a message.
        Multiline = "multiline",
        /// It is a member of a batch, in a revision that has none.
        Batch = "batch",
        /// Its line ends with CRLF.
        Crlf = "crlf",
        InvalidUtf8 = "invalid_utf8",
        /// It holds an escape such as `\udcaf`, which is no character.
        LoneSurrogate = "lone_surrogate",
        /// It is the data of a server-sent event whose type is not `message`.
        EventType = "event_type",
        /// Its write failed, because the reader had gone.
        Undelivered = "undelivered",
    }
}

/// A request's id, as its JSON token. `1` and `"1"` differ; two spellings of one string or integer are equal.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Id(Box<RawValue>);

impl Id {
    /// `None` unless the token is a string or a number.
    pub fn from_token(token: &[u8]) -> Option<Self> {
        matches!(token.first()?, b'"' | b'-' | b'0'..=b'9').then_some(())?;
        RawValue::from_string(String::from_utf8_lossy(token).into_owned()).ok().map(Self)
    }

    pub fn token(&self) -> &str {
        self.0.get()
    }

    pub fn is_string(&self) -> bool {
        self.token().starts_with('"')
    }

    /// The id without its type: the same for `1`, `1.0` and `"1"`.
    pub fn text(&self) -> Cow<'_, str> {
        let token = self.token();
        json::string(token.as_bytes())
            .or_else(|| respelled_integer(token).map(|value| value.to_string().into()))
            .unwrap_or(Cow::Borrowed(token))
    }
}

/// A reply has its request's id by value, and a peer whose only numbers are doubles may write `1` back as `1.0`.
fn respelled_integer(token: &str) -> Option<i64> {
    const EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    let value: f64 = token.contains(['.', 'e', 'E']).then(|| token.parse().ok())??;
    (value.fract() == 0.0 && value.abs() < EXACT).then_some(value as i64)
}

impl PartialEq for Id {
    fn eq(&self, other: &Self) -> bool {
        self.is_string() == other.is_string() && self.text() == other.text()
    }
}

impl Eq for Id {}

impl Hash for Id {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.text().hash(state);
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.token())
    }
}

/// The members of a message that say what it is.
#[derive(Clone, Debug, PartialEq)]
pub struct Envelope {
    pub kind: Kind,
    /// `None` also for `"id":null`.
    pub id: Option<Id>,
    pub method: Option<String>,
}

impl Envelope {
    /// Reads an object that the scanner has accepted. `None` if it is not a JSON-RPC 2.0 message.
    pub fn parse(object: &[u8]) -> Option<Self> {
        let [mut version, mut id, mut method, mut result, mut error] = [None; 5];
        for (key, value) in json::members(object) {
            let slots = [
                ("jsonrpc", &mut version),
                ("id", &mut id),
                ("method", &mut method),
                ("result", &mut result),
                ("error", &mut error),
            ];
            if let Some((_, slot)) = slots.into_iter().find(|(name, _)| json::is_string(key, name))
            {
                *slot = Some(value);
            }
        }
        json::is_string(version?, "2.0").then_some(())?;
        // Some serialisers write every absent member as null.
        let present = |token: &&[u8]| *token != b"null";
        let has_id = id.is_some();
        let id = match id.filter(present) {
            Some(token) => Some(Id::from_token(token)?),
            None => None,
        };
        let method = match method.filter(present) {
            Some(token) => Some(json::string(token)?.into_owned()),
            None => None,
        };
        let kind = match (&method, &id) {
            (Some(_), Some(_)) => Kind::Request,
            (Some(_), None) => Kind::Notification,
            _ if error.filter(present).is_some() => Kind::Error,
            _ if result.is_some() && has_id => Kind::Response,
            _ => return None,
        };
        Some(Self { kind, id, method })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kinds_follow_json_rpc() {
        let kind = |text: &str| Envelope::parse(text.as_bytes()).map(|envelope| envelope.kind);
        assert_eq!(kind(r#"{"method":"ping","jsonrpc":"2.0","id":0}"#), Some(Kind::Request));
        assert_eq!(kind(r#"{"jsonrpc":"2.0","method":"x"}"#), Some(Kind::Notification));
        assert_eq!(
            kind(r#"{"jsonrpc":"2.0","id":1,"result":null,"error":null}"#),
            Some(Kind::Response)
        );
        assert_eq!(kind(r#"{"jsonrpc":"2.0","error":{"code":-32700}}"#), Some(Kind::Error));
        assert_eq!(kind(r#"{"jsonrpc":"1.0","id":1,"result":{}}"#), None);
        assert_eq!(kind(r#"{"jsonrpc":{"const":"2.0"},"method":{"type":"string"}}"#), None);
        assert_eq!(kind(r#"{"jsonrpc":"2.0","id":1}"#), None);
    }

    #[test]
    fn ids_keep_their_token_and_their_type() {
        let id = |token: &str| Id::from_token(token.as_bytes()).unwrap();
        assert_eq!(serde_json::to_string(&id("9007199254740993")).unwrap(), "9007199254740993");
        assert_ne!(id("1"), id("\"1\""));
        assert_eq!(id("\"\\u0061\""), id("\"a\""));
        assert_eq!([id("10.0"), id("1e1")], [id("10"), id("10")]);
        assert_eq!(id("10.0").token(), "10.0");
        assert_ne!(id("1.5"), id("1"));
        assert_ne!(id("9007199254740993.0"), id("9007199254740992"));
    }
}
