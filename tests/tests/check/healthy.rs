//! Real software that works must give no finding above low, and no cause.

use std::path::Path;

use mcptrace_tests::*;
use serde_json::json;

use super::findings;

#[track_caller]
fn assert_quiet(evidence: &Path) {
    let grave: Vec<_> =
        findings(evidence).into_iter().filter(|it| it["severity"] != "low").collect();
    assert!(grave.is_empty(), "{grave:#?}");
}

#[test]
fn eleven_servers_from_the_registries_give_nothing_above_low() {
    paths::installed("servers");
    paths::installed("python-servers");
    let folder = tempfile::tempdir().unwrap();
    let evidence = folder.path().join("live.jsonl");
    // Only loopback, and a pid namespace that ends whatever a browser leaves behind.
    let mut isolated = cmd!("unshare", "--net", "--pid", "--mount-proc", "--kill-child");
    isolated.args(["sh", "-c", "ip link set lo up && \"$@\"", "sh"]);
    // A browser's start on a busy machine is really slow, and would rightly get a cause.
    isolated.arg(binary()).args(["live", "--no-tls", "--activity", "--slow=60s", "-o"]);
    isolated.arg(&evidence).arg("--");
    isolated.arg(Sdk::Python1.program()).arg(paths::workload("check/real_servers.py"));
    let used = Run::of(isolated.arg(paths::cache())).ok().stdout;
    assert_eq!(used.lines().count(), 11, "{used}");
    let lists =
        read_records(&evidence).into_iter().filter(|record| record["method"] == "tools/list");
    assert_eq!(lists.count(), 11);
    assert_quiet(&evidence);
    assert_eq!(mcptrace!("diagnose", evidence, "--json").json()["data"]["causes"], json!([]));
}

#[test]
fn real_agents_give_nothing_above_low() {
    for agent in Agent::ALL {
        let run = AgentRun::new(agent, &["--transports", "stdio,http", "--calls", "4"]);
        let records = run.trace(&[]);
        let calls = records.iter().filter(|record| record["method"] == "tools/call");
        assert_eq!(calls.count(), 4, "{agent:?}");
        assert_quiet(&run.evidence());
    }
}
