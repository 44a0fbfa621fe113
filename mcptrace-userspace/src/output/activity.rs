//! Activity as lines under the calls that caused it.

use super::text;
use crate::analysis::diagnosis::files::is_runtime;
use crate::analysis::diagnosis::freeze::is_parked;
use crate::analysis::diagnosis::permissions::is_ordinary;
use crate::analysis::diagnosis::sentences::{refusal, verb, waiting};
use crate::analysis::masked::Masked;
use crate::analysis::secrets::Masker;
use crate::evidence::activity::{Activity, Op};

/// The characters of a line: room for two long paths.
const MAX_LINE: usize = 8192;

pub struct Line {
    pub text: Masked,
    pub failed: bool,
    /// Whether it is of interest even where nothing goes wrong. Other lines matter only if something does.
    pub stands_out: bool,
}

/// `None` for a record that is not worth a line. `in_call`: whether its process was serving a call.
pub fn describe(record: &Activity, in_call: bool, masker: Masker) -> Option<Line> {
    let failed = record.error.is_some() || matches!(record.op, Some(Op::Slow | Op::Unanswered));
    if !is_worth_a_line(record, in_call, failed) {
        return None;
    }
    let text = masker.start(sentence(record)?, MAX_LINE);
    Some(Line { text, failed, stands_out: stands_out(record, in_call) })
}

fn sentence(record: &Activity) -> Option<String> {
    let subject = record.path.as_deref().or(record.peer.as_deref());
    if let Some(wait) = &record.wait {
        return Some(waiting(wait, record.call.as_deref(), subject, record.duration_ms?));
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
        (op, _) => {
            let verb = verb(op.as_ref(), record.call.as_deref()?);
            format!("{verb} {}", subject.unwrap_or_default())
        }
    };
    text.truncate(text.trim_end().len());
    text.extend(record.to.as_ref().map(|to| format!(" to {to}")));
    text.extend(record.error.as_ref().map(|error| format!(": {error}")));
    text.extend(record.denial.as_ref().map(|denial| format!("; {}", refusal(denial))));
    text.extend(record.bytes.map(|bytes| format!(", {}", text::size(bytes))));
    let repeats = record.count.filter(|_| record.bytes.is_none());
    text.extend(repeats.map(|count| format!(" ({count} times)")));
    Some(text)
}

/// Under a call: what it did, and not how it looked for things. Outside one: a denial, or a write that blocks.
fn stands_out(record: &Activity, in_call: bool) -> bool {
    let is_missing = record.error.as_deref() == Some("ENOENT");
    match &record.op {
        _ if record.denial.is_some() => true,
        Some(Op::Slow) => true,
        Some(Op::Probe) | None => false,
        Some(Op::Exec) if is_missing => false,
        _ => in_call && record.error.as_deref() != Some("EEXIST"),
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
