//! Reads what an `http` record says.

use std::hash::Hash;

use crate::analysis::findings::ledger::Ledger;
use crate::analysis::findings::wording::quote;
use crate::analysis::secrets::Masker;
use crate::evidence::Http;

pub const EVENT_STREAM: &str = "text/event-stream";
pub const JSON: &str = "application/json";

#[derive(Clone, Copy)]
pub struct Exchange<'a>(pub &'a Http);

impl<'a> Exchange<'a> {
    pub fn status(self) -> u16 {
        self.0.status.unwrap_or_default()
    }

    pub fn is_success(self) -> bool {
        (200..300).contains(&self.status())
    }

    pub fn is(self, method: &str) -> bool {
        self.0.method.as_deref() == Some(method)
    }

    /// Without its query.
    pub fn path(self) -> &'a str {
        self.0.path.as_deref().and_then(|path| path.split('?').next()).unwrap_or_default()
    }

    pub fn request(self, header: &str) -> Option<&'a str> {
        self.0.request_headers.get(header).map(String::as_str)
    }

    pub fn response(self, header: &str) -> Option<&'a str> {
        self.0.response_headers.get(header).map(String::as_str)
    }

    pub fn responds_with(self, media_type: &str) -> bool {
        self.response("content-type").is_some_and(|header| names_type(header, media_type))
    }

    /// A header of the request as a sentence tells it: `Accept: text/html`, or `no Accept header`.
    pub fn sent(self, header: &str, masker: Masker) -> String {
        match self.request(&header.to_ascii_lowercase()) {
            Some(value) => format!("\"{header}: {}\"", quote(value, masker)),
            None => format!("no {header} header"),
        }
    }

    /// Such as `POST example.com/mcp`.
    pub fn describe(self, masker: Masker) -> String {
        let (method, host) = (self.0.method.as_deref(), self.request("host"));
        match method {
            Some(method) => {
                quote(format!("{method} {}{}", host.unwrap_or_default(), self.path()), masker)
            }
            None => "an HTTP request".into(),
        }
    }

    /// The client and the host. A client that starts again has a new session, and the same parties.
    pub fn parties(self, ledger: &mut Ledger) -> impl Hash + Copy + use<'a> {
        let session = self.0.session.as_ref().and_then(|id| ledger.servers.names.session(id));
        (session.and_then(|session| session.client.pid), self.request("host"))
    }
}

/// Whether a `Content-Type` or `Accept` header names a media type.
pub fn names_type(header: &str, media_type: &str) -> bool {
    header.split([',', ';']).any(|part| part.trim().eq_ignore_ascii_case(media_type))
}

/// The host and the path of an absolute URL, the second with no query and no slash at its end.
pub fn host_and_path(url: &str) -> Option<(&str, &str)> {
    let rest = url.split_once("://")?.1.split(['?', '#']).next()?;
    let (host, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    Some((host, path.trim_end_matches('/')))
}
