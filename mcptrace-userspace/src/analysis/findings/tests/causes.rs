//! Causes and their symptoms, in a result and in a running capture.

use super::*;
use crate::analysis::calls::Calls;
use crate::analysis::feed::Analyser;
use crate::analysis::provenance::Provenance;
use crate::evidence::Entry;

fn closed(millis: i64) -> Close {
    Close {
        time: at(millis),
        session: Some("s1".into()),
        direction: Some(Direction::ToClient),
        ..Close::default()
    }
}

/// Each finding's rule, with that of its cause.
fn tree(found: &[Finding]) -> Vec<(Rule, Option<Rule>)> {
    let rule_of = |id| found.iter().find(|finding| finding.id == id).unwrap().rule;
    found.iter().map(|finding| (finding.rule, finding.caused_by.map(rule_of))).collect()
}

#[test]
fn a_cause_comes_before_its_symptoms_and_they_name_the_root() {
    let hello = hello("2025-11-25");
    let found = findings(records![session("s1", 1, 2, "weather"), hello, ok(1, 99), closed(2)]);
    let root = Some(Rule::OrphanResponse);
    assert_eq!(
        tree(&found),
        [(Rule::OrphanResponse, None), (Rule::Unanswered, root), (Rule::HandshakeFailed, root)]
    );
    assert!(found.iter().all(|finding| finding.server.as_deref() == Some("weather")));
}

#[test]
fn a_call_that_the_cause_does_not_reach_stays_a_finding_of_its_own() {
    let found = findings(usual(records![call(1, 1, "a"), ok(2, 99), call(3, 2, "a"), closed(4)]));
    assert_eq!(
        tree(&found),
        [
            (Rule::OrphanResponse, None),
            (Rule::Unanswered, Some(Rule::OrphanResponse)),
            (Rule::Unanswered, None)
        ]
    );
}

#[test]
fn the_symptoms_of_an_ignored_rule_stand_alone() {
    let query = Query { ignore: vec![Rule::OrphanResponse], ..Query::default() };
    let evidence = input(usual(records![call(1, 1, "a"), ok(2, 99), closed(3)]));
    let found = check(&mut [evidence], &query, Masker::default()).unwrap().data;
    assert_eq!(tree(&found), [(Rule::Unanswered, None)]);
}

#[test]
fn what_lost_bytes_could_mimic_is_a_candidate_even_if_the_gap_comes_later() {
    let noise =
        || Noise { session: Some("s1".into()), ..Noise::default() }.with_bytes(b"2}".into());
    let confidence = |session: Option<&str>| {
        let gap = Gap { session: session.map(Into::into), ..Gap::new(GapReason::RingFull, "") };
        findings(records![noise(), gap])[0].confidence
    };
    assert_eq!(
        [None, Some("s1"), Some("s2")].map(confidence),
        [Level::Low, Level::Low, Level::High]
    );
}

#[test]
fn a_running_capture_is_told_of_each_fact_once() {
    let (mut checker, mut calls) = (Checker::live(Masker::default()), Calls::default());
    let input = Provenance::default();
    checker.begin(&input).unwrap();
    let records = usual(records![call(1, 1, "a"), ok(2, 99), closed(3)]);
    for (seq, record) in (0..).zip(records) {
        let entry = Entry { seq, record };
        checker.record(&input, &entry, calls.add(&entry)).unwrap();
        calls.ended().for_each(|call| checker.add_call(&call));
    }
    let mut certain_at = |millis| {
        checker.tick(&input, at(millis).unwrap(), &calls);
        tree(&checker.certain())
    };
    assert_eq!(certain_at(10), []);
    assert_eq!(
        certain_at(2000),
        [(Rule::OrphanResponse, None), (Rule::Unanswered, Some(Rule::OrphanResponse))]
    );
    assert_eq!(certain_at(4000), []);
}
