//! What is kept of a request's or response's head. Credentials go no further than this file.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};

/// The headers whose values are kept, besides MCP's own.
const KEPT: [&str; 8] = [
    "host",
    "accept",
    "content-type",
    "content-length",
    "content-encoding",
    "transfer-encoding",
    "user-agent",
    "last-event-id",
];
/// MCP's own. `Mcp-Param-*` is left out: it mirrors arguments, which the message has.
const MCP: [&str; 4] = ["mcp-session-id", "mcp-protocol-version", "mcp-method", "mcp-name"];
const MAX_VALUE: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Head {
    pub http2: bool,
    /// `None` in a response, as `status` is in a request. After a late attach to HTTP/2, both may be.
    pub method: Option<String>,
    /// With the values of its query removed.
    pub path: Option<String>,
    pub status: Option<u16>,
    /// Names in lower case. A credential header is here with an empty value.
    pub headers: BTreeMap<String, String>,
    /// A hash of the whole target, which is how the legacy transport names a session.
    pub target: Option<[u8; 32]>,
    /// A hash of the `Authorization` header, which tells clients apart.
    pub credential: Option<[u8; 32]>,
}

impl Head {
    /// Takes in a header, or one of HTTP/2's pseudo-headers.
    pub fn add(&mut self, name: &[u8], value: &[u8]) {
        let name = String::from_utf8_lossy(name).to_ascii_lowercase();
        let text = || String::from_utf8_lossy(&value[..value.len().min(MAX_VALUE)]).into_owned();
        match name.as_str() {
            ":method" => self.method = Some(text()),
            ":status" => self.status = text().parse().ok(),
            ":authority" => self.add(b"host", value),
            ":path" => {
                self.target = Some(Self::target_of(&String::from_utf8_lossy(value)));
                self.path = Some(without_query_values(origin_form(&text())));
            }
            "authorization" | "proxy-authorization" | "cookie" | "set-cookie" | "x-api-key" => {
                if name == "authorization" {
                    self.credential = Some(Sha256::digest(value).into());
                }
                self.headers.insert(name, String::new());
            }
            // Codings may be spread over several lines.
            "content-encoding" | "transfer-encoding"
                if self.header(&name).is_some_and(|old| old.len() < MAX_VALUE) =>
            {
                self.headers.entry(name).and_modify(|old| *old = format!("{old}, {}", text()));
            }
            kept if KEPT.contains(&kept) || MCP.contains(&kept) => {
                drop(self.headers.insert(name, text()))
            }
            _ => {}
        }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }

    /// The value of [`Self::target`] in a request for this URL.
    pub fn target_of(url: &str) -> [u8; 32] {
        // An endpoint may be relative, so only its query is certain to come back unchanged.
        let target = origin_form(url);
        Sha256::digest(target.split_once('?').map_or(target, |(_, query)| query)).into()
    }
}

/// Drops the scheme and authority, and with them any password.
fn origin_form(url: &str) -> &str {
    match url.strip_prefix("http://").or_else(|| url.strip_prefix("https://")) {
        Some(rest) => rest.find(['/', '?']).map_or("/", |at| &rest[at..]),
        None => url,
    }
}

fn without_query_values(target: &str) -> String {
    let Some((path, query)) = target.split_once('?') else { return target.into() };
    // A parameter with no `=` may be a bare token.
    let names = query.split('&').filter_map(|pair| Some(format!("{}=", pair.split_once('=')?.0)));
    format!("{path}?{}", names.collect::<Vec<_>>().join("&"))
}
