//! Puts symptoms under their causes, and like findings of many sessions together.

use std::borrow::Cow;
use std::sync::LazyLock;

use foldhash::HashMap;
use regex::Regex;

use crate::analysis::findings::{Finding, Level};

/// What differs between two sessions that have the same fault: ids, pids, ports, session names and durations.
static INCIDENTAL: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?-u)\(id [!-(*-~]*\)|\b(?:[Pp]rocess|pid) \d+|:\d{2,5}\b|\(s\d+\)|\b[\d.]+ m?s\b")
        .expect("the pattern is valid")
});

/// Findings that are shown as one.
pub struct Group<'a> {
    /// Never empty. The first stands for them all.
    pub alike: Vec<&'a Finding>,
    pub symptoms: Vec<&'a Finding>,
}

impl Group<'_> {
    pub fn worst(&self) -> Level {
        self.symptoms
            .iter()
            .map(|symptom| symptom.severity)
            .fold(self.alike[0].severity, Level::max)
    }
}

/// A finding's summary without what differs from one session, or one run, to the next.
pub fn likeness(finding: &Finding) -> Cow<'_, str> {
    INCIDENTAL.replace_all(&finding.summary, "")
}

/// A symptom whose cause is not among `findings`, as on a later page, is a group of its own.
pub fn group(findings: &[Finding]) -> Vec<Group<'_>> {
    let mut groups: Vec<Group> = Vec::new();
    let (mut by_likeness, mut by_id) = (HashMap::default(), HashMap::default());
    for finding in findings {
        if let Some(&index) = finding.caused_by.and_then(|cause| by_id.get(&cause)) {
            let group: &mut Group = &mut groups[index];
            group.symptoms.push(finding);
            continue;
        }
        let grade = (finding.severity.as_str(), finding.confidence.as_str());
        let key = (finding.rule, grade, likeness(finding));
        let index = *by_likeness.entry(key).or_insert(groups.len());
        if index == groups.len() {
            groups.push(Group { alike: Vec::new(), symptoms: Vec::new() });
        }
        groups[index].alike.push(finding);
        by_id.insert(finding.id, index);
    }
    groups
}
