//! Compares a simulation's records with its truth.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};

use super::network::Truth;
use crate::analysis::findings::{self, Level, Rule};
use crate::analysis::inputs::Input;
use crate::analysis::secrets::Masker;
use crate::evidence::{Header, Record, SessionId, Source, Tally, Targets};

#[derive(Debug, Default)]
struct Balance {
    /// The links with a traced end that carried it, and those of them that a record may leave out.
    sent: usize,
    late_copies: usize,
    /// The links that records account for.
    recorded: usize,
}

pub fn judge(records: &[Record], truth: &Truth) -> Result<()> {
    let gaps = records.iter().filter(|record| matches!(record, Record::Gap(_))).count();
    ensure!(gaps == 0 || truth.lossy, "there is a gap, and nothing was lost");

    let mut balances = BTreeMap::<&[u8], Balance>::new();
    for sent in &truth.sent {
        let balance = balances.entry(sent.text.as_bytes()).or_default();
        balance.sent += 1;
        balance.late_copies += usize::from(sent.late_copy);
    }
    let mut sessions = BTreeSet::new();
    for record in records {
        if let Record::Message(message) = record {
            balances.entry(message.bytes()).or_default().recorded += 1 + message.hops.len();
            sessions.insert(&message.session);
            ensure!(message.hops.iter().all(|hop| truth.relays.contains(hop)), "a hop is no relay");
        }
    }
    for (text, balance) in balances {
        let text = String::from_utf8_lossy(text);
        ensure!(balance.recorded <= balance.sent, "doubled: {balance:?} {text}");
        let whole = balance.recorded + balance.late_copies >= balance.sent;
        ensure!(whole || gaps > 0, "missing, with no gap: {balance:?} {text}");
    }
    let [least, most] = truth.sessions;
    let count = sessions.len();
    ensure!(
        truth.lossy || (least..=most).contains(&count),
        "the number of sessions is wrong, as it should be {least} to {most} and is {count}"
    );

    // If a relay's read is lost and its write also overtakes the original's, the copy is taken for the relay's own
    // message. Both are in the evidence, but in different sessions.
    if truth.lossy && truth.reordered && !truth.relays.is_empty() {
        return Ok(());
    }
    // After a loss a finding may be a candidate, but never a fact. A proxy that pauses does hold its stream.
    let findings = check(records)?;
    let wrong = findings
        .iter()
        .filter(|finding| finding.rule != Rule::StreamHeld)
        .find(|finding| gaps == 0 || finding.confidence == Level::High);
    ensure!(
        wrong.is_none(),
        "a healthy session has a finding: {}",
        wrong.map_or(String::new(), |finding| format!("{:?} {}", finding.rule, finding.summary))
    );
    Ok(())
}

fn check(records: &[Record]) -> Result<Vec<findings::Finding>> {
    let targets = Targets { command: vec!["simulated".into()], ..Targets::default() };
    let mut tally = Tally::default();
    records.iter().for_each(|record| tally.add(record));
    let time = records.iter().rev().find_map(Record::time);
    let header = Header { time: None, ..Header::new(Source::Live, targets) };
    let summary = crate::evidence::Summary { time, ..tally.summary(&[]) };
    let all = [&[header.into()], records, &[summary.into()]].concat();
    let input = Input::of_records("simulated", all);
    Ok(findings::check(&mut [input], &findings::Query::default(), Masker::default())?.data)
}

/// A record in a line, for a failure's report.
pub fn describe(record: &Record) -> Option<String> {
    let number = |pid: Option<u32>| pid.map_or("?".into(), |pid| pid.to_string());
    let name = |session: &Option<SessionId>| session.as_deref().unwrap_or("-").to_owned();
    let line = match record {
        Record::Message(message) => {
            let what = message.method.as_deref().unwrap_or("reply");
            let id = message.id.as_ref().map_or("", |id| id.token());
            let (from, to) = (number(message.sender), number(message.receiver));
            format!(
                "{} {from}>{to} {what} {id} {:?} {:?}",
                name(&message.session),
                message.hops,
                message.faults
            )
        }
        Record::Session(session) => format!(
            "{} is {}>{}",
            session.session,
            number(session.client.pid),
            number(session.server.pid)
        ),
        Record::Process(process) => format!("{} exits", process.exit_code.map(|_| process.pid)?),
        Record::Gap(gap) => format!("{} gap {} {:?}", name(&gap.session), gap.reason, gap.bytes),
        Record::Close(close) => format!(
            "{} {:?} closed by {}",
            name(&close.session),
            close.direction,
            number(close.pid)
        ),
        Record::Http(_) => return None,
        other => other.tag().into(),
    };
    Some(format!("{:>6} {line}", record.time()?.0 % 100_000_000_000 / 1_000_000))
}
