//! What is inside a message. The end-to-end tests compare shapes with the official schemas and SDKs.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::evidence::InvalidJson;

fn exchange(id: u32, method: &str, params: Value, result: Value) -> Vec<Record> {
    records![
        sent(1, &format!(r#""id":{id},"method":"{method}","params":{params}"#)),
        got(2, &format!(r#""id":{id},"result":{result}"#))
    ]
}

fn listed(tools: Value) -> Vec<Record> {
    usual(exchange(1, "tools/list", json!({}), json!({"tools": tools})))
}

fn called(tool: Value, arguments: Value, result: Value) -> Vec<Record> {
    let params = json!({"name": tool["name"], "arguments": arguments});
    [listed(json!([tool])), exchange(2, "tools/call", params, result)].concat()
}

fn taking(properties: Value) -> Value {
    json!({"name": "plot", "inputSchema": {"type": "object", "properties": properties}})
}

fn refusal() -> Value {
    json!({"content": [{"type": "text", "text": "bad input"}], "isError": true})
}

fn line(direction: Direction, text: &str) -> Noise {
    Noise { session: Some("s1".into()), direction: Some(direction), ..Noise::default() }
        .with_bytes(text.into())
}

#[test]
fn a_malformed_message_names_its_member() {
    for (members, words) in [
        (r#""result":{"content":[{"type":"text"}]}"#, "result.content[0].text is missing"),
        (r#""result":{"content":[],"isError":null}"#, "result.isError is null"),
        (r#""result":{"content":[{"type":"html"}]}"#, r#"type is the string "html""#),
        (r#""result":{"content":"hi"}"#, "requires an array"),
        (r#""result":{"content":[]},"error":null"#, "error is null"),
        (r#""result":{"content":[]},"took":3"#, "the member took"),
        (r#""result":null"#, "result is null"),
        (
            r#""result":{"content":[{"type":"image","mimeType":"a/b","data":"data:a/b,AA"}]}"#,
            "Base64",
        ),
    ] {
        let records = usual(records![call(1, 1, "a"), got(2, &format!(r#""id":1,{members}"#))]);
        assert_eq!(assert_cause(records, Rule::MalformedMessage, &[words]).severity, Level::High);
    }
    let bare = line(Direction::ToClient, r#"{"id":1,"result":{}}"#);
    assert_cause(usual(records![call(1, 1, "a"), bare]), Rule::MalformedMessage, &["jsonrpc"]);
}

#[test]
fn a_content_type_goes_by_the_revision() {
    let link = json!({"content": [{"type": "resource_link", "name": "a", "uri": "file:///a"}]});
    let under = |revision| {
        agreed(
            revision,
            r#"{"tools":{}}"#,
            exchange(1, "tools/call", json!({"name": "a"}), link.clone()),
        )
    };
    assert_eq!(
        assert_rule(Rule::MalformedMessage, under("2025-03-26"), under("2025-06-18")).severity,
        Level::Low
    );
}

#[test]
fn a_reply_to_a_notification_is_known_whatever_its_id() {
    let told = || sent(1, r#""method":"notifications/initialized""#);
    let error = r#""error":{"code":-32601,"message":"no notifications/initialized"}"#;
    for reply in [
        Record::from(got(2, r#""id":null,"result":{}"#)),
        got(2, error).into(),
        got(2, &format!(r#""id":0,{error}"#)).into(),
        line(Direction::ToClient, r#"{"jsonrpc":"2.0","result":{}}"#).into(),
    ] {
        assert_cause(
            usual(vec![told().into(), reply]),
            Rule::ReplyToNotification,
            &["notifications/initialized"],
        );
    }
    let unreadable = got(2, r#""id":null,"error":{"code":-32700,"message":"Parse error"}"#);
    assert_cause(usual(records![told(), unreadable]), Rule::ParseError, &["-32700"]);
}

#[test]
fn invalid_json_is_the_cause_of_the_parse_error() {
    let start = r#"{"jsonrpc":"2.0","id":4,"method":"ping","params":{"a":"#;
    for (rest, words) in
        [("NaN}}", "NaN"), ("-Infinity}}", "Infinity"), ("None}}", "Python"), ("'b'}}", "quote")]
    {
        let request = Noise {
            invalid_json: Some(InvalidJson { offset: start.len() as u64 }),
            method: Some("ping".into()),
            ..line(Direction::ToServer, &format!("{start}{rest}"))
        };
        let error = got(2, r#""id":null,"error":{"code":-32700,"message":"Parse error"}"#);
        assert_cause(
            usual(records![request, error]),
            Rule::InvalidJson,
            &["not valid JSON", words],
        );
    }
}

#[test]
fn another_revision_is_a_failure_only_if_the_client_goes_no_further() {
    let answered = || {
        [records![hello("2025-11-25")], agreed("2024-11-05", "{}", vec![]).split_off(1)].concat()
    };
    assert_cause(answered(), Rule::RevisionMismatch, &["2025-11-25", "2024-11-05"]);
    assert_quiet(
        [answered(), records![sent(1, r#""method":"notifications/initialized""#)]].concat(),
    );
    let refused = || {
        let error = r#""error":{"code":-32022,"message":"no","data":{"supported":["2030-01-01"]}}"#;
        records![
            sent(0, r#""id":7,"method":"server/discover""#),
            got(0, &format!(r#""id":7,{error}"#))
        ]
    };
    assert_cause(refused(), Rule::RevisionMismatch, &["2030-01-01"]);
    assert_quiet([refused(), usual(vec![])].concat());
}

#[test]
fn arguments_are_held_to_the_input_schema() {
    let optional_list =
        json!({"anyOf": [{"type": "array", "items": {"type": "integer"}}, {"type": "null"}]});
    let tool = || {
        taking(
            json!({"at": optional_list, "ink": {"enum": ["red"]}, "password": {"type": "integer"}}),
        )
    };
    for (arguments, words) in [
        (
            json!({"at": "[1]"}),
            &["arguments.at is the string", "an array or null", "encoded twice"][..],
        ),
        (json!({"at": [1, 2.5]}), &["arguments.at.1 is the number 2.5", "an integer"]),
        (json!({"ink": "blue"}), &["not one of [\"red\"]", "bad input"]),
        (json!({"password": "hunter"}), &["is the string [masked]"]),
    ] {
        let found = findings(called(tool(), arguments.clone(), refusal()));
        let cause = found.iter().find(|finding| finding.rule == Rule::InvalidArguments).unwrap();
        assert!(
            words.iter().all(|word| format!("{} {}", cause.summary, cause.advice).contains(word)),
            "{cause:?}"
        );
        assert!(
            found.iter().any(|it| it.rule == Rule::ToolError && it.caused_by == Some(cause.id))
        );
    }
    let done = || json!({"content": []});
    assert_eq!(
        assert_cause(called(tool(), json!({"at": 1}), done()), Rule::InvalidArguments, &[])
            .severity,
        Level::Low
    );
    assert_quiet(called(tool(), json!({"at": null, "ink": "red"}), done()));
    let mut changed = called(tool(), json!({"at": 1}), done());
    changed.insert(4, got(1, r#""method":"notifications/tools/list_changed""#).into());
    assert_quiet(changed);
}

#[test]
fn structured_content_is_held_to_the_output_schema() {
    let mut tool = taking(json!({}));
    tool["outputSchema"] = json!({"type": "object", "required": ["n"], "properties": {"n": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"type": "number"}}});
    let returning = |result| called(tool.clone(), json!({}), result);
    let structured = |content| returning(json!({"content": [], "structuredContent": content}));
    assert_cause(returning(json!({"content": []})), Rule::InvalidOutput, &["no structuredContent"]);
    assert_cause(structured(json!({})), Rule::InvalidOutput, &["required member \"n\""]);
    assert_cause(structured(json!({"n": "1"})), Rule::InvalidOutput, &["structuredContent.n"]);
    assert_quiet(structured(json!({"n": 1})));
    assert_cause(returning(refusal()), Rule::ToolError, &[]);
}

#[test]
fn a_costly_schema_is_left_out_and_said_to_be() {
    let chain = |length: usize, width: usize| {
        let link = |at: usize| json!({"anyOf": vec![json!({"$ref": format!("#/$defs/{}", at + 1)}); width]});
        let mut links: serde_json::Map<_, _> =
            (0..length).map(|at| (at.to_string(), link(at))).collect();
        links.insert(length.to_string(), json!({"type": "null"}));
        let mut tool = taking(json!({"a": {"$ref": "#/$defs/0"}}));
        tool["inputSchema"]["$defs"] = links.into();
        tool
    };
    let endless = taking(json!({"a": {"allOf": [{"$ref": "#/properties/a"}]}}));
    let backtracking = taking(json!({"a": {"pattern": "^(?=(a*)*b\\1)"}}));
    for tool in [chain(60, 2), chain(400, 1), chain(3000, 1), endless, backtracking] {
        let evidence = input(called(tool, json!({"a": "a".repeat(64)}), json!({"content": []})));
        let result = check(&mut [evidence], &Query::default(), Masker::default()).unwrap();
        assert!(result.data.is_empty() && !result.context.coverage.is_complete(), "{result:?}");
    }
    let remote = taking(json!({"a": {"$ref": "https://a.example/schema"}}));
    assert_quiet(called(remote, json!({"a": 1}), json!({"content": []})));
}

#[test]
fn definitions_that_are_refused_say_by_whom() {
    let named = |name: &str| json!({"name": name, "inputSchema": {"type": "object"}});
    let nested =
        json!({"rows": {"type": "array", "items": {"properties": {"cells": {"type": "array"}}}}});
    let composed = json!({"name": "a", "inputSchema": {"type": "object", "oneOf": [{}]}});
    for (tools, rule, words) in [
        (json!([named("get weather")]), Rule::InvalidTool, ["' '", "OpenAI"]),
        (json!([named("a"), named("a")]), Rule::InvalidTool, ["twice", "Anthropic"]),
        (
            json!([taking(json!({"n": {"type": "int"}}))]),
            Rule::InvalidTool,
            ["/properties/n/type", "VS Code"],
        ),
        (
            json!([taking(json!({"n": {"$ref": "#/$defs/N"}}))]),
            Rule::InvalidTool,
            ["#/$defs/N", "SDKs"],
        ),
        (json!([named(&"n".repeat(65))]), Rule::UnportableTool, ["65 characters", "OpenAI"]),
        (json!([named("a.b"), named("c.d")]), Rule::UnportableTool, ["dot", "Likewise: c.d"]),
        (json!([taking(nested)]), Rule::UnportableTool, ["rows.cells", "VS Code"]),
        (json!([composed]), Rule::UnportableTool, ["oneOf", "Anthropic"]),
        (json!([taking(json!({"ids[]": {}}))]), Rule::UnportableTool, ["ids[]", "Anthropic"]),
    ] {
        assert_cause(listed(tools), rule, &words);
    }
    let lookalike = json!({"type": {"type": "string", "default": {"type": "array"}}, "any": {"type": "array", "items": {}}});
    assert_quiet(listed(json!([named(&"n".repeat(64)), taking(lookalike)])));
}

#[test]
fn a_cursor_loops_only_if_the_server_leads_back() {
    let pages = |steps: &[(Option<&str>, Option<&str>)]| {
        let page = |(id, (cursor, next)): (u32, &(Option<&str>, Option<&str>))| {
            let params = cursor.map_or(json!({}), |cursor| json!({"cursor": cursor}));
            let result =
                next.map_or(json!({"tools": []}), |next| json!({"tools": [], "nextCursor": next}));
            exchange(id, "tools/list", params, result)
        };
        usual((1..).zip(steps).flat_map(page).collect())
    };
    let (a, b) = (Some("a"), Some("b"));
    assert_cause(pages(&[(None, a), (a, a)]), Rule::CursorLoop, &["\"a\""]);
    assert_cause(pages(&[(None, a), (a, b), (b, a)]), Rule::CursorLoop, &["\"a\""]);
    assert_quiet(pages(&[(None, a), (a, b), (a, b), (None, a)]));
    assert_quiet(pages(&[(None, a), (a, a), (a, None)]));
}

#[test]
fn only_text_counts_against_the_token_limit() {
    let returning = |block| {
        usual(exchange(1, "tools/call", json!({"name": "dump"}), json!({"content": [block]})))
    };
    let text = |text: String| returning(json!({"type": "text", "text": text}));
    assert_cause(text("word ".repeat(24_000)), Rule::ResultTooLarge, &["dump", "30,000 tokens"]);
    assert_quiet(text("word ".repeat(19_000)));
    assert_quiet(returning(
        json!({"type": "image", "mimeType": "image/png", "data": "AAAA".repeat(99_000)}),
    ));
}

#[test]
fn a_late_result_explains_its_timeout() {
    let after_cancelling = |reason: &str, reply| {
        let params = json!({"requestId": 1, "reason": reason});
        let cancel =
            sent(2000, &format!(r#""method":"notifications/cancelled","params":{params}"#));
        usual(records![call(0, 1, "slow"), cancel, reply])
    };
    let late = assert_cause(
        after_cancelling("timed out", ok(3000, 1)),
        Rule::LateResult,
        &["3.0 s", "2.0 s"],
    );
    assert_eq!(late.severity, Level::Medium);
    assert_quiet(after_cancelling(
        "stop",
        got(2001, r#""id":1,"error":{"code":0,"message":"cancelled"}"#),
    ));
}

#[test]
fn errors_and_failed_tasks() {
    let error = got(2, r#""id":1,"error":{"code":-32603,"message":"disk full"}"#);
    assert_cause(
        usual(records![call(1, 1, "a"), error]),
        Rule::CallError,
        &["-32603", "disk full"],
    );
    let task = |status| json!({"taskId": "t", "status": status, "statusMessage": "no quota", "createdAt": "", "lastUpdatedAt": "", "ttl": null});
    let ending = |status| {
        let began =
            exchange(1, "tools/call", json!({"name": "a"}), json!({"task": task("working")}));
        let polled = exchange(2, "tasks/get", json!({"taskId": "t"}), task(status));
        agreed("2025-11-25", r#"{"tools":{},"tasks":{}}"#, [began, polled].concat())
    };
    assert_cause(ending("failed"), Rule::TaskFailed, &["tools/call a", "no quota"]);
    assert_quiet(ending("completed"));
}

fn schema_like() -> impl Strategy<Value = Value> {
    let keywords =
        "type properties items $ref $defs anyOf oneOf not required pattern enum a content text";
    let key = prop::sample::select(keywords.split(' ').collect::<Vec<_>>());
    let leaves = json!([null, true, -1, 1.5, "#", "#/$defs/a", "array", "text", "(é", []]);
    prop::sample::select(leaves.as_array().unwrap().clone()).prop_recursive(
        4,
        24,
        3,
        move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
                prop::collection::vec((key.clone(), inner), 0..4).prop_map(Value::from_iter),
            ]
        },
    )
}

proptest! {
    #![proptest_config(crate::protocol::cases::seeded(300))]

    #[test]
    fn any_schema_and_any_value_give_findings_whose_causes_come_first(schema in schema_like(), value in schema_like()) {
        let tool = json!({"name": "a", "inputSchema": schema, "outputSchema": schema});
        let found = findings(called(tool, value.clone(), json!({"content": [value], "structuredContent": value})));
        for (index, finding) in found.iter().enumerate() {
            prop_assert!(finding.caused_by.is_none_or(|cause| found[..index].iter().any(|it| it.id == cause)));
        }
    }
}
