//! Finds the component of a path whose owner and mode refuse a process.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use mcptrace_common::activity::Call;
use nix::unistd::{Group, User};

use super::calls::Meaning;
use crate::evidence::activity::{Activity, Denial, Op};
use crate::procfs;

const READ: u32 = 4;
const WRITE: u32 = 2;
const EXECUTE: u32 = 1;

/// The file system is looked at a moment after the call, and may have changed since.
pub fn explain(call: &Call, meaning: &Meaning, record: &Activity) -> Denial {
    let denial = Denial { uid: call.uid, user: user_name(call.uid), ..Denial::default() };
    let socket = record.peer.as_deref().and_then(|peer| peer.strip_prefix("unix:"));
    let Some(root) = root_of(call) else { return denial };
    let status = procfs::status(call.head.pid);
    let groups = status.iter().flat_map(|status| status.groups.iter().copied());
    let asker = Asker { root, uid: call.uid, groups: groups.chain([call.gid]).collect() };
    let paths = [record.path.as_deref().or(socket), record.to.as_deref()].into_iter().flatten();
    let needs = needs(call, meaning);
    let found = paths.filter_map(|path| asker.follow(Path::new(path), needs));
    let Some((component, file, lacks)) = found.min_by_key(|(.., lacks)| lacks.is_none()) else {
        return denial;
    };
    let group = Group::from_gid(file.gid().into()).ok().flatten().map(|group| group.name);
    Denial {
        component: Some(component.to_string_lossy().into_owned()),
        owner: Some(user_name(file.uid()).unwrap_or_else(|| file.uid().to_string())),
        group: Some(group.unwrap_or_else(|| file.gid().to_string())),
        mode: Some(format!("{:04o}", file.mode() & 0o7777)),
        lacks: lacks.filter(|_| record.error.as_deref() == Some("EACCES")).map(String::from),
        ..denial
    }
}

fn user_name(uid: u32) -> Option<String> {
    Some(User::from_uid(uid.into()).ok()??.name)
}

/// Where the process's paths begin. One that has ended leaves only the tracer's own root, if it shared its mounts.
fn root_of(call: &Call) -> Option<PathBuf> {
    let own = procfs::path(call.head.pid, "root");
    let is_shared = fs::metadata(procfs::path(std::process::id(), "ns/mnt"))
        .is_ok_and(|namespace| namespace.ino() == u64::from(call.mount_namespace));
    let is_elsewhere = fs::read_link(&own).is_ok_and(|root| !is_shared || root != Path::new("/"));
    if is_elsewhere { Some(own) } else { is_shared.then(|| "/".into()) }
}

/// The permissions that a call needs.
#[derive(Clone, Copy)]
enum Needs {
    File(u32),
    /// To write the folder, as it adds or removes a name.
    Folder,
}

fn needs(call: &Call, meaning: &Meaning) -> Needs {
    let after_path = call.arguments[usize::from(meaning.shape.paths[0] + 1) % 8] as i32;
    match (&meaning.op, meaning.name.as_str()) {
        (_, "creat" | "truncate" | "connect") => Needs::File(WRITE),
        (_, "open" | "openat") => Needs::File(match after_path & libc::O_ACCMODE {
            libc::O_RDONLY => READ,
            libc::O_WRONLY => WRITE,
            _ => READ | WRITE,
        }),
        (_, "access" | "faccessat" | "faccessat2") => Needs::File(after_path as u32 & 7),
        (Some(Op::Open), _) => Needs::File(READ),
        (Some(Op::Exec), _) | (_, "chdir") => Needs::File(EXECUTE),
        (Some(Op::Create | Op::Rename | Op::Remove), _) | (_, "bind") => Needs::Folder,
        _ => Needs::File(0),
    }
}

struct Asker {
    root: PathBuf,
    uid: u32,
    groups: Vec<u32>,
}

impl Asker {
    /// The component at which the call stops, and the permission that its mode lacks.
    fn follow(
        &self,
        path: &Path,
        needs: Needs,
    ) -> Option<(PathBuf, Metadata, Option<&'static str>)> {
        // A link may lead through other folders, but only under the tracer's own root can it be followed.
        let real = (self.root == Path::new("/")).then(|| path.canonicalize().ok()).flatten();
        let path = real.as_deref().filter(|_| matches!(needs, Needs::File(_))).unwrap_or(path);
        let look = |path: &Path| fs::metadata(self.root.join(path.strip_prefix("/").ok()?)).ok();
        let folders: Vec<_> = path.ancestors().skip(1).collect();
        let mut last = None;
        for folder in folders.into_iter().rev() {
            let Some(file) = look(folder) else { break };
            if self.granted(&file) & EXECUTE == 0 {
                return Some((folder.into(), file, Some("search")));
            }
            last = Some((folder, file));
        }
        let ((component, file), wanted) = match (needs, look(path)) {
            (Needs::File(wanted), Some(file)) => ((path, file), wanted),
            _ => (last?, WRITE),
        };
        let missing = wanted & !self.granted(&file);
        let names = [(READ, "read"), (WRITE, "write"), (EXECUTE, "execute")];
        let lacks = names.into_iter().find(|(bit, _)| missing & bit != 0).map(|(_, name)| name);
        Some((component.into(), file, lacks))
    }

    fn granted(&self, file: &Metadata) -> u32 {
        match file.mode() {
            mode if self.uid == 0 && (file.is_dir() || mode & 0o111 != 0) => 7,
            _ if self.uid == 0 => READ | WRITE,
            mode if file.uid() == self.uid => mode >> 6 & 7,
            mode if self.groups.contains(&file.gid()) => mode >> 3 & 7,
            mode => mode & 7,
        }
    }
}
