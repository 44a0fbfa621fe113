//! Recovers messages from memory images and running processes.
//!
//! A container ([`formats`]) yields runs of bytes with addresses. One [`sweep`] marks the pages that hold an anchor.
//! The reader of an operating system ([`linux`], [`windows`]) yields processes and their page tables. Then [`resolve`]
//! takes the carver ([`carve`]) to each marked page through the address space of each owner, and [`collect`] makes
//! records of what it finds.

mod carve;
mod collect;
mod formats;
#[cfg(any(fuzzing, all(test, live)))]
pub mod fuzzing;
mod image;
mod linux;
mod machine;
mod memory;
mod pages;
mod paging;
pub mod processes;
mod resolve;
#[cfg(live)]
mod running;
mod seam;
mod source;
mod split;
mod sweep;
mod windows;

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, bail};
use collect::Collector;
pub use collect::Counts;
use image::Image;
pub use linux::Symbols;
pub use split::Split;

use crate::evidence::memory::Input as Description;
use crate::evidence::{Gap, GapReason, Header, Process, ProcessEvent, Sink, Source, Targets};
use crate::protocol::Limits;

/// Something to scan.
pub enum Input {
    Path(PathBuf),
    /// A file that is open already, and the name that records give it.
    File {
        name: String,
        file: File,
    },
    /// A process of this host.
    Running(u32),
}

impl Input {
    fn name(&self) -> String {
        match self {
            Self::Path(path) => path.display().to_string(),
            Self::File { name, .. } => name.clone(),
            Self::Running(pid) => format!("/proc/{pid}/mem"),
        }
    }
}

pub struct Options {
    /// Keep only what these processes hold. If empty, keep everything.
    pub pids: Vec<u32>,
    pub limits: Limits,
    /// The copies of one content that are listed.
    pub max_copies: usize,
    /// The bytes of records that are gathered before they are written. Past this, one content may get several records.
    pub max_held: usize,
    /// Whether the header gives each file's SHA-256.
    pub hash: bool,
    /// A Volatility ISF file, for a Linux kernel that does not describe itself.
    pub symbols: Option<Symbols>,
    /// Set this to end the scan early, with a gap.
    pub stop: Arc<AtomicBool>,
    /// Told, from any thread, the bytes done and the bytes in all of the current pass.
    pub progress: Option<Box<dyn Fn(u64, u64) + Send + Sync>>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            pids: Vec::new(),
            limits: Limits::default(),
            max_copies: 10_000,
            max_held: 128 << 20,
            hash: false,
            symbols: None,
            stop: Arc::default(),
            progress: None,
        }
    }
}

impl Options {
    fn wants(&self, pid: u32) -> bool {
        self.pids.is_empty() || self.pids.contains(&pid)
    }

    fn is_stopped(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }

    fn report(&self, done: u64, total: u64) {
        if let Some(progress) = &self.progress {
            progress(done, total);
        }
    }
}

/// Inputs that have been opened and swept. No record has been written yet, so a failure so far leaves no file behind.
pub struct Scan<'a> {
    options: &'a Options,
    images: Vec<Image>,
    /// One for each input, or pid, that could not be scanned while others could.
    pub failures: Vec<Gap>,
}

impl<'a> Scan<'a> {
    /// Fails if no input can be read, or if none holds any of the pids that were asked for.
    pub fn open(inputs: Vec<Input>, options: &'a Options) -> anyhow::Result<Self> {
        let mut scan = Self { options, images: Vec::new(), failures: Vec::new() };
        for input in inputs {
            let name = input.name();
            if scan.inputs().any(|known| known.path == name) {
                continue;
            }
            let pid = if let Input::Running(pid) = input { Some(pid) } else { None };
            let subject = pid.map_or(name.clone(), |pid| format!("process {pid}"));
            match Image::open(input, options).with_context(|| format!("cannot scan {subject}")) {
                Ok(image) => scan.images.push(image),
                Err(error) => {
                    let gap = Gap::new(GapReason::InputUnreadable, format!("{error:#}"));
                    scan.failures.push(Gap { input: Some(name), pid, ..gap });
                }
            }
        }
        if !scan.images.is_empty() && !options.is_stopped() {
            scan.check_pids();
        }
        let is_empty =
            scan.images.is_empty() || (!options.pids.is_empty() && scan.pids().next().is_none());
        if is_empty && !scan.failures.is_empty() {
            bail!(scan.failures.iter().map(|gap| &*gap.detail).collect::<Vec<_>>().join("\n"));
        }
        Ok(scan)
    }

    fn check_pids(&mut self) {
        let has_processes = self.images.iter().any(|image| image.processes().next().is_some());
        let advice = if has_processes {
            "`mcptrace ps FILE` lists those that are"
        } else {
            "processes are unknown there, so leave out --pid"
        };
        for &pid in &self.options.pids {
            let is_known = self.pids().any(|known| known == pid);
            if !is_known && !self.failures.iter().any(|gap| gap.pid == Some(pid)) {
                let gap = Gap::new(
                    GapReason::NoSuchProcess,
                    format!("process {pid} is not in the image; {advice}"),
                );
                self.failures.push(Gap { pid: Some(pid), ..gap });
            }
        }
    }

    /// The inputs as the header describes them.
    pub fn inputs(&self) -> impl Iterator<Item = &Description> {
        self.images.iter().map(|image| &image.description)
    }

    /// The processes whose memory will be carved.
    pub fn pids(&self) -> impl Iterator<Item = u32> {
        let pids = self.images.iter().flat_map(Image::processes).map(|process| process.pid);
        pids.filter(|&pid| self.options.wants(pid))
    }

    /// Writes every record but the summary: the header, processes, messages and fragments, and gaps.
    pub fn run(&self, sink: &mut dyn Sink) -> io::Result<Counts> {
        let options = self.options;
        let targets = Targets { pids: options.pids.clone(), ..Targets::default() };
        sink.put(
            Header {
                inputs: self.inputs().cloned().collect(),
                ..Header::new(Source::Dump, targets)
            }
            .into(),
        )?;
        for image in &self.images {
            for process in image.processes().filter(|process| options.wants(process.pid)) {
                let input = Some(image.description.path.clone());
                sink.put(
                    Process { event: Some(ProcessEvent::Present), input, ..process.clone() }.into(),
                )?;
            }
        }
        let mut collector = Collector::new(sink, options.max_held, options.max_copies);
        let mut gaps = self.failures.clone();
        for image in &self.images {
            let missed = resolve::resolve(image, options, &mut collector)?;
            let input = Some(&image.description.path);
            gaps.extend(image.gaps().chain(missed).map(|gap| Gap { input: input.cloned(), ..gap }));
        }
        if options.is_stopped() {
            gaps.push(Gap::new(
                GapReason::Interrupted,
                "the scan was stopped before its end; run it again",
            ));
        }
        collector.finish(gaps)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::evidence::Record;
    use crate::protocol::cases::{REPLY, REQUEST};

    #[test]
    fn an_image_that_is_cut_after_the_sweep_has_a_gap() {
        let (mut file, options) = (tempfile::NamedTempFile::new().unwrap(), Options::default());
        file.write_all(&[REQUEST, &[0; 8192], REPLY].concat()).unwrap();
        let scan = Scan::open(vec![Input::Path(file.path().into())], &options).unwrap();
        file.as_file().set_len(4096).unwrap();
        let mut records = Vec::new();
        scan.run(&mut records).unwrap();
        let [_, Record::Message(message), Record::Gap(gap)] = &records[..] else {
            panic!("{records:?}")
        };
        assert_eq!((message.bytes(), gap.reason.as_str()), (REQUEST, "unreadable"));
    }
}
