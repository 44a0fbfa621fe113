//! Finds a command where the person who ran `sudo` would find it.
//!
//! `sudo` replaces `PATH` with the system's folders, and agents are mostly installed under the home folder. Those
//! folders are searched only for a command that is to run as their owner, so nothing gains a privilege by it.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::procfs;

/// Where installers put programs, under the home folder.
const HOME_FOLDERS: [&str; 14] = [
    ".local/bin",
    "bin",
    ".bun/bin",
    ".cargo/bin",
    ".deno/bin",
    ".npm-global/bin",
    ".volta/bin",
    ".yarn/bin",
    ".opencode/bin",
    ".local/share/pnpm",
    ".local/share/fnm/aliases/default/bin",
    ".local/share/mise/shims",
    ".asdf/shims",
    "go/bin",
];

/// The folders in which a command is looked for, in order.
pub struct SearchPath {
    folders: Vec<PathBuf>,
    /// How many of them are this process's own.
    inherited: usize,
}

impl SearchPath {
    /// This process's `PATH`, or the one that the C library takes where there is none.
    pub fn inherited() -> Self {
        let path = env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
        let folders: Vec<_> = env::split_paths(&path).collect();
        Self { inherited: folders.len(), folders }
    }

    /// Adds a user's folders: those of the shell that ran `sudo`, if `ran_sudo`, and then the usual ones.
    pub fn add_user(&mut self, home: &Path, ran_sudo: bool) {
        let shell = ran_sudo.then(path_before_sudo).flatten().unwrap_or_default();
        let usual = HOME_FOLDERS.iter().map(|folder| home.join(folder)).chain(nvm_folders(home));
        for folder in env::split_paths(&shell).chain(usual) {
            if folder.is_absolute() && folder.is_dir() && !self.folders.contains(&folder) {
                self.folders.push(folder);
            }
        }
    }

    /// The file that a program's name stands for. A user's folder that has it moves to the front, because a script
    /// there expects the interpreter beside it, and not the system's older one.
    pub fn choose(&mut self, program: &str) -> Option<PathBuf> {
        if program.contains('/') {
            return Some(program.into());
        }
        let at = self.folders.iter().position(|folder| is_program(&folder.join(program)))?;
        let path = self.folders[at].join(program);
        if at >= self.inherited {
            self.folders[..=at].rotate_right(1);
        }
        Some(path)
    }

    /// The value for the command's `PATH`, where that is not this process's.
    pub fn changed(&self) -> Option<OsString> {
        env::join_paths(&self.folders).ok().filter(|_| self.folders.len() > self.inherited)
    }
}

fn is_program(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

/// `sudo` still has the environment that it was started with. It may have forked once, to run a terminal.
fn path_before_sudo() -> Option<OsString> {
    let is_sudo = |pid: &u32| procfs::comm(*pid).is_some_and(|comm| comm.starts_with("sudo"));
    let sudo = procfs::ancestors(std::process::id()).take(3).take_while(is_sudo).last()?;
    let environment = procfs::bytes(sudo, "environ")?;
    let path =
        environment.split(|byte| *byte == 0).find_map(|entry| entry.strip_prefix(b"PATH="))?;
    Some(OsStr::from_bytes(path).into())
}

/// The versions of Node that nvm has installed: its default first, and then the newest.
fn nvm_folders(home: &Path) -> Vec<PathBuf> {
    let numbers = |text: &str| -> Vec<u32> {
        text.trim().trim_start_matches('v').split('.').map_while(|part| part.parse().ok()).collect()
    };
    // The tracer is root, and must not wait on a named pipe or read a device that the user has put there.
    let alias = Some(home.join(".nvm/alias/default"))
        .filter(|path| fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() < 256));
    let default =
        numbers(&alias.and_then(|path| fs::read_to_string(path).ok()).unwrap_or_default());
    let installed = fs::read_dir(home.join(".nvm/versions/node")).into_iter().flatten().flatten();
    let mut versions: Vec<_> = installed
        .map(|entry| (numbers(&entry.file_name().to_string_lossy()), entry.path()))
        .collect();
    versions.sort_by_key(|(version, _)| (version.starts_with(&default), version.clone()));
    versions.into_iter().rev().map(|(_, folder)| folder.join("bin")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nvms_default_comes_before_its_newest() {
        let home = tempfile::tempdir().unwrap();
        let folder = |version: &str| home.path().join(format!(".nvm/versions/node/{version}/bin"));
        let [old, middle, new] = ["v9.11.2", "v20.1.0", "v22.3.0"].map(folder);
        [&old, &middle, &new].into_iter().for_each(|path| fs::create_dir_all(path).unwrap());
        assert_eq!(nvm_folders(home.path()), [&*new, &*middle, &*old]);
        fs::create_dir(home.path().join(".nvm/alias")).unwrap();
        fs::write(home.path().join(".nvm/alias/default"), "20\n").unwrap();
        assert_eq!(nvm_folders(home.path()), [middle, new, old]);
    }
}
