//! `ps --running` and `live --all`, which look at a whole machine and so run only in a guest.

use std::fs;

use mcptrace_tests::{
    Guest, Job, Kernel, Machine, Reference, Run, Sdk, assert_same_messages, cmd, messages, of_type,
    parse_records, paths,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{set, values};

/// Traffic that is not MCP: text and binary data in pipes, plain HTTP, and two other JSON-RPC protocols.
const NOISE: &str = r#"
    mkdir -p /tmp/www; echo '{"page":"unrelated"}' >/tmp/www/index.html
    httpd -p 127.0.0.1:8099 -h /tmp/www
    for round in 1 2 3; do
        wget -qO- http://127.0.0.1:8099/?unrelated | cat
        wget -qO- --post-data '{"jsonrpc":"2.0","id":1,"method":"eth_call","params":["unrelated"]}' http://127.0.0.1:8099/
        echo '{"jsonrpc":"2.0","id":1,"method":"textDocument/hover","params":["unrelated"]}' | cat | cat
        head -c 20000 /dev/urandom | wc -c
        sleep 1
    done
"#;

/// A Go server on TLS or plain HTTP that logs to `folder`, and the command of its client.
fn go_server<'a>(guest: &'a Guest, folder: &str, tls: bool) -> (Job<'a>, std::process::Command) {
    let program = format!("{folder}/mcp-peer");
    guest
        .run(&format!("mkdir {folder}; ln -s {} {program}", Sdk::GoStripped.program().display()))
        .ok();
    let mut server = cmd!(program, "-log", folder);
    let mut client = cmd!(Sdk::GoStripped.program(), "-calls", "4");
    if tls {
        let (cert, key) = (format!("{folder}/cert"), format!("{folder}/key"));
        let subject = "-subj /CN=localhost -addext subjectAltName=IP:127.0.0.1";
        let curve = "-newkey ec -pkeyopt ec_paramgen_curve:P-256";
        guest.run(&format!("openssl req -config /dev/null -x509 -nodes -out {cert} -keyout {key} {curve} {subject}")).ok();
        server.args(["-cert", &cert, "-key", &key]);
        client.args(["-ca", &cert]);
    }
    let server = guest.spawn(&server);
    let port =
        serde_json::from_str::<Value>(&server.wait_line("listening ")).unwrap()["port"].take();
    client.args(["-url", &format!("http{}://127.0.0.1:{port}/mcp", if tls { "s" } else { "" })]);
    (server, client)
}

/// Runs a client, which then waits with its connection open.
fn run<'a>(guest: &'a Guest, client: &std::process::Command) -> Job<'a> {
    let client = guest.spawn(client);
    client.proceed();
    client.proceed();
    client.wait_line("done ");
    client
}

/// The transcript goes through a pipe, as to a terminal's multiplexer, and must not come back.
fn trace_all(guest: &Guest) -> Job<'_> {
    let tracer = guest.spawn(&cmd!(
        "sh",
        "-c",
        "mcptrace live --all --ring-size 16MiB --json -o /tmp/all.jsonl | cat >/dev/null"
    ));
    tracer.wait_until("[ -s /tmp/all.jsonl ]");
    tracer
}

fn stop(guest: &Guest, tracer: Job) -> String {
    guest.run("kill $(pidof mcptrace)").ok();
    tracer.wait().ok();
    let folder = TempDir::new().unwrap();
    guest.fetch("/tmp/all.jsonl", &folder.path().join("all"));
    fs::read_to_string(folder.path().join("all")).unwrap()
}

fn logged(guest: &Guest, folder: &str) -> Vec<String> {
    guest.run(&format!("cat {folder}/*.jsonl")).ok().stdout.lines().map(str::to_owned).collect()
}

fn of_transport(records: &[Value], transport: &str) -> Vec<Vec<u8>> {
    messages(
        &records
            .iter()
            .filter(|record| record["transport"] == transport)
            .cloned()
            .collect::<Vec<_>>(),
    )
}

#[test]
fn sessions_are_found_among_other_traffic() {
    let guest = Machine::new(Kernel::V6_12).boot();
    let (server, mut client) = go_server(&guest, "/tmp/web", true);
    let container = "0123456789abcdef".repeat(4);
    let group = format!("/sys/fs/cgroup/docker-{container}.scope");
    guest.run(&format!("mkdir {group}; echo {} >{group}/cgroup.procs", server.pid)).ok();

    let tracer = trace_all(&guest);
    let noise = guest.spawn(&cmd!("sh", "-c", NOISE));
    let secret = format!("--token={}", "s3cr3t".repeat(4));
    let client = run(&guest, client.args(["--", &secret]));
    let stdio = guest.spawn(&cmd!(Sdk::Python1.program(), paths::workload("web/stdio.py")));
    let report = stdio.wait_line("done ");
    let report: Vec<_> = report.split(' ').collect();
    assert!(noise.wait().ok().stdout.contains("unrelated"));
    let evidence = stop(&guest, tracer);

    let records = parse_records(&evidence);
    assert_same_messages(&of_transport(&records, "stdio"), &report[2..]);
    assert_same_messages(&of_transport(&records, "http"), &logged(&guest, "/tmp/web"));
    assert_eq!(values(&records, "session", "session"), set(["s1", "s2"]));
    assert!(!evidence.contains("unrelated") && of_type(&records, "gap").is_empty(), "{evidence}");
    let pids = [server.pid, client.pid, stdio.pid, report[0].parse().unwrap()];
    assert_eq!(values(&records, "process", "pid"), pids.map(|pid| pid.to_string()).into());
    assert_eq!(values(&records, "process", "container_id"), set([&container, "null"]));

    let listing = guest.run("mcptrace ps --running --json").ok();
    let mut rows = listing.json()["data"].take();
    // The idle server is listed, and its wrapper is not.
    let list = rows.as_array_mut().unwrap();
    let idle = list.remove(list.iter().position(|row| row["comm"] == "sh").expect(&listing.stdout));
    assert_eq!(idle["ppid"].to_string(), report[1]);
    assert_eq!(idle["joins"], json!([{"role": "client", "transport": "stdio", "pid": stdio.pid}]));
    let join = |row: &Value| {
        json!([
            row["pid"],
            row["joins"][0]["role"],
            row["joins"][0]["pid"],
            row["joins"][0]["transport"]
        ])
    };
    let expected = json!([
        [pids[0], "client", pids[1], "http"],
        [pids[1], "server", pids[0], "http"],
        [pids[2], "server", pids[3], "stdio"],
        [pids[3], "client", pids[2], "stdio"],
    ]);
    assert_eq!(rows.as_array().unwrap().iter().map(join).collect::<Value>(), expected, "{rows:#}");
    assert_eq!((&rows[3]["ppid"], &rows[0]["comm"]), (&json!(pids[2]), &json!("mcp-peer")));
    let table = guest.run("mcptrace ps --running").ok().stdout;
    assert!(
        table.contains(&format!("client of {} (stdio)", pids[3]))
            && table.contains("listens on 127.0.0.1:"),
        "{table}"
    );
    assert!(
        table.contains("--token=")
            && !table.contains("s3cr3t")
            && !listing.stdout.contains("s3cr3t"),
        "{table}"
    );
}

#[test]
fn the_typescript_sdk_is_listed_and_traced() {
    let folder = TempDir::new().unwrap();
    let archive = folder.path().join("node.tar");
    let libraries = ["libstdc++.so.6", "libgcc_s.so.1", "libdl.so.2", "libpthread.so.0"];
    let mut tar = cmd!("tar", "-chf", archive, "--exclude=*.map", "--exclude=*.d.ts");
    tar.args(["--exclude=typescript", "--exclude=playwright*", "-C"]).arg(paths::installed("node"));
    Run::of(tar.args(["node", "node_modules", "-C", "/lib/x86_64-linux-gnu"]).args(libraries)).ok();
    let files = vec![(archive, "/tmp/node.tar".into())];
    let guest = Machine { files, ..Machine::new(Kernel::V6_12) }.boot();
    // Neither command line says what it is, and the server is installed as `npm install -g` does it.
    guest
        .run(&format!(
            "mkdir -p /srv/app; cd /srv/app; tar xf /tmp/node.tar; cp {} .
            ln -s ../../..$PWD/$(echo node_modules/@*/server-everything/dist/index.js) /usr/local/bin/everything",
            paths::workload("sdk/client.cjs").display()
        ))
        .ok();

    let tracer = trace_all(&guest);
    let node = "/srv/app/node";
    let mut client = cmd!(node, "/srv/app/client.cjs", "--calls", "4", "--", node);
    client.args(["/usr/local/bin/everything", "stdio"]).env("LD_LIBRARY_PATH", "/srv/app");
    let client = run(&guest, &client);
    let records = parse_records(&stop(&guest, tracer));
    let truth = Reference { calls: 4, ..Reference::natural(Sdk::TypeScript) }.truth();
    assert_same_messages(&messages(&records), &truth.all());

    let rows = guest.run("mcptrace ps --running --json").ok().json()["data"].take();
    let server = &of_type(&records, "session").pop().unwrap()["server"]["pid"];
    let brief = |row: &Value| json!([row["pid"], row["reason"], row["joins"]]);
    let expected = json!([
        [client.pid, "sdk", [{"role": "server", "transport": "stdio", "pid": server}]],
        [server, "sdk", [{"role": "client", "transport": "stdio", "pid": client.pid}]],
    ]);
    assert_eq!(rows.as_array().unwrap().iter().map(brief).collect::<Value>(), expected);
}

#[test]
fn go_and_openssl_are_read_on_the_oldest_kernel() {
    let guest = Machine::new(Kernel::V6_1).boot();
    let (_server, client) = go_server(&guest, "/tmp/web", true);
    let url = client.get_args().last().unwrap().to_str().unwrap();
    let request = r#"{"jsonrpc":"2.0","id":1,"method":"tools/list"}"#;
    let curl = format!(
        "mcptrace live --ring-size 16MiB -o /tmp/curl.jsonl -- curl -sk --json '{request}' {url} >&2"
    );
    let records = guest.run(&format!("{curl} && cat /tmp/curl.jsonl")).ok().records();
    assert_same_messages(&messages(&records), &logged(&guest, "/tmp/web"));

    guest.run("rm /tmp/web/*.jsonl").ok();
    let tracer = trace_all(&guest);
    run(&guest, &client);
    assert_same_messages(
        &messages(&parse_records(&stop(&guest, tracer))),
        &logged(&guest, "/tmp/web"),
    );
}
