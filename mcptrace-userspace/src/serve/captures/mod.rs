//! Captures: the long-running work, each with a folder, a worker process and a thread that watches it.

mod job;
pub mod store;
mod supervisor;

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use anyhow::{Context, ensure};

pub use self::job::{Job, Target, shown_command};
use self::store::{Capture, EVIDENCE, Folder, State};
pub use self::supervisor::wait_until;
use self::supervisor::{Control, GRACE, Growth, SIZE_MARGIN, Supervisor};
use super::Config;
use super::changes::{Change, Changes};
use super::data::DataDir;
use super::log::Log;
use crate::analysis::secrets::Masker;
use crate::evidence::Time;
use crate::output::text;

/// A capture of this server whose worker, or the program that it launched, may still be running.
struct Active {
    target: Target,
    folder: Folder,
    control: Arc<Control>,
    thread: JoinHandle<()>,
}

impl Active {
    fn is_capturing(&self) -> bool {
        !self.control.settled.load(Ordering::Acquire)
    }
}

#[derive(Default)]
struct Running {
    by_id: HashMap<String, Active>,
    shutting_down: bool,
}

pub struct Captures {
    config: Config,
    data: DataDir,
    log: Arc<Log>,
    changes: Changes,
    running: Mutex<Running>,
}

impl Captures {
    pub fn new(config: &Config, data: DataDir, log: Arc<Log>, changes: Changes) -> Self {
        Self { config: config.clone(), data, log, changes, running: Mutex::default() }
    }

    pub fn folder(&self, id: &str) -> anyhow::Result<Folder> {
        Folder::find(&self.data, &self.changes, id)
    }

    /// Oldest first, so that a new capture moves no page.
    pub fn folders(&self) -> anyhow::Result<Vec<Folder>> {
        let entries =
            std::fs::read_dir(self.data.captures()).context("cannot list the captures")?;
        let mut folders: Vec<_> = entries
            .filter_map(|entry| self.folder(entry.ok()?.file_name().to_str()?).ok())
            .collect();
        folders.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(folders)
    }

    /// Returns at once, with the capture and whether it is new.
    pub fn start(&self, mut job: Job) -> anyhow::Result<(Capture, bool)> {
        let mut running = self.running();
        ensure!(!running.shutting_down, "the server is shutting down");
        for active in running.by_id.values().filter(|active| active.target == job.target) {
            if let Some(capture) =
                active.folder.load().ok().filter(|capture| capture.state.is_active())
            {
                return Ok((capture, false));
            }
        }
        self.admit(&running)?;
        let (folder, lock) = Folder::create(&self.data, &self.changes)?;
        let command = job.command(&self.config, &folder.file(EVIDENCE))?;
        let masker = Masker { reveal: self.config.reveal };
        let capture = Capture {
            id: folder.id.clone(),
            state: State::Starting,
            // The record outlasts this server, and the next may not be allowed to reveal.
            target: job.target.describe(Masker::default()),
            activity: job.activity,
            duration_seconds: job.duration.as_secs(),
            created: Time::now(),
            ended: None,
            worker_pid: None,
            error: None,
            summary: None,
            uri: Change::uri(&folder.id, None),
        };
        folder.save(&capture)?;
        let control = Arc::new(Control::default());
        let supervisor = Supervisor {
            folder: folder.clone(),
            capture: capture.clone(),
            target: job.target.clone(),
            control: control.clone(),
            most_bytes: self.config.max_capture.0,
            masker,
            growth: Growth::default(),
        };
        let (log, changes) = (self.log.clone(), self.changes.clone());
        let thread = thread::Builder::new()
            .spawn(move || supervise(supervisor, command, lock, &log, &changes))?;
        running
            .by_id
            .insert(folder.id.clone(), Active { target: job.target, folder, control, thread });
        self.changes.announce(Change::List);
        Ok((capture, true))
    }

    /// Ends the worker and any program that it launched. The evidence stays.
    pub fn close(&self, id: &str) -> anyhow::Result<Capture> {
        let folder = self.folder(id)?;
        if let Some(active) = self.running().by_id.get(id) {
            active.control.stop.store(true, Ordering::Relaxed);
        }
        wait_until(GRACE * 4, || !self.running().by_id.contains_key(id));
        let mut capture = folder.load()?;
        ensure!(
            !capture.state.is_active(),
            "capture {id} is running in another mcptrace server; close it there"
        );
        if capture.state != State::Closed {
            capture.state = State::Closed;
            folder.save(&capture)?;
        }
        Ok(capture)
    }

    /// Has every worker seal its evidence, and waits until all are reaped.
    pub fn shut_down(&self) {
        let all = std::mem::replace(
            &mut *self.running(),
            Running { by_id: HashMap::new(), shutting_down: true },
        );
        all.by_id.values().for_each(|active| active.control.stop.store(true, Ordering::Relaxed));
        all.by_id.into_values().for_each(|active| drop(active.thread.join()));
    }

    /// The bytes that may still be stored, with room kept for the running captures to reach their limit.
    pub fn room(&self) -> u64 {
        self.room_beside(&self.running())
    }

    fn room_beside(&self, running: &Running) -> u64 {
        let to_come = |active: &Active| {
            self.config.max_capture.0.saturating_sub(active.folder.size(EVIDENCE))
        };
        let reserved: u64 =
            running.by_id.values().filter(|active| active.is_capturing()).map(to_come).sum();
        self.config.max_storage.0.saturating_sub(self.data.used() + reserved)
    }

    fn admit(&self, running: &Running) -> anyhow::Result<()> {
        let mut ids: Vec<_> = running.by_id.keys().map(String::as_str).collect();
        ids.sort_unstable();
        ensure!(
            ids.len() < self.config.max_workers.into(),
            "all workers are in use (--max-workers); close one of these captures first: {}",
            ids.join(", ")
        );
        let (room, needed) = (self.room_beside(running), self.config.max_capture.0 + SIZE_MARGIN);
        ensure!(
            room >= needed,
            "a capture may need {}, and {} of --max-storage is left; the operator can move old captures out of {}",
            text::size(needed),
            text::size(room),
            self.data.captures().display()
        );
        Ok(())
    }

    fn running(&self) -> MutexGuard<'_, Running> {
        let mut running = self.running.lock().unwrap_or_else(PoisonError::into_inner);
        running.by_id.retain(|_, active| !active.thread.is_finished());
        running
    }
}

fn supervise(
    mut supervisor: Supervisor,
    command: std::process::Command,
    lock: std::fs::File,
    log: &Log,
    changes: &Changes,
) {
    let pipes = supervisor.run(command);
    drop(lock);
    supervisor.control.settled.store(true, Ordering::Release);
    changes.announce(Change::List);
    log.write(format_args!(
        "capture {} ended: {:?}",
        supervisor.capture.id, supervisor.capture.state
    ));
    if let Some(pipes) = pipes {
        supervisor.see_out(&pipes);
    }
}
