//! The default limits, just under and just over, on a server whose memory and CPU time are capped.

use mcptrace_tests::{Process, Run, Synthetic, cmd};
use serde_json::json;

use crate::agent::{Agent, Site, Transport, list};
use crate::weather::{initialize, tool_call};

const REQUEST: usize = 16 << 20;

fn cap(server: &Process) {
    let pid = format!("--pid={}", server.pid());
    Run::of(&mut cmd!("prlimit", pid, "--cpu=30", format!("--data={}", 256 << 20))).ok();
}

/// A message of exactly this length.
fn padded(message: &str, length: usize) -> String {
    format!("{}{}}}", &message[..message.len() - 1], " ".repeat(length - message.len()))
}

#[test]
fn a_request_of_16_mib_is_answered_and_one_byte_more_is_refused() {
    let site = Site::new();
    let http = site.listen(&[]);
    cap(&http.process);
    let bearer = format!("Authorization: Bearer {}", http.token);
    let post = |length| http.status("POST /mcp", &[&bearer], &padded(&initialize(), length));
    assert_eq!([REQUEST, REQUEST + 1, 1000].map(post), [200, 413, 200]);

    let mut stdio = Process::spawn(&mut site.serve(&[]));
    cap(&stdio);
    let call = |id, length| padded(&tool_call(id, "captures", json!({})), length);
    for line in [initialize(), call(2, REQUEST), call(3, REQUEST + 1), call(4, 1000)] {
        stdio.send(line + "\n");
    }
    for id in [2, 4] {
        stdio.wait_line(&format!(r#"{{"jsonrpc":"2.0","id":{id},"result""#));
    }
    let replies = stdio.wait().ok().records();
    let refusals = replies.iter().filter(|reply| reply["error"].is_object());
    assert_eq!((replies.len(), refusals.count()), (4, 1), "{replies:?}");
}

#[test]
fn ten_thousand_groups_are_complete_and_one_more_is_partial() {
    let site = Site::new();
    let mut agent = Agent::connect(&site, mcptrace_tests::Sdk::TypeScript, Transport::Http, &[]);
    cap(&agent.http.as_ref().unwrap().process);
    for (tools, reasons) in [(10_000, &[][..]), (10_001, &["group_limit"])] {
        let mut file = Synthetic::create(&site.path("cases/tools.jsonl"));
        file.session(1, "many");
        for id in 0..tools {
            let params = json!({"name": format!("tool-{id}")});
            file.message(1, id * 2, json!({"id": id, "method": "tools/call", "params": params}));
            file.message(1, id * 2 + 1, json!({"id": id, "result": {}}));
        }
        file.seal();
        let stats = agent.call("stats", json!({"inputs": ["tools.jsonl"]}));
        assert_eq!(stats["pagination"]["total"], 10_000);
        assert_eq!(list(&stats["coverage"]["reasons"]), reasons);
    }
}
