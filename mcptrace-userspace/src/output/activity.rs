//! Activity as lines under the calls that caused it.

use super::text;
use crate::analysis::diagnosis::causes::{refusal, verb, waiting};
use crate::analysis::diagnosis::files::is_runtime;
use crate::analysis::diagnosis::freeze::is_parked;
use crate::analysis::diagnosis::masked;
use crate::analysis::diagnosis::permissions::is_ordinary;
use crate::analysis::secrets::Masker;
use crate::evidence::activity::{Activity, Op};

pub struct Line {
    /// Masked, and not yet made safe for a terminal or a page.
    pub text: String,
    pub failed: bool,
}

/// Describes the activity records of one input, in order.
#[derive(Default)]
pub struct Lines {}

impl Lines {
    /// `None` for a record that is not worth a line. `in_call`: whether its process was serving a call.
    pub fn describe(&mut self, record: &Activity, in_call: bool, masker: Masker) -> Option<Line> {
        let failed = record.error.is_some() || matches!(record.op, Some(Op::Slow | Op::Unanswered));
        if !is_worth_a_line(record, in_call, failed) {
            return None;
        }
        let record = masked(record, masker);
        let subject = record.path.as_deref().or(record.peer.as_deref());
        if let Some(wait) = &record.wait {
            let text = waiting(wait, record.call.as_deref(), subject, record.duration_ms?);
            return Some(Line { text, failed });
        }
        let mut text = match (&record.op, &record.dns) {
            (_, Some(lookup)) if lookup.answers.is_empty() => {
                format!("dns {} {}", lookup.name, lookup.r#type)
            }
            (_, Some(lookup)) => {
                format!("dns {} {}: {}", lookup.name, lookup.r#type, lookup.answers.join(", "))
            }
            (Some(Op::Unanswered), _) => {
                format!("connect {}: no answer in {}", subject?, text::duration(record.duration()))
            }
            (op, _) => format!(
                "{} {}",
                verb(op.as_ref(), record.call.as_deref()?),
                subject.unwrap_or_default()
            ),
        };
        text.truncate(text.trim_end().len());
        text.extend(record.to.as_ref().map(|to| format!(" to {to}")));
        text.extend(record.error.as_ref().map(|error| format!(": {error}")));
        text.extend(record.denial.as_ref().map(|denial| format!("; {}", refusal(denial))));
        text.extend(record.bytes.map(|bytes| format!(", {}", text::size(bytes))));
        text.extend(
            record
                .count
                .filter(|_| record.bytes.is_none())
                .map(|count| format!(" ({count} times)")),
        );
        Some(Line { text, failed })
    }
}

/// Under a call: all but what runtimes do of their own accord. Outside one: only what went wrong.
fn is_worth_a_line(record: &Activity, in_call: bool, failed: bool) -> bool {
    let error = record.error.as_deref();
    match (&record.op, &record.wait) {
        (Some(Op::Slow), Some(wait)) if in_call => !is_parked(record.pid, wait, true),
        (Some(Op::Slow), Some(wait)) => wait.way == Some(crate::evidence::activity::Way::Write),
        (_, Some(_)) => false,
        _ if is_ordinary(record) => false,
        _ if record.denial.is_some() => true,
        (None, _) => in_call && record.path.is_some(),
        (Some(Op::Probe), _) => in_call && error != Some("EINVAL"),
        (Some(Op::Exec), _) if error.is_some() => in_call,
        (Some(Op::Send | Op::Receive), _) => failed && record.peer.is_some(),
        (Some(Op::Open | Op::Read), _) if !failed => {
            in_call && !record.path.as_deref().is_some_and(is_runtime)
        }
        _ => in_call || failed && error != Some("EEXIST"),
    }
}
