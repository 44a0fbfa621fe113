//! Programs that could not be started, and whether they were meant to be MCP servers.

use std::path::Path;
use std::time::Duration;

use foldhash::HashMap;
use mcptrace_common::class;
use mcptrace_common::startup::{
    EXEC_FAILED, FOLDER_FAILED, File, Launch, PROGRAM_MISSED, SEARCH_FAILED,
};

use super::config::{self, Server};
use super::hints::{self, file_name};
use crate::evidence::{Basis, StartFailure, StartStep, Time};
use crate::live::family::Family;
use crate::procfs::{self, strings};

/// The most folders of `PATH` that a record lists.
const MAX_SEARCHED: usize = 64;
/// Children that have failed a step and have not ended yet. There are more only if events were lost.
const MAX_TRYING: usize = 1024;
/// Two reports of the same path within this time are of one launch.
const SAME_LAUNCH: Duration = Duration::from_millis(1);
/// Misses of the same name that follow each other within this time are of one search.
const SAME_SEARCH: Duration = Duration::from_millis(100);

/// A launch that has failed so far. A search of `PATH` fails in each folder before it succeeds in one.
pub struct Attempt {
    time: Time,
    pub client: u32,
    step: StartStep,
    error: i32,
    paths: Vec<String>,
    /// The one among `paths` that `error` is about.
    culprit: usize,
    command: Vec<String>,
    /// Whether all three standard files are sockets, as Node makes them for any program unless it is told otherwise.
    has_default_files: bool,
    /// Whether it was given pipes for its input and output. If not, only the configuration can show it to be a server.
    has_pipes: bool,
}

#[derive(Default)]
pub struct Launches {
    trying: HashMap<u32, Attempt>,
    last_abandoned: Option<(u32, Time)>,
    last_missed: Option<(u32, Time, String)>,
}

impl Launches {
    /// Takes a failed step. Gives the attempt where that was its last, because the parent made no child.
    pub fn failed(
        &mut self,
        launch: &Launch,
        words: &[u8],
        time: Time,
        family: &mut Family,
    ) -> Option<Attempt> {
        let (head, files) = (launch.standard.head, launch.standard.files);
        let mut words = strings(words).into_iter();
        let path = words.next().filter(|path| !path.is_empty())?;
        let mut attempt = Attempt {
            time,
            client: head.pid,
            step: if head.kind == FOLDER_FAILED { StartStep::Folder } else { StartStep::Exec },
            error: launch.error as i32,
            paths: vec![path],
            culprit: 0,
            command: words.collect(),
            has_default_files: files.iter().all(|file| file.class == u64::from(class::UNIX)),
            has_pipes: head.kind != PROGRAM_MISSED,
        };
        if head.kind == PROGRAM_MISSED {
            let name = file_name(&attempt.paths[0]).to_string();
            let is_same_search = |(pid, last, earlier): &(u32, Time, String)| {
                (*pid, earlier) == (head.pid, &name) && time.since(*last) < SAME_SEARCH
            };
            let is_repeat = self.last_missed.as_ref().is_some_and(is_same_search);
            self.last_missed = Some((head.pid, time, name));
            if is_repeat || family.is_within_server(head.pid) {
                return None;
            }
            return attempt.with_search().filter(|attempt| !attempt.is_on(&attempt.paths));
        }
        if files[0] == File::default() {
            let last = self.last_abandoned.replace((head.pid, time));
            if last.is_some_and(|(pid, last)| pid == head.pid && time.since(last) < SAME_LAUNCH) {
                return None;
            }
            return if head.kind == SEARCH_FAILED { attempt.with_search() } else { Some(attempt) };
        }
        // A wrapper such as `env` has a session already, and says on its standard error what it could not run.
        attempt.client = family.get(head.pid).filter(|child| child.is_fork)?.ppid?;
        attempt.has_pipes = family.get(attempt.client)?.files[0].id != files[0].id
            && files[..2].iter().all(|file| file.class != u64::from(class::OTHER));
        if !attempt.has_pipes && head.kind == EXEC_FAILED {
            return None;
        }
        let has_room = self.trying.len() < MAX_TRYING;
        match self.trying.get_mut(&head.pid) {
            Some(earlier) if earlier.step == attempt.step && head.kind == EXEC_FAILED => {
                earlier.add(attempt)
            }
            _ if has_room => drop(self.trying.insert(head.pid, attempt)),
            _ => {}
        }
        None
    }

    /// Takes a child's attempt, because the child has run a program or has ended.
    pub fn take(&mut self, child: u32) -> Option<Attempt> {
        self.trying.remove(&child)
    }
}

impl Attempt {
    /// As in `execvp`, a file that exists and cannot be run outweighs the folders in which there is none.
    fn add(&mut self, next: Self) {
        let is_absent = |error| matches!(error, libc::ENOENT | libc::ENOTDIR);
        if is_absent(self.error) && !is_absent(next.error) {
            self.paths.truncate(MAX_SEARCHED - 1);
            (self.error, self.culprit) = (next.error, self.paths.len());
        }
        self.paths.extend(next.paths);
        self.paths.truncate(MAX_SEARCHED);
    }

    /// Fills in what a search by the parent leaves unseen: only one of its paths was reported, and no arguments.
    fn with_search(mut self) -> Option<Self> {
        let (folder, name) = self.paths[0].rsplit_once('/')?;
        let search_path = config::variable(self.client, "PATH");
        let folders: Vec<_> =
            search_path.as_deref().unwrap_or(folder).split(':').take(MAX_SEARCHED).collect();
        self.command = vec![name.into()];
        // The process may have changed its `PATH` since it started.
        if folders.iter().any(|listed| listed.trim_end_matches('/') == folder) {
            self.paths = folders.iter().map(|folder| format!("{folder}/{name}")).collect();
            self.culprit = self.paths.len() - 1;
        }
        Some(self)
    }

    /// Whether the client has a file at any of these paths.
    fn is_on(&self, paths: &[String]) -> bool {
        paths.iter().any(|path| procfs::path(self.client, format!("root/{path}")).exists())
    }

    /// A search of which one miss was seen may have gone on, with the server's own `PATH`, to find the program.
    fn would_find(&self, server: &Server) -> bool {
        let Some(program) = server.command.first().filter(|_| self.step == StartStep::Exec) else {
            return false;
        };
        let search_path =
            server.search_path.clone().or_else(|| config::variable(self.client, "PATH"));
        let Some(search_path) = search_path else { return true };
        let folders = search_path.split(':').take(MAX_SEARCHED);
        program.contains('/')
            || self.is_on(&folders.map(|folder| format!("{folder}/{program}")).collect::<Vec<_>>())
    }

    fn is_configured_as(&self, server: &Server) -> bool {
        match (&self.command[..], &server.command[..]) {
            _ if self.step == StartStep::Folder => server.folder.as_ref().is_some_and(|folder| {
                Path::new(&self.paths[0]).ends_with(folder.trim_start_matches("./"))
            }),
            ([program, arguments @ ..], [listed, listed_arguments @ ..]) => {
                // Clients put the values of variables in place of `$NAME`.
                let agree =
                    |(given, listed): (&String, &String)| given == listed || listed.contains('$');
                file_name(program) == file_name(listed)
                    && (arguments.len() == listed_arguments.len() || arguments.is_empty())
                    && arguments.iter().zip(listed_arguments).all(agree)
            }
            _ => false,
        }
    }

    /// The record, or `None` if the program was plainly no MCP server. It has no basis where nothing says either way.
    pub fn judge(self, configured: &[Server], family: &Family) -> Option<StartFailure> {
        let client = family.get(self.client)?;
        let mut listed = configured.iter().filter(|server| self.is_configured_as(server));
        let server = listed.find(|server| self.has_pipes || !self.would_find(server));
        // A shell pipes any command, and a server runs whatever its tools need.
        let pipes_anything =
            hints::is_shell(&client.cmdline) || family.is_within_server(self.client);
        let is_deliberate = !self.has_default_files
            || self.step == StartStep::Folder
            || hints::is_runner(&self.command);
        let basis = match server {
            Some(_) => Some(Basis::Configuration),
            None if !self.has_pipes => return None,
            None if hints::is_tool(&self.command) || hints::is_tool(&client.cmdline) => {
                return None;
            }
            None if hints::names_server(&self.command) => Some(Basis::Command),
            // A client whose servers are all listed does not start others.
            None if !configured.is_empty() => None,
            None => (is_deliberate && !pipes_anything).then_some(Basis::Pipes),
        };
        let is_search = self.step == StartStep::Exec
            && self.command.first().is_some_and(|program| !program.contains('/'))
            && matches!(self.error, libc::ENOENT | libc::ENOTDIR);
        let script = self.paths.iter().find_map(|path| Some((path, self.interpreter(path)?)));
        let folder = |path: &String| Some(path.rsplit_once('/')?.0.to_string());
        let (path, searched) = match &script {
            Some((path, _)) => (Some(*path), Vec::new()),
            None if is_search => (None, self.paths.iter().filter_map(folder).collect()),
            None => (self.paths.get(self.culprit), Vec::new()),
        };
        Some(StartFailure {
            time: Some(self.time),
            pid: self.client,
            program: Some(client.program()),
            step: Some(self.step.clone()),
            basis,
            error: syscalls::Errno::new(self.error).name().map(String::from),
            command: match server {
                Some(server) if self.command.len() < 2 => server.command.clone(),
                _ => self.command.clone(),
            },
            path: path.cloned(),
            searched,
            interpreter: script.map(|(_, interpreter)| interpreter),
            name: server.map(|server| server.name.clone()),
            configuration: server.map(|server| server.file.clone()),
            ..StartFailure::default()
        })
    }

    /// `execve` also says `ENOENT` of a script that exists, where the interpreter on its first line does not.
    fn interpreter(&self, path: &str) -> Option<String> {
        if self.step != StartStep::Exec || self.error != libc::ENOENT || !path.starts_with('/') {
            return None;
        }
        // The client may have exited by now, and most clients see the files that the tracer sees.
        let mut viewers = [self.client, std::process::id()].into_iter();
        let start = viewers.find_map(|pid| config::read_as(pid, path.as_ref(), 256))?;
        let line = String::from_utf8_lossy(start.strip_prefix(b"#!")?).into_owned();
        line.trim_start_matches([' ', '\t']).split([' ', '\t', '\n']).next().map(String::from)
    }
}

/// Whether a program that did start is a failed one under another name or path, as `python3` is for `python`.
pub fn replaces(started: &[String], failed: &[String]) -> bool {
    let Some((program, arguments)) = failed.split_first() else { return false };
    let is_alike = |word: &String| {
        let (a, b) = (file_name(word), file_name(program));
        !a.is_empty() && (a.starts_with(b) || b.starts_with(a))
    };
    // A script's interpreter comes before the script.
    let before = started.strip_suffix(arguments).unwrap_or_default();
    before.last().is_some_and(is_alike)
}
