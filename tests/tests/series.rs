//! Captures that span several files, in folders, compressed, still being written, or across a step of the clock.

use std::fs;
use std::path::{Path, PathBuf};

use mcptrace_tests::*;
use serde_json::{Value, json};

fn request(id: u64) -> Value {
    json!({"id": id, "method": "tools/call", "params": {"name": "echo"}})
}

fn reply(id: u64) -> Value {
    json!({"id": id, "result": {"content": []}})
}

/// A flawless capture in which every call is answered, after a millisecond, in the next file. The paths are in order.
fn series(folder: &Path, parts: u64) -> Vec<PathBuf> {
    let part = |part: u64| {
        let name =
            if part == parts { "live.jsonl".into() } else { format!("live.{part:06}.jsonl") };
        let (path, now) = (folder.join(name), part * 1000);
        let mut file = Synthetic::with_header(&path, now, json!({"part": part, "tracer_pid": 7}));
        file.session(1, "echo-server");
        if part > 1 {
            file.message(1, now, reply(part - 1));
        }
        if part == parts {
            file.seal();
        } else {
            file.message(1, now, request(part));
            file.seal_continued();
        }
        path
    };
    (1..=parts).map(part).collect()
}

#[track_caller]
fn assert_whole(run: Run, calls: u64) {
    let result = run.ok().json();
    assert_eq!(
        (&result["coverage"]["status"], &result["warnings"]),
        (&json!("complete"), &json!([]))
    );
    let [group] = &result["data"].as_array().unwrap()[..] else { panic!("{}", result["data"]) };
    let latency = &group["latency_ms"];
    assert_eq!([&group["count"], &latency["count"]], [calls, calls]);
    assert_eq!([&latency["min"], &latency["max"]], [1.0, 1.0]);
}

fn stats(paths: impl IntoIterator<Item = impl AsRef<std::ffi::OsStr>>) -> Run {
    Run::of(cmd!(binary(), "stats", "--json", "--group-by", "session").args(paths))
}

#[test]
fn a_series_is_one_capture_however_it_is_given() {
    let folder = tempfile::tempdir().unwrap();
    let paths = series(folder.path(), 4);
    fs::write(folder.path().join("notes.txt"), "not evidence").unwrap();
    assert_whole(stats(paths.iter().rev()), 3);
    assert_whole(stats([folder.path()]), 3);
    let joined: Vec<u8> = paths.iter().flat_map(|path| fs::read(path).unwrap()).collect();
    assert_whole(Run::with_input(&mut cmd!(binary(), "stats", "--json", "-"), &joined), 3);
    assert_eq!(mcptrace!("show", folder.path(), "--json").ok().stdout.as_bytes(), joined);

    assert_eq!(mcptrace!("check", folder.path(), "--json").ok().json()["data"], json!([]));
    let shown = mcptrace!("show", folder.path()).ok().stdout;
    assert!(shown.ends_with("3 calls: 3 ok. 0 bytes lost.\n"), "{shown}");
    assert_eq!(shown.matches("<->").count(), 1, "{shown}");

    Run::of(&mut cmd!("gzip", paths[0])).ok();
    let packed = zstd::encode_all(&*fs::read(&paths[1]).unwrap(), 3).unwrap();
    fs::write(paths[1].with_added_extension("zst"), packed).unwrap();
    assert_whole(stats([folder.path()]), 3);
    fs::remove_file(&paths[1]).unwrap();
    assert_whole(stats([folder.path()]), 3);
}

#[test]
fn records_are_cited_by_their_own_file_and_number() {
    let folder = tempfile::tempdir().unwrap();
    series(folder.path(), 3);
    let events = mcptrace!("export", folder.path(), "--format", "timesketch").ok().records();
    assert_eq!(events.len(), 4);
    for event in events {
        let records = read_records(event["input"].as_str().unwrap());
        assert_eq!(records[event["seq"].as_u64().unwrap() as usize]["sha256"], event["sha256"]);
    }
    let numbered = mcptrace!("show", folder.path(), "-n").ok().stdout;
    let (_, last) = numbered.split_once("live.jsonl <==\n").expect("a heading for the last file");
    assert!(last.starts_with("     2 ") && last.contains("<- #2  ok 1.0 ms"), "{numbered}");
    assert!(
        mcptrace!("show", folder.path(), "--seq", "2").exits(2).stderr.contains("name one file")
    );
}

#[test]
fn no_file_of_a_folder_is_overwritten_by_its_own_export() {
    let folder = tempfile::tempdir().unwrap();
    let paths = series(folder.path(), 2);
    let export =
        |to: &Path| mcptrace!("export", folder.path(), "--format", "csv", "--force", "-o", to);
    assert!(export(&paths[0]).exits(2).stderr.contains("it is the evidence"));
    for _ in 0..2 {
        export(&folder.path().join("calls.csv")).ok();
    }
}

#[test]
fn the_files_that_are_kept_have_no_finding_and_a_hole_is_never_complete() {
    let folder = tempfile::tempdir().unwrap();
    let paths = series(folder.path(), 5);
    let middle = mcptrace!("check", paths[1], paths[2], "--json").ok().json();
    assert_eq!(middle["data"], json!([]));

    fs::remove_file(&paths[2]).unwrap();
    let result = mcptrace!("stats", folder.path(), "--json", "--group-by", "outcome").ok().json();
    assert_eq!(result["coverage"]["reasons"], json!(["missing_part"]));
    assert!(
        result["warnings"][0].as_str().unwrap().starts_with("part 3 of the capture is missing")
    );
    let outcomes =
        result["data"].as_array().unwrap().iter().map(|group| &group["group"]["outcome"]);
    assert_eq!(Vec::from_iter(outcomes), ["ok", "unknown"]);
}

#[test]
fn five_thousand_files_need_few_descriptors() {
    let folder = tempfile::tempdir().unwrap();
    series(folder.path(), 5000);
    let script = r#"ulimit -n 64 && cd "$1" && exec "$0" stats --json *.jsonl"#;
    assert_whole(Run::of(&mut cmd!("sh", "-c", script, binary(), folder.path())), 4999);
}

#[test]
fn one_file_counts_once_by_any_path() {
    let folder = tempfile::tempdir().unwrap();
    let [path, hard, soft] = ["a.jsonl", "b.jsonl", "c.jsonl"].map(|name| folder.path().join(name));
    let mut file = Synthetic::create(&path);
    file.message(1, 0, request(1));
    file.message(1, 1000, reply(1));
    file.seal();
    fs::hard_link(&path, &hard).unwrap();
    std::os::unix::fs::symlink(&path, &soft).unwrap();
    assert_whole(
        stats([
            &path,
            &path,
            &hard,
            &soft,
            &folder.path().join("./a.jsonl"),
            &folder.path().into(),
        ]),
        1,
    );
}

#[test]
fn a_cut_archive_is_unsealed_and_an_empty_folder_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    assert!(stats([folder.path()]).exits(2).stderr.contains("holds no evidence"));
    let path = folder.path().join("day.jsonl");
    let mut file = Synthetic::create(&path);
    file.busy_day(2000);
    file.seal();
    Run::of(&mut cmd!("gzip", path)).ok();
    let path = path.with_added_extension("gz");
    let packed = fs::read(&path).unwrap();
    fs::write(&path, &packed[..packed.len() / 2]).unwrap();
    let result = stats([&path]).ok().json();
    assert_eq!(result["coverage"]["reasons"][0], "unsealed");
    assert!(result["data"][0]["count"].as_u64() > Some(100));
}

#[test]
fn a_step_of_the_clock_moves_times_and_no_duration() {
    const HOUR: u64 = 3_600_000_000;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("live.jsonl");
    let mut file = Synthetic::create(&path);
    file.message(1, 5 * HOUR, request(1));
    file.set_clock(5 * HOUR + 500, 7 * HOUR + 500);
    file.message(1, 7 * HOUR + 1000, reply(1));
    file.message(1, 7 * HOUR + 2000, request(2));
    file.set_clock(7 * HOUR + 2500, HOUR + 2500);
    file.message(1, HOUR + 3000, reply(2));
    file.seal();
    assert_whole(stats([&path]), 2);
    mcptrace!("check", path).ok();
    let shown = Run::of(cmd!(binary(), "show", path).env("TZ", "UTC")).ok().stdout;
    for line in
        ["07:00:00.001 s1 <- #1  ok 1.0 ms", "set back by", "01:00:00.003 s1 <- #2  ok 1.0 ms"]
    {
        assert!(shown.contains(line), "{shown}");
    }
    assert!(!shown.contains("unanswered"), "{shown}");
    let later = mcptrace!("show", path, "--since", "2026-01-01T06:00:00Z", "--json").ok().records();
    assert!(of_type(&later, "message").iter().map(|message| &message["id"]).eq([2, 2].iter()));
    let rows = mcptrace!("export", path, "--format", "csv").ok().stdout;
    assert!(rows.contains("2026-01-01T07:00:00.002000000Z"), "{rows}");
}

#[test]
fn following_crosses_files_and_ends_when_the_writer_is_killed() {
    let folder = tempfile::tempdir().unwrap();
    // With no suffix, the current file's name sorts before those of the older ones.
    let path = folder.path().join("live");
    let mut live = cmd!(binary(), "live", "-q", "--no-tls", "-o", path, "--rotate", "2kB", "--");
    let answer = r#"cat | sed -u 's/"method".*/"result":{"content":[]}}/' | cat"#;
    let mut tracer = Process::spawn(live.args(["sh", "-c", answer]));
    tracer.wait_for("the evidence", |_| fs::read(&path).ok().filter(|bytes| !bytes.is_empty()));
    let mut show = Process::spawn(&mut cmd!(binary(), "show", "--follow", folder.path()));
    for id in 1..=12 {
        let message =
            json!({"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": {"name": "a"}});
        tracer.send(format!("{message}\n"));
        let line = format!("<- #{id:<2} ok");
        show.wait_for("the reply", |show| show.stdout().contains(&line).then_some(()));
    }
    assert!(fs::read_dir(folder.path()).unwrap().count() > 3);
    tracer.signal(libc::SIGKILL);
    let followed = show.wait().ok();
    assert!(followed.stdout.contains("12 calls: 12 ok."), "{}", followed.stdout);
    assert!(followed.stderr.contains("is unsealed"), "{}", followed.stderr);
}
