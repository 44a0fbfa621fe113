//! Denials and missing files, with the ordinary misses of module, library and program search told apart.

use std::collections::HashSet;

use serde::Serialize;
use serde_with::skip_serializing_none;

use super::files::{self, is_library, is_runtime, name};
use super::rows::{Origin, Rows, Seen, add, subject};
use crate::analysis::masked::Masked;
use crate::evidence::activity::{Activity, Denial, Op};

const ERRORS: [&str; 4] = ["EACCES", "EPERM", "EROFS", "ENOENT"];

#[skip_serializing_none]
#[derive(Debug, Default, Serialize)]
pub struct Failure {
    /// A path or a peer; `None` for a call that takes neither.
    pub path: Option<Masked>,
    pub call: Masked,
    pub op: Option<Op>,
    pub error: Masked,
    pub count: u64,
    /// Whether it is a miss that healthy programs have too.
    pub ordinary: bool,
    pub denial: Option<Box<Denial>>,
    #[serde(flatten)]
    pub origin: Origin,
}

impl Failure {
    /// Whether it is one step of a search through several folders for a program or a library.
    pub fn is_search(&self) -> bool {
        self.error == "ENOENT"
            && (self.op == Some(Op::Exec)
                || self.op == Some(Op::Open) && self.path.as_deref().is_some_and(is_library))
    }
}

/// Whether a record is a miss that its path alone shows to be ordinary.
pub fn is_ordinary(record: &Activity) -> bool {
    let path = record.path.as_ref().or(record.peer.as_ref());
    let is_cache = |path: &str| path.contains("/__pycache__");
    path.is_some_and(|path| {
        is_cache(path) || record.error.as_deref() == Some("ENOENT") && is_runtime(path)
    })
}

type Key = (Option<Masked>, Masked, Masked);

/// Ordinary misses have a table of their own, so that they cannot crowd out the rest.
#[derive(Default)]
pub(super) struct Table([Rows<Key, Failure>; 2]);

impl Table {
    pub fn add(&mut self, seen: &Seen) {
        let record = seen.record;
        let Some(error) = seen.error().filter(|error| ERRORS.contains(&&**error)) else {
            return;
        };
        let (Some(call), ordinary) = (seen.call(), is_ordinary(record)) else { return };
        let key = (seen.path.clone().or(seen.peer.clone()), call, error);
        let Some(row) = self.0[usize::from(ordinary)].row(key) else { return };
        (row.op, row.ordinary) = (record.op.clone(), ordinary);
        row.denial = row.denial.take().or_else(|| {
            let mut denial = record.denial.clone()?;
            denial.component = denial.component.map(|path| subject(&path, seen.masker).into());
            Some(denial)
        });
        add(&mut row.count, record.count());
        row.origin.add(seen);
    }

    pub fn overflow(&self) -> u64 {
        self.0.iter().map(|rows| rows.overflow).sum()
    }

    pub fn finish(self, files: &files::Table) -> Vec<Failure> {
        let found: HashSet<_> = files.found().collect();
        let run: HashSet<_> = files.run().map(name).collect();
        // A library is opened through a link, and found under a longer name.
        let library = |path: &str| name(path).split(".so").next().unwrap_or_default().to_owned();
        let loaded: HashSet<_> =
            files.found().filter(|path| is_library(path)).map(library).collect();
        let judge = |((path, call, error), row): (Key, Failure)| {
            let mut row = Failure { path, call, error, ..row };
            let path = row.path.as_deref().unwrap_or_default();
            row.ordinary = match row.op {
                _ if row.error != "ENOENT" => row.ordinary,
                Some(Op::Exec) => run.contains(name(path)),
                Some(Op::Open) if is_library(path) => {
                    let stem = library(path);
                    stem.starts_with("libnss_")
                        || loaded.iter().any(|known| known.starts_with(&stem))
                }
                Some(Op::Probe) => row.ordinary || found.contains(path) || run.contains(name(path)),
                _ => row.ordinary || row.path.is_none(),
            };
            row
        };
        let mut rows: Vec<_> = self.0.into_iter().flat_map(|rows| rows.rows).map(judge).collect();
        rows.sort_by_key(|row| (row.ordinary, row.error == "ENOENT", !row.origin.has_call()));
        rows
    }
}
