//! `mcptrace live` where a client does not simply talk to one server: nothing may vanish, and nothing is a finding.

mod blind_spots;
mod bulk;
mod clock;
mod middlemen;
mod processes;
mod replay;

use std::collections::BTreeMap;
use std::process::Command;

use mcptrace_tests::{Trace, assert_schema, cmd, mcptrace, of_type, paths};
use serde_json::Value;

/// One of the shapes of `shapes.py`.
fn shape(words: &[&str]) -> Command {
    let mut command = cmd!("/usr/bin/python3", paths::workload("topologies/shapes.py"));
    command.args(words);
    command
}

/// The message records of each session, in the order in which the sessions began.
fn sessions(records: &[Value]) -> Vec<Vec<Value>> {
    let mut sessions = BTreeMap::<u32, Vec<Value>>::new();
    for message in of_type(records, "message") {
        let number = message["session"].as_str().unwrap()[1..].parse().unwrap();
        sessions.entry(number).or_default().push(message.clone());
    }
    sessions.into_values().collect()
}

fn sizes(records: &[Value]) -> Vec<usize> {
    sessions(records).iter().map(Vec::len).collect()
}

fn reasons(records: &[Value]) -> &Value {
    &records.last().unwrap()["coverage"]["reasons"]
}

#[track_caller]
fn assert_healthy(trace: &Trace) {
    assert_schema(&trace.records);
    for kind in ["gap", "noise", "fragment"] {
        assert_eq!(of_type(&trace.records, kind), Vec::<&Value>::new());
    }
    let findings = mcptrace!("check", trace.path, "--json").json();
    assert_eq!(findings["data"], Value::Array(Vec::new()));
}

/// How many tool calls `stats` counts.
fn tool_calls(trace: &Trace) -> u64 {
    let stats = mcptrace!("stats", trace.path, "--json").ok().json();
    stats["data"].as_array().unwrap().iter().map(|group| group["count"].as_u64().unwrap()).sum()
}
