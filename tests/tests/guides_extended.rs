//! Runs the commands of two guides as they are written, in a guest, because they look at the whole machine.
//! Those for systemd are in the `deploy` suite.

use std::fs;

use mcptrace_tests::{Guest, Job, Kernel, Machine, cmd, paths};
use serde_json::json;

/// The lines of a guide's blocks in one language.
fn lines(guide: &str, language: &str) -> Vec<String> {
    let text = fs::read_to_string(paths::root().join("docs/guides").join(guide)).unwrap();
    let blocks = text.split("```").skip(1).step_by(2);
    let blocks = blocks.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'));
    blocks.flat_map(str::lines).map(|line| line.replace("sudo ", "")).collect()
}

fn boot() -> Guest {
    let files = vec![(paths::workload("serve/weather.py"), "/tmp/weather.py".into())];
    let guest = Machine { files, memory_mib: 2048, ..Machine::new(Kernel::V6_12) }.boot();
    guest.run("cd /tmp; echo 'import runpy, sys; sys.argv[1:] = [\"server\"]; runpy.run_path(\"weather.py\")' >server.py").ok();
    guest
}

fn start<'a>(guest: &'a Guest, line: &str) -> Job<'a> {
    let mut shell = cmd!("sh", "-c", format!("cd /tmp; exec {line}"));
    guest.spawn(shell.env("PATH", "/usr/local/bin:/usr/bin"))
}

/// Has the client make a handshake and ten calls, of which five fail.
fn converse(guest: &Guest, client: &Job) {
    let hello = json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}});
    let call = |id: u32| {
        let name = if id.is_multiple_of(2) { "history" } else { "forecast" };
        json!({"id": id, "method": "tools/call", "params": {"name": name, "arguments": {"path": "/absent"}}})
    };
    let opening = [
        json!({"id": 0, "method": "initialize", "params": hello}),
        json!({"method": "notifications/initialized"}),
    ];
    for mut message in opening.into_iter().chain((1..=10).map(call)) {
        message["jsonrpc"] = "2.0".into();
        let text = hex::encode(message.to_string());
        guest.run(&format!("echo send {text} >/proc/{}/fd/0", client.pid)).ok();
    }
    client.wait_line("reply 11.");
}

#[test]
#[ignore = "run by cargo xtask test --extended"]
fn debugging_a_server() {
    let guest = boot();
    let agent = r#"import subprocess as s
s.run(["python3", "-c", "input(); import httpx_absent"], stdout=s.PIPE, stderr=s.PIPE,
      input=b"{\"jsonrpc\":\"2.0\",\"id\":0,\"method\":\"initialize\",\"params\":{\"protocolVersion\":\"2025-11-25\"}}\n")"#;
    guest.run(&format!("echo '{agent}' >/tmp/agent.py")).ok();
    let client = start(&guest, "python3 weather.py client");
    client.wait_line("server ");
    let mut shown = String::new();
    for line in lines("debugging-a-server.md", "sh") {
        let line = line.replace("4242", &client.pid.to_string());
        let run = if line.contains("live --pid") {
            let live = start(&guest, &line);
            live.wait_until("[ -s /tmp/live.jsonl ]");
            converse(&guest, &client);
            live.stop()
        } else {
            guest.run(&format!("cd /tmp; {line}"))
        };
        let run = run.exits(if line.contains("mcptrace check") { 1 } else { 0 });
        shown += &format!("$ {line}\n{}{}", run.stdout, run.stderr);
    }
    println!("{shown}");
    for words in ["open /absent: ENOENT", "server_crashed", "httpx_absent", "tool_error"] {
        assert!(shown.contains(words), "{words}");
    }
    guest.run("grep -q history /tmp/report.html").ok();
}

#[test]
#[ignore = "run by cargo xtask test --extended"]
fn watching_a_host() {
    let guest = boot();
    let settings = lines("watching-a-host.md", "toml").join("\n");
    guest.run(&format!("mkdir /etc/mcptrace; echo '{settings}' >/etc/mcptrace/watch.toml")).ok();
    let (mut shown, mut service) = (String::new(), None);
    let use_an_agent = |watch: &Job| {
        watch.wait_until(&format!("grep -q ready: {}", watch.stderr_path()));
        converse(&guest, &start(&guest, "python3 weather.py client"));
        watch.wait_until(&format!("grep -q weather {}", watch.stderr_path()));
    };
    for line in lines("watching-a-host.md", "sh") {
        let run = if line.contains("watch --data-dir") {
            let watch = start(&guest, &line);
            use_an_agent(&watch);
            watch.stop()
        } else if line.starts_with("systemctl") {
            let watch = start(&guest, "mcptrace watch --config /etc/mcptrace/watch.toml");
            use_an_agent(&watch);
            watch.wait_until("mcptrace show /var/lib/mcptrace-watch --failed | grep -q '#10'");
            service = Some(watch);
            continue;
        } else if line.starts_with("journalctl") {
            continue;
        } else if line.contains("mcptrace view") {
            let terminal = r#"import os, pty, sys, termios
pid, screen = pty.fork()
if not pid:
    termios.tcsetwinsize(0, (40, 160))
    os.execvp(sys.argv[1], sys.argv[1:])
seen = b""
while b"forecast" not in seen:
    seen += os.read(screen, 65536)"#;
            guest.run("mkdir -p /dev/pts; mount -t devpts devpts /dev/pts").ok();
            guest.run(&format!("TERM=xterm python3 -c '{terminal}' {line}"))
        } else {
            guest.run(&line)
        };
        let run = run.ok();
        shown += &format!("$ {line}\n{}{}", run.stdout, run.stderr);
    }
    println!("{shown}");
    assert!(shown.contains("something went wrong") && shown.contains("forecast"));
    service.expect("the guide starts the service").stop().ok();
}
