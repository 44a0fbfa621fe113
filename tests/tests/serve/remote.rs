//! Captures over ssh, on a host that the operator listed.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use mcptrace_tests::{Sshd, read_records, wait_until};
use serde_json::json;

use crate::agent::{Site, is_alive, list, signal, text};
use crate::weather::Weather;

#[test]
fn a_listed_host_is_traced_and_diagnosed_and_no_tracer_stays_there() {
    let (site, sshd) = (Site::new(), Sshd::start());
    symlink(sshd.path("ssh"), site.path("bin/ssh")).unwrap();
    let host = format!("{}:{}", Sshd::HOST, sshd.port);
    let mut agent = site.agent(&["--profile", "full", "--ssh-host", &host]);
    assert!(text(&agent.hello["instructions"]).contains(&host));
    let mut weather = Weather::start(&site);
    let attach = json!({"kind": "attach", "pids": [weather.pid()], "host": host, "activity": true, "duration_seconds": 600});

    let id = agent.start("capture_start", attach.clone());
    agent.wait(&id, "running", "running");
    let denied = site.path("history.csv");
    fs::write(&denied, "").unwrap();
    fs::set_permissions(&denied, fs::Permissions::from_mode(0o600)).unwrap();
    weather.handshake();
    weather.call("history", json!({"path": denied}));
    let closed = agent.close(&id);
    assert_eq!(closed["coverage"]["status"], "complete", "{closed}");
    assert_eq!(closed["data"]["summary"]["counts"]["messages"], 5);
    let diagnosis = agent.call("diagnose", json!({"input": id, "focus": ["permissions"]}));
    let [cause] = list(&diagnosis["data"]["causes"]) else { panic!("{diagnosis}") };
    assert!(["history.csv", "EACCES"].iter().all(|word| text(&cause["summary"]).contains(word)));
    assert!(diagnosis["data"].get("network").is_none());

    let id = agent.start("capture_start", attach.clone());
    let worker = agent.wait(&id, "running", "running")["worker_pid"].as_u64().unwrap();
    let header = read_records(site.path(&format!("data/captures/{id}/evidence.jsonl"))).remove(0);
    let tracer = header["tracer_pid"].as_u64().unwrap();
    assert_ne!(tracer, worker);
    signal(worker as u32, libc::SIGKILL);
    agent.wait(&id, "ended", "failed");
    wait_until("the remote tracer to end", || !is_alive(tracer as u32));

    fs::write(sshd.path("known_hosts"), "").unwrap();
    let id = agent.start("capture_start", attach);
    assert!(text(&agent.wait(&id, "ended", "failed")["error"]).contains("cannot connect"));
    assert!(agent.read(&id, "stderr.log").contains("Host key verification failed"));
}
