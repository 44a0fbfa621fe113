//! Servers that never start, die, or misuse their pipes: from real parents under a real tracer to `check`.

mod agents;
mod crashes;
mod logs;
mod pipes;
mod starts;

use std::path::Path;
use std::process::Command;

use mcptrace_tests::{Trace, Tracer, assert_schema, cmd, mcptrace, of_type, paths};
use serde_json::{Value, json};

const PYTHON: &str = "/usr/bin/python3";

/// The language of the client. `tests/workloads/lifecycle/parent.py` describes the steps that each can take.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Parent {
    Python,
    Node,
    Go,
}

impl Parent {
    const ALL: [Self; 3] = [Self::Python, Self::Node, Self::Go];

    fn command(self, steps: &Value) -> Command {
        let steps = steps.to_string();
        match self {
            Self::Python => cmd!(PYTHON, paths::workload("lifecycle/parent.py"), steps),
            Self::Node => cmd!(paths::node(), paths::workload("lifecycle/parent.cjs"), steps),
            Self::Go => cmd!(paths::installed("go-parent/plain"), steps),
        }
    }

    fn launch(self, steps: Value) -> Tracer {
        Tracer::launch(&self.command(&steps), &["--no-tls"])
    }

    #[track_caller]
    fn trace(self, steps: Value) -> Trace {
        finish(self.launch(steps))
    }
}

#[track_caller]
fn finish(tracer: Tracer) -> Trace {
    let trace = tracer.wait();
    assert_eq!(trace.run.status, 0, "{}", trace.run.stderr);
    assert_schema(&trace.records);
    trace
}

/// The command of `serve.py` with this habit.
fn python(habit: &str, words: &str) -> Value {
    json!([PYTHON, paths::workload("lifecycle/serve.py"), habit, words])
}

fn node(habit: &str, words: &str) -> Value {
    json!([paths::node(), paths::workload("lifecycle/serve.cjs"), habit, words])
}

/// The same command under a shell that stays its parent.
fn in_shell(before: &str, command: Value) -> Value {
    let mut words =
        vec![json!("sh"), json!("-c"), json!(format!("{before} \"$@\"; exit $?")), json!("sh")];
    words.extend(command.as_array().unwrap().iter().cloned());
    words.into()
}

fn findings(evidence: &Path) -> Vec<Value> {
    mcptrace!("check", evidence, "--json").json()["data"].as_array().unwrap().clone()
}

/// Asserts that the findings which have no cause are exactly these: each a rule, and what its summary must hold.
#[track_caller]
fn assert_causes(evidence: &Path, expected: &[(&str, &[&str])]) -> Vec<Value> {
    let all = findings(evidence);
    let mut left: Vec<_> = all.iter().filter(|finding| finding["caused_by"].is_null()).collect();
    let report = serde_json::to_string_pretty(&all).unwrap();
    let mut take = |(rule, texts): &(&str, &[&str])| {
        let fits = |finding: &&Value| {
            let summary = finding["summary"].as_str().unwrap();
            finding["rule"] == *rule && texts.iter().all(|text| summary.contains(text))
        };
        let at =
            left.iter().position(fits).unwrap_or_else(|| panic!("no {rule} {texts:?}: {report}"));
        left.remove(at).clone()
    };
    let found = expected.iter().map(&mut take).collect();
    assert!(left.is_empty(), "unexpected: {left:#?}");
    found
}

/// All that the `log` records hold.
fn logged(records: &[Value]) -> String {
    of_type(records, "log").iter().map(|log| log["raw"].as_str().unwrap()).collect()
}
