//! One event a message, in the JSONL that Timesketch imports.

use std::io::Write;

use serde_json::{Map, Value, json};

use super::{EXCERPT, time_of_image};
use crate::analysis::calls::{Call, Step};
use crate::analysis::feed::Analyser;
use crate::analysis::provenance::Provenance;
use crate::analysis::secrets::Masker;
use crate::analysis::{faults, show};
use crate::evidence::{Entry, ProcessEvent, Record};
use crate::output::activity::Lines;
use crate::output::text::safe;

pub struct Events<'a> {
    masker: Masker,
    out: &'a mut dyn Write,
    activity: Lines,
}

impl<'a> Events<'a> {
    pub fn new(masker: Masker, out: &'a mut dyn Write) -> Self {
        Self { masker, out, activity: Lines::default() }
    }

    /// The line that the timeline shows. `None` for a record that is no event.
    fn headline(&mut self, record: &Record, call: Option<&Call>) -> Option<String> {
        let masker = self.masker;
        let quote = |bytes: &[u8]| masker.excerpt(bytes, EXCERPT);
        Some(match record {
            Record::Message(message) => {
                let title =
                    call.filter(|call| call.method.is_some()).map(|call| call.title(masker) + " ");
                format!(
                    "MCP {}: {}{}",
                    message.kind,
                    title.unwrap_or_default(),
                    quote(show::gist(message).unwrap_or_default())
                )
            }
            Record::Noise(_) | Record::Fragment(_) => {
                format!("MCP {}: {}", record.tag(), quote(show::captured(record)?))
            }
            Record::Http(http) => format!(
                "HTTP {} for {}",
                http.status.filter(|&status| status >= 400)?,
                quote(http.path.as_deref().unwrap_or("?").as_bytes())
            ),
            Record::Gap(gap) => {
                format!("Gap in the evidence ({}): {}", gap.reason, quote(gap.detail.as_bytes()))
            }
            Record::Activity(activity) => format!(
                "Process {}: {}",
                activity.pid,
                self.activity.describe(activity, true, masker)?.text
            ),
            Record::Process(process) => match process.event.as_ref()? {
                ProcessEvent::Exit => format!("Process {} {}", process.pid, faults::exit(process)),
                ProcessEvent::Exec => format!(
                    "Process {} ran {}",
                    process.pid,
                    quote(masker.command(&process.cmdline).join(" ").as_bytes())
                ),
                _ => return None,
            },
            _ => return None,
        })
    }
}

impl Analyser for Events<'_> {
    fn record(&mut self, from: &Provenance, entry: &Entry, step: Step) -> anyhow::Result<()> {
        let Some(headline) = self.headline(&entry.record, step.call) else { return Ok(()) };
        let message =
            if let Record::Message(message) = &entry.record { Some(message) } else { None };
        let (time, meaning) = entry.record.time().map_or_else(
            || time_of_image(from, message),
            |time| (from.wall_time(entry.seq, time), "Captured live"),
        );
        let at = from.cite(entry.seq);
        let mut event = json!({
            "message": safe(headline.trim_end()),
            "datetime": time,
            "timestamp": time.0 / 1000,
            "timestamp_desc": meaning,
            "data_type": format!("mcptrace:{}", entry.record.tag()),
            "input": at.input,
            "seq": at.seq,
        });
        let brief = serde_json::to_value(show::brief(from, entry, step.call, self.masker))?;
        let fields = if let Value::Object(fields) = brief { fields } else { Map::new() };
        for (name, value) in fields.into_iter().filter(|(name, _)| name != "time" && name != "type")
        {
            event[name] = value;
        }
        if let Some(message) = message {
            event["sha256"] = json!(message.sha256);
            // An index gives a field one type, and an id has two.
            if let Some(id) = &message.id {
                event["id"] = self.masker.excerpt(id.text().as_bytes(), EXCERPT).into();
            }
            if !message.locations.is_empty() {
                event["locations"] = json!(message.locations[..message.locations.len().min(16)]);
            }
        }
        Ok(writeln!(self.out, "{}", safe(&event.to_string()))?)
    }
}
