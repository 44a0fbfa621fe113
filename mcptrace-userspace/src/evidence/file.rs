//! Creates the files that hold evidence, and so secrets: private, owned by the person who asked, never by surprise.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Context, bail};

/// The user and group that ran `sudo`, if this process is root through it.
#[cfg(unix)]
pub fn sudo_user() -> Option<(u32, u32)> {
    let id = |name| std::env::var(name).ok()?.parse().ok();
    // SAFETY: geteuid has no preconditions.
    (unsafe { libc::geteuid() } == 0).then_some((id("SUDO_UID")?, id("SUDO_GID")?))
}

/// Refuses a path that [`create`] would refuse, so that a command can fail before it does any work.
pub fn check_free(path: &Path, force: bool) -> anyhow::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if !found.is_file() && !found.is_symlink() => {
            bail!("cannot write {}: it is not a regular file; name a new file", path.display())
        }
        Ok(_) if !force => {
            bail!("cannot write {}: it exists; choose another name, or add --force", path.display())
        }
        _ => Ok(()),
    }
}

/// Creates a file with mode 0600. `force` replaces an existing one, and never writes through a link.
pub fn create(path: &Path, force: bool) -> anyhow::Result<File> {
    check_free(path, force)?;
    let create = || -> io::Result<File> {
        match force.then(|| fs::remove_file(path)) {
            Some(Err(error)) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        let mut options = OpenOptions::new();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let file = options.write(true).create_new(true).open(path)?;
        #[cfg(unix)]
        if let Some((uid, gid)) = sudo_user() {
            // A file system with no owners, such as the FAT of a responder's USB disk, refuses this.
            let _ = std::os::unix::fs::fchown(&file, Some(uid), Some(gid));
        }
        // The lock is advisory, and tells a reader that more is to come. It ends with the writer, however that dies.
        #[cfg(unix)]
        let _ = file.try_lock();
        Ok(file)
    };
    create().with_context(|| format!("cannot create {}", path.display()))
}

/// Whether the process that made a file with [`create`] still has it open.
pub fn is_being_written(file: &File) -> bool {
    // On Windows a lock would keep readers out, so none is taken.
    cfg!(unix)
        && match file.try_lock_shared() {
            Ok(()) => {
                let _ = file.unlock();
                false
            }
            Err(error) => matches!(error, fs::TryLockError::WouldBlock),
        }
}

/// Creates a folder with mode 0700, unless it is there.
pub fn create_dir(path: &Path) -> anyhow::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder
        .recursive(false)
        .create(path)
        .with_context(|| format!("cannot create the folder {}", path.display()))?;
    #[cfg(unix)]
    if let Some((uid, gid)) = sudo_user() {
        let _ = std::os::unix::fs::lchown(path, Some(uid), Some(gid));
    }
    Ok(())
}
