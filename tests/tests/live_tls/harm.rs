//! Tracing TLS must not harm the target.

use std::fs;
use std::process::Command;

use mcptrace_tests::{
    Kernel, Machine, Process, Run, Sdk, Tracer, assert_same_messages, binary, cmd, messages, paths,
    read_records, wait_until,
};
use serde_json::Value;
use tempfile::TempDir;

use crate::{assert_exact, c_client, fetch, server, through_shell};

/// No kernel with the fault can be installed from Debian, so this makes one claim to be the last that had it.
const CLAIM_OLD_KERNEL: &str =
    r#"echo 6.12.13 >"$RELEASE" && mount --bind "$RELEASE" /proc/sys/kernel/osrelease"#;

#[test]
fn a_target_with_a_seccomp_filter_gets_no_uretprobe_where_that_would_kill_it() {
    let guest = Machine::new(Kernel::V6_12).boot();
    let certificate = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=localhost";
    let files = "-out /tmp/cert -keyout /tmp/key";
    guest.run(&format!("openssl req -config /dev/null -x509 -nodes {files} {certificate}")).ok();
    let mut server = cmd!(Sdk::GoStripped.program(), "-http", "json", "-log", "/tmp");
    let server = guest.spawn(server.args(["-cert", "/tmp/cert", "-key", "/tmp/key"]));
    let listening: Value = serde_json::from_str(&server.wait_line("listening ")).unwrap();
    let client = paths::workload("tls/filtered.py");
    let client = format!("/usr/bin/python3 {} {}", client.display(), listening["port"]);

    for faulty in [false, true] {
        if faulty {
            guest.run(&format!("RELEASE=/tmp/release; {CLAIM_OLD_KERNEL}")).ok();
            assert!(guest.run("mcptrace doctor").ok().stdout.contains("uretprobes are not used"));
        }
        let run =
            guest.run(&format!("rm -f /tmp/*.json*; mcptrace live -q -o /tmp/ev.json -- {client}"));
        assert_eq!(run.ok().stdout, if faulty { "no uretprobe\n" } else { "uretprobe\n" });
        let logged = guest.run("cat /tmp/to_*.jsonl").ok().stdout;
        let records = guest.run("cat /tmp/ev.json").ok().records();
        assert_same_messages(&messages(&records), &logged.lines().collect::<Vec<_>>());
    }
}

/// Probes that are perf events work as well, but add to each context switch of the target.
#[test]
fn a_recent_kernel_gets_multi_uprobe_links_and_no_perf_events() {
    let guest = Machine::new(Kernel::V6_12).boot();
    let target = "import ssl, time; print('ready', flush=True); time.sleep(600)";
    let target = guest.spawn(&cmd!("/usr/bin/python3", "-c", target));
    target.wait_line("ready");
    let live = guest.spawn(&cmd!("mcptrace", "live", "--pid", target.pid.to_string()));
    live.wait_until(&format!("grep -q 'link_type:.uprobe_multi' /proc/{}/fdinfo/*", live.pid));
    let descriptors = guest.run(&format!("ls -l /proc/{}/fd", live.pid));
    assert!(!descriptors.ok().stdout.contains("perf_event"));
}

/// Traces a client in a mount namespace where the kernel claims to have the fault.
fn trace_without_uretprobes(client: &Command) -> Vec<Value> {
    let folder = TempDir::new().unwrap();
    let evidence = folder.path().join("live.jsonl");
    let live = format!(r#"{CLAIM_OLD_KERNEL} && exec "$BINARY" live -qo "$EVIDENCE" -- "$@""#);
    let mut shell = through_shell(r#"exec unshare --mount sh -c "$LIVE" sh "$@""#, client);
    shell.env("LIVE", live).env("BINARY", binary()).env("EVIDENCE", &evidence);
    Run::of(shell.env("RELEASE", folder.path().join("release"))).ok();
    read_records(evidence)
}

#[test]
fn every_library_is_read_without_uretprobes() {
    for library in ["static-openssl", "gnutls"] {
        let server = server();
        assert_exact(&trace_without_uretprobes(&c_client(library, &server)), &[server]);
    }
    for runtime in ["bun-1.3", "deno"] {
        let servers = [server()];
        assert_exact(&trace_without_uretprobes(&fetch(runtime, &servers)), &servers);
    }
}

#[test]
fn a_shell_with_job_control_does_not_notice_the_pause() {
    let (servers, cache) = ([server()], TempDir::new().unwrap());
    let mut client =
        through_shell(r#"exec bash -mc '"$@"; exit' bash "$@""#, &fetch("bun-1.3", &servers));
    let trace = Tracer::launch(client.env("CACHE_DIRECTORY", cache.path()), &[]).wait();
    trace.run.ok();
    assert_exact(&trace.records, &servers);
}

/// A shell that runs Bun after a line of input, and the cache with which a tracer never finishes probing that.
fn unprobeable_bun() -> (Command, TempDir) {
    let cache = TempDir::new().unwrap();
    let mut bun =
        cmd!(paths::runtime("bun-1.1"), "-e", "await Bun.sleep(3000); console.log('alive')");
    bun.env("DO_NOT_TRACK", "1").env("CACHE_DIRECTORY", cache.path());
    // The tracer never finishes reading a cache entry that is a pipe.
    Tracer::launch(&bun, &[]).wait();
    for entry in fs::read_dir(cache.path().join("tls")).unwrap().map(|it| it.unwrap().path()) {
        if fs::read_to_string(&entry).unwrap().contains("BoringSSL") {
            fs::remove_file(&entry).unwrap();
            Run::of(&mut cmd!("mkfifo", entry)).ok();
        }
    }
    let mut shell = through_shell(r#"echo ready $$; read line; exec "$@""#, &bun);
    shell.env("CACHE_DIRECTORY", cache.path());
    (shell, cache)
}

fn is_paused(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status"))
        .is_ok_and(|status| status.contains("(tracing stop)"))
}

#[test]
fn a_paused_target_goes_on_when_the_tracer_is_killed() {
    let (shell, _cache) = unprobeable_bun();
    let mut tracer = Tracer::launch(&shell, &[]);
    let pid = tracer.process.wait_line("ready ");
    tracer.process.send("\n");
    wait_until("the pause", || is_paused(&pid));
    tracer.process.signal(libc::SIGKILL);
    wait_until("the target to go on", || tracer.process.stdout().ends_with("alive\n"));
}

#[test]
fn a_target_that_is_attached_by_pid_is_never_paused() {
    let (mut shell, cache) = unprobeable_bun();
    let mut target = Process::spawn(&mut shell);
    let pid = target.wait_line("ready ");
    let _tracer = Tracer::start("live", |live| {
        live.env("CACHE_DIRECTORY", cache.path()).args(["--pid", &pid])
    });
    target.send("\n");
    wait_until("the target to end", || {
        assert!(!is_paused(&pid));
        target.stdout().ends_with("alive\n")
    });
}
