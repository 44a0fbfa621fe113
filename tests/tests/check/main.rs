//! `mcptrace check` against outside oracles: the official schemas and SDKs, real servers and agents, and the schemas
//! of its own output formats.

mod formats;
mod healthy;
mod http;
mod shapes;

use std::path::Path;

use mcptrace_tests::*;
use serde_json::Value;

fn findings(evidence: &Path) -> Vec<Value> {
    mcptrace!("check", evidence, "--json").json()["data"].as_array().unwrap().clone()
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}
