//! The life of each kind of capture, and of its worker.

use std::fs;
use std::os::unix::fs::MetadataExt;

use mcptrace_tests::{Sdk, parse_records, read_records, wait_for, wait_until};
use serde_json::{Value, json};

use crate::agent::{Agent, Site, Transport, is_alive, list, signal, state_of, text};
use crate::weather::{self, NOBODY, PYTHON, Weather};

const FULL: &[&str] = &["--profile", "full"];

fn attach_life(site: &Site, agent: &mut Agent) -> String {
    let mut weather = Weather::start(site);
    let (id, worker) = agent.attach(weather.pid(), false);
    let again = agent
        .call("capture_start", json!({"kind": "attach", "pids": [weather.pid(), weather.pid()]}));
    assert_eq!((text(&again["data"]["id"]), &again["scope"]["reused"]), (&*id, &json!(true)));

    let evidence = format!("mcptrace://captures/{id}/evidence.jsonl");
    agent.ask(json!(["subscribe", evidence]));
    weather.handshake();
    weather.call("forecast", json!({"city": "Oslo"}));
    agent.wait_notification(&format!("updated {evidence}"));
    let so_far = agent.call("messages", json!({"inputs": [id]}));
    assert!(list(&so_far["coverage"]["reasons"]).contains(&json!("capture_running")));

    let closed = agent.close(&id);
    assert_eq!(closed["data"]["summary"]["counts"]["messages"], 5);
    assert_eq!(closed["coverage"]["status"], "complete");
    assert_eq!(state_of(worker), None, "the worker is reaped");
    agent.wait_notification("list_changed");
    weather.call("forecast", json!({"city": "Rome"}));

    let found = agent.call("messages", json!({"inputs": [id], "tool": ["forecast"]}));
    assert_eq!(found["pagination"]["total"], 2);
    let first = agent.call("message", json!({"input": id, "seq": found["data"][0]["seq"]}));
    assert_eq!(first["data"]["raw"], weather::tool_call(2, "forecast", json!({"city": "Oslo"})));
    let log = parse_records(&agent.read(&id, "operations.jsonl"));
    let mut steps: Vec<_> = log
        .iter()
        .map(|line| line["detail"]["state"].as_str().unwrap_or(text(&line["operation"])))
        .collect();
    steps.dedup();
    assert_eq!(
        steps,
        [
            "starting",
            "running",
            "messages",
            "capture_close",
            "done",
            "closed",
            "messages",
            "message"
        ]
    );
    id
}

fn launch_life(site: &Site, agent: &mut Agent) -> String {
    let input = format!(
        "{}\n{}\n",
        weather::initialize(),
        weather::tool_call(2, "forecast", json!({"city": "Oslo"}))
    );
    let arguments =
        json!({"program": PYTHON, "arguments": [weather::script(site), "server"], "stdin": input});
    let started = agent.call("capture_launch", arguments);
    assert_eq!(started["data"]["target"]["command"][0], "python3");
    let id = text(&started["data"]["id"]).to_owned();
    agent.wait(&id, "running", "running");
    wait_until("the program's output", || agent.read(&id, "stdout.log").contains("sunny in Oslo"));
    assert_eq!(agent.close(&id)["data"]["summary"]["counts"]["messages"], 4);
    let processes = agent.call("processes", json!({"input": id}));
    assert!(!processes.to_string().contains(PYTHON), "{processes}");
    assert!(
        !is_alive(processes["data"][0]["pid"].as_u64().unwrap() as u32),
        "closing ends what was launched"
    );
    id
}

fn scan_life(site: &Site, agent: &mut Agent) -> String {
    let message = weather::tool_call(7, "forecast", json!({"city": "Lima"}));
    let image = site.path("cases/memory.raw");
    fs::write(&image, [&[0; 5000][..], message.as_bytes(), &[0; 5000]].concat()).unwrap();
    let id = agent.start("capture_start", json!({"kind": "scan", "image": image}));
    assert_eq!(agent.wait(&id, "ended", "done")["summary"]["counts"]["messages"], 1);
    let found = agent.call("messages", json!({"inputs": [id]}));
    let record =
        agent.call("message", json!({"input": id, "seq": found["data"][0]["seq"]}))["data"].take();
    assert_eq!(record["raw"], message);
    assert_eq!(
        (&record["locations"][0]["input"], text(&record["locations"][0]["file_offset"])),
        (&json!(image), "0x1388")
    );
    agent.close(&id);
    id
}

fn whole_life(sdk: Sdk, transport: Transport, revision: &str) {
    let site = Site::new();
    let mut agent = Agent::connect(&site, sdk, transport, FULL);
    assert_eq!(agent.hello["revision"], revision);
    assert!(text(&agent.hello["instructions"]).contains("Aggregate"));
    let mut ids = [attach_life, launch_life, scan_life].map(|life| life(&site, &mut agent));
    ids.sort();

    let weather = Weather::start(&site);
    let (killed, worker) = agent.attach(weather.pid(), false);
    signal(worker, libc::SIGKILL);
    assert!(text(&agent.wait(&killed, "ended", "failed")["error"]).contains("SIGKILL"));
    assert!(
        agent.refusal("messages", json!({"inputs": ["../data/token"]})).contains("not allowed")
    );
    agent.leave();

    let mut agent = Agent::connect(&site, sdk, transport, &[]);
    let listed = agent.call("captures", json!({}));
    let closed = list(&listed["data"]).iter().filter(|capture| capture["state"] == "closed");
    assert_eq!(closed.map(|capture| text(&capture["id"])).collect::<Vec<_>>(), ids);
    let resources = agent.ask(json!(["resources"]));
    for id in &ids {
        let uri = format!("mcptrace://captures/{id}/evidence.jsonl");
        assert!(
            list(&resources["resources"]).iter().any(|resource| resource["uri"] == uri),
            "{resources}"
        );
        let stored = site.path(&format!("data/captures/{id}/evidence.jsonl"));
        assert_eq!(
            parse_records(&agent.read(id, "evidence.jsonl")).len(),
            read_records(&stored).len()
        );
        assert_eq!(stored.metadata().unwrap().mode() & 0o777, 0o600);
    }
    crate::results::page_through_a_large_result(&site, &mut agent);
    agent.leave();
}

#[test]
fn python_1_on_stdio() {
    whole_life(Sdk::Python1, Transport::Stdio, "2025-11-25");
}

#[test]
fn python_1_on_http() {
    whole_life(Sdk::Python1, Transport::Http, "2025-11-25");
}

#[test]
fn python_2_on_stdio() {
    whole_life(Sdk::Python2, Transport::Stdio, "2026-07-28");
}

#[test]
fn python_2_on_http() {
    whole_life(Sdk::Python2, Transport::Http, "2026-07-28");
}

#[test]
fn typescript_on_stdio() {
    whole_life(Sdk::TypeScript, Transport::Stdio, "2025-11-25");
}

#[test]
fn typescript_on_http() {
    whole_life(Sdk::TypeScript, Transport::Http, "2025-11-25");
}

#[test]
fn a_killed_and_a_hung_worker_leave_the_others_alone() {
    let site = Site::new();
    let mut agent = site.agent(FULL);
    let mut targets = [(); 3].map(|()| Weather::start(&site));
    let [(killed, killed_worker), (hung, hung_worker), (healthy, _)] =
        targets.each_ref().map(|target| agent.attach(target.pid(), false));
    signal(killed_worker, libc::SIGKILL);
    signal(hung_worker, libc::SIGSTOP);

    assert_eq!(
        agent.wait(&killed, "ended", "failed")["summary"],
        Value::Null,
        "no counts, and not zeros"
    );
    let query = agent.call("messages", json!({"inputs": [killed]}));
    assert_eq!(
        query["coverage"],
        json!({"status": "partial", "reasons": ["unsealed", "capture_failed"]})
    );
    assert!(text(&agent.close(&hung)["data"]["error"]).contains("hung"));
    assert_eq!([killed_worker, hung_worker].map(state_of), [None, None]);
    targets.iter_mut().for_each(Weather::handshake);
    targets[2].list_tools();
    assert_eq!(agent.close(&healthy)["data"]["summary"]["counts"]["messages"], 5);
}

#[test]
fn a_worker_that_hangs_past_its_duration_is_killed_unasked() {
    let site = Site::new();
    let (mut agent, weather) = (site.agent(FULL), Weather::start(&site));
    let id = agent.start(
        "capture_start",
        json!({"kind": "attach", "pids": [weather.pid()], "duration_seconds": 4}),
    );
    let worker =
        wait_for("a worker", || agent.wait(&id, "running", "running")["worker_pid"].as_u64())
            as u32;
    signal(worker, libc::SIGSTOP);
    assert!(text(&agent.wait(&id, "ended", "failed")["error"]).contains("hung"));
    assert_eq!(state_of(worker), None);
}

#[test]
fn a_timeout_ends_the_capture_and_not_its_target() {
    let site = Site::new();
    let (mut agent, mut weather) = (site.agent(FULL), Weather::start(&site));
    let attached = agent.start(
        "capture_start",
        json!({"kind": "attach", "pids": [weather.pid()], "duration_seconds": 1}),
    );
    let launched = agent.start(
        "capture_launch",
        json!({"program": "sleep", "arguments": ["600"], "duration_seconds": 1}),
    );
    agent.wait(&attached, "ended", "done");
    agent.wait(&launched, "ended", "done");
    weather.handshake();
    let sleeper = agent.call("processes", json!({"input": launched}))["data"][0]["pid"]
        .as_u64()
        .unwrap() as u32;
    assert!(is_alive(sleeper));
    assert_eq!(fs::metadata(format!("/proc/{sleeper}")).unwrap().uid(), NOBODY);
    agent.leave();
    wait_until("the launched program to end with its server", || !is_alive(sleeper));
}

#[test]
fn no_worker_outlives_its_server() {
    for (ending, state) in [(libc::SIGTERM, "done"), (libc::SIGKILL, "failed")] {
        let site = Site::new();
        let mut weather = Weather::start(&site);
        let mut agent = Agent::connect(&site, Sdk::TypeScript, Transport::Http, FULL);
        let (id, worker) = agent.attach(weather.pid(), false);
        let mut other = site.agent(FULL);
        other.wait(&id, "running", "running");
        assert!(
            other.refusal("capture_close", json!({"id": id})).contains("another mcptrace server")
        );

        agent.http.as_ref().unwrap().process.signal(ending);
        wait_until("the worker to end", || !is_alive(worker));
        other.wait(&id, "ended", state);
        weather.handshake();
    }
}

#[test]
fn a_capture_that_cannot_start_says_why_and_answers_nothing() {
    let site = Site::new();
    let mut agent = site.agent(FULL);
    // Above the kernel's highest pid.
    let id = agent.start("capture_start", json!({"kind": "attach", "pids": [4_194_305]}));
    assert!(text(&agent.wait(&id, "ended", "failed")["error"]).contains("4194305"));
    assert!(
        agent
            .refusal("messages", json!({"inputs": [id]}))
            .contains("failed before it had any evidence")
    );
    let id = agent.start("capture_launch", json!({"program": site.path("absent")}));
    let failed = agent.wait(&id, "ended", "failed");
    assert!(
        text(&failed["error"]).contains("absent")
            && !failed.to_string().contains(site.path("absent").to_str().unwrap()),
        "{failed}"
    );
}
