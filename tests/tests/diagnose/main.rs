//! `diagnose`, `live --activity` and `--host`, on workloads with planted causes.

mod calls;
mod freeze;
mod planted;
mod remote;
mod servers;

use std::path::Path;
use std::process::Command;

use mcptrace_tests::{Sdk, Trace, Tracer, cmd, mcptrace, paths};
use serde_json::Value;

/// A scenario in Python, and in Node.
fn workloads(scenario: &str, folder: &Path) -> [Command; 2] {
    [(Sdk::Python1, "diagnose/planted.py"), (Sdk::TypeScript, "diagnose/planted.cjs")]
        .map(|(sdk, script)| cmd!(sdk.program(), paths::workload(script), scenario, folder))
}

fn words(command: &Command) -> impl Iterator<Item = &std::ffi::OsStr> {
    [command.get_program()].into_iter().chain(command.get_args())
}

/// Diagnoses a command from its start to its end.
fn launch(command: &Command, options: &[&str]) -> Trace {
    let trace =
        Tracer::start("diagnose", |tracer| tracer.args(options).arg("--").args(words(command)))
            .wait();
    assert_eq!(trace.run.status, 0, "{}", trace.run.stderr);
    trace
}

fn attach(pid: u32) -> Tracer {
    Tracer::start("diagnose", |tracer| tracer.args(["--duration", "0", "--pid", &pid.to_string()]))
}

fn diagnosis(evidence: &Path) -> Value {
    let mut result = mcptrace!("diagnose", evidence, "--json").ok().json();
    assert_eq!(result["coverage"]["status"], "complete", "{}", result["coverage"]);
    result["data"].take()
}

fn rows(list: &Value) -> &[Value] {
    list.as_array().expect("a list")
}

#[track_caller]
fn row<'a>(list: &'a Value, field: &str, value: &str) -> &'a Value {
    let found = rows(list).iter().find(|row| row[field] == value);
    found.unwrap_or_else(|| panic!("no {field} is {value}: {:.3000}", list.to_string()))
}

fn causes(diagnosis: &Value, focus: &str) -> Vec<String> {
    let chosen = rows(&diagnosis["causes"]).iter().filter(|cause| cause["focus"] == focus);
    chosen.map(|cause| cause["summary"].as_str().unwrap().to_owned()).collect()
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in:\n{text}"));
}
