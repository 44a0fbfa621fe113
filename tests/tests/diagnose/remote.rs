//! `--host`, against a real `sshd` on loopback with keys of its own.

use std::fs;
use std::path::Path;

use mcptrace_tests::*;

use super::assert_says;

#[test]
fn a_session_is_traced_there_and_sealed_here() {
    let (host, mut session) = (Sshd::start(), Reference::natural(Sdk::Python1).with_tee().start());
    let pid = session.client_pid().to_string();
    let tracer = Tracer::start("live", |live| host.aim(live).args(["--pid", &pid]));
    session.run();
    let trace = tracer.stop();
    assert_same_messages(&messages(&trace.records), &session.finish().unwrap().all());
    assert_says(&trace.run.ok().stdout, &["tools/call echo"]);
    let result = mcptrace!("stats", trace.path, "--json").ok().json();
    assert_eq!(result["scope"]["inputs"][0]["integrity"], "verified");
}

#[test]
fn arguments_stay_text_and_the_status_is_the_commands() {
    let (host, name) = (Sshd::start(), "/absent/a b'\"$(echo c);`echo d`*");
    let run = Run::of(host.aim(&mut cmd!(binary(), "diagnose")).args(["--", "cat", name])).exits(1);
    assert_says(&run.stderr, &[&format!("open {name}: ENOENT")]);
}

#[test]
fn a_dropped_connection_ends_the_tracer_and_leaves_partial_evidence() {
    let (host, target) = (Sshd::start(), Process::spawn(&mut cmd!("cat")));
    let tracer =
        Tracer::start("live", |live| host.aim(live).args(["--pid", &target.pid().to_string()]));
    let ssh = fs::read_to_string(host.path("ssh.pid")).unwrap();
    Run::of(&mut cmd!("sh", "-c", "kill -KILL $0", ssh.trim())).ok();
    let trace = tracer.wait();
    assert_says(&trace.run.exits(2).stderr, &["ended before the capture did"]);
    let result = mcptrace!("stats", trace.path, "--json").ok().json();
    assert_eq!(result["coverage"]["reasons"][0], "connection_lost");
    let remote = format!("/proc/{}/exe", trace.records[0]["tracer_pid"]);
    wait_until("the remote tracer to end", || !Path::new(&remote).exists());
}

#[test]
fn what_is_missing_is_named() {
    let (host, target) = (Sshd::start(), Process::spawn(&mut cmd!("cat")));
    let attempt = || {
        Run::of(host.aim(&mut cmd!(
            binary(),
            "live",
            "--pid",
            target.pid().to_string(),
            "--duration",
            "1s"
        )))
        .exits(2)
        .stderr
    };
    host.install("id", "echo 1000");
    host.install("sudo", "exit 1");
    assert_says(&attempt(), &["NOPASSWD"]);
    fs::remove_file(host.path("there/mcptrace")).unwrap();
    assert_says(&attempt(), &["mcptrace is not installed on root@127.0.0.1"]);
    fs::write(host.path("known_hosts"), "").unwrap();
    assert_says(&attempt(), &["Host key verification failed", "cannot connect"]);
    assert_says(
        &mcptrace!("live", "--pid", target.pid().to_string(), "--host=-V").exits(2).stderr,
        &["give HOST"],
    );
}
