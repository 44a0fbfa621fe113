//! The lines of messages and of the calls that they make up.

use super::Renderer;
use super::pen::{Lead, Tone};
use crate::analysis::calls::{Call, Outcome, Role};
use crate::analysis::faults::{explain, loses_message};
use crate::analysis::secrets::readable;
use crate::analysis::show::gist;
use crate::evidence::{Direction, Message};
use crate::output::text;
use crate::protocol::{Fault, json};

/// The characters of captured text on one line.
pub const EXCERPT: usize = 120;

impl Renderer {
    pub(super) fn message(&mut self, seq: u64, message: &Message, role: Role, call: &Call) {
        self.totals.messages += 1;
        if !message.locations.is_empty() {
            return self.found_in_memory(seq, message, call);
        }
        let id = message.id.as_ref().or(call.id.as_ref());
        let lead =
            Lead { seq: Some(seq), time: message.time, session: message.session.as_deref(), id };
        let (tone, mut body) = match role {
            Role::Cancel => (Tone::Warning, self.cancellation(call)),
            Role::Progress => (Tone::Quiet, self.progress(message)),
            _ if message.kind.is_reply() => self.reply(message, call),
            _ if message.id.is_some() => (Tone::Request, self.request(message, call)),
            _ => (Tone::Quiet, self.request(message, call)),
        };
        if role == Role::Retry {
            body += " (retry)";
        }
        if !message.hops.is_empty() {
            let relays: Vec<_> =
                message.hops.iter().take(8).map(|&pid| self.process(Some(pid))).collect();
            body = format!("{body} (via {})", relays.join(", "));
        }
        let arrow = match message.direction {
            Some(Direction::ToServer) => "->",
            Some(Direction::ToClient) => "<-",
            _ => "<>",
        };
        self.pen.line(lead, arrow, tone, format_args!("{body}"));
        self.faults(lead, message);
        if let Some(remark) = remark(role, message) {
            let tone = if role == Role::Orphan { Tone::Bad } else { Tone::Warning };
            self.pen.line(lead, "!!", tone, format_args!("{remark}"));
        }
    }

    /// A name that the traffic chose.
    pub(super) fn name(&self, name: &str) -> String {
        self.masker.excerpt(name.as_bytes(), 64)
    }

    /// Such as `tools/call read_file`.
    pub(super) fn title(&self, call: &Call) -> String {
        call.title(self.masker)
    }

    pub(super) fn request(&self, message: &Message, call: &Call) -> String {
        let mut body = self.title(call);
        if let Some(gist) = gist(message) {
            body.extend([" ", &self.masker.excerpt(gist, EXCERPT)]);
        }
        body
    }

    pub(super) fn reply(&self, message: &Message, call: &Call) -> (Tone, String) {
        let waited = call.time.zip(message.time).filter(|_| call.is_request());
        let latency = waited.map(|(asked, answered)| text::duration(answered.since(asked)));
        let (latency, comma) =
            latency.map_or((String::new(), ""), |time| (format!(" {time}"), ","));
        let code = call.error_code.map(|code| format!(" {code}")).unwrap_or_default();
        match call.outcome {
            None | Some(Outcome::InputRequired) => {
                (Tone::Warning, format!("input required{latency}"))
            }
            Some(Outcome::Ok) => {
                (Tone::Good, format!("ok{latency}{comma} {}", text::size(message.length)))
            }
            Some(Outcome::ToolError) => {
                (Tone::Bad, format!("TOOL ERROR{latency}{}", self.detail(call)))
            }
            Some(Outcome::Fallback) => (
                Tone::Quiet,
                format!(
                    "not supported{latency}; an older server, so a client falls back to initialize"
                ),
            ),
            Some(Outcome::Malformed) => (
                Tone::Bad,
                format!("MALFORMED{latency} {}", self.masker.excerpt(message.bytes(), EXCERPT)),
            ),
            _ => (Tone::Bad, format!("ERROR{code}{latency}{}", self.detail(call))),
        }
    }

    fn detail(&self, call: &Call) -> String {
        let quoted =
            |text: &String| format!(" \"{}\"", self.masker.excerpt(text.as_bytes(), EXCERPT));
        call.detail.as_ref().map(quoted).unwrap_or_default()
    }

    fn cancellation(&self, call: &Call) -> String {
        let waited = call.waited.map(|waited| format!(" after {}", text::duration(waited)));
        format!("cancelled{}{}", waited.unwrap_or_default(), self.detail(call))
    }

    fn progress(&self, message: &Message) -> String {
        let mut body = String::from("progress");
        for (before, name) in [(" ", "progress"), ("/", "total"), (" ", "message")] {
            if let Some(value) =
                json::get(message.bytes(), &["params", name]).filter(|value| *value != b"null")
            {
                body.extend([before, &self.masker.excerpt(value, EXCERPT)]);
            }
        }
        body
    }

    fn faults(&mut self, lead: Lead, message: &Message) {
        for fault in &message.faults {
            let noun = if message.kind.is_reply() { "reply" } else { message.kind.as_str() };
            let tone = if loses_message(fault) { Tone::Bad } else { Tone::Warning };
            let place = match fault {
                Fault::InvalidUtf8 | Fault::LoneSurrogate => self.bad_bytes(message.bytes(), fault),
                Fault::Other(code) => Some(self.name(code)),
                _ => None,
            };
            let place = place.map(|place| format!(": {place}")).unwrap_or_default();
            self.pen.line(lead, "!!", tone, format_args!("{noun} {}{place}", explain(fault)));
        }
    }

    /// The first bytes that are at fault, with where they are. Their neighbours could be part of a secret.
    fn bad_bytes(&self, bytes: &[u8], fault: &Fault) -> Option<String> {
        let (at, length) = if *fault == Fault::InvalidUtf8 {
            let at = str::from_utf8(bytes).err()?.valid_up_to();
            (at, bytes[at..].iter().take(8).take_while(|byte| !byte.is_ascii()).count())
        } else {
            (lone_surrogate(bytes)?, 6)
        };
        Some(format!("{} at byte {at}", readable(bytes.get(at..at + length)?)))
    }

    /// Counts a call, and shows an end that no message showed.
    pub(super) fn ended(&mut self, call: &Call) {
        self.totals.count(call);
        let waited = call.waited.map_or("an unknown time".into(), text::duration);
        let (tone, body) = match call.outcome {
            _ if call.from_memory => return,
            Some(Outcome::Unanswered) if call.ending.is_some() => {
                (Tone::Bad, format!("unanswered for {waited} when its stream closed"))
            }
            Some(Outcome::Unanswered) => {
                (Tone::Warning, format!("unanswered for {waited} when the capture ended"))
            }
            Some(Outcome::Unknown) => {
                (Tone::Warning, format!("no reply seen in {waited}, but it may have been missed"))
            }
            _ => return,
        };
        let time = call.time.zip(call.waited).map(|(time, waited)| {
            crate::evidence::Time(time.0.saturating_add(waited.as_nanos() as i64))
        });
        let title = self.title(call);
        self.pen.line(Lead { time, ..Lead::of(call) }, "..", tone, format_args!("{body}: {title}"));
    }
}

/// What is odd about a message's place in its call.
fn remark(role: Role, message: &Message) -> Option<&'static str> {
    Some(match role {
        Role::Request { clash: Some(_), .. } => "this id is already in use by an open call",
        Role::Reply { retyped: true } if message.id.as_ref()?.is_string() => {
            "the id changed type: a number in the request, a string in the reply; some clients will drop it"
        }
        Role::Reply { retyped: true } => {
            "the id changed type: a string in the request, a number in the reply; some clients will drop it"
        }
        Role::Duplicate { .. } => "duplicate reply: this call was answered already",
        Role::Orphan => "response to nothing: no request with this id was seen open",
        _ => return None,
    })
}

/// Where the first escape for half of a surrogate pair stands alone.
fn lone_surrogate(text: &[u8]) -> Option<usize> {
    static ESCAPE: std::sync::LazyLock<regex::bytes::Regex> = std::sync::LazyLock::new(|| {
        regex::bytes::Regex::new(r"(?i-u)\\\\|\\ud[89ab]..\\ud[c-f]..|\\ud[89a-f]..")
            .expect("the pattern is valid")
    });
    ESCAPE.find_iter(text).find(|escape| escape.len() == 6).map(|escape| escape.start())
}
