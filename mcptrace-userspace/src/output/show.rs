//! Evidence played back: whole, filtered, or one message in full.

use std::io::{self, Write};
use std::sync::Arc;

use super::text::safe;
use super::transcript::{Options, Renderer, Transcript};
use crate::analysis::envelope::Context;
use crate::analysis::inputs::{self, Input};
use crate::analysis::secrets::{Masker, readable};
use crate::analysis::show::{Query, select};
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
        let mut limits = Context::default();
        for input in inputs.iter_mut() {
            if several {
                heading(input.name(), out)?;
            }
            if style.json {
                copy(input, out)?;
            } else {
                let renderer = Renderer::new(style.options, style.numbered);
                Transcript::replay(input, renderer, &mut limits, out)?;
            }
        }
        return Ok(inputs::context(&*inputs).and(limits));
    }
    let (mut current, mut has_match) = (None::<(Arc<str>, Renderer)>, false);
    // Whoever runs this can read the file, and may well be looking for a token that leaked.
    let searched = Masker { reveal: true };
    let (total, mut context) =
        select(inputs, &query.filter, query.page, searched, |from, item| {
            has_match |= item.is_match();
            if style.json {
                return Ok(item.row().map_or(Ok(()), |row| record(&row.text, out))?);
            }
            if let Some((_, mut last)) = current.take_if(|(name, _)| name != from.name()) {
                last.finish(out)?;
            }
            if several && current.is_none() {
                heading(from.name(), out)?;
            }
            let (_, renderer) = current.get_or_insert_with(|| {
                (from.name().clone(), Renderer::of_selection(from, style.options, style.numbered))
            });
            Ok(renderer.item(from, &item, out)?)
        })?;
    current.iter_mut().try_for_each(|(_, renderer)| renderer.finish(out))?;
    match query.page.limit.map(|limit| query.page.offset.saturating_add(limit)) {
        Some(next) if next < total => context.warnings.push(super::text::more_rows(next, total)),
        _ if total == 0 && !has_match => context.warnings.push("nothing matches".into()),
        _ => {}
    }
    Ok(context)
}

fn heading(name: &str, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "==> {} <==", safe(name))
}

fn copy(input: &mut Input, out: &mut dyn Write) -> anyhow::Result<()> {
    while input.next().transpose()?.is_some() {
        record(input.text(), out)?;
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
    let text = masker.whole(bytes);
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
