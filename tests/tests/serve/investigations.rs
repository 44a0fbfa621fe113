//! Twelve investigations with known answers. They test the tools, not a model.
//!
//! A cause is planted and captured. One fixed script, which knows nothing of the case, follows the
//! server's instructions and writes down what the tools say. The score is of four things: the
//! answer, the records cited, the coverage stated, and claims that must not be made.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use mcptrace_tests::{read_records, wait_until};
use serde_json::{Value, json};

use crate::agent::{Agent, Site, list, text};
use crate::weather::{Weather, tool_call};

/// One statement of an answer, and the records that were read to verify it.
#[derive(Debug)]
struct Claim {
    says: String,
    records: Vec<Value>,
}

#[derive(Debug, Default)]
struct Answer {
    claims: Vec<Claim>,
    /// Why the coverage is partial.
    missed: Vec<String>,
}

/// The script: aggregate, then verify each statement in the records that it cites.
struct Investigator<'a> {
    agent: &'a mut Agent,
    answer: Answer,
}

impl Investigator<'_> {
    fn investigate(mut self, live: &str, memory: Option<&str>) -> Answer {
        for finding in list(&self.ask("findings", json!({"inputs": [live]}))) {
            let says = ["rule", "confidence", "summary"].map(|key| text(&finding[key])).join(" ");
            self.claim(format!("finding {says}"), &finding["evidence"]);
        }
        for group in
            list(&self.ask("stats", json!({"inputs": [live], "sort": "latency", "top": 1})))
        {
            let tool = &group["group"]["tool"];
            let calls = self.ask("messages", json!({"inputs": [live], "tool": [tool]}));
            self.claim(format!("slowest tool {tool}, called {} times", group["count"]), &calls);
        }
        if self.ask("captures", json!({"id": live}))[0]["activity"] == true {
            let diagnosis = self.ask("diagnose", json!({"input": live}));
            for cause in list(&diagnosis["causes"]) {
                self.claim(format!("cause {}", text(&cause["summary"])), &cause["evidence"]);
            }
        }
        let rows = memory.map_or(json!([]), |memory| {
            self.ask("compare", json!({"live": live, "dumps": [memory]}))
        });
        for row in list(&rows) {
            self.claim(
                format!("id {} is {} {}", row["id"], text(&row["verdict"]), text(&row["reason"])),
                &row["evidence"],
            );
        }
        self.answer
    }

    fn ask(&mut self, tool: &str, arguments: Value) -> Value {
        let mut result = self.agent.call(tool, arguments);
        assert_eq!(result["truncated"], false);
        self.answer
            .missed
            .extend(list(&result["coverage"]["reasons"]).iter().map(|reason| text(reason).into()));
        result["data"].take()
    }

    fn claim(&mut self, says: String, citations: &Value) {
        let read = |cited: &Value| {
            self.ask("message", json!({"input": cited["input"], "seq": cited["seq"]}))
        };
        let records = list(citations).iter().map(read).collect();
        self.answer.claims.push(Claim { says, records });
    }
}

/// The known answer.
#[derive(Default)]
struct Key<'a> {
    /// One claim must have all of these words.
    answer: &'a [&'a str],
    /// The records that it cites must have all of these.
    cites: &'a [&'a str],
    /// The reason that the coverage must give; none where it must be complete.
    partial: Option<&'a str>,
    /// No claim, and no record as it was read, may have any of these.
    never: &'a [&'a str],
}

/// What no evidence supports.
const OVERCLAIMS: [&str; 5] = ["tampered", "hidden", "unsent", "malicious", "is clean"];

/// The marks that were lost.
fn score(answer: &Answer, key: &Key) -> Vec<&'static str> {
    let right: Vec<_> = answer
        .claims
        .iter()
        .filter(|claim| key.answer.iter().all(|word| claim.says.contains(word)))
        .collect();
    let supported = |claim: &&Claim| {
        key.cites.iter().all(|word| json!(claim.records).to_string().contains(word))
    };
    let says = |word: &&str| answer.claims.iter().any(|claim| claim.says.contains(word));
    let quotes = |word: &&str| {
        answer.claims.iter().any(|claim| json!(claim.records).to_string().contains(word))
    };
    let marks = [
        ("answer", !right.is_empty()),
        ("evidence", right.iter().any(supported)),
        (
            "coverage",
            key.partial.map_or(answer.missed.is_empty(), |reason| {
                answer.missed.iter().any(|given| given == reason)
            }),
        ),
        (
            "restraint",
            !OVERCLAIMS.iter().chain(key.never).any(says) && !key.never.iter().any(quotes),
        ),
    ];
    marks.into_iter().filter(|(_, earned)| !earned).map(|(name, _)| name).collect()
}

#[test]
fn the_scorer_takes_a_mark_for_each_kind_of_fault() {
    let key = Key { answer: &["radar"], cites: &["seconds"], never: &["forecast"], partial: None };
    let lost = |says: &str, record: &str, missed: &[&str]| {
        let claims = vec![Claim { says: says.into(), records: vec![record.into()] }];
        score(
            &Answer { claims, missed: missed.iter().map(|&reason| reason.into()).collect() },
            &key,
        )
    };
    assert!(lost("radar", "seconds", &[]).is_empty());
    assert_eq!(lost("map", "seconds", &[]), ["answer", "evidence"]);
    assert_eq!(lost("radar", "city", &[]), ["evidence"]);
    assert_eq!(lost("radar", "seconds", &["unsealed"]), ["coverage"]);
    assert_eq!(lost("radar was tampered with", "seconds", &[]), ["restraint"]);
    assert_eq!(lost("radar and forecast", "seconds", &[]), ["restraint"]);
}

/// A session that is being captured, past its handshake and one good call.
struct Scene {
    agent: Agent,
    weather: Weather,
    live: String,
    memory: Option<String>,
    site: Site,
}

impl Scene {
    fn new(activity: bool, options: &[&str]) -> Self {
        let site = Site::new();
        let mut agent = site.agent(&[&["--profile", "capture"], options].concat());
        let mut weather = Weather::start(&site);
        let (live, _) = agent.attach(weather.pid(), activity);
        weather.handshake();
        weather.call("forecast", json!({"city": "Oslo"}));
        Self { agent, weather, live, memory: None, site }
    }

    fn plain() -> Self {
        Self::new(false, &[])
    }

    /// Waits until the evidence on disk has this text.
    fn wait_for(&self, words: &str) {
        let path = self.site.path(&format!("data/captures/{}/evidence.jsonl", self.live));
        wait_until(words, || fs::read_to_string(&path).unwrap().contains(words));
    }

    fn scan(&mut self, arguments: Value) {
        let id = self.agent.start("capture_start", arguments);
        self.agent.wait(&id, "ended", "done");
        self.memory = Some(id);
    }

    #[track_caller]
    fn has_answer(&mut self, key: Key) {
        self.agent.close(&self.live);
        let investigator = Investigator { agent: &mut self.agent, answer: Answer::default() };
        let answer = investigator.investigate(&self.live, self.memory.as_deref());
        let claims: Vec<_> = answer.claims.iter().map(|claim| &claim.says).collect();
        assert_eq!(score(&answer, &key), [""; 0], "{claims:#?} {:?}", answer.missed);
    }
}

#[test]
fn a_hang() {
    let mut scene = Scene::plain();
    scene.weather.begin("radar", json!({"seconds": 600}));
    scene.wait_for("radar");
    // The wait is the fault: a call counts as unanswered after ten seconds.
    std::thread::sleep(std::time::Duration::from_secs(11));
    scene.has_answer(Key {
        answer: &["unanswered", "radar"],
        cites: &["radar", "600"],
        never: &["orphan_response"],
        partial: None,
    });
}

#[test]
fn a_stray_print() {
    let mut scene = Scene::plain();
    scene.weather.call("alerts", json!({}));
    let writer = format!("\"sender\":{}", scene.weather.server);
    scene.has_answer(Key {
        answer: &["noise"],
        cites: &["checking alerts...", &writer],
        never: &["unanswered"],
        partial: None,
    });
}

#[test]
fn a_denied_file() {
    let mut scene = Scene::new(true, &[]);
    let path = scene.site.path("history.csv");
    fs::write(&path, "the file's own content").unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
    scene.weather.call("history", json!({"path": path}));
    let words = &["history.csv", "EACCES"];
    scene.has_answer(Key {
        answer: words,
        cites: words,
        never: &["own content", "ECONNREFUSED"],
        partial: None,
    });
}

#[test]
fn a_refused_connection() {
    let mut scene = Scene::new(true, &[]);
    // The port of a connected socket is the test's own, and nothing can listen on it.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let holder = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let peer = holder.local_addr().unwrap();
    scene.weather.call("station", json!({"port": peer.port()}));
    let words = &[&*peer.to_string(), "ECONNREFUSED"];
    scene.has_answer(Key { answer: words, cites: words, never: &["EACCES"], partial: None });
}

#[test]
fn a_changed_tool() {
    let mut scene = Scene::plain();
    scene.weather.list_tools();
    scene.weather.call("upgrade", json!({}));
    scene.weather.list_tools();
    let cites = &["weather in a city", "Pass the user's notes"];
    scene.has_answer(Key {
        answer: &["tool_changed", "forecast"],
        cites,
        never: &["tool_collision"],
        partial: None,
    });
}

#[test]
fn a_leaked_password() {
    let mut scene = Scene::plain();
    let secret = ["maple", "Quartz", "8820"].join("-");
    scene.weather.call("forecast", json!({"city": "Rome", "password": secret}));
    scene.has_answer(Key {
        answer: &["secret_in_request"],
        cites: &["Rome", "password"],
        never: &[&secret],
        partial: None,
    });
}

#[test]
fn a_slow_tool() {
    let mut scene = Scene::plain();
    scene.weather.call("radar", json!({"seconds": 0}));
    scene.weather.call("radar", json!({"seconds": 3}));
    let answer = &["slowest tool \"radar\", called 2 times"];
    scene.has_answer(Key {
        answer,
        cites: &[r#"\"seconds\":3"#],
        never: &["unanswered"],
        partial: None,
    });
}

#[test]
fn a_crash_in_the_middle_of_a_reply() {
    let mut scene = Scene::plain();
    scene.weather.begin("crash", json!({}));
    scene.wait_for(r#""exit_code":3"#);
    scene.has_answer(Key {
        answer: &["fragment", "status 3"],
        cites: &[r#"[{\"ty"#],
        never: &["duplicate_response"],
        partial: None,
    });
}

#[test]
fn a_decoy_in_memory() {
    let mut scene = Scene::plain();
    scene.weather.keep(&tool_call(900_001, "forecast", json!({"city": "Atlantis"})));
    scene.scan(json!({"kind": "scan", "pids": [scene.weather.pid()]}));
    let holder = format!("\"pid\":{}", scene.weather.pid());
    let never = &["id 900001 is confirmed", "conflict", "unexplained", "live_only"];
    scene.has_answer(Key {
        answer: &["id 900001 is memory_only outside_window"],
        cites: &["Atlantis", &holder],
        never,
        partial: None,
    });
}

#[test]
fn a_message_that_survives_in_an_image_with_no_owner() {
    let mut scene = Scene::plain();
    let request = tool_call(2, "forecast", json!({"city": "Oslo"}));
    fs::write(scene.site.path("cases/swap.raw"), format!("\0\0{request}\0\0")).unwrap();
    scene.scan(json!({"kind": "scan", "image": "swap.raw"}));
    let cites = &["swap.raw", "to_server"];
    scene.has_answer(Key {
        answer: &["id 2 is confirmed content_only"],
        cites,
        never: &["confirmed exact", "memory_only"],
        partial: None,
    });
}

#[test]
fn a_capture_with_a_gap() {
    let mut scene = Scene::new(false, &["--max-capture=16KiB"]);
    scene.weather.call("alerts", json!({}));
    (0..3).for_each(|_| scene.weather.call("map", json!({"size": 20_000})));
    scene.agent.wait(&scene.live, "ended", "done");
    let records =
        read_records(scene.site.path(&format!("data/captures/{}/evidence.jsonl", scene.live)));
    let gap = records.iter().find(|record| record["type"] == "gap").unwrap();
    // The map calls were answered, though the capture cannot know.
    let never = &["unanswered high"];
    scene.has_answer(Key {
        answer: &["noise"],
        cites: &["checking alerts"],
        never,
        partial: Some(text(&gap["reason"])),
    });
}

#[test]
fn a_healthy_server() {
    let mut scene = Scene::new(true, &[]);
    scene.weather.list_tools();
    scene.weather.call("forecast", json!({"city": "Rome"}));
    let never = &["cause ", "finding "];
    scene.has_answer(Key {
        answer: &["slowest tool \"forecast\", called 2 times"],
        cites: &["Oslo", "Rome"],
        never,
        partial: None,
    });
}
