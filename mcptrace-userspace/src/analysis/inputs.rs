//! The captures that a command was given, and what they cover together.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, bail, ensure};
use serde_json::json;

use super::envelope::Context;
use super::joiner::{Joiner, Take};
use super::{hosts, scans};
use crate::evidence::Store;
use crate::evidence::attribution::Placements;
pub use crate::evidence::compression::BUFFER;
use crate::evidence::follow::Successors;
use crate::evidence::place::Opening;
use crate::evidence::series::{self, FileId};
use crate::evidence::stored::{self, Stored, cannot_read, spoken};
use crate::evidence::{Coverage, Entry, GapReason, Header, ReadError, Record, Source};

/// How many regular files stay open while they wait for their turn. The rest are opened again when it comes.
const MAX_OPEN: usize = 32;

/// One capture: a file, or the files of a rotated series. It yields each record once, as it is stored.
pub struct Input {
    /// Never empty.
    files: Vec<Stored>,
    /// The index of the file that is being read.
    current: usize,
    /// Set where the capture is followed as it is written.
    successors: Option<Successors>,
    /// Files of a folder that may be evidence and could not be read, each with the reason.
    pub(super) unreadable: Vec<String>,
    /// Its host, if it is read together with the captures of other hosts.
    pub named_host: Option<Arc<str>>,
    /// What was lost between its files and the analyser, once it has been read.
    pub(super) limits: Coverage,
    /// Set for evidence from memory, once [`scans::survey`] has read it.
    pub placements: Option<Placements>,
}

impl Input {
    /// Opens a file, or a folder that holds one capture or the runs of one host's `watch`; `-` is standard input.
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        Self::only(Self::open_all(&[path.into()])?, path)
    }

    /// Opens files and folders. Every file is refused or accepted before any is read through, and counts once however
    /// often it is named.
    pub fn open_all(paths: &[PathBuf]) -> anyhow::Result<Vec<Self>> {
        let mut opener = Opener::default();
        for path in paths {
            if path.is_dir() { opener.add_folder(path)? } else { opener.add(path)? }
        }
        Ok(opener.into_inputs())
    }

    /// Opens the evidence among the files of a folder that the caller has listed.
    pub fn open_listed(folder: &Path, files: Vec<(PathBuf, Opening)>) -> anyhow::Result<Vec<Self>> {
        let mut opener = Opener::default();
        opener.add_listed(folder, files)?;
        Ok(opener.into_inputs())
    }

    /// As [`Self::open`], but of the runs of a `watch` it gives only the latest, which is the one that can be followed.
    pub fn open_latest(path: &Path) -> anyhow::Result<Self> {
        let mut inputs = Self::open_all(&[path.into()])?;
        if are_runs_of_one_watch(&inputs) {
            let is_running = |input: &Self| input.is_being_written();
            let latest = inputs.iter().position(is_running).unwrap_or(inputs.len() - 1);
            return Ok(inputs.swap_remove(latest));
        }
        Self::only(inputs, path)
    }

    /// Opens a capture that may still be running. It ends with its last summary, or when its writer has died.
    pub fn follow(path: &Path) -> anyhow::Result<Self> {
        if path == Path::new("-") {
            return Self::open(path);
        }
        let first = match path.is_dir() {
            true => PathBuf::from(&**Self::open_latest(path)?.name()),
            false => path.into(),
        };
        let file = Stored::growing(&first.to_string_lossy(), stored::open(&first)?)?;
        Ok(Self { successors: Some(Successors::new(&first)), ..Self::of(file) })
    }

    /// Reads what is open already. The error for what is not evidence has a `ReadError` as its source.
    pub fn new(name: &str, source: impl Read + Send + 'static) -> anyhow::Result<Self> {
        Stored::stream(name, source).map(Self::of)
    }

    /// As [`Self::new`], and quicker for a regular file.
    pub fn file(name: &str, file: File) -> anyhow::Result<Self> {
        Stored::file(name, file).map(Self::of)
    }

    /// Takes records that were never written down, from their header to their summary.
    pub fn of_records(name: &str, records: Vec<Record>) -> Self {
        Self::of(Stored::in_memory(name, records))
    }

    fn of(file: Stored) -> Self {
        Self::of_files(vec![file])
    }

    fn of_files(files: Vec<Stored>) -> Self {
        Self {
            files,
            named_host: None,
            limits: Coverage::default(),
            current: 0,
            successors: None,
            unreadable: Vec::new(),
            placements: None,
        }
    }

    /// The one input that a folder holds. The runs of a `watch` are read one after the other, as if joined with `cat`.
    pub fn only(mut inputs: Vec<Self>, folder: &Path) -> anyhow::Result<Self> {
        if are_runs_of_one_watch(&inputs) {
            let later: Vec<_> = inputs.drain(1..).flat_map(|input| input.files).collect();
            inputs[0].files.extend(later);
        }
        if let [first, second, ..] = inputs.as_slice() {
            bail!(
                "{} contains {} captures, such as {} and {}; name only one",
                folder.display(),
                inputs.len(),
                first.name(),
                second.name()
            );
        }
        Ok(inputs.remove(0))
    }

    pub fn is_stdin(&self) -> bool {
        &**self.name() == "-"
    }

    /// The name of its first file.
    pub fn name(&self) -> &Arc<str> {
        self.files[0].name()
    }

    pub fn file_count(&self) -> usize {
        self.files.len()
    }

    /// Whether it waits for more of its last file.
    pub fn is_followed(&self) -> bool {
        self.successors.is_some()
    }

    /// Whether the process that writes its last file still has it open.
    pub fn is_being_written(&self) -> bool {
        let last = self.files.last().and_then(|file| file.on_disk()?.open().ok());
        last.is_some_and(|file| crate::evidence::file::is_being_written(&file))
    }

    pub fn files(&self) -> &[Stored] {
        &self.files
    }

    /// The number of the file that the latest record came from.
    pub fn current(&self) -> usize {
        self.current
    }

    /// The same capture, read through other readers of its files.
    pub fn with_files(&self, files: Vec<Stored>) -> Self {
        let (unreadable, placements) = (self.unreadable.clone(), self.placements.clone());
        Self {
            unreadable,
            placements,
            named_host: self.named_host.clone(),
            ..Self::of_files(files)
        }
    }

    /// A second reader of the same records. None of them may have been read.
    pub(super) fn duplicate(&mut self) -> anyhow::Result<Self> {
        let files = self.files.iter_mut().map(Stored::duplicate).collect::<anyhow::Result<_>>()?;
        Ok(self.with_files(files))
    }

    /// Waits for more at the end of the last file, as [`Self::follow`] does. No record may have been read.
    pub fn follow_last(&mut self) -> anyhow::Result<()> {
        let last = self.files.len() - 1;
        let (name, backing) = (self.files[last].name().clone(), self.files[last].on_disk());
        let Some(backing) = backing else { return Ok(()) };
        let file = backing.open().and_then(|file| file.try_clone());
        self.files[last] = Stored::growing(&name, file.with_context(|| cannot_read(&name))?)?;
        self.successors = Some(Successors::new(Path::new(&*name)));
        Ok(())
    }

    /// The first file's header. `None` where a filter removed it.
    pub fn header(&self) -> Option<&Header> {
        self.files[0].header()
    }

    /// The least that any of its files was stored with, by their headers.
    pub fn store(&self) -> Store {
        let modes = self.files.iter().filter_map(|file| file.header()?.store);
        modes.min().unwrap_or(Store::Full)
    }

    pub fn source(&self) -> Option<&Source> {
        self.header().map(|header| &header.source)
    }

    /// The JSON of the record last yielded, on one line, with any fields that this release does not know.
    pub fn text(&self) -> &[u8] {
        self.files[self.current].text()
    }

    /// Final once the last record has been read.
    pub fn coverage(&self) -> Coverage {
        let mut coverage = Coverage::default();
        let verdicts = self.files.iter().filter_map(Stored::verdict);
        verdicts.for_each(|verdict| coverage.merge(&verdict.coverage));
        coverage
    }

    /// Gives the next record to a joiner. False at the end.
    #[inline]
    pub(super) fn join_next(
        &mut self,
        joiner: &mut Joiner,
        take: impl Take,
    ) -> anyhow::Result<bool> {
        if let Some((entry, text)) = self.files[self.current].lend_message() {
            return joiner.put(Cow::Borrowed(entry), text, take).map(|()| true);
        }
        let Some(entry) = self.next().transpose()? else { return Ok(false) };
        if matches!(entry.record, Record::Header(_)) {
            joiner.enter(self.files[self.current].name());
        }
        joiner.put(Cow::Owned(entry), self.text(), take)?;
        Ok(true)
    }

    /// Moves on to the next file, and waits for it if the capture is followed. False if there is none.
    #[cold]
    fn advance(&mut self) -> anyhow::Result<bool> {
        if self.current + 1 == self.files.len() {
            let last = &self.files[self.current];
            let is_continued = last.verdict().is_some_and(|verdict| verdict.is_continued);
            let wanted = self.successors.take().zip(last.header()).filter(|_| is_continued);
            let Some((mut successors, header)) = wanted else { return Ok(false) };
            let Some((path, file)) = successors.after(header) else { return Ok(false) };
            self.files.push(Stored::growing(&path.to_string_lossy(), file)?);
            self.successors = Some(successors);
        }
        self.current += 1;
        Ok(true)
    }
}

impl Iterator for Input {
    type Item = anyhow::Result<Entry>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some(entry) = self.files[self.current].next() {
                return Some(entry);
            }
            match self.advance() {
                Ok(true) => {}
                Ok(false) => return None,
                Err(error) => return Some(Err(error)),
            }
        }
    }
}

#[derive(Default)]
struct Opener {
    files: Vec<Stored>,
    seen: HashSet<FileId>,
    has_stdin: bool,
    unreadable: Vec<String>,
}

impl Opener {
    fn add(&mut self, path: &Path) -> anyhow::Result<()> {
        if path.as_os_str() != "-" {
            return self.add_file(path, &by_path(path), false);
        }
        if !std::mem::replace(&mut self.has_stdin, true) {
            self.files.push(Stored::stream("-", io::stdin())?);
        }
        Ok(())
    }

    fn add_file(&mut self, path: &Path, open: &Opening, needs_header: bool) -> anyhow::Result<()> {
        let name = path.to_string_lossy();
        let file = open().with_context(|| cannot_read(&name))?;
        let id = FileId::of(&file, path).with_context(|| cannot_read(&name))?;
        if self.seen.contains(&id) {
            return Ok(());
        }
        let is_regular = file.metadata().is_ok_and(|metadata| metadata.is_file());
        // A running capture will give its current file another name, so that one must stay open.
        let may_close = is_regular && !crate::evidence::file::is_being_written(&file);
        let mut stored = Stored::file(&name, file)?;
        if needs_header && stored.header().is_none() {
            return Err(anyhow::Error::new(ReadError::NotEvidence).context(cannot_read(&name)));
        }
        if may_close && self.files.len() >= MAX_OPEN {
            stored.close_until_read(open);
        }
        self.seen.insert(id);
        self.files.push(stored);
        Ok(())
    }

    fn add_folder(&mut self, folder: &Path) -> anyhow::Result<()> {
        let paths =
            series::files_under(folder).with_context(|| cannot_read(&folder.to_string_lossy()))?;
        self.add_listed(folder, paths.iter().map(|path| (path.clone(), by_path(path))).collect())
    }

    /// Adds the evidence among the files in and under a folder, and passes over the others.
    fn add_listed(&mut self, folder: &Path, files: Vec<(PathBuf, Opening)>) -> anyhow::Result<()> {
        let about = || cannot_read(&folder.to_string_lossy());
        let (mut has_evidence, mut first_error) = (false, None);
        for (path, open) in files {
            let Err(error) = self.add_file(&path, &open, true) else {
                has_evidence = true;
                continue;
            };
            let is_named_like_evidence = path.to_string_lossy().contains(".jsonl");
            // A running capture may have removed it since the folder was listed.
            let is_gone = error.downcast_ref().map(io::Error::kind) == Some(ErrorKind::NotFound);
            let is_other_file = is_gone
                || match error.downcast_ref() {
                    Some(ReadError::NotEvidence | ReadError::Array | ReadError::Empty) => true,
                    Some(ReadError::Newer(_)) => false,
                    _ => !is_named_like_evidence,
                };
            if !is_other_file {
                self.unreadable.push(format!("{error:#}"));
                first_error.get_or_insert(error);
            }
        }
        if let Some(error) = first_error.filter(|_| !has_evidence) {
            return Err(error);
        }
        ensure!(
            has_evidence,
            "{}: the folder holds no evidence; make some with \"mcptrace live -o\" or \"mcptrace dump -o\"",
            about()
        );
        Ok(())
    }

    fn into_inputs(self) -> Vec<Input> {
        let mut inputs: Vec<_> = self.files.into_iter().map(Input::of).collect();
        if let Some(first) = inputs.first_mut() {
            first.unreadable = self.unreadable;
        }
        join(inputs)
    }
}

fn by_path(path: &Path) -> Opening {
    let path = path.to_owned();
    Arc::new(move || File::open(&path))
}

fn are_runs_of_one_watch(inputs: &[Input]) -> bool {
    let Some(first) = inputs.first().and_then(Input::header) else { return false };
    inputs.iter().all(|input| input.header().is_some_and(|header| header.shares_watch(first)))
}

/// Makes one input of the files of each rotated capture. No record of the inputs may have been read.
pub fn join(mut inputs: Vec<Input>) -> Vec<Input> {
    let mut unreadable: Vec<_> =
        inputs.iter_mut().flat_map(|input| input.unreadable.drain(..)).collect();
    let files: Vec<_> = inputs.into_iter().flat_map(|input| input.files).collect();
    let captures = series::captures(&files.iter().map(Stored::header).collect::<Vec<_>>());
    let mut files: Vec<_> = files.into_iter().map(Some).collect();
    let input = |indexes: Vec<usize>| {
        Input::of_files(indexes.into_iter().filter_map(|index| files[index].take()).collect())
    };
    let mut inputs: Vec<_> = captures.into_iter().map(input).collect();
    hosts::group(&mut inputs);
    inputs.iter_mut().take(1).for_each(|first| first.unreadable.append(&mut unreadable));
    inputs
}

/// Orders inputs by when they began, for rules about what came first. The captures of one host stay together.
pub fn sort_by_time(inputs: &mut [Input]) {
    let began = |input: &Input| input.header().and_then(|header| header.time);
    inputs.sort_by_cached_key(|input| (input.named_host.clone(), began(input)));
}

/// The scope, coverage and warnings of inputs that have been read to their ends.
pub fn context<'a>(inputs: impl IntoIterator<Item = &'a Input>) -> Context {
    let inputs = Vec::from_iter(inputs);
    let (mut context, mut scope) = (Context::default(), Vec::new());
    let (mut memory, mut modes) = (None, BTreeSet::new());
    for input in &inputs {
        modes.insert(input.store());
        memory = memory.or(input.placements.as_ref().map(Placements::counts));
        for reason in &input.unreadable {
            context.partial(GapReason::InputUnreadable, reason);
        }
        for (file, verdict) in input.files.iter().filter_map(|file| Some((file, file.verdict()?))) {
            context.coverage.merge(&verdict.coverage);
            let named = |warning| format!("{} {warning}", spoken(file.name()));
            context.warnings.extend(verdict.warnings.into_iter().map(named));
            let (source, integrity) = (input.source(), verdict.integrity);
            let mut about = json!({"input": file.name(), "source": source, "integrity": integrity});
            input.named_host.iter().for_each(|host| about["host"] = json!(host));
            if let Some(store) = file.header().and_then(|header| header.store) {
                about["store"] = store.as_str().into();
            }
            scope.push(about);
        }
    }
    let subject = if modes.len() == 1 { "the evidence" } else { "some of the evidence" };
    let caveats = modes.into_iter().filter_map(Store::caveat);
    context.warnings.extend(caveats.map(|caveat| format!("{subject} {caveat}")));
    let context = hosts::add_coverage(context.with("inputs", scope), inputs);
    memory.into_iter().fold(context, scans::qualify)
}
