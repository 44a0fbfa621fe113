//! The rules on secrets: where they appear, and where they travel.

use foldhash::HashMap;

use super::claim::Claim;
use super::ledger::Ledger;
use super::rules::{Level, Rule};
use super::seen::{Rules, Seen};
use super::servers::Server;
use super::wording::quote;
use crate::analysis::envelope::Citation;
use crate::analysis::secrets::{self, Certainty, Masker, Secret, readable};
use crate::analysis::show::captured;
use crate::evidence::{Direction, Entry, GapReason, Record, Time};

/// A secret is looked for by this many of its last bytes; tokens of one provider share their first.
/// A shorter one would turn up by chance, and is not followed.
const TAIL: usize = 6;
const MAX_FOLLOWED: usize = 20_000;
const MAX_ALIKE: usize = 16;
/// Of a longer secret, only the end is kept.
const MAX_LENGTH: usize = 256;

struct Followed {
    spelling: Vec<u8>,
    kind: String,
    certainty: Certainty,
    /// The result that brought it. `None` where the client had it first.
    origin: Option<Origin>,
}

type Origin = (Server, Citation, Option<Time>);

#[derive(Default)]
pub struct Leaks {
    followed: HashMap<[u8; TAIL], Vec<Followed>>,
}

impl Rules for Leaks {
    fn event(&mut self, entry: &Entry, ledger: &mut Ledger) {
        stray(entry, ledger);
    }

    fn message(&mut self, seen: Seen, ledger: &mut Ledger) {
        let (message, call) = (seen.message, seen.call);
        let outward = message
            .direction
            .as_ref()
            .map_or(!message.kind.is_reply(), |way| *way == Direction::ToServer);
        if outward && !self.followed.is_empty() {
            self.forwarded(seen, ledger);
        }
        let rule = if outward { Rule::SecretInRequest } else { Rule::SecretInResult };
        for secret in credentials(message.bytes()) {
            ledger.add(
                graded(seen.claim(rule), &secret),
                (&secret.kind, &call.method, &call.name),
                |masker| {
                    format!(
                        "{} holds {}.",
                        seen.describe(masker),
                        describe(&secret.kind, secret.certainty, masker)
                    )
                },
            );
            if let Some(server) = ledger.servers.of(&seen.message.session) {
                let origin = || (server, ledger.cite(seen.seq), message.time);
                self.follow(&secret, (!outward).then(origin), ledger);
            }
        }
    }
}

impl Leaks {
    fn follow(&mut self, secret: &Secret, origin: Option<Origin>, ledger: &mut Ledger) {
        let escaped = serde_json::Value::from(&*secret.value).to_string();
        for spelling in [secret.value.as_bytes(), &escaped.as_bytes()[1..escaped.len() - 1]] {
            let spelling = &spelling[spelling.len().saturating_sub(MAX_LENGTH)..];
            let Some(tail) = spelling.last_chunk() else { continue };
            let alike = self.followed.get(tail).map_or(&[][..], Vec::as_slice);
            if alike.iter().any(|known| known.spelling == spelling) {
                continue;
            }
            if alike.len() >= MAX_ALIKE || self.followed.len() >= MAX_FOLLOWED {
                let warning = "there are too many secrets to follow them all between servers";
                return ledger.limit_reached(GapReason::SecretLimit, warning);
            }
            let (kind, certainty, origin) = (secret.kind.clone(), secret.certainty, origin.clone());
            self.followed.entry(*tail).or_default().push(Followed {
                spelling: spelling.into(),
                kind,
                certainty,
                origin,
            });
        }
    }

    /// Looks for the value itself, since whoever passes a secret on need not label it.
    fn forwarded(&self, seen: Seen, ledger: &mut Ledger) {
        let Some(to) = ledger.servers.of(&seen.message.session) else { return };
        let bytes = seen.message.bytes();
        for (start, tail) in bytes.array_windows::<TAIL>().enumerate() {
            for secret in self.followed.get(tail).into_iter().flatten() {
                let Some((from, at, came)) = &secret.origin else { continue };
                // Captures that overlap in time are still read one after the other.
                if seen.message.time < *came
                    || !bytes[..start + TAIL].ends_with(&secret.spelling)
                    || ledger.servers.same(from, &to)
                {
                    continue;
                }
                let confidence = if secret.certainty == Certainty::Recognised {
                    Level::High
                } else {
                    Level::Medium
                };
                ledger.add(
                    seen.claim(Rule::SecretForwarded).citing(at).confidence(confidence),
                    &secret.spelling,
                    |masker| {
                        let what = describe(&secret.kind, secret.certainty, masker);
                        format!(
                            "{} passes to {} {what} that came from {}.",
                            seen.describe(masker),
                            to.describe(masker),
                            from.describe(masker)
                        )
                    },
                );
            }
        }
    }
}

/// Secrets in noise, fragments and error pages.
fn stray(entry: &Entry, ledger: &mut Ledger) {
    let (session, direction) = match &entry.record {
        Record::Noise(noise) => (&noise.session, &noise.direction),
        Record::Fragment(piece) => (&piece.session, &piece.direction),
        Record::HttpError(page) => (&page.session, &None),
        _ => return,
    };
    let rule = if *direction == Some(Direction::ToServer) {
        Rule::SecretInRequest
    } else {
        Rule::SecretInResult
    };
    for secret in credentials(captured(&entry.record).unwrap_or_default()) {
        ledger.add(
            graded(Claim::new(rule, session, [entry.seq]), &secret),
            &secret.kind,
            |masker| {
                format!(
                    "Text that is no whole message holds {}.",
                    describe(&secret.kind, secret.certainty, masker)
                )
            },
        );
    }
}

/// The secrets that are probably credentials. Far more is masked.
fn credentials(bytes: &[u8]) -> impl Iterator<Item = Secret> {
    secrets::find(&readable(bytes))
        .into_iter()
        .filter(|secret| secret.certainty >= Certainty::Probable)
}

fn graded(claim: Claim, secret: &Secret) -> Claim {
    if secret.certainty == Certainty::Recognised {
        claim
    } else {
        claim.severity(Level::Medium).confidence(Level::Medium)
    }
}

fn describe(kind: &str, certainty: Certainty, masker: Masker) -> String {
    if certainty == Certainty::Recognised {
        format!("a credential ({kind})")
    } else {
        format!("a value under the key \"{}\"", quote(kind, masker))
    }
}
