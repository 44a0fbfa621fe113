//! Why a process fails or hangs, from its activity.

pub mod causes;
pub mod files;
pub mod freeze;
pub mod network;
pub mod permissions;
mod rows;

use std::time::Duration;

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use self::causes::Cause;
pub use self::rows::Origin;
use self::rows::{Family, Seen};
use super::calls::{self, Call, Step, Visitor};
use super::envelope::Envelope;
use super::inputs::Input;
use super::secrets::Masker;
use crate::evidence::activity::{Activity, Op, from_milliseconds, milliseconds};
use crate::evidence::{Entry, GapReason, Record};
use crate::units::Span;

pub const DEFAULT_SLOW: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq, schemars::JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Focus {
    Files,
    Permissions,
    Network,
    Freeze,
}

#[derive(Clone, Debug, Default, schemars::JsonSchema, Deserialize)]
#[serde(default)]
pub struct Query {
    /// Make only these diagnoses
    pub focus: Vec<Focus>,
    /// A system call that takes this long is slow [default: 500ms, or what the evidence was taken with]
    pub slow: Option<Span>,
    /// Do not read DNS questions and answers
    pub no_dns: bool,
}

impl Query {
    pub fn slow(&self) -> Option<Duration> {
        self.slow.as_ref().map(|span| span.duration)
    }

    fn wants(&self, focus: Focus) -> bool {
        self.focus.is_empty() || self.focus.contains(&focus)
    }
}

/// A diagnosis that was not asked for is absent.
#[skip_serializing_none]
#[derive(Debug, Serialize)]
pub struct Diagnosis {
    /// What stands out. It is empty for a healthy process.
    pub causes: Vec<Cause>,
    pub files: Option<files::Files>,
    pub permissions: Option<Vec<permissions::Failure>>,
    pub network: Option<network::Network>,
    pub freeze: Option<freeze::Freeze>,
}

struct Tables<'a> {
    query: &'a Query,
    masker: Masker,
    input: std::sync::Arc<str>,
    family: Family,
    files: files::Table,
    permissions: permissions::Table,
    network: network::Table,
    freeze: freeze::Table,
}

pub fn diagnose(
    input: &mut Input,
    query: &Query,
    masker: Masker,
) -> anyhow::Result<Envelope<Diagnosis>> {
    let recorded = input.header().and_then(|header| header.slow_ms).map(from_milliseconds);
    ensure!(
        recorded.is_some() || input.header().is_none(),
        "{} holds no activity; capture it with \"mcptrace diagnose -o\" or \"mcptrace live --activity -o\"",
        input.name()
    );
    let slow = query.slow().or(recorded).unwrap_or(DEFAULT_SLOW);
    let mut tables = Tables {
        query,
        masker,
        input: input.name().clone(),
        family: Family::default(),
        files: files::Table::default(),
        permissions: permissions::Table::default(),
        network: network::Table::default(),
        freeze: freeze::Table::new(slow),
    };
    let mut context = calls::walk(std::slice::from_mut(input), &mut tables)?;
    if let Some(recorded) = recorded.filter(|recorded| slow < *recorded) {
        let warning = format!(
            "calls shorter than {recorded:?} were only totalled; capture again with this --slow"
        );
        context.partial(GapReason::SlowLimit, warning);
    }
    let Tables { family, files, permissions, network, freeze, .. } = tables;
    let overflows = [
        (Focus::Files, "files", files.overflow()),
        (Focus::Permissions, "failures", permissions.overflow()),
        (Focus::Network, "peers and names", network.overflow()),
        (Focus::Freeze, "slow calls", freeze.overflow()),
    ];
    for (_, table, count) in
        overflows.into_iter().filter(|(focus, _, count)| query.wants(*focus) && *count > 0)
    {
        context.partial(
            GapReason::TableLimit,
            format!("the table of {table} is full; {count} records were left out of it"),
        );
    }
    let mut diagnosis = Diagnosis {
        causes: Vec::new(),
        permissions: query.wants(Focus::Permissions).then(|| permissions.finish(&files)),
        files: query.wants(Focus::Files).then(|| files.finish()),
        network: query.wants(Focus::Network).then(|| network.finish()),
        freeze: query.wants(Focus::Freeze).then(|| freeze.finish(&family)),
    };
    diagnosis.causes = causes::of(&diagnosis);
    Ok(Envelope::object(diagnosis, context.with("slow_ms", milliseconds(slow))))
}

impl Visitor for Tables<'_> {
    fn record(&mut self, _: &Input, entry: &Entry, _: Step) -> anyhow::Result<()> {
        match &entry.record {
            Record::Process(process) => self.family.learn(process, self.masker),
            Record::Session(session) => {
                session.server.pid.into_iter().for_each(|pid| self.family.serves(pid))
            }
            _ => {}
        }
        Ok(())
    }

    fn activity(&mut self, seq: u64, activity: &Activity, calls: &[&Call]) {
        if self.query.no_dns && activity.op == Some(Op::Dns) {
            return;
        }
        let record = &masked(activity, self.masker);
        let seen = Seen { input: &self.input, seq, record, calls, masker: self.masker };
        self.files.add(&seen, &self.family);
        self.permissions.add(&seen);
        self.network.add(&seen);
        self.freeze.add(&seen, &self.network);
    }

    fn call(&mut self, _: &Input, _: Call) -> anyhow::Result<()> {
        Ok(())
    }
}

/// The record with the secrets in its names masked.
pub fn masked(record: &Activity, masker: Masker) -> Activity {
    let mut record = record.clone();
    let component = record.denial.as_mut().and_then(|denial| denial.component.as_mut());
    let name = record.dns.as_mut().map(|lookup| &mut lookup.name);
    let texts = [record.path.as_mut(), record.to.as_mut(), record.peer.as_mut(), component, name];
    for text in texts.into_iter().flatten() {
        *text = masker.excerpt(text.as_bytes(), 4096);
    }
    record
}
