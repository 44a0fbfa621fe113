//! Evidence played back: whole, filtered, or one message in full.

use std::io::{self, Write};

use super::text::safe;
use super::transcript::{Options, Renderer, Transcript};
use crate::analysis::envelope::Context;
use crate::analysis::inputs::{self, Input};
use crate::analysis::secrets::{Masker, readable};
use crate::analysis::show::{Item, Query, select};
use crate::evidence::Record;
use crate::protocol::json;

/// Deeper JSON than this stays on one line.
const MAX_INDENT: usize = 32;

#[derive(Clone, Copy)]
pub struct Style {
    pub options: Options,
    pub numbered: bool,
    /// Records as they are, in place of the transcript.
    pub json: bool,
}

/// Plays the inputs one after another.
pub fn replay(
    inputs: &mut [Input],
    query: &Query,
    style: Style,
    out: &mut dyn Write,
) -> anyhow::Result<Context> {
    let several = inputs.len() > 1 && !style.json;
    if query.filter.is_empty() && query.page.offset == 0 && query.page.limit.is_none() {
        for input in inputs.iter_mut() {
            if several {
                heading(input.name(), out)?;
            }
            whole(input, style, out)?;
        }
        return Ok(inputs::context(&*inputs));
    }
    let (mut renderer, mut current) = (Renderer::new(style.options, style.numbered), None);
    // Whoever runs this can read the file, and may well be looking for a token that leaked.
    let searched = Masker { reveal: true };
    let (total, mut context) =
        select(inputs, &query.filter, query.page, searched, |from, item| {
            if several && current.replace(from.name().clone()).as_ref() != Some(from.name()) {
                renderer = Renderer::new(style.options, style.numbered);
                heading(from.name(), out)?;
            }
            match item {
                Item::Row(row) if style.json => record(&row.text, out)?,
                _ if style.json => {}
                item => renderer.item(&item, out)?,
            }
            Ok(())
        })?;
    renderer.finish(out)?;
    match query.page.limit.map(|limit| query.page.offset.saturating_add(limit)) {
        Some(next) if next < total => context.warnings.push(super::text::more_rows(next, total)),
        _ if total == 0 => context.warnings.push("nothing matches".into()),
        _ => {}
    }
    Ok(context)
}

fn heading(name: &str, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "==> {} <==", safe(name))
}

fn whole(input: &mut Input, style: Style, out: &mut dyn Write) -> anyhow::Result<()> {
    let mut transcript = Transcript::with(Renderer::new(style.options, style.numbered));
    let mut sealed = false;
    while let Some(entry) = input.next().transpose()? {
        sealed = matches!(entry.record, Record::Summary(_));
        if style.json { record(input.text(), out)? } else { transcript.record(&entry, out)? }
    }
    if !sealed && !style.json {
        transcript.finish(None, out)?;
    }
    Ok(())
}

/// A record's own bytes, so that a whole file passed on still verifies.
pub fn record(text: &[u8], out: &mut dyn Write) -> io::Result<()> {
    out.write_all(text)?;
    out.write_all(b"\n")
}

/// Captured bytes in full, masked and safe. JSON is indented unless `raw`, with every token as it was.
pub fn in_full(bytes: &[u8], raw: bool, masker: Masker, out: &mut dyn Write) -> io::Result<()> {
    let text = readable(bytes);
    let text = masker.text(&text);
    if raw || serde_json::from_str::<serde::de::IgnoredAny>(&text.replace("\\x", "x")).is_err() {
        return text.split('\n').try_for_each(|line| writeln!(out, "{}", safe(line)));
    }
    indented(text.trim().as_bytes(), 0, out)?;
    writeln!(out)
}

fn indented(value: &[u8], depth: usize, out: &mut dyn Write) -> io::Result<()> {
    let token = |token| safe(&readable(token)).into_owned();
    let members = json::members(value).map(|(key, value)| (token(key) + ": ", value));
    let mut parts =
        members.chain(json::elements(value).map(|value| (String::new(), value))).peekable();
    if depth >= MAX_INDENT || parts.peek().is_none() {
        return write!(out, "{}", token(value));
    }
    let (mut before, close) = if value.starts_with(b"{") { ("{", "}") } else { ("[", "]") };
    for (key, value) in parts {
        write!(out, "{}\n{}{key}", std::mem::replace(&mut before, ","), "  ".repeat(depth + 1))?;
        indented(value, depth + 1, out)?;
    }
    write!(out, "\n{}{close}", "  ".repeat(depth))
}
