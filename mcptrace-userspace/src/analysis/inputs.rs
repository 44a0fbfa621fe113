//! Evidence files under their names, and what they cover together.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, bail};
use serde_json::json;

use super::envelope::{Citation, Context};
use crate::evidence::{Entry, Header, Reader, Source};

/// Too small for the allocator to map, which would put it where `dump::sweep` says that reads are slow.
pub const BUFFER: usize = 64 << 10;

/// One evidence file. It yields each of its records once, the header included.
pub struct Input {
    name: Arc<str>,
    reader: Reader<BufReader<Box<dyn Read + Send>>>,
    /// Whether to read ahead. That waits for the first record to be asked for, as many files may be open.
    is_regular: bool,
}

impl Input {
    /// Opens a path; `-` is standard input.
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        if path == Path::new("-") {
            return Self::new("-", io::stdin());
        }
        Self::file(&path.to_string_lossy(), open_file(path)?)
    }

    /// Opens a file that may still grow. It ends with its summary.
    pub fn follow(path: &Path) -> anyhow::Result<Self> {
        if path == Path::new("-") {
            return Self::open(path);
        }
        Self::new(&path.to_string_lossy(), super::follow::Follow::new(open_file(path)?))
    }

    pub fn is_stdin(&self) -> bool {
        &*self.name == "-"
    }

    /// Reads what is open already. The error for what is not evidence has a `ReadError` as its source.
    pub fn new(name: &str, source: impl Read + Send + 'static) -> anyhow::Result<Self> {
        Self::start(name, Box::new(source), false)
    }

    /// As [`Self::new`], and quicker for a regular file.
    pub fn file(name: &str, file: File) -> anyhow::Result<Self> {
        let is_regular = file.metadata().is_ok_and(|metadata| metadata.is_file());
        Self::start(name, Box::new(file), is_regular)
    }

    fn start(name: &str, source: Box<dyn Read + Send>, is_regular: bool) -> anyhow::Result<Self> {
        let reader = Reader::new(BufReader::with_capacity(BUFFER, source))
            .with_context(|| cannot_read(name))?;
        Ok(Self { name: name.into(), reader, is_regular })
    }

    /// Opens each path. Every one is refused or accepted before any is read through.
    pub fn open_all(paths: &[PathBuf]) -> anyhow::Result<Vec<Self>> {
        if let Some(index) = (1..paths.len()).find(|&index| paths[..index].contains(&paths[index]))
        {
            bail!("{} is named twice; name each input once", paths[index].display());
        }
        paths.iter().map(|path| Self::open(path)).collect()
    }

    pub fn name(&self) -> &Arc<str> {
        &self.name
    }

    /// `None` where a filter removed it.
    pub fn header(&self) -> Option<&Header> {
        self.reader.header()
    }

    pub fn source(&self) -> Option<&Source> {
        self.header().map(|header| &header.source)
    }

    /// The JSON of the record last yielded, on one line, with any fields that this release does not know.
    pub fn text(&self) -> &[u8] {
        self.reader.text()
    }

    pub fn cite(&self, seq: u64) -> Citation {
        Citation { input: self.name.clone(), seq }
    }

    /// Final once the last record has been read.
    pub fn coverage(&self) -> crate::evidence::Coverage {
        self.reader.coverage()
    }
}

impl Iterator for Input {
    type Item = anyhow::Result<Entry>;

    fn next(&mut self) -> Option<Self::Item> {
        if std::mem::take(&mut self.is_regular) {
            self.reader.read_ahead();
        }
        Some(self.reader.next()?.with_context(|| cannot_read(&self.name)))
    }
}

fn open_file(path: &Path) -> anyhow::Result<File> {
    File::open(path).with_context(|| cannot_read(&path.to_string_lossy()))
}

fn cannot_read(name: &str) -> String {
    format!("cannot read {}", spoken(name))
}

fn spoken(name: &str) -> &str {
    if name == "-" { "standard input" } else { name }
}

/// Orders inputs by when they began, for rules about what came first.
pub fn sort_by_time(inputs: &mut [Input]) {
    inputs.sort_by_key(|input| input.header().and_then(|header| header.time));
}

/// The scope, coverage and warnings of inputs that have been read to their ends.
pub fn context<'a>(inputs: impl IntoIterator<Item = &'a Input>) -> Context {
    let (mut context, mut scope) = (Context::default(), Vec::new());
    for input in inputs {
        context.coverage.merge(&input.coverage());
        let named = |warning| format!("{} {warning}", spoken(&input.name));
        context.warnings.extend(input.reader.warnings().into_iter().map(named));
        let integrity = input.reader.integrity();
        scope.push(json!({"input": input.name, "source": input.source(), "integrity": integrity}));
    }
    context.with("inputs", scope)
}
