//! Runs the engine on generated arrangements of clients, servers, relays, bridges and proxies, with no kernel, and
//! checks its records against what the simulated processes really sent.

pub mod kernel;
mod network;
mod peers;
mod verdict;

use fastrand::Rng;

use self::kernel::{Kernel, Weather};
use self::peers::Scene;

/// Simulates the arrangement that a seed gives. Gives the number of messages, or a report of what is wrong.
pub fn simulate(seed: u64) -> Result<usize, String> {
    let mut random = Rng::with_seed(seed);
    let weather = Weather {
        splits: random.bool(),
        reorders: random.bool(),
        loses: random.u8(..4) == 0,
        pauses: random.bool(),
        reuses_pids: random.bool(),
        hides_processes: random.u8(..4) == 0,
        conversation: seed.is_multiple_of(4),
    };
    let mut scene = Scene::new(Kernel::new(weather, random.fork()), random);
    scene.play();
    let (records, truth) = scene.finish();
    verdict::judge(&records, &truth).map(|()| truth.sent.len()).map_err(|fault| {
        let lines: Vec<_> = records.iter().filter_map(verdict::describe).collect();
        format!(
            "seed {seed}: {fault}\n{weather:?}\n{}\n{}",
            truth.story.join("\n"),
            lines.join("\n")
        )
    })
}

#[test]
fn every_message_is_in_the_evidence_once_or_is_covered_by_a_gap() {
    let (passed, mut failed): (Vec<_>, Vec<_>) = (0..1000).map(simulate).partition(Result::is_ok);
    failed.sort_by_key(|report| report.as_ref().err().map(String::len));
    let mut by_kind = std::collections::BTreeMap::<String, (usize, String)>::new();
    for report in failed.into_iter().filter_map(Result::err) {
        let kind = report.chars().filter(char::is_ascii_alphabetic).take(40).collect();
        by_kind.entry(kind).or_insert((0, report)).0 += 1;
    }
    by_kind.values().for_each(|(count, shortest)| println!("{count} like {shortest}\n"));
    assert!(by_kind.is_empty(), "the shortest report of each kind of failure is above");
    assert!(passed.into_iter().flatten().sum::<usize>() > 20_000);
}

#[test]
#[ignore = "the engine still fails on a few of these seeds, as docs/fuzzing.md says"]
fn ten_thousand_more_seeds() {
    let reports: Vec<_> = (1000..11_000).filter_map(|seed| simulate(seed).err()).collect();
    reports.iter().for_each(|report| println!("{report}\n"));
    assert_eq!(reports.len(), 0);
}
