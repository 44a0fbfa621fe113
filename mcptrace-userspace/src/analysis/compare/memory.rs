//! The memory side: the images, and each distinct message with the copies that are not the tracer's.

use std::collections::{HashMap, HashSet};

use anyhow::bail;

use super::content::Content;
use super::fragments::Fragments;
use super::{Identity, read_through};
use crate::analysis::envelope::Citation;
use crate::analysis::inputs::Input;
use crate::analysis::masked::Masked;
use crate::analysis::secrets::Masker;
use crate::evidence::memory::{Location, Region};
use crate::evidence::{Digest, Header, Message, Process, Record, Time};
use crate::protocol::{Id, json};

const EXCERPT: usize = 160;

#[derive(Default)]
pub struct Image {
    /// Whether it is known to be of the capture's boot.
    pub same_boot: bool,
    /// A capture is of Linux, so the pids of such an image are never the capture's.
    pub is_windows: bool,
    /// When it was taken, or failing that when it was scanned, which was no earlier.
    pub latest_time: Option<Time>,
    /// The starts of its processes, by pid. Empty where they are unknown.
    pub processes: HashMap<u32, Option<u64>>,
    /// The tracer's pid, where it is among them.
    pub tracer: Option<u32>,
    /// Whether the scan missed something that is no one process's.
    pub partial: bool,
    pub partial_pids: HashSet<u32>,
}

impl Image {
    pub fn holds(&self, process: Identity) -> bool {
        let found = self.processes.get(&process.pid);
        found.is_some_and(|&start_ticks| process.is(Identity { pid: process.pid, start_ticks }))
    }
}

/// Where a message or a fragment was.
#[derive(Clone, PartialEq)]
pub struct Copy {
    pub image: usize,
    pub owner: Option<Identity>,
    pub in_pipe: bool,
    pub record: Citation,
}

pub struct Held {
    pub content: Content,
    pub excerpt: Masked,
    pub copies: Vec<Copy>,
}

pub struct Memory {
    pub masker: Masker,
    pub images: Vec<Image>,
    pub messages: Vec<Held>,
    pub fragments: Fragments<Vec<Copy>>,
    /// How many copies were set aside as the tracer's own.
    pub tracer_copies: u64,
    /// The id and method of each message: only a live message with the same can have the same value.
    names: HashSet<(Option<Id>, Option<String>)>,
}

impl Memory {
    pub fn read(
        dumps: &mut [Input],
        live: Option<&Header>,
        masker: Masker,
    ) -> anyhow::Result<Self> {
        let mut reading = Reading { live, masker, ..Reading::default() };
        for dump in dumps {
            reading.read(dump)?;
        }
        let Reading { images, mut messages, pieces, tracer_copies, .. } = reading;
        messages.retain(|held| !held.copies.is_empty());
        let name = |held: &Held| (held.content.id.clone(), held.content.method.clone());
        let names = messages.iter().map(name).collect();
        Ok(Self {
            masker,
            images,
            messages,
            fragments: Fragments::new(pieces)?,
            tracer_copies,
            names,
        })
    }

    pub fn may_respell(&self, message: &Message) -> bool {
        self.names.contains(&(message.id.clone(), message.method.clone()))
    }
}

#[derive(Default)]
struct Reading<'a> {
    live: Option<&'a Header>,
    masker: Masker,
    images: Vec<Image>,
    /// The images of the file that is being read, by path.
    paths: HashMap<String, usize>,
    messages: Vec<Held>,
    by_hash: HashMap<Digest, usize>,
    pieces: Vec<(Vec<u8>, Vec<Copy>)>,
    tracer_copies: u64,
}

impl Reading<'_> {
    fn read(&mut self, dump: &mut Input) -> anyhow::Result<()> {
        let first = self.images.len();
        self.paths.clear();
        if let Some(header) = dump.header() {
            self.list_images(header)?;
        }
        if self.paths.is_empty() {
            self.images.push(Image::default());
        }
        // A process may be described after its messages, so owners are settled at the end.
        let mut found = Vec::new();
        let lacks = read_through(dump, |citation, record| match record {
            Record::Process(process) => self.process(first, &process),
            Record::Gap(gap) => {
                for image in self.images_named(first, gap.input.as_deref()) {
                    image.partial |= gap.pid.is_none();
                    image.partial_pids.extend(gap.pid);
                }
            }
            Record::Message(mut message) => {
                let locations = std::mem::take(&mut message.locations);
                found.push((Found::Message(self.message(message)), locations, citation));
            }
            Record::Fragment(fragment) => {
                found.push((Found::Piece(fragment.bytes().to_vec()), fragment.locations, citation));
            }
            _ => {}
        })?;
        for image in &mut self.images[first..] {
            image.partial |= lacks.records || lacks.summary;
        }
        for (found, locations, citation) in found {
            let copies = self.copies(first, &locations, citation);
            match found {
                Found::Message(index) => self.messages[index].copies.extend(copies),
                Found::Piece(bytes) => self.pieces.push((bytes, copies)),
            }
        }
        Ok(())
    }

    fn list_images(&mut self, header: &Header) -> anyhow::Result<()> {
        let live_boot = self.live.and_then(|live| live.boot_id.as_ref());
        for input in &header.inputs {
            let boots = live_boot.zip(input.boot_id.as_ref().or(header.boot_id.as_ref()));
            if let Some((live, image)) = boots.filter(|(live, image)| live != image) {
                bail!(
                    "cannot compare with {}: it is of boot {image} and the capture of boot {live}, so their \
                     pids and ids are unrelated; use an image of the same boot",
                    input.path
                );
            }
            self.paths.insert(input.path.clone(), self.images.len());
            let (same_boot, latest_time) = (boots.is_some(), input.time.or(header.time));
            let is_windows = matches!(input.container.as_str(), "minidump" | "crashdump")
                || input.system.as_ref().is_some_and(|system| system.starts_with("Windows"));
            self.images.push(Image { same_boot, is_windows, latest_time, ..Image::default() });
        }
        Ok(())
    }

    /// The image of this path, or else all those of the file.
    fn images_named(&mut self, first: usize, path: Option<&str>) -> &mut [Image] {
        match path.and_then(|path| self.paths.get(path)) {
            Some(&index) => &mut self.images[index..=index],
            None => &mut self.images[first..],
        }
    }

    fn process(&mut self, first: usize, process: &Process) {
        // A process that started well after the capture did has only inherited the tracer's pid.
        let is_tracer = self.live.is_some_and(|live| {
            let times = process.start_time.zip(live.time);
            live.tracer_pid == Some(process.pid)
                && times.is_none_or(|(start, attach)| start.since(attach).as_secs() < 2)
        });
        for image in self.images_named(first, process.input.as_deref()) {
            image.processes.insert(process.pid, process.start_ticks);
            image.tracer = image.tracer.or((is_tracer && !image.is_windows).then_some(process.pid));
        }
    }

    fn message(&mut self, message: Message) -> usize {
        *self.by_hash.entry(message.sha256).or_insert_with(|| {
            let body = ["params", "result", "error"]
                .iter()
                .find_map(|name| json::get(message.bytes(), &[name]));
            let excerpt = self.masker.start(body.unwrap_or_default(), EXCERPT);
            self.messages.push(Held {
                content: Content::of(message, true),
                excerpt,
                copies: Vec::new(),
            });
            self.messages.len() - 1
        })
    }

    fn copies(&mut self, first: usize, locations: &[Location], record: Citation) -> Vec<Copy> {
        if locations.is_empty() {
            return vec![Copy { image: first, owner: None, in_pipe: false, record }];
        }
        let mut copies = Vec::new();
        for location in locations {
            let index = self.paths.get(&location.input).copied().unwrap_or(first);
            if let Some(pid) =
                location.pid.filter(|pid| !self.images[index].processes.contains_key(pid))
            {
                self.process(
                    first,
                    &Process { pid, input: Some(location.input.clone()), ..Process::default() },
                );
            }
            let image = &self.images[index];
            if location.region == Some(Region::Tracer)
                || (location.pid.is_some() && location.pid == image.tracer)
            {
                self.tracer_copies += 1;
                continue;
            }
            let start = |pid| image.processes.get(&pid).copied().flatten();
            let owner = location.pid.map(|pid| Identity { pid, start_ticks: start(pid) });
            let in_pipe = location.region == Some(Region::Pipe);
            copies.push(Copy { image: index, owner, in_pipe, record: record.clone() });
        }
        copies.dedup();
        copies
    }
}

enum Found {
    Message(usize),
    Piece(Vec<u8>),
}
