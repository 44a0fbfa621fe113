//! Causes among MCP servers: one for each that is broken, and none for healthy software.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use mcptrace_tests::*;
use tempfile::TempDir;

use super::{assert_says, diagnosis, launch, rows};

#[test]
fn eight_broken_servers_have_eight_causes() {
    let folder = TempDir::new().unwrap();
    fs::create_dir(folder.path().join("vault")).unwrap();
    for (name, mode) in [("", 0o755), ("vault", 0o700)] {
        fs::set_permissions(folder.path().join(name), Permissions::from_mode(mode)).unwrap();
    }
    let script = paths::workload("diagnose/broken.py");
    // A loaded machine can make any call slow, but not as slow as those that hang.
    let trace =
        launch(&cmd!(Sdk::Python1.program(), script, "client", folder.path()), &["--slow", "2s"]);
    let found = diagnosis(&trace.path);
    let causes: Vec<_> =
        rows(&found["causes"]).iter().map(|cause| cause["summary"].as_str().unwrap()).collect();
    for expected in [
        &["No module named 'absent_helpers'"][..],
        &["needed.ini: ENOENT"],
        &["denied: ", "vault/key: EACCES"],
        &["refused: ", "ECONNREFUSED"],
        &["sleeper: ", "sleeping"],
        &["chatty: ", "writing to standard error"],
        &["missing_file: ", "report.csv: ENOENT"],
        &["absent-mcp-server"],
    ] {
        let matching =
            causes.iter().filter(|cause| expected.iter().all(|part| cause.contains(part)));
        assert_eq!(matching.count(), 1, "{expected:?} in {causes:#?}");
    }
    assert_eq!(causes.len(), 8, "{causes:#?}");

    let failed = mcptrace!("show", trace.path, "--failed").ok().stdout;
    let shown =
        ["absent_helpers", "exited with status 1", "not started (ENOENT)", "report.csv: ENOENT"];
    assert_says(&failed, &shown);
    assert!(!failed.contains("healthy"), "{failed}");
    let whole = mcptrace!("show", trace.path).ok().stdout;
    let table = whole.split_once("\nSERVER ").expect("a line for each server").1;
    assert_eq!(
        table.lines().take_while(|line| !line.contains(" calls: ")).count(),
        1 + 9,
        "{whole}"
    );
    assert!(!whole.contains("client.env") && !whole.contains("healthy.env"), "{whole}");
}

#[test]
fn healthy_agents_have_no_cause() {
    for agent in Agent::ALL {
        let run = AgentRun::new(agent, &["--transports", "stdio,http", "--calls", "4"]);
        let records = run.trace(&["--activity", "--slow", "2s"]);
        let found = mcptrace!("diagnose", run.evidence(), "--json").ok().json()["data"].take();
        assert!(of_type(&records, "message").len() > 16, "{agent:?}");
        assert!(rows(&found["permissions"]).len() > 10, "{agent:?}");
        assert!(rows(&found["causes"]).is_empty(), "{agent:?}: {:#}", found["causes"]);
    }
}
