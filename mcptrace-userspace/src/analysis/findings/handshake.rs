//! What the two ends of a session agreed, and the rules on keeping to it.

use super::claim::Claim;
use super::ledger::Ledger;
use super::protocol;
use super::rules::{Level, Rule};
use super::seen::{Agreed, Revision, Seen};
use super::wording::{detail, quote};
use crate::analysis::calls::{Call, Outcome, Role};
use crate::analysis::recent::Recent;
use crate::evidence::{Direction, Header, SessionId};
use crate::protocol::{json, mcp};

/// The first revision with no handshake. Revisions are dates, so they compare as text.
const STATELESS: &str = "2026-07-28";

/// The start of a request's method, the capability that its receiver must declare, and the revision that brought
/// that capability. Notifications are not held to this: the official servers log without declaring it.
const NEEDS: [(&str, &[&str], &str); 10] = [
    ("tools/", &["tools"], ""),
    ("prompts/", &["prompts"], ""),
    ("resources/", &["resources"], ""),
    ("resources/subscribe", &["resources", "subscribe"], ""),
    ("logging/", &["logging"], ""),
    ("completion/", &["completions"], "2025-03-26"),
    ("sampling/", &["sampling"], ""),
    ("roots/", &["roots"], ""),
    ("elicitation/", &["elicitation"], "2025-06-18"),
    ("tasks/", &["tasks"], "2025-11-25"),
];

/// Which rows of [`NEEDS`] one end meets, and the `seq` of the message that says so.
#[derive(Clone, Copy)]
struct Declared {
    meets: [bool; NEEDS.len()],
    seq: u64,
}

impl Declared {
    fn read(capabilities: Option<&[u8]>, seq: u64) -> Option<Self> {
        let capabilities = capabilities?;
        let has = |path| {
            json::get(capabilities, path).is_some_and(|value| value != b"false" && value != b"null")
        };
        Some(Self { meets: NEEDS.map(|(_, path, _)| has(path)), seq })
    }
}

#[derive(Default)]
struct Handshake {
    revision: Option<String>,
    client: Option<Declared>,
    server: Option<Declared>,
    agreed: Agreed,
}

#[derive(Default)]
pub struct Handshakes(Recent<Option<SessionId>, Handshake, 16384>);

impl Handshakes {
    pub fn message(&mut self, seen: Seen, ledger: &mut Ledger) -> Agreed {
        let session = self.0.or_default(&seen.message.session);
        session.agreed.from_start |= ledger.at.input.header().is_some_and(Header::is_from_start);
        match seen.role {
            Role::Request { .. } | Role::Retry => session.request(seen, ledger),
            Role::Reply { .. } => session.reply(seen, ledger),
            _ => {}
        }
        Agreed { revision: session.revision.as_deref().and_then(Revision::parse), ..session.agreed }
    }

    pub fn ended(&mut self, call: &Call, ledger: &mut Ledger) {
        ended(call, ledger);
    }
}

impl Handshake {
    fn is_stateless(&self) -> bool {
        self.revision.as_deref() >= Some(STATELESS)
    }

    fn request(&mut self, seen: Seen, ledger: &mut Ledger) {
        let bytes = seen.message.bytes();
        if seen.call.is("initialize") {
            let client = Declared::read(json::get(bytes, &["params", "capabilities"]), seen.seq);
            *self = Self {
                client,
                agreed: Agreed { from_start: true, ..Agreed::default() },
                ..Self::default()
            };
            return;
        }
        self.agreed.from_start |= seen.call.is("server/discover");
        if self.agreed.unique_ids_since.is_none() {
            self.client = Declared::read(mcp::request_meta(bytes, "clientCapabilities"), seen.seq)
                .or(self.client);
        }
        let method = seen.message.method.as_deref().unwrap_or_default();
        match seen.message.direction {
            Some(Direction::ToClient) if self.is_stateless() => {
                self.wrong_revision(seen, method, ledger)
            }
            Some(Direction::ToClient) => {
                self.require(seen, method, ("client", self.client), ledger)
            }
            Some(Direction::ToServer) => {
                self.require(seen, method, ("server", self.server), ledger)
            }
            _ => {}
        }
    }

    fn reply(&mut self, seen: Seen, ledger: &mut Ledger) {
        let result = |name| json::get(seen.message.bytes(), &["result", name]);
        match (seen.call.method.as_deref(), seen.call.outcome) {
            (Some("initialize"), Some(Outcome::Ok)) => {
                self.server = Declared::read(result("capabilities"), seen.seq);
                self.revision = result("protocolVersion")
                    .and_then(json::string)
                    .map(|revision| quote(&*revision, ledger.masker));
                self.agreed.unique_ids_since = Some(seen.seq).filter(|_| !self.is_stateless());
                if self.revision.is_none() || self.server.is_none() {
                    ledger.add(seen.claim(Rule::HandshakeFailed), (), |_| {
                        "The result of initialize lacks its protocolVersion or its capabilities, so clients refuse it.".into()
                    });
                }
            }
            (Some("server/discover"), Some(Outcome::Ok)) => {
                self.server = Declared::read(result("capabilities"), seen.seq);
                self.revision = Some(STATELESS.into());
            }
            // The call is still open: the server asks for input, in place of sending requests of its own.
            (_, None) => {
                for (_, request) in json::members(result("inputRequests").unwrap_or_default()) {
                    let method = json::get_string(request, &["method"]).unwrap_or_default();
                    self.require(seen, &method, ("client", self.client), ledger);
                }
            }
            _ => {}
        }
    }

    fn require(
        &self,
        seen: Seen,
        method: &str,
        (end, declared): (&str, Option<Declared>),
        ledger: &mut Ledger,
    ) {
        let Some(declared) = declared else { return };
        let mut unmet = NEEDS
            .iter()
            .zip(declared.meets)
            .filter(|((start, ..), met)| method.starts_with(start) && !met);
        let Some(((start, path, since), _)) = unmet.next() else { return };
        match *start {
            // Completion is older than its capability, and tasks became an extension.
            "completion/" if self.revision.as_deref() < Some(since) => {}
            "tasks/" if self.is_stateless() => {}
            _ if self.revision.as_deref().is_some_and(|revision| revision < *since) => {
                self.wrong_revision(seen, method, ledger)
            }
            _ => {
                ledger.add(seen.claim(Rule::MissingCapability).after(declared.seq), path, |masker| {
                    format!("The method {} was used, but the {end} did not declare the {} capability.", quote(method, masker), path.join("."))
                });
            }
        }
    }

    fn wrong_revision(&self, seen: Seen, method: &str, ledger: &mut Ledger) {
        ledger.add(seen.claim(Rule::WrongRevision), method, |masker| {
            format!(
                "The request {} was sent, which revision {} does not have.",
                quote(method, masker),
                self.revision.as_deref().unwrap_or("?")
            )
        });
    }
}

fn ended(call: &Call, ledger: &mut Ledger) {
    let confidence = match call.method.as_deref() {
        Some("initialize") => Level::High,
        // A client may try again with another revision.
        Some("server/discover") if call.outcome == Some(Outcome::Error) => Level::Medium,
        _ => return,
    };
    let claim = Claim::of_call(Rule::HandshakeFailed, call)
        .confidence(confidence)
        .explains_call(&[Rule::Unanswered]);
    let code = call.error_code.map(|code| format!(" {code}")).unwrap_or_default();
    let (claim, what) = match call.outcome {
        Some(Outcome::Error) => (claim, format!("was refused with error{code}")),
        Some(Outcome::HttpError) if call.error_code != Some(401) => {
            (claim, format!("was refused with HTTP status{code}"))
        }
        Some(Outcome::Malformed) => (claim, "got a reply that clients cannot read".into()),
        _ if protocol::is_hung(call) => (claim.by_absence(), "had no reply seen".into()),
        _ => return,
    };
    ledger.add(claim, (), |masker| {
        format!("The handshake failed: {} {what}{}.", call.title(masker), detail(call, masker))
    });
}
