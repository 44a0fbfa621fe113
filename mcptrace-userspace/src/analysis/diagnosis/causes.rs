//! Picks the causes: what a call or a process that failed, was slow or hung rests on.
//!
//! Healthy programs miss files, are refused connections and wait all the time. So where there is MCP traffic to show
//! what went wrong, each trouble gets the one anomaly that explains it best, and all other anomalies are no cause.

use std::collections::{HashMap, HashSet};

use serde::Serialize;
use serde_with::skip_serializing_none;

use super::anomalies::{Anomaly, Focus, Kind, Subject};
use super::rows::Origin;
use super::troubles::{Symptom, Trouble, Troubles};
use crate::analysis::findings::{Finding, Level, Rule};
use crate::analysis::masked::{Masked, masked};
use crate::analysis::secrets::Masker;
use crate::evidence::SessionId;

/// A process that lives on after more missing files than this was only looking for optional ones.
const MAX_MISSING: usize = 3;

#[skip_serializing_none]
#[derive(Debug, Serialize)]
pub struct Cause {
    pub focus: Focus,
    pub summary: Masked,
    /// The MCP server that it concerns.
    pub server: Option<Masked>,
    /// What failed, was slow or hung because of it.
    pub effect: Option<Masked>,
    /// Where `check` has a finding for it: that rule, and its advice.
    pub rule: Option<Rule>,
    pub advice: Option<Masked>,
    #[serde(flatten)]
    pub origin: Origin,
}

impl From<&Anomaly> for Cause {
    fn from(anomaly: &Anomaly) -> Self {
        let (focus, summary, origin) =
            (anomaly.focus, anomaly.summary.clone(), anomaly.origin.clone());
        Self { focus, summary, server: None, effect: None, rule: None, advice: None, origin }
    }
}

pub fn of(
    anomalies: Vec<Anomaly>,
    troubles: &Troubles,
    findings: &[Finding],
    masker: Masker,
) -> Vec<Cause> {
    if !troubles.has_mcp {
        return of_plain_processes(&anomalies, troubles);
    }
    let by_subject = anomalies
        .iter()
        .enumerate()
        .flat_map(|(index, anomaly)| anomaly.subjects.iter().map(move |subject| (subject, index)));
    let mut picker = Picker {
        anomalies: &anomalies,
        by_subject: by_subject.collect(),
        troubles,
        masker,
        causes: Vec::new(),
        used: HashSet::new(),
        told: HashSet::new(),
        explained: HashSet::new(),
    };
    let troubled: HashSet<_> = troubles.list.iter().map(|trouble| &trouble.session).collect();
    let findings =
        findings.iter().filter(|finding| is_fault(finding, troubled.contains(&finding.session)));
    let findings: Vec<_> = findings.collect();
    let first_of_session: HashMap<_, _> =
        findings.iter().rev().map(|&it| (&it.session, it)).collect();
    let at_start =
        |symptom| move |trouble: &&Trouble| trouble.is_at_start && trouble.symptom == symptom;
    let failed_starts: HashSet<_> =
        troubles.list.iter().filter(at_start(Symptom::Failed)).map(|it| &it.session).collect();
    // A server that is slow to start and then crashes has one trouble, not two.
    let is_redundant = |trouble: &&Trouble| {
        at_start(Symptom::Stalled)(trouble) && failed_starts.contains(&trouble.session)
    };
    for trouble in
        troubles.list.iter().filter(|trouble| trouble.session.is_some() && !is_redundant(trouble))
    {
        picker.explain(trouble, first_of_session.get(&trouble.session).copied());
    }
    findings.into_iter().for_each(|finding| picker.add_finding(finding));
    for (index, anomaly) in anomalies.iter().enumerate().filter(|(_, anomaly)| anomaly.is_stuck) {
        picker.causes.extend(picker.used.insert(index).then(|| anomaly.into()));
    }
    // A client that fails because its servers did needs no cause of its own.
    for trouble in troubles.list.iter().filter(|trouble| trouble.session.is_none()) {
        if picker.causes.is_empty() {
            picker.explain(trouble, None);
        }
    }
    picker.causes
}

/// With no MCP traffic, nothing shows what went wrong but that the user asked. All that is unusual is then a cause.
fn of_plain_processes(anomalies: &[Anomaly], troubles: &Troubles) -> Vec<Cause> {
    let mut missing = HashMap::<u32, usize>::new();
    for anomaly in anomalies.iter().filter(|anomaly| anomaly.kind == Kind::Missing) {
        anomaly.origin.pids.iter().for_each(|pid| *missing.entry(*pid).or_default() += 1);
    }
    let matters = |pid: &u32| missing[pid] <= MAX_MISSING || troubles.failed.get(pid).is_some();
    let is_cause = |anomaly: &&Anomaly| match anomaly.kind {
        Kind::Probe => false,
        Kind::Missing => anomaly.origin.pids.iter().any(matters),
        _ => true,
    };
    anomalies.iter().filter(is_cause).map(Cause::from).collect()
}

/// Whether a finding says why something failed. `is_troubled`: whether a call or the server of its session did.
fn is_fault(finding: &Finding, is_troubled: bool) -> bool {
    use Rule::{InvisibleCharacters, ModelInstructions, StderrBlocked, ToolChanged, ToolCollision};
    // That a server never started is told even where it is not sure that a server was meant.
    let never_started =
        matches!(finding.rule, Rule::SpawnFailed | Rule::ConnectionFailed | Rule::TlsFailed);
    let is_sure =
        never_started || finding.severity == Level::High && finding.confidence == Level::High;
    finding.caused_by.is_none()
        && (is_sure || finding.severity == Level::Medium && is_troubled && finding.session.is_some())
        // The first four are risks and break nothing. The last is a wait, which says more as an anomaly.
        && !matches!(finding.rule, ToolChanged | ToolCollision | InvisibleCharacters | ModelInstructions | StderrBlocked)
}

/// Whether a finding says no more than that a call had no answer.
fn is_mere_silence(finding: &Finding) -> bool {
    matches!(finding.rule, Rule::Unanswered | Rule::TimedOut | Rule::HandshakeFailed)
}

struct Picker<'a> {
    anomalies: &'a [Anomaly],
    by_subject: HashMap<&'a Subject, usize>,
    troubles: &'a Troubles,
    masker: Masker,
    causes: Vec<Cause>,
    /// The anomalies that are a cause already.
    used: HashSet<usize>,
    /// Each server's place and what has been said of it, so that one that was started again is told once.
    told: HashSet<(&'a Masked, String)>,
    explained: HashSet<&'a SessionId>,
}

impl<'a> Picker<'a> {
    /// `finding` is the gravest of the trouble's session.
    fn explain(&mut self, trouble: &'a Trouble, finding: Option<&Finding>) {
        let suspects = trouble.suspects.iter().filter_map(|subject| self.by_subject.get(subject));
        let weighed =
            suspects.filter_map(|&index| Some((weight(&self.anomalies[index], trouble)?, index)));
        // Of equals, the latest.
        let Some((_, index)) = weighed.max_by_key(|(weight, _)| *weight) else { return };
        let anomaly = &self.anomalies[index];
        let finding = finding.filter(|finding| !is_mere_silence(finding));
        if anomaly.kind == Kind::IdleWait && finding.is_some() {
            return;
        }
        self.explained.extend(&trouble.session);
        let is_first_use = self.used.insert(index);
        let server = self.server(&trouble.session);
        if !self.is_new(&trouble.session, &anomaly.summary) || !is_first_use && server.is_none() {
            return;
        }
        let (effect, summary) =
            (finding.map(|it| self.masker.whole(&it.summary)), &anomaly.summary);
        self.causes.push(Cause {
            summary: server
                .as_ref()
                .map_or(summary.clone(), |name| masked!("{name}: {summary}", name, summary)),
            server,
            effect: effect.or(Some(trouble.effect.clone())),
            rule: finding.map(|finding| finding.rule),
            ..anomaly.into()
        });
    }

    /// Adds a finding, unless something explains its session already.
    fn add_finding(&mut self, finding: &'a Finding) {
        let is_first =
            finding.session.as_ref().is_none_or(|session| self.explained.insert(session));
        if !is_first || !self.is_new(&finding.session, &finding.headline) {
            return;
        }
        let server = finding.server.as_ref().map(|name| self.masker.whole(name));
        let (server, summary) =
            (self.server(&finding.session).or(server), self.masker.whole(&finding.summary));
        self.causes.push(Cause {
            focus: match finding.rule {
                Rule::SpawnFailed => Focus::Permissions,
                Rule::ConnectionFailed | Rule::TlsFailed => Focus::Network,
                _ => Focus::Servers,
            },
            summary: server
                .as_ref()
                .map_or(summary.clone(), |name| masked!("{name}: {summary}", name, summary)),
            server,
            effect: None,
            rule: Some(finding.rule),
            advice: Some(self.masker.whole(&*finding.advice)),
            origin: Origin { evidence: finding.evidence.clone(), ..Origin::default() },
        });
    }

    fn server(&self, session: &Option<SessionId>) -> Option<Masked> {
        Some(self.troubles.servers.get(session.as_ref()?)?.name.clone())
    }

    /// Whether this has yet to be said of a session's server. Pids and times differ from one start to the next.
    fn is_new(&mut self, session: &Option<SessionId>, text: &str) -> bool {
        let server = session.as_ref().and_then(|id| self.troubles.servers.get(id));
        server.is_none_or(|server| self.told.insert((&server.place, without_pids_and_times(text))))
    }
}

fn without_pids_and_times(text: &str) -> String {
    static NUMBERS: std::sync::LazyLock<regex::Regex> = std::sync::LazyLock::new(|| {
        regex::Regex::new(r"\[[0-9]+\]|\b(?:pid|id|[Pp]rocess) [0-9]+|[0-9.]+ m?s\b")
            .expect("the pattern is valid")
    });
    NUMBERS.replace_all(text, "").into()
}

/// How well an anomaly explains a trouble that it happened during. `None` if it does not.
fn weight(anomaly: &Anomaly, trouble: &Trouble) -> Option<(bool, bool, Kind)> {
    let is_named =
        anomaly.names.iter().any(|name| !name.is_empty() && trouble.words.contains(name));
    let has_failed = trouble.symptom == Symptom::Failed;
    let fits = match anomaly.kind {
        Kind::Probe => has_failed && is_named,
        Kind::Missing if trouble.is_at_start => {
            has_failed && (is_named || trouble.words.is_empty() && trouble.session.is_some())
        }
        Kind::Missing => has_failed,
        Kind::IdleWait => !has_failed,
        // Telemetry and update checks fail on many a healthy start.
        Kind::Refusal if trouble.is_at_start && anomaly.focus == Focus::Network => {
            is_named || trouble.words.is_empty() || !has_failed || mentions_network(&trouble.words)
        }
        // Programs ask for what they can do without, such as a higher priority. That delays nothing.
        Kind::Refusal if anomaly.focus == Focus::Permissions && anomaly.names.is_empty() => {
            has_failed
        }
        Kind::Refusal | Kind::IndirectWait | Kind::Wait => true,
    };
    // A call that failed rests on a failure sooner than on a wait.
    let is_failure = matches!(anomaly.kind, Kind::Probe | Kind::Missing | Kind::Refusal);
    fits.then_some((is_named && has_failed, is_failure && has_failed, anomaly.kind))
}

fn mentions_network(words: &str) -> bool {
    let words = words.to_lowercase();
    ["connect", "resol", "getaddrinfo", "gaierror", "fetch", "timed out"]
        .iter()
        .any(|word| words.contains(word))
}
