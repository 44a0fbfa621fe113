use serde_json::{Value, json};

use super::*;
use crate::analysis::fixture::*;

fn run(query: Value) -> Envelope<Vec<Group>> {
    let records = records![
        call(0, 1, "a"),
        ok(4, 1),
        ok(5, 1),
        call(1000, 2, "b"),
        got(1010, r#""id":2,"error":{"code":-32602}"#),
        call(1500, 3, "a"),
        sent(1600, r#""method":"notifications/initialized""#),
    ];
    stats(&mut [input(records)], &serde_json::from_value(query).unwrap(), Masker::default())
        .unwrap()
}

fn counts(query: Value) -> Value {
    run(query).data.into_iter().map(|group| json!([group.group, group.count])).collect()
}

#[test]
fn a_missing_latency_is_not_zero() {
    let tool = &run(json!({})).data[0];
    assert_eq!((tool.count, tool.errors, tool.unanswered), (2, 0, 1));
    assert_eq!(
        (tool.latency_ms.missing, tool.latency_ms.mean, tool.latency_ms.min),
        (1, Some(4.0), Some(4.0))
    );
}

#[test]
fn groups_follow_the_query() {
    assert_eq!(
        counts(json!({"group_by": ["error_code"]})),
        json!([[{"error_code": null}, 3], [{"error_code": -32602}, 1]])
    );
    assert_eq!(counts(json!({"sort": "latency", "top": 1})), json!([[{"tool": "b"}, 1]]));
    assert_eq!(counts(json!({"text": "32602"})), json!([[{"tool": "b"}, 1]]));
    assert_eq!(
        counts(json!({"bucket": "1s"})),
        json!([[{"time": "1970-01-01T00:00:00.000000000Z"}, 1], [{"time": "1970-01-01T00:00:01.000000000Z"}, 3]])
    );
    assert_eq!(
        json!(run(json!({"group_by": ["session"], "distinct": ["tool"]})).data[0].distinct)["tool"],
        2
    );
}

#[test]
fn a_call_through_a_bridge_and_a_gateway_counts_once() {
    let counts = |query: Value| -> Value {
        let records = records![
            served_by("s1", "gateway", 20),
            served_by("s2", "gateway", 21),
            served_by("s3", "files", 22),
            served_by("s4", "web", 23),
            call(0, 1, "search"),
            passing_on("s1", 1, "s2", call(1, 1, "search")),
            passing_on("s2", 1, "s3", call(2, 1, "search")),
            passing_on("s2", 1, "s4", call(2, 1, "search")),
            within("s3", got(3, r#""id":1,"error":{"code":1}"#)),
            within("s2", ok(5, 1)),
            ok(9, 1),
            within("s4", ok(20, 1)),
        ];
        let query = serde_json::from_value(query).unwrap();
        let groups = stats(&mut [input(records)], &query, Masker::default()).unwrap().data;
        let row = |group: Group| json!([group.group.0[0].1, group.count, group.latency_ms.max]);
        groups.into_iter().map(row).collect()
    };
    assert_eq!(counts(json!({})), json!([["search", 1, 9.0]]));
    assert_eq!(counts(json!({"group_by": ["outcome"]})), json!([["ok", 1, 9.0]]));
    assert_eq!(
        counts(json!({"group_by": ["session"]})),
        json!([["s1", 1, 9.0], ["s2", 1, 4.0], ["s3", 1, 1.0], ["s4", 1, 18.0]])
    );
    assert_eq!(
        counts(json!({"group_by": ["server"]})),
        json!([["gateway", 1, 9.0], ["files", 1, 1.0], ["web", 1, 18.0]])
    );
    assert_eq!(counts(json!({"session": ["s2", "s3"]})), json!([["search", 1, 4.0]]));
    assert_eq!(counts(json!({"failed": true})), json!([["search", 1, 1.0]]));
}

#[test]
fn past_the_group_limit_the_result_is_partial() {
    assert!(run(json!({"max_groups": 2})).context.coverage.is_complete());
    let over = run(json!({"max_groups": 1}));
    assert_eq!(
        (over.data[0].count, over.context.coverage.reasons),
        (2, vec!["group_limit".into()])
    );
}

#[test]
fn coarse_percentiles_stay_within_their_bound() {
    let mut tally = Tally::default();
    (1..=100_000).for_each(|value| tally.add(Some(value), 64));
    assert_eq!(tally.spread(1.0).p95, Some(95_000.0));
    tally.coarsen(PRECISION[1]);
    let spread = tally.spread(1.0);
    assert!(tally.held() < 8_000 && (94_905.0..=95_000.0).contains(&spread.p95.unwrap()));
    assert_eq!((spread.max, spread.sum), (Some(100_000.0), Some(5_000_050_000.0)));
}

#[test]
fn a_method_that_is_asked_for_is_counted() {
    let notified = json!({"method": "notifications/initialized"});
    assert_eq!(counts(json!({"method": ["notifications/initialized"]})), json!([[notified, 1]]));
    assert_eq!(counts(json!({"method": ["tools/call"]})), counts(json!({})));
    assert_eq!(
        counts(json!({"method": ["tools/call", "notifications/*"]}))[0],
        json!([{"method": "tools/call", "tool": "a"}, 2])
    );
}

#[test]
fn percentiles_are_those_of_the_sorted_values() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let (count, most) = (random.usize(1..3000), 1 << random.u32(..20));
        let mut values: Vec<_> = (0..count).map(|_| random.u64(..most)).collect();
        let mut tally = Tally::default();
        values.iter().for_each(|&value| tally.add(Some(value), 64));
        values.sort_unstable();
        let rank = |percent: usize| Some(values[(count * percent).div_ceil(100) - 1] as f64);
        let spread = tally.spread(1.0);
        assert_eq!([spread.p50, spread.p95, spread.p99], [50, 95, 99].map(rank));
    }
}
