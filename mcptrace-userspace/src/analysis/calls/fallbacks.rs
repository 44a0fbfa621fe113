//! Holds back a refused or ignored handshake until it is known whether the client fell back to another.
//!
//! The specification has clients try the newer way first: `server/discover` before `initialize`, and a POST of
//! `initialize` before the legacy SSE transport. A try that a good handshake follows is no failure.

use std::time::Duration;

use super::{Call, Outcome};
use crate::evidence::{Message, SessionId, Time, Transport};
use crate::protocol::Kind;

/// How long a client is given to begin another handshake, and a server to answer that one.
const TO_BEGIN: Duration = Duration::from_secs(5);
const TO_ANSWER: Duration = Duration::from_secs(60);
/// With more calls in doubt than this, further ones are taken as they are.
const MAX_HELD: usize = 256;
/// The server knows `server/discover` and refuses the revision. An older way would not help.
const UNSUPPORTED_REVISION: i64 = -32022;

/// Who talked to whom. A client may fall back in a new session, and may start the server again for it.
pub(super) struct Parties {
    pub session: Option<SessionId>,
    pub client: Option<u32>,
    /// A hash of the server's address, or of its command line.
    pub server: Option<u64>,
}

impl Parties {
    fn are(&self, other: &Self) -> bool {
        self.session == other.session
            || self.client == other.client && self.server.is_some() && self.server == other.server
    }
}

struct Held {
    call: Call,
    parties: Parties,
    deadline: Option<Time>,
}

#[derive(Default)]
pub(super) struct Fallbacks(Vec<Held>);

pub(super) fn is_handshake(call: &Call) -> bool {
    call.is("initialize") || call.is("server/discover")
}

/// Whether an older server refused `server/discover` as it refuses any method that it does not know.
pub(super) fn is_plain_refusal(call: &Call) -> bool {
    call.outcome == Some(Outcome::Error)
        && matches!(call.error_code, Some(-32602..=-32600 | -32000))
        && call.is("server/discover")
}

fn deadline(from: Option<Time>, patience: Duration) -> Option<Time> {
    from.map(|time| time.shifted(patience.as_nanos() as i64))
}

impl Fallbacks {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a handshake that has ended may yet turn out to have been only a try.
    pub fn would_hold(&self, call: &Call) -> bool {
        use Outcome::{Cancelled, Error, HttpError, Unanswered};
        let may_be_try = match call.outcome {
            Some(HttpError) if call.is("initialize") => {
                matches!(call.error_code, Some(400 | 404 | 405))
            }
            Some(Error | HttpError | Unanswered | Cancelled) => {
                call.is("server/discover") && call.error_code != Some(UNSUPPORTED_REVISION)
            }
            _ => false,
        };
        may_be_try && self.0.len() < MAX_HELD
    }

    pub fn hold(&mut self, mut call: Call, parties: Parties, now: Option<Time>) -> &Call {
        call.may_fall_back = true;
        self.0.push(Held { call, parties, deadline: deadline(now, TO_BEGIN) });
        &self.0[self.0.len() - 1].call
    }

    /// Takes the body of an HTTP error, and gives up the call that it shows to have failed.
    pub fn read_body(&mut self, body: &Message, error_code: Option<i64>) -> Option<Call> {
        let answers =
            |held: &Held| held.call.session == body.session && held.call.exchange == body.exchange;
        let is_final = body.kind == Kind::Error && error_code == Some(UNSUPPORTED_REVISION);
        Some(self.0.remove(self.0.iter().position(answers).filter(|_| is_final)?).call)
    }

    /// A handshake has been sent, so the tries before it wait for its answer.
    pub fn await_answer(&mut self, parties: &Parties, now: Option<Time>) {
        for held in self.0.iter_mut().filter(|held| held.parties.are(parties)) {
            held.deadline = deadline(now, TO_ANSWER);
        }
    }

    /// A handshake has succeeded. Gives the tries before it, which were no failures.
    pub fn succeed(&mut self, handshake: &Call, parties: &Parties, ended: &mut Vec<Call>) {
        let is_try = |held: &mut Held| {
            held.parties.are(parties)
                && (held.call.is("server/discover") || handshake.transport == Some(Transport::Sse))
        };
        let tries = self.0.extract_if(.., is_try);
        ended.extend(tries.map(|held| Call {
            outcome: Some(Outcome::Fallback),
            lost_server: false,
            ..held.call
        }));
    }

    /// Gives the calls that no good handshake has followed in time, which have failed. With no time, it gives all.
    pub fn expire(&mut self, now: Option<Time>, ended: &mut Vec<Call>) {
        let is_due = |held: &mut Held| now.is_none() || held.deadline < now;
        ended.extend(self.0.extract_if(.., is_due).map(|held| held.call));
    }
}
