//! Another host, as ssh sees one: a real `sshd` on loopback, with keys of its own.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{Process, Run, binary, cmd};

pub struct Sshd {
    folder: TempDir,
    pub port: u16,
    _process: Process,
}

impl Sshd {
    pub const HOST: &str = "root@127.0.0.1";

    pub fn start() -> Self {
        let folder = TempDir::new().unwrap();
        let (path, top) = (|name| folder.path().join(name), folder.path().display());
        for key in ["host", "user"] {
            Run::of(&mut cmd!("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path(key))).ok();
        }
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let settings = format!(
            "ListenAddress 127.0.0.1:{port}\nHostKey {top}/host\nAuthorizedKeysFile {top}/user.pub\nStrictModes no\n\
             PidFile none\nPasswordAuthentication no\nPermitUserRC no\nSetEnv PATH={top}/there:/usr/bin:/bin HOME={top}\n"
        );
        fs::write(path("sshd_config"), settings).unwrap();
        let key = fs::read_to_string(path("host.pub")).unwrap();
        fs::write(path("known_hosts"), format!("[127.0.0.1]:{port} {key}")).unwrap();
        let options = format!(
            "-F none -i {top}/user -o UserKnownHostsFile={top}/known_hosts -o BatchMode=yes"
        );
        script(
            &path("ssh"),
            &format!("echo $$ >{top}/ssh.pid\nexec /usr/bin/ssh {options} \"$@\""),
        );
        fs::create_dir(path("there")).unwrap();
        symlink(binary(), path("there/mcptrace")).unwrap();
        fs::create_dir_all("/run/sshd").unwrap();
        let mut process =
            Process::spawn(&mut cmd!("/usr/sbin/sshd", "-D", "-e", "-f", path("sshd_config")));
        process
            .wait_for("sshd to listen", |sshd| sshd.stderr().contains("listening").then_some(()));
        Self { folder, port, _process: process }
    }

    /// One of its files. `ssh` is a client that has the keys, and leaves its pid in `ssh.pid`. `known_hosts` is that
    /// client's. `there` is the first folder of the remote `PATH`, and has `mcptrace`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Gives the remote side a program, as a shell script.
    pub fn install(&self, name: &str, text: &str) {
        script(&self.path("there").join(name), text);
    }

    /// Makes `live` or `diagnose` trace there.
    pub fn aim<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("PATH", self.folder.path());
        command.args(["--host", Self::HOST, "--port", &self.port.to_string()])
    }
}

fn script(path: &Path, text: &str) {
    fs::write(path, format!("#!/bin/sh\n{text}\n")).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
}
