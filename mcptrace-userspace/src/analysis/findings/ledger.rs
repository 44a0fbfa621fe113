//! Collects findings, so that a fault that happens a million times is one row.

use std::hash::{BuildHasher, Hash};

use foldhash::HashMap;
use foldhash::quality::RandomState;
use serde::Serialize;

use super::rules::{Level, Rule};
use crate::analysis::envelope::{Citation, Context};
use crate::analysis::provenance::Provenance;
use crate::analysis::secrets::Masker;
use crate::evidence::{GapReason, SessionId};

/// For each rule, so that a flood under one cannot hide another.
const MAX_FINDINGS: usize = 10_000;
const MAX_CITATIONS: usize = 20;

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub rule: Rule,
    pub severity: Level,
    /// Anything below high is a candidate, and its summary says so.
    pub confidence: Level,
    /// Of the first time that it happened.
    pub summary: String,
    pub advice: &'static str,
    pub session: Option<SessionId>,
    pub count: u64,
    /// The first records that it rests on.
    pub evidence: Vec<Citation>,
    #[serde(skip)]
    rests_on_absence: bool,
}

/// One occurrence, before it is described.
pub struct Claim {
    rule: Rule,
    severity: Level,
    confidence: Level,
    rests_on_absence: bool,
    session: Option<SessionId>,
    evidence: Vec<Citation>,
}

impl Claim {
    pub fn new(
        rule: Rule,
        session: &Option<SessionId>,
        input: &Provenance,
        seqs: impl IntoIterator<Item = u64>,
    ) -> Self {
        let evidence = seqs.into_iter().map(|seq| input.cite(seq)).collect();
        Self {
            rule,
            severity: rule.severity(),
            confidence: Level::High,
            rests_on_absence: false,
            session: session.clone(),
            evidence,
        }
    }

    pub fn severity(self, severity: Level) -> Self {
        Self { severity, ..self }
    }

    pub fn confidence(self, confidence: Level) -> Self {
        Self { confidence, ..self }
    }

    /// It holds only if the evidence missed nothing.
    pub fn by_absence(self) -> Self {
        Self { rests_on_absence: true, ..self }
    }

    pub fn after(mut self, earlier: &Citation) -> Self {
        self.evidence.insert(0, earlier.clone());
        self
    }
}

#[derive(Default)]
pub struct Ledger {
    pub masker: Masker,
    pub ignored: Vec<Rule>,
    findings: Vec<Finding>,
    /// The findings of the present input, by what makes two occurrences the same.
    index: HashMap<u64, usize>,
    per_rule: HashMap<Rule, usize>,
    hasher: RandomState,
    left_out: u64,
}

impl Ledger {
    pub fn hash(&self, value: impl Hash) -> u64 {
        self.hasher.hash_one(value)
    }

    /// Occurrences of one rule in one session are one finding where their `subject` is the same.
    /// Returns the finding's place, for [`Self::amend`].
    pub fn add(
        &mut self,
        claim: Claim,
        subject: impl Hash,
        summary: impl FnOnce(Masker) -> String,
    ) -> Option<usize> {
        if self.ignored.contains(&claim.rule) {
            return None;
        }
        let key = self.hash((
            claim.rule,
            claim.severity as u8,
            claim.confidence as u8,
            &claim.session,
            subject,
        ));
        if let Some(&place) = self.index.get(&key) {
            let finding = &mut self.findings[place];
            finding.count += 1;
            for citation in claim.evidence {
                if finding.evidence.len() < MAX_CITATIONS && !finding.evidence.contains(&citation) {
                    finding.evidence.push(citation);
                }
            }
            return Some(place);
        }
        let held = self.per_rule.entry(claim.rule).or_default();
        if *held >= MAX_FINDINGS {
            self.left_out += 1;
            return None;
        }
        *held += 1;
        let Claim { rule, severity, confidence, rests_on_absence, session, evidence } = claim;
        let (summary, advice) = (summary(self.masker), rule.advice());
        self.findings.push(Finding {
            rule,
            severity,
            confidence,
            summary,
            advice,
            session,
            count: 1,
            evidence,
            rests_on_absence,
        });
        self.index.insert(key, self.findings.len() - 1);
        Some(self.findings.len() - 1)
    }

    pub fn amend(&mut self, place: usize) -> &mut Finding {
        &mut self.findings[place]
    }

    /// Ends an input. Where it has holes, what rests on a message's absence is no longer fact.
    pub fn close(&mut self, has_holes: bool) {
        for (_, place) in self.index.drain() {
            let finding = &mut self.findings[place];
            if has_holes && finding.rests_on_absence {
                finding.confidence = Level::Low;
                finding.summary +=
                    " The evidence is incomplete, so the rest may only have been missed.";
            }
        }
    }

    /// The gravest and surest first.
    pub fn finish(mut self, context: &mut Context) -> Vec<Finding> {
        if self.left_out > 0 {
            context.partial(
                GapReason::FindingLimit,
                format!(
                    "a rule has more than {MAX_FINDINGS} findings; {} occurrences are left out",
                    self.left_out
                ),
            );
        }
        for finding in self.findings.iter_mut().filter(|finding| finding.confidence < Level::High) {
            finding.summary.insert_str(0, "Candidate: ");
        }
        self.findings
            .sort_by_key(|finding| std::cmp::Reverse((finding.severity, finding.confidence)));
        self.findings
    }
}
