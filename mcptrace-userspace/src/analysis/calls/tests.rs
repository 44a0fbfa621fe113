use proptest::prelude::*;

use super::*;
use crate::analysis::fixture::*;
use crate::evidence::{Gap, GapReason};

/// The role of each message, and the calls that were requests.
fn run(records: Vec<Record>) -> (Vec<Role>, Vec<Call>) {
    let mut calls = Calls::default();
    let roles = entries(records)
        .iter()
        .map(|entry| calls.add(entry).role)
        .filter(|role| *role != Role::Other)
        .collect();
    (roles, calls.ended().filter(Call::is_request).collect())
}

fn outcomes(records: Vec<Record>) -> Vec<(u64, Outcome, Option<u128>)> {
    let row =
        |call: Call| (call.seq, call.outcome.unwrap(), call.latency().map(|time| time.as_millis()));
    run(records).1.into_iter().map(row).collect()
}

#[test]
fn ids_belong_to_their_session_and_sender() {
    let other = |message| Message { session: Some("s2".into()), ..message };
    let found = outcomes(records![
        call(0, 1, "a"),
        other(call(1, 1, "a")),
        got(2, r#""id":1,"method":"roots/list""#),
        sent(5, r#""id":1,"error":{"code":-1}"#),
        other(got(8, r#""id":1,"result":{"isError":true}"#)),
        got(9, r#""id":1,"result":{"content":[{"isError":true}]}"#),
        call(10, 1, "again"),
        ok(12, 1),
    ]);
    use Outcome::*;
    assert_eq!(
        found,
        [(3, Error, Some(3)), (2, ToolError, Some(7)), (1, Ok, Some(9)), (7, Ok, Some(2))]
    );
}

#[test]
fn stray_replies_are_told_apart() {
    let (roles, _) = run(records![
        call(0, 1, "a"),
        got(1, r#""id":"1","result":{}"#),
        ok(2, 1),
        ok(3, 9),
        call(4, 2, "a"),
        call(4, 2, "b"),
        sent(5, r#""method":"notifications/cancelled","params":{"requestId":2}"#),
        sent(5, r#""method":"notifications/cancelled","params":{"requestId":2}"#),
        ok(6, 2),
    ]);
    use Role::*;
    let (fresh, clash) =
        (Request { clash: None, answered: None }, Request { clash: Some(5), answered: None });
    assert_eq!(
        roles,
        [
            fresh,
            Reply { retyped: true },
            Duplicate { first: 2 },
            Orphan,
            fresh,
            clash,
            Cancel,
            Cancel,
            Late
        ]
    );
}

#[test]
fn the_stateless_revision_has_no_false_failures() {
    let found = outcomes(records![
        sent(0, r#""id":0,"method":"server/discover""#),
        got(1, r#""id":0,"error":{"code":-32601}"#),
        sent(2, r#""id":1,"method":"subscriptions/listen""#),
        call(3, 2, "book"),
        got(4, r#""id":2,"result":{"resultType":"input_required","requestState":"x"}"#),
        sent(8, r#""id":3,"method":"tools/call","params":{"name":"book","requestState":"x"}"#),
        ok(9, 3),
    ]);
    use Outcome::*;
    assert_eq!(found, [(1, Fallback, Some(1)), (4, Ok, Some(6)), (3, Listening, None)]);
}

#[test]
fn http_statuses_and_closes_end_their_calls() {
    let session = || Some("s1".into());
    let ids = |id: &str| vec![Id::from_token(id.as_bytes()).unwrap()];
    let http = |status, id| Http {
        time: at(5),
        session: session(),
        status: Some(status),
        ids: ids(id),
        ..Http::default()
    };
    let close = |by, id| Close {
        session: session(),
        by: Some(by),
        exchange: Some(1),
        ids: ids(id),
        ..Close::default()
    };
    let found = outcomes(records![
        call(0, 1, "denied"),
        http(401, "1"),
        call(0, 2, "moved"),
        http(307, "2"),
        call(6, 2, "moved"),
        ok(7, 2),
        call(0, 3, "dropped"),
        close(evidence::Role::Client, "3"),
        call(0, 4, "resumed"),
        close(evidence::Role::Server, "4"),
        ok(9, 4),
    ]);
    use Outcome::*;
    assert_eq!(
        found,
        [(1, HttpError, Some(5)), (3, Ok, Some(7)), (7, Cancelled, None), (9, Ok, Some(9))]
    );
}

fn refused(millis: i64, status: u16) -> Http {
    let ids = vec![Id::from_token(b"0").unwrap()];
    let session = Some("s1".into());
    Http { time: at(millis), session, status: Some(status), ids, exchange: 1, ..Http::default() }
}

#[test]
fn a_try_is_a_fallback_only_if_a_good_handshake_follows() {
    use Outcome::*;
    let discover =
        || Message { exchange: Some(1), ..sent(0, r#""id":0,"method":"server/discover""#) };
    let error = |code| Message {
        exchange: Some(1),
        ..got(1, &format!(r#""id":0,"error":{{"code":{code}}}"#))
    };
    let handshake =
        |millis| records![sent(millis, r#""id":1,"method":"initialize""#), ok(millis + 20_000, 1)];
    let first = |records: Vec<Vec<Record>>| {
        outcomes(records.concat()).into_iter().find(|call| call.0 == 1).unwrap().1
    };
    for (try_, alone, followed) in [
        (records![discover(), error(0)], Error, Fallback),
        (records![discover()], Unanswered, Fallback),
        (records![discover(), refused(1, 500)], HttpError, Fallback),
        (records![discover(), refused(1, 400), error(-32600)], HttpError, Fallback),
        (records![discover(), refused(1, 400), error(-32022)], HttpError, HttpError),
        (records![discover(), error(-32022)], Error, Error),
    ] {
        assert_eq!(first(vec![try_.clone()]), alone);
        assert_eq!(first(vec![try_, handshake(5)]), followed);
    }
    assert_eq!(first(vec![records![discover(), error(0)], handshake(60_000)]), Error);
}

#[test]
fn a_post_before_legacy_sse_is_a_fallback_for_the_same_server_only() {
    let web = |session, address: &str| {
        let mut session = served_by(session, "", 0);
        session.server = evidence::End { address: Some(address.into()), ..Default::default() };
        session
    };
    let initialize = |millis| sent(millis, r#""id":0,"method":"initialize""#);
    let legacy = |message| Message { transport: Some(Transport::Sse), ..within("s2", message) };
    for (address, expected) in [("a:1", Outcome::Fallback), ("b:1", Outcome::HttpError)] {
        let found = outcomes(records![
            web("s1", "a:1"),
            initialize(0),
            refused(1, 405),
            web("s2", address),
            legacy(initialize(2)),
            legacy(ok(3, 0)),
        ]);
        assert!(found.contains(&(2, expected, Some(1))), "{found:?}");
    }
}

#[test]
fn a_task_gives_its_call_its_outcome_and_its_end() {
    use Outcome::*;
    let older = r#""id":1,"result":{"task":{"taskId":"t","status":"working"}}"#;
    let newer = r#""id":1,"result":{"resultType":"task","taskId":"t","status":"working"}"#;
    let ask = |method| sent(5, &format!(r#""id":2,"method":"{method}","params":{{"taskId":"t"}}"#));
    let task = |members| got(9, &format!(r#""id":2,"result":{{"taskId":"t",{members}}}"#));
    let get = |members| records![ask("tasks/get"), task(members)];
    let notified =
        r#""method":"notifications/tasks/status","params":{"taskId":"t","status":"cancelled"}"#;
    for (announcement, news, outcome, detail) in [
        (
            newer,
            get(r#""status":"failed","error":{"code":1,"message":"boom"}"#),
            Error,
            Some("boom"),
        ),
        (newer, get(r#""status":"completed","result":{"isError":true}"#), ToolError, None),
        (newer, get(r#""status":"completed","result":{}"#), Ok, None),
        (newer, get(r#""status":"working""#), Working, None),
        (older, get(r#""status":"failed","statusMessage":"no disk""#), ToolError, Some("no disk")),
        (
            older,
            records![ask("tasks/result"), got(9, r#""id":2,"result":{"isError":true}"#)],
            ToolError,
            None,
        ),
        (older, records![got(9, notified)], Cancelled, None),
    ] {
        let calls = run([records![call(0, 1, "a"), got(1, announcement)], news].concat()).1;
        let call = calls.iter().find(|call| call.seq == 1).unwrap();
        assert_eq!((call.outcome, call.detail.as_deref()), (Some(outcome), detail));
        assert_eq!(call.latency_ms(), (outcome != Working).then_some(9.0));
    }
    let mention = got(1, r#""id":1,"result":{"content":[],"task":{"taskId":"t"}}"#);
    assert_eq!(outcomes(records![call(0, 1, "a"), mention]), [(1, Ok, Some(1))]);
}

#[test]
fn a_call_loses_its_server_only_if_the_server_goes_first() {
    let close = |by, direction| Close {
        time: at(30_000),
        session: Some("s1".into()),
        by: Some(by),
        direction: Some(direction),
        ..Close::default()
    };
    let server_closes = || close(evidence::Role::Server, Direction::ToClient);
    let lost = |ending: Vec<Record>| {
        let calls =
            run([records![served_by("s1", "a", SERVER), call(0, 1, "a")], ending].concat()).1;
        (calls[0].lost_server, calls[0].waited.map(|waited| waited.as_millis()))
    };
    assert_eq!(lost(records![exit_of(5, SERVER, 1), server_closes()]), (true, Some(5)));
    assert_eq!(lost(records![exit_of(5, SERVER, 1), exit_of(30_000, CLIENT, 0)]), (true, Some(5)));
    let client_closes = close(evidence::Role::Client, Direction::ToServer);
    assert_eq!(lost(records![client_closes, server_closes()]), (false, Some(30_000)));
    let heir_speaks = got(9, r#""method":"notifications/message""#);
    assert_eq!(lost(records![exit_of(5, SERVER, 0), heir_speaks]), (false, Some(9)));
}

#[test]
fn the_time_in_between_is_what_no_inner_call_covers() {
    let calls = run(records![
        call(0, 1, "a"),
        passing_on("s1", 1, "s2", call(2, 7, "a")),
        passing_on("s1", 1, "s3", call(3, 7, "a")),
        within("s2", ok(10, 7)),
        within("s3", ok(12, 7)),
        passing_on("s1", 1, "s2", call(20, 8, "a")),
        within("s2", ok(25, 8)),
        ok(30, 1),
    ])
    .1;
    let [inner @ .., outer] = &calls[..] else { panic!("there are calls") };
    assert!(inner.iter().all(|call| call.outer.as_ref().unwrap().call.seq == outer.seq));
    assert_eq!((outer.inner.as_ref().unwrap().count, outer.between_ms()), (3, Some(15.0)));
}

#[test]
fn a_call_that_was_open_at_a_parting_has_one_reply_and_copies_are_no_calls() {
    let parted = |id, one_way| evidence::Session {
        split_from: Some("s1".into()),
        one_way,
        ..served_by(id, "a", SERVER)
    };
    let (roles, calls) = run(records![
        call(0, 1, "a"),
        parted("s2", false),
        parted("s3", true),
        within("s3", call(1, 1, "a")),
        within("s3", ok(2, 1)),
        within("s2", ok(3, 1)),
        ok(4, 1),
    ]);
    assert_eq!(roles[1..], [Role::Alone, Role::Alone, Role::Alone, Role::Reply { retyped: false }]);
    let counted = calls.iter().filter(|call| !call.is_repeat);
    assert_eq!(Vec::from_iter(counted.map(|call| (call.seq, call.latency_ms()))), [(1, Some(4.0))]);
}

#[test]
fn joined_files_share_no_ids() {
    let header = evidence::Header::new(evidence::Source::Live, evidence::Targets::default());
    let (roles, _) = run(records![call(0, 1, "a"), ok(1, 1), header, call(2, 1, "a")]);
    assert_eq!(roles[2], Role::Request { clash: None, answered: None });
}

#[test]
fn a_gap_may_hide_the_reply() {
    let found =
        outcomes(records![call(0, 1, "a"), Gap::new(GapReason::RingFull, ""), call(1, 2, "a")]);
    assert_eq!(found, [(1, Outcome::Unknown, None), (3, Outcome::Unanswered, None)]);
}

#[test]
fn memory_pairs_only_what_is_unambiguous() {
    let found = outcomes(records![
        in_memory(Some(1), ok(0, 1)),
        in_memory(Some(1), call(0, 1, "a")),
        in_memory(Some(2), call(0, 1, "elsewhere")),
        in_memory(None, call(0, 2, "a")),
        in_memory(None, call(0, 2, "b")),
        in_memory(None, ok(0, 2)),
    ]);
    use Outcome::*;
    assert_eq!(found, [(2, Ok, None), (3, Unknown, None), (4, Unknown, None), (5, Unknown, None)]);
}

#[test]
fn open_calls_stay_within_their_budget() {
    let (mut calls, mut ended) = (Calls::default(), 0);
    let request = call(0, 1, &"n".repeat(1 << 20));
    for seq in 0..120 {
        calls.add(&Entry { seq, record: request.clone().into() });
        ended += calls.ended().filter(|call| call.outcome == Some(Outcome::Unknown)).count();
        assert!(calls.open.weight <= BUDGET + (2 << 20));
    }
    assert_eq!((ended, calls.open().len()), (48, 72));
}

proptest! {
    #![proptest_config(crate::protocol::cases::seeded(200))]

    #[test]
    fn every_request_ends_once(script in prop::collection::vec((0..3, 0u32..4), 0..40)) {
        let message = |&(action, id): &(i32, u32)| match action {
            0 => call(0, id, "a").into(),
            1 => ok(0, id).into(),
            _ => sent(0, &format!(r#""method":"notifications/cancelled","params":{{"requestId":{id}}}"#)).into(),
        };
        let mut ended: Vec<_> = run(script.iter().map(message).collect()).1.iter().map(|call| call.seq).collect();
        ended.sort();
        let requests = (1..).zip(&script).filter(|(_, step)| step.0 == 0).map(|(seq, _)| seq);
        prop_assert_eq!(ended, requests.collect::<Vec<_>>());
    }
}
