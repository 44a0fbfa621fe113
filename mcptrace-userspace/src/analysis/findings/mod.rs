//! Conclusions that point at their records. `docs/findings.md` lists the rules.

mod handshake;
mod leaks;
mod ledger;
mod protocol;
mod rules;
mod servers;
#[cfg(test)]
mod tests;
mod tools;

use serde::Deserialize;

pub use ledger::Finding;
use ledger::Ledger;
pub use rules::{Level, Rule};

use super::calls::{Call, Role, Step};
use super::envelope::{Context, Envelope, Page};
use super::feed::{Analyser, walk};
use super::inputs::Input;
use super::provenance::Provenance;
use super::secrets::Masker;
use crate::evidence::{Entry, GapReason, Message, Record, Source};

#[derive(Clone, Debug, Default, schemars::JsonSchema, Deserialize)]
#[serde(default)]
pub struct Query {
    /// Leave out these rules
    pub ignore: Vec<Rule>,
    #[serde(flatten)]
    pub page: Page,
}

/// The findings, the gravest first. `scope.worst` is the highest severity on any page.
pub fn check(
    inputs: &mut [Input],
    query: &Query,
    masker: Masker,
) -> anyhow::Result<Envelope<Vec<Finding>>> {
    super::inputs::sort_by_time(inputs);
    let mut checker = Checker::new(masker, &query.ignore);
    let mut context = walk(inputs, &mut checker)?;
    let findings = checker.finish(&mut context);
    let context = context
        .with("worst", findings.first().map(|finding| finding.severity))
        .with("ignored", &query.ignore);
    Ok(Envelope::list(findings, query.page, context))
}

/// Whether a result has a finding this grave, on any of its pages.
pub fn reaches(result: &Envelope<Vec<Finding>>, severity: Level) -> bool {
    let worst = result.context.scope.get("worst").and_then(|worst| Level::deserialize(worst).ok());
    worst >= Some(severity)
}

/// A message, with all that a rule needs to know of it.
#[derive(Clone, Copy)]
struct Seen<'a> {
    input: &'a Provenance,
    seq: u64,
    message: &'a Message,
    role: Role,
    call: &'a Call,
}

impl Seen<'_> {
    /// A claim that cites the message, after the request that it belongs to.
    fn claim(&self, rule: Rule) -> ledger::Claim {
        let request = Some(self.call.seq).filter(|&seq| seq != self.seq);
        ledger::Claim::new(
            rule,
            &self.message.session,
            self.input,
            request.into_iter().chain([self.seq]),
        )
    }

    /// Such as `the reply to tools/call echo (id 7)`.
    fn describe(&self, masker: Masker) -> String {
        match (self.message.kind.is_reply(), self.call.is_request()) {
            (true, true) => format!("The reply to {}", named(self.call, masker)),
            (true, false) => format!("A {}", named(self.call, masker)),
            (false, _) => format!("The {} {}", self.message.kind, named(self.call, masker)),
        }
    }
}

/// Such as `tools/call echo (id 7)`.
fn named(call: &Call, masker: Masker) -> String {
    let id = call.id.as_ref().map(|id| format!(" (id {})", quote(id.token(), masker)));
    call.title(masker) + &id.unwrap_or_default()
}

/// Captured text, for a sentence.
fn quote(text: impl AsRef<[u8]>, masker: Masker) -> String {
    masker.excerpt(text.as_ref(), 100)
}

#[derive(Default)]
pub struct Checker {
    ledger: Ledger,
    servers: servers::Servers,
    protocol: protocol::Protocol,
    handshakes: handshake::Handshakes,
    tools: tools::Tools,
    leaks: leaks::Leaks,
    /// The `seq` that should come next, whether records are missing, and whether the last was the summary.
    next: u64,
    has_holes: bool,
    sealed: bool,
    from_memory: bool,
}

impl Checker {
    pub fn new(masker: Masker, ignored: &[Rule]) -> Self {
        let mut checker = Self::default();
        (checker.ledger.masker, checker.ledger.ignored) = (masker, ignored.into());
        checker
    }

    pub fn add_call(&mut self, input: &Provenance, call: &Call) {
        if call.is_request() && !call.from_memory {
            protocol::ended(input, call, &mut self.ledger);
            handshake::ended(input, call, &mut self.ledger);
        }
    }

    pub fn finish(self, context: &mut Context) -> Vec<Finding> {
        if self.from_memory {
            context.warnings.push("memory holds no sessions, times or framing, so only the rules on secrets and tools apply to it".into());
        }
        if self.leaks.overflowed {
            context.partial(
                GapReason::SecretLimit,
                "there are too many secrets to follow them all between servers",
            );
        }
        self.ledger.finish(context)
    }
}

impl Analyser for Checker {
    fn begin(&mut self, input: &Provenance) -> anyhow::Result<()> {
        (self.protocol, self.handshakes, self.next, self.has_holes) = Default::default();
        self.from_memory |= input.source() == Some(&Source::Dump);
        Ok(())
    }

    fn record(&mut self, input: &Provenance, entry: &Entry, step: Step) -> anyhow::Result<()> {
        // Not the input's coverage: a file that was only reformatted fails its hash and lacks nothing.
        self.has_holes |= entry.seq != self.next || matches!(entry.record, Record::Gap(_));
        (self.next, self.sealed) =
            (entry.seq.wrapping_add(1), matches!(entry.record, Record::Summary(_)));
        let (Record::Message(message), Some(call)) = (&entry.record, step.call) else {
            self.servers.learn(input, &entry.record);
            self.protocol.event(input, entry, &mut self.ledger);
            leaks::stray(input, entry, &mut self.ledger);
            return Ok(());
        };
        let seen = Seen { input, seq: entry.seq, message, role: step.role, call };
        if !call.from_memory {
            let agreed = self.handshakes.message(seen, &mut self.ledger);
            protocol::message(seen, agreed, &mut self.ledger);
        }
        self.tools.message(seen, &self.servers, &mut self.ledger);
        self.leaks.message(seen, &self.servers, &mut self.ledger);
        Ok(())
    }

    fn call(&mut self, input: &Provenance, call: Call) -> anyhow::Result<()> {
        self.add_call(input, &call);
        Ok(())
    }

    fn end(&mut self, _: &Provenance) -> anyhow::Result<()> {
        self.ledger.close(self.has_holes || !self.sealed);
        Ok(())
    }
}
