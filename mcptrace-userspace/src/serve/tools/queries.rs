//! The tools that answer questions of evidence. Each calls what its command calls.

use anyhow::ensure;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_with::skip_serializing_none;

use super::{Call, Effect, Tool, object, page, rows};
use crate::analysis::envelope::Envelope;
use crate::analysis::{compare, diagnosis, findings, show, stats};
use crate::serve::reply::{self, Reply};
use crate::serve::resources::shown_record;

pub fn tools() -> Vec<Tool> {
    vec![
        Tool::new(
            "stats",
            Effect::Queries,
            "Count calls over all of the evidence, with their errors, latency and size; a request with its reply \
             counts once. By default it gives each tool's calls. Group by session and server to see who talked.",
            rows(&[
                ("group", "object"),
                ("count", "integer"),
                ("errors", "integer"),
                ("unanswered", "integer"),
                ("latency_ms", "object"),
                ("size", "object"),
            ]),
            stats,
        ),
        Tool::new(
            "findings",
            Effect::Queries,
            "Check the evidence for protocol faults (unanswered calls, stray output, bad framing, wrong ids) and for \
             security candidates (secrets, changed tools, instructions in descriptions). Each finding cites its records.",
            rows(&[
                ("rule", "string"),
                ("severity", "string"),
                ("confidence", "string"),
                ("summary", "string"),
                ("evidence", "array"),
            ]),
            findings,
        ),
        Tool::new(
            "diagnose",
            Effect::Queries,
            "Say why a process fails or hangs: its files, permission errors, network failures, and what it is blocked \
             on. `causes` has what stands out, and cites its records. It needs a capture made with `activity`; a call \
             that is still blocked shows once the capture has ended. All its tables are paged side by side.",
            object(&[
                ("causes", "array"),
                ("files", "object"),
                ("permissions", "array"),
                ("network", "object"),
                ("freeze", "object"),
            ]),
            diagnose,
        ),
        Tool::new(
            "messages",
            Effect::Queries,
            "List messages, stray output and fragments in brief. A call that passes the filters brings its request \
             and its reply; the one that ended it has `outcome` and `latency_ms`. To count, use stats.",
            rows(&[
                ("input", "string"),
                ("seq", "integer"),
                ("type", "string"),
                ("method", "string"),
                ("tool", "string"),
                ("outcome", "string"),
                ("excerpt", "string"),
            ]),
            messages,
        ),
        Tool::new(
            "message",
            Effect::Queries,
            "Read one record in full, by the input and seq that another result cites: a message, or a process, gap \
             or activity record. A long `raw` text comes in pieces, and the pagination then counts its characters.",
            object(&[
                ("type", "string"),
                ("seq", "integer"),
                ("raw", "string"),
                ("sha256", "string"),
            ]),
            message,
        ),
        Tool::new(
            "compare",
            Effect::Queries,
            "Set a live capture beside memory of the same boot. Each distinct message is confirmed, conflict, \
             memory_only or live_only, with a reason; `scope.counts` has the totals. Only conflict and the reason \
             unexplained call for a look, and they come first. Neither proves that a message was sent or tampered with.",
            rows(&[
                ("verdict", "string"),
                ("reason", "string"),
                ("sha256", "string"),
                ("evidence", "array"),
            ]),
            compare,
        ),
    ]
}

/// The arguments as the query that the command line makes of its flags, which have the same names.
pub fn query<Q: DeserializeOwned>(arguments: &impl Serialize) -> anyhow::Result<Q> {
    Ok(serde_json::from_value(serde_json::to_value(arguments)?)?)
}

#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
struct Filter {
    /// Only these sessions, such as "s1".
    session: Option<Vec<String>>,
    /// Only what these processes sent, received or held.
    pid: Option<Vec<u32>>,
    /// Only these methods, such as "tools/call".
    method: Option<Vec<String>>,
    /// Only calls of these tools.
    tool: Option<Vec<String>>,
    /// Only these JSON-RPC ids, each written as a string.
    id: Option<Vec<String>>,
    /// Only calls that ended so, such as ok, tool_error, error, http_error, malformed, cancelled or unanswered.
    outcome: Option<Vec<String>>,
    /// Only calls that got an error of any kind, or a malformed reply.
    failed: Option<bool>,
    /// Only calls begun at or after this RFC 3339 time.
    since: Option<String>,
    /// Only calls begun before this RFC 3339 time.
    until: Option<String>,
    /// Only calls that took at least this long, such as "500ms".
    min_latency: Option<String>,
    /// Only calls with this text in a message, in either case.
    text: Option<String>,
}

#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
struct Stats {
    /// Capture ids, or paths of evidence files or memory images.
    inputs: Vec<String>,
    /// Any of method, tool, server, session, pid, transport, outcome and error_code.
    group_by: Option<Vec<String>>,
    /// Also group by time, in steps such as "1min".
    bucket: Option<String>,
    /// Count the distinct values of these fields in each group.
    distinct: Option<Vec<String>>,
    /// Put the greatest first, by count (the default), errors, latency or size.
    sort: Option<String>,
    /// Keep only this many groups.
    top: Option<usize>,
    #[serde(flatten)]
    filter: Filter,
    offset: Option<usize>,
    limit: Option<usize>,
}

fn stats(call: &mut Call, arguments: Stats) -> anyhow::Result<Reply> {
    let query =
        stats::Query { page: page(arguments.offset, arguments.limit), ..query(&arguments)? };
    let mut inputs = call.sources.open_all(&arguments.inputs)?;
    Ok(call.list(stats::stats(&mut inputs, &query, call.server.masker())?))
}

#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
struct Findings {
    /// Capture ids, or paths of evidence files or memory images.
    inputs: Vec<String>,
    /// Rules to leave out.
    ignore: Option<Vec<String>>,
    offset: Option<usize>,
    limit: Option<usize>,
}

fn findings(call: &mut Call, arguments: Findings) -> anyhow::Result<Reply> {
    let query =
        findings::Query { page: page(arguments.offset, arguments.limit), ..query(&arguments)? };
    let mut inputs = call.sources.open_all(&arguments.inputs)?;
    Ok(call.list(findings::check(&mut inputs, &query, call.server.masker())?))
}

#[skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
struct Diagnose {
    /// A capture's id, or the path of evidence.
    input: String,
    /// Only these of files, permissions, network and freeze.
    focus: Option<Vec<String>>,
    /// A system call that takes this long is slow, such as "2s".
    slow: Option<String>,
    /// The row of each table to start at.
    offset: Option<usize>,
}

fn diagnose(call: &mut Call, arguments: Diagnose) -> anyhow::Result<Reply> {
    let (query, mut input) = (query(&arguments)?, call.sources.open(&arguments.input)?);
    let Envelope { data, mut context, .. } =
        diagnosis::diagnose(&mut input, &query, call.server.masker())?;
    call.sources.qualify(&mut context);
    Ok(reply::tables(&data, arguments.offset.unwrap_or(0), context, call.budget()))
}

#[derive(Deserialize, JsonSchema)]
struct Messages {
    /// Capture ids, or paths of evidence files or memory images.
    inputs: Vec<String>,
    #[serde(flatten)]
    filter: Filter,
    offset: Option<usize>,
    limit: Option<usize>,
}

fn messages(call: &mut Call, arguments: Messages) -> anyhow::Result<Reply> {
    let query = show::Query {
        page: page(arguments.offset, arguments.limit),
        filter: query(&arguments.filter)?,
    };
    let mut inputs = call.sources.open_all(&arguments.inputs)?;
    Ok(call.list(show::messages(&mut inputs, &query, call.server.masker())?))
}

#[derive(Deserialize, JsonSchema)]
struct Message {
    input: String,
    seq: u64,
    /// The character of `raw` to start at.
    offset: Option<usize>,
}

fn message(call: &mut Call, Message { input, seq, offset }: Message) -> anyhow::Result<Reply> {
    let masker = call.server.masker();
    let Envelope { mut data, mut context, .. } =
        show::record(&mut call.sources.open(&input)?, seq, masker)?;
    call.sources.qualify(&mut context);
    let field = if data.get("raw").is_some() { "raw" } else { "raw_base64" };
    let text = data.get_mut(field).map(Value::take);
    let mut data = shown_record(data.to_string().as_bytes(), masker);
    let Some(Value::String(text)) = text else {
        ensure!(
            offset.unwrap_or(0) == 0,
            "record {seq} has no text to page through; leave out offset"
        );
        return Ok(reply::object(&data, context, call.budget()));
    };
    reply::squeeze(&mut data, call.budget() / 2, &mut context);
    let room = reply::room(&context, call.budget()).saturating_sub(data.to_string().len());
    let (piece, pagination) = reply::text_page(&text, offset.unwrap_or(0), room);
    data[field] = piece.into();
    Ok(reply::paged(pagination, data, context))
}

#[derive(Deserialize, JsonSchema)]
struct Compare {
    /// The id of an attach or launch capture, or the path of live evidence.
    live: String,
    /// Ids of scans, or paths of dump evidence or memory images.
    dumps: Vec<String>,
    offset: Option<usize>,
    limit: Option<usize>,
}

fn compare(
    call: &mut Call,
    Compare { live, dumps, offset, limit }: Compare,
) -> anyhow::Result<Reply> {
    let (live, dumps) = (call.sources.open(&live)?, call.sources.open_all(&dumps)?);
    let compare::Comparison { rows, context } =
        compare::compare(live, dumps, call.server.masker())?;
    Ok(call.list(Envelope::list(rows, page(offset, limit), context)))
}
