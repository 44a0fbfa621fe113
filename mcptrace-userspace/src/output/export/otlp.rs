//! Calls as spans, by OpenTelemetry's conventions for MCP, in OTLP's JSON encoding.

use std::collections::BTreeMap;
use std::io;

use serde_json::{Value, json};

use super::time_of_image;
use crate::analysis::calls::{Call, Outcome};
use crate::analysis::envelope::Context;
use crate::analysis::feed::{Analyser, walk};
use crate::analysis::inputs::Input;
use crate::analysis::provenance::Provenance;
use crate::analysis::secrets::Masker;
use crate::evidence::{Digest, Transport};
use crate::output::text::safe;

/// The spans in one request.
pub const BATCH: usize = 512;
/// A `traceparent` names the caller's own span, so this one stands for the receiver's work beneath it.
const KIND_SERVER: u8 = 2;
const STATUS_ERROR: u8 = 2;

/// A span and its resource, each as JSON.
pub struct Span {
    resource: String,
    span: String,
}

/// An `ExportTraceServiceRequest`.
pub fn request(spans: &[Span]) -> String {
    let mut by_resource = BTreeMap::<_, Vec<_>>::new();
    spans.iter().for_each(|span| by_resource.entry(&span.resource).or_default().push(&*span.span));
    let scope = json!({"name": "mcptrace", "version": env!("CARGO_PKG_VERSION")});
    let group = |(resource, spans): (_, Vec<&str>)| {
        format!(
            r#"{{"resource":{resource},"scopeSpans":[{{"scope":{scope},"spans":[{}]}}]}}"#,
            spans.join(",")
        )
    };
    let groups: Vec<_> = by_resource.into_iter().map(group).collect();
    safe(&format!(r#"{{"resourceSpans":[{}]}}"#, groups.join(","))).into_owned()
}

/// Hands on a span for each request and notification.
pub fn spans(
    inputs: &mut [Input],
    masker: Masker,
    take: impl FnMut(Span) -> io::Result<()>,
) -> anyhow::Result<Context> {
    struct Spans<F>(Masker, F);
    impl<F: FnMut(Span) -> io::Result<()>> Analyser for Spans<F> {
        fn call(&mut self, from: &Provenance, call: Call) -> anyhow::Result<()> {
            if call.method.is_some() {
                let resource = resource(from, &call, self.0).to_string();
                self.1(Span { resource, span: span(from, &call, self.0).to_string() })?;
            }
            Ok(())
        }
    }
    walk(inputs, &mut Spans(masker, take))
}

struct Attributes {
    masker: Masker,
    list: Vec<Value>,
}

impl Attributes {
    fn text(&mut self, key: &str, value: Option<&str>) {
        let value = value.map(|value| self.masker.excerpt(value.as_bytes(), super::EXCERPT));
        self.list.extend(value.map(|value| json!({"key": key, "value": {"stringValue": value}})));
    }

    fn number(&mut self, key: &str, value: Option<u64>) {
        let value = value.map(|value| value.min(i64::MAX as u64).to_string());
        self.list.extend(value.map(|value| json!({"key": key, "value": {"intValue": value}})));
    }
}

fn resource(from: &Provenance, call: &Call, masker: Masker) -> Value {
    let mut attributes = Attributes { masker, list: Vec::new() };
    attributes.text("service.name", call.server().or(Some("unknown_service")));
    attributes.text(
        "service.version",
        call.ends.as_ref().and_then(|ends| ends.server.version.as_deref()),
    );
    attributes.text("host.name", from.header().and_then(|header| header.host.as_deref()));
    attributes.number("process.pid", call.server_pid.map(u64::from));
    json!({"attributes": attributes.list})
}

fn span(from: &Provenance, call: &Call, masker: Masker) -> Value {
    let (start, meaning) = call
        .time
        .map_or_else(|| time_of_image(from, None), |time| (from.wall_time(call.seq, time), ""));
    let start = start.0.max(0) as u64;
    let took = call.latency().or(call.waited).unwrap_or_default();
    // The same evidence gives the same ids, so that a backend can tell a second export of it.
    let capture = from.header().map(|header| (&header.boot_id, header.time, header.tracer_pid));
    let own = Digest::of(json!([capture, call.seq, start]).to_string().as_bytes()).to_string();
    let mut attributes = attributes(call, masker);
    attributes.number("mcptrace.seq", Some(from.cite(call.seq).seq));
    attributes.text("mcptrace.time_source", Some(meaning).filter(|meaning| !meaning.is_empty()));
    let mut span = json!({
        "traceId": own[..32],
        "spanId": own[32..48],
        "name": call.title(masker),
        "kind": KIND_SERVER,
        "startTimeUnixNano": start.to_string(),
        "endTimeUnixNano": start.saturating_add(took.as_nanos() as u64).to_string(),
        "attributes": attributes.list,
    });
    if let Some((trace, parent, flags)) = call.traceparent.as_deref().and_then(parse_traceparent) {
        (span["traceId"], span["parentSpanId"], span["flags"]) =
            (trace.into(), parent.into(), flags.into());
        if let Some(state) = call.tracestate.as_deref().filter(|state| state.len() <= 512) {
            span["traceState"] = masker.text(state).into();
        }
    }
    if error_type(call).is_some() {
        let message =
            call.detail.as_ref().map(|detail| masker.excerpt(detail.as_bytes(), super::EXCERPT));
        span["status"] = json!({"code": STATUS_ERROR, "message": message.unwrap_or_default()});
    }
    span
}

fn attributes(call: &Call, masker: Masker) -> Attributes {
    let mut list = Attributes { masker, list: Vec::new() };
    let over_http = matches!(call.transport, Some(Transport::Http | Transport::Sse));
    let address =
        call.ends.as_ref().and_then(|ends| ends.server.address.as_deref()?.rsplit_once(':'));
    let transport = match &call.transport {
        Some(Transport::Stdio) => Some("pipe"),
        Some(_) if over_http || address.is_some() => Some("tcp"),
        Some(Transport::Socket) => Some("unix"),
        _ => None,
    };
    let code = call.error_code.map(|code| code.to_string());
    let is_http_code = call.outcome == Some(Outcome::HttpError);
    list.text("mcp.method.name", call.method.as_deref());
    list.text("jsonrpc.request.id", call.id.as_ref().map(|id| id.text()).as_deref());
    list.text("gen_ai.tool.name", call.tool());
    list.text("gen_ai.operation.name", call.is("tools/call").then_some("execute_tool"));
    list.text("gen_ai.prompt.name", call.name.as_deref().filter(|_| call.is("prompts/get")));
    list.text("mcp.resource.uri", call.uri.as_deref());
    list.text("mcp.protocol.version", call.ends.as_ref().and_then(|ends| ends.revision.as_deref()));
    list.text("error.type", error_type(call).as_deref());
    list.text("rpc.response.status_code", code.as_deref().filter(|_| !is_http_code));
    list.number(
        "http.response.status_code",
        code.filter(|_| is_http_code).and_then(|code| code.parse().ok()),
    );
    list.text("network.transport", transport);
    list.text("network.protocol.name", over_http.then_some("http"));
    list.text("server.address", address.map(|(host, _)| host.trim_matches(['[', ']'])));
    list.number("server.port", address.and_then(|(_, port)| port.parse().ok()));
    // Not `mcp.session.id`: that is the protocol's own, which can stand in for a credential.
    list.text("mcptrace.session", call.session.as_deref());
    list.text("mcptrace.outcome", call.outcome.map(Outcome::as_str));
    list.number("mcptrace.size", Some(call.size));
    list
}

fn error_type(call: &Call) -> Option<String> {
    match call.outcome? {
        Outcome::Error | Outcome::HttpError => {
            Some(call.error_code.map_or("_OTHER".into(), |code| code.to_string()))
        }
        outcome @ (Outcome::ToolError | Outcome::Malformed | Outcome::Unanswered) => {
            Some(outcome.as_str().into())
        }
        _ => None,
    }
}

/// The trace, the parent span and the flags of a W3C `traceparent`.
fn parse_traceparent(text: &str) -> Option<(&str, &str, u8)> {
    let mut parts = text.split('-');
    let mut hex = |length| {
        parts.next().filter(|part| {
            part.len() == length
                && part.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
        })
    };
    let (version, trace, parent, flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
    let is_zero = |id: &str| id.bytes().all(|byte| byte == b'0');
    let valid = version != "ff"
        && !is_zero(trace)
        && !is_zero(parent)
        && (version != "00" || parts.next().is_none());
    valid.then_some((trace, parent, u8::from_str_radix(flags, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_valid_traceparent_is_kept() {
        let (trace, parent) = ("ab".repeat(16), "cd".repeat(8));
        assert_eq!(
            parse_traceparent(&format!("00-{trace}-{parent}-01")),
            Some((&*trace, &*parent, 1))
        );
        assert!(parse_traceparent(&format!("01-{trace}-{parent}-01-more")).is_some());
        for text in [
            format!("00-{trace}-{parent}"),
            format!("00-{:032}-{parent}-01", 0),
            format!("ff-{trace}-{parent}-01"),
            format!("00-{trace}-{parent}-01-x"),
        ] {
            assert_eq!(parse_traceparent(&text), None, "{text}");
        }
    }
}
