//! `mcptrace live` on each TLS library, with and without symbols, and what it does to its targets meanwhile.

mod harm;
mod libraries;

use std::process::Command;

use mcptrace_tests::{
    Http, HttpServer, Replies, Sdk, assert_same_messages, cmd, messages, of_type, paths,
};
use serde_json::Value;

fn server() -> HttpServer {
    Http::tls(Sdk::GoStripped, Replies::Json).start()
}

fn address(server: &HttpServer) -> &str {
    server.url.split('/').nth(2).unwrap()
}

/// `tls/fetch.mjs` on Deno or a version of Bun.
fn fetch(runtime: &str, servers: &[HttpServer]) -> Command {
    let mut client = cmd!(paths::runtime(runtime));
    if runtime == "deno" {
        client.args(["run", "-q", "--allow-net=127.0.0.1", "--unsafely-ignore-certificate-errors"]);
    }
    client.envs([("NODE_TLS_REJECT_UNAUTHORIZED", "0"), ("DENO_NO_UPDATE_CHECK", "1")]);
    client.envs([("DO_NOT_TRACK", "1"), ("HOME", "/proc/self")]);
    client.arg(paths::workload("tls/fetch.mjs")).args(servers.iter().map(|server| &server.url));
    client
}

/// `tls/client.c` on `static-openssl` or `gnutls`.
fn c_client(library: &str, server: &HttpServer) -> Command {
    cmd!(
        paths::installed(&format!("c-clients/{library}")),
        address(server).split(':').nth(1).unwrap()
    )
}

/// Runs a command through `sh -c SCRIPT`, in which it is `"$@"`.
fn through_shell(script: &str, command: &Command) -> Command {
    let mut shell = cmd!("sh", "-c", script, "sh", command.get_program());
    shell.args(command.get_args());
    shell.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell
}

/// Asserts that the records hold what each server logged, in sessions with that server's address, and nothing amiss.
#[track_caller]
fn assert_exact(records: &[Value], servers: &[HttpServer]) {
    for kind in ["gap", "noise", "fragment"] {
        assert_eq!(of_type(records, kind), [] as [&Value; 0]);
    }
    for server in servers {
        let mut sessions = of_type(records, "session");
        sessions.retain(|session| session["server"]["address"] == address(server));
        let is_its = |record: &&Value| sessions.iter().any(|it| it["session"] == record["session"]);
        let its: Vec<_> = records.iter().filter(is_its).cloned().collect();
        assert_same_messages(&messages(&its), &server.truth().all());
    }
    let logged: usize = servers.iter().map(|server| server.truth().all().len()).sum();
    assert_eq!(of_type(records, "message").len(), logged);
}
