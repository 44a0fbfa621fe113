//! `--host`, against a real `sshd` on loopback with keys of its own.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use mcptrace_tests::*;
use tempfile::TempDir;

use super::assert_says;

struct Host {
    folder: TempDir,
    port: String,
    _sshd: Process,
}

impl Host {
    fn start() -> Self {
        let folder = TempDir::new().unwrap();
        let (path, top) = (|name| folder.path().join(name), folder.path().display());
        for key in ["host", "user"] {
            Run::of(&mut cmd!("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path(key))).ok();
        }
        let port =
            TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
        let settings = format!(
            "ListenAddress 127.0.0.1:{port}\nHostKey {top}/host\nAuthorizedKeysFile {top}/user.pub\nStrictModes no\n\
             PidFile none\nPasswordAuthentication no\nPermitUserRC no\nSetEnv PATH={top}/there:/usr/bin:/bin HOME={top}\n"
        );
        fs::write(path("sshd_config"), settings).unwrap();
        let key = fs::read_to_string(path("host.pub")).unwrap();
        fs::write(path("known_hosts"), format!("[127.0.0.1]:{port} {key}")).unwrap();
        // It stands for the user's own settings, and leaves its pid for the test that drops the connection.
        let options = format!(
            "-F none -i {top}/user -o UserKnownHostsFile={top}/known_hosts -o BatchMode=yes"
        );
        fs::write(
            path("ssh"),
            format!("#!/bin/sh\necho $$ >{top}/ssh.pid\nexec /usr/bin/ssh {options} \"$@\"\n"),
        )
        .unwrap();
        fs::set_permissions(path("ssh"), Permissions::from_mode(0o755)).unwrap();
        fs::create_dir(path("there")).unwrap();
        symlink(binary(), path("there/mcptrace")).unwrap();
        fs::create_dir_all("/run/sshd").unwrap();
        let mut sshd =
            Process::spawn(&mut cmd!("/usr/sbin/sshd", "-D", "-e", "-f", path("sshd_config")));
        sshd.wait_for("sshd to listen", |sshd| sshd.stderr().contains("listening").then_some(()));
        Self { folder, port, _sshd: sshd }
    }

    fn aim<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("PATH", self.folder.path()).args([
            "--host",
            "root@127.0.0.1",
            "--port",
            &self.port,
        ])
    }
}

#[test]
fn a_session_is_traced_there_and_sealed_here() {
    let (host, mut session) = (Host::start(), Reference::natural(Sdk::Python1).with_tee().start());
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
    let (host, name) = (Host::start(), "/absent/a b'\"$(echo c);`echo d`*");
    let run = Run::of(host.aim(&mut cmd!(binary(), "diagnose")).args(["--", "cat", name])).exits(1);
    assert_says(&run.stderr, &[&format!("open {name}: ENOENT")]);
}

#[test]
fn a_dropped_connection_ends_the_tracer_and_leaves_partial_evidence() {
    let (host, target) = (Host::start(), Process::spawn(&mut cmd!("cat")));
    let tracer =
        Tracer::start("live", |live| host.aim(live).args(["--pid", &target.pid().to_string()]));
    let ssh = fs::read_to_string(host.folder.path().join("ssh.pid")).unwrap();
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
    let (host, target) = (Host::start(), Process::spawn(&mut cmd!("cat")));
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
    let script = |name, text| {
        let path = host.folder.path().join("there").join(name);
        fs::write(&path, format!("#!/bin/sh\n{text}\n")).unwrap();
        fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
    };
    script("id", "echo 1000");
    script("sudo", "exit 1");
    assert_says(&attempt(), &["NOPASSWD"]);
    fs::remove_file(host.folder.path().join("there/mcptrace")).unwrap();
    assert_says(&attempt(), &["mcptrace is not installed on root@127.0.0.1"]);
    fs::write(host.folder.path().join("known_hosts"), "").unwrap();
    assert_says(&attempt(), &["Host key verification failed", "cannot connect"]);
    assert_says(
        &mcptrace!("live", "--pid", target.pid().to_string(), "--host=-V").exits(2).stderr,
        &["give HOST"],
    );
}
