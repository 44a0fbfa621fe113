//! Evidence in the formats of other systems. Each streams: a row is written when its call has ended.

mod collector;
mod csv;
mod otlp;
mod timesketch;

use std::io::Write;

use serde::Deserialize;

pub use collector::{Collector, Delivery};

use crate::analysis::envelope::Context;
use crate::analysis::feed::walk;
use crate::analysis::inputs::Input;
use crate::analysis::provenance::Provenance;
use crate::analysis::secrets::Masker;
use crate::evidence::{Message, Time};

/// The characters of captured text in one field.
const EXCERPT: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, schemars::JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// OpenTelemetry spans, one a call, as lines of OTLP JSON
    Otlp,
    /// Timesketch JSONL, one event a message
    Timesketch,
    /// One row a call
    Csv,
}

pub fn write(
    inputs: &mut [Input],
    format: Format,
    masker: Masker,
    out: &mut dyn Write,
) -> anyhow::Result<Context> {
    let context = match format {
        Format::Otlp => {
            // What arrives slowly must not wait for a batch to fill.
            let size = if inputs.iter().any(Input::is_stdin) { 1 } else { otlp::BATCH };
            let mut batch = Vec::new();
            let mut flush =
                |batch: &mut Vec<_>| writeln!(out, "{}", otlp::request(&std::mem::take(batch)));
            let context = otlp::spans(inputs, masker, |span| {
                batch.push(span);
                if batch.len() >= size { flush(&mut batch) } else { Ok(()) }
            })?;
            if !batch.is_empty() {
                flush(&mut batch)?;
            }
            context
        }
        Format::Timesketch => walk(inputs, &mut timesketch::Events::new(masker, out))?,
        Format::Csv => walk(inputs, &mut csv::Rows::new(masker, out)?)?,
    };
    out.flush()?;
    Ok(context)
}

/// Sends spans to an OTLP/HTTP endpoint.
pub fn send(
    inputs: &mut [Input],
    collector: &Collector,
    masker: Masker,
) -> anyhow::Result<(Context, Delivery)> {
    let mut queue = collector.start(inputs.iter().any(Input::is_stdin))?;
    let context = otlp::spans(inputs, masker, |span| {
        queue.push(span);
        Ok(())
    });
    let delivery = queue.finish();
    Ok((context?, delivery))
}

/// Memory holds no times. The nearest is when its image was taken, or failing that, scanned.
fn time_of_image(from: &Provenance, message: Option<&Message>) -> (Time, &'static str) {
    let header = from.header();
    let images = header.map_or(&[][..], |header| &header.inputs);
    let path =
        message.and_then(|message| message.locations.first()).map(|location| &location.input);
    let image =
        images.iter().find(|image| path.map_or(images.len() == 1, |path| *path == image.path));
    match (image.and_then(|image| image.time), header.and_then(|header| header.time)) {
        (Some(taken), _) => (taken, "Memory image taken"),
        (_, Some(scanned)) => (scanned, "Memory image scanned"),
        _ => (Time(0), "Not a time"),
    }
}
