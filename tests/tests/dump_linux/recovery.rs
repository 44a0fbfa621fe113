//! How much of a session is recovered, against a search of the image for the bytes that crossed the wire.

use std::collections::BTreeSet;
use std::path::Path;

use mcptrace_tests::*;
use serde_json::Value;

use crate::ram::Ram;
use crate::{copies, dump, locations};

struct Recovery<'a> {
    /// What the search finds in one piece; and with at least its id and payload in one piece.
    contiguous: BTreeSet<&'a str>,
    surviving: BTreeSet<&'a str>,
    whole: BTreeSet<&'a str>,
    reconstructed: BTreeSet<&'a str>,
    splices: usize,
}

impl<'a> Recovery<'a> {
    fn of(ram: &Ram, records: &'a [Value], truth: &'a [String]) -> Self {
        let truth: Vec<_> = truth.iter().map(String::as_str).collect();
        let payload = |message: &'a str| {
            let id = message.find(r#""id":"#);
            let payload = [r#""arguments":"#, r#""params":"#, r#""method":"#]
                .iter()
                .find_map(|key| message.find(key));
            &message[id.map_or(0, |id| id.min(payload.unwrap_or(id)))..]
        };
        let needles: Vec<_> =
            truth.iter().copied().chain(truth.iter().copied().map(payload)).collect();
        let found = ram.has(&needles);
        let select = |found: &[bool]| {
            truth.iter().zip(found).filter(|(_, found)| **found).map(|(text, _)| *text).collect()
        };
        let texts = |key| records.iter().filter_map(move |record| record[key].as_str());
        let (reconstructed, splices): (BTreeSet<_>, _) =
            texts("reconstruction").partition(|text| truth.contains(text));
        Self {
            contiguous: select(&found),
            surviving: select(&found[truth.len()..]),
            whole: of_type(records, "message")
                .iter()
                .map(|message| message["raw"].as_str().unwrap())
                .collect(),
            reconstructed,
            splices: splices.len(),
        }
    }

    /// A row of the table in `docs/memory.md`.
    fn print(&self, moment: &str, truth: &[String]) {
        let whole = truth.iter().filter(|text| self.whole.contains(text.as_str())).count();
        let more = self.reconstructed.difference(&self.whole).count();
        let (contiguous, surviving) = (self.contiguous.len(), self.surviving.len());
        println!(
            "| {moment} | {contiguous} | {whole} | {surviving} | {} | {} |",
            whole + more,
            self.splices
        );
    }
}

pub fn print(moment: &str, ram: &Ram, records: &[Value], truth: &[String]) {
    Recovery::of(ram, records, truth).print(moment, truth);
}

/// `owners` are the processes of the session that are still running.
pub fn check(moment: &str, image: &Path, truth: &[String], owners: &[u32]) {
    let (records, ram) = (dump(image), Ram::open(image));
    let recovery = Recovery::of(&ram, &records, truth);
    recovery.print(moment, truth);
    let Recovery { contiguous, surviving, whole, reconstructed, .. } = &recovery;
    assert!(contiguous.len() >= 10, "{moment}: too little survives to measure anything");
    assert_eq!(contiguous.difference(whole).next(), None, "{moment}: missed");
    assert_eq!(
        whole.iter().find(|text| !truth.iter().any(|built| built == *text)),
        None,
        "{moment}: never built"
    );
    let missed: Vec<_> = surviving
        .iter()
        .filter(|text| !whole.contains(*text) && !reconstructed.contains(*text))
        .collect();
    assert!(missed.len() * 20 <= surviving.len(), "{moment}: not reconstructed: {missed:?}");

    for message in of_type(&records, "message") {
        copies(message).for_each(|at| ram.assert_holds(message, at));
    }
    let pids: BTreeSet<_> = locations(&records).filter_map(|at| at["pid"].as_u64()).collect();
    assert_eq!(pids, owners.iter().map(|&pid| pid.into()).collect(), "{moment}");
    assert!(!owners.is_empty() || locations(&records).any(|at| at["region"] == "free"));
}
