//! What a release publishes: for each processor an archive and a Debian package, one container image for both with
//! its Kubernetes manifest, and their checksums.

mod deb;
mod image;
mod notices;
mod rootfs;
mod verify;

use std::env;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use mcptrace_tests::paths;
use tempfile::TempDir;

use crate::checks;
use crate::shell::{read, run};
use crate::target::Target;

/// The workspace has one version.
const VERSION: &str = env!("CARGO_PKG_VERSION");
const DOC: &str = "share/doc/mcptrace";
const MAN: &str = "share/man/man1";
const ZSH: &str = "share/zsh/site-functions";

#[derive(clap::Args)]
pub struct Args {
    /// Also install it in each supported way, outside the checkout, and run the demonstration as root
    #[arg(long)]
    verify: bool,
    /// The Cargo profile to build with; dev is quicker, for trying this task
    #[arg(long, value_name = "NAME", default_value = "lto")]
    profile: String,
    /// Build for this processor only
    #[arg(long, value_name = "NAME")]
    arch: Option<Target>,
    /// Pack this binary instead of building one; give it once for each processor
    #[arg(long, value_name = "FILE", conflicts_with = "arch")]
    binary: Vec<PathBuf>,
}

/// What the packages are made of, and where they go.
struct Release {
    target: Target,
    binary: PathBuf,
    /// A build that runs on this machine, and so can write the man pages and completions.
    generator: PathBuf,
    notices: String,
    /// Seconds since 1970: the date of every packed file, so that one commit always packs the same.
    time: String,
    /// From 1, which is quickest, to 9.
    compression: u8,
    folder: PathBuf,
}

/// The files of a release that can be installed.
struct Packed {
    /// Each processor's archive and Debian package.
    packages: Vec<(Target, [PathBuf; 2])>,
    image: PathBuf,
}

pub fn build(args: Args) -> Result<()> {
    let binaries: Vec<_> = if args.binary.is_empty() {
        let targets = args.arch.map_or(Target::ALL.to_vec(), |only| vec![only]);
        targets
            .into_iter()
            .map(|it| Ok((it, it.build_portable(&args.profile)?)))
            .collect::<Result<_>>()?
    } else {
        let identify = |file: &PathBuf| Ok((Target::of_binary(file)?, path::absolute(file)?));
        args.binary.iter().map(identify).collect::<Result<_>>()?
    };
    let cargo_target = cargo_target()?;
    let compression = if args.profile == "lto" { 9 } else { 1 };
    let packed = pack(&binaries, compression, &cargo_target.join("dist"))?;
    for (target, [archive, deb]) in packed.packages.iter().filter(|_| args.verify) {
        match target.is_host() {
            true => verify::all(archive, deb, &cargo_target, &args.profile)?,
            false => verify::in_guest(*target, archive, deb)?,
        }
        verify::image(*target, &packed.image)?;
    }
    Ok(())
}

/// Packs a development binary as a release is packed, and gives the folder of the files.
pub fn build_for_tests(binary: &Path) -> Result<PathBuf> {
    let folder = cargo_target()?.join("dist-test");
    pack(&[(Target::of_binary(binary)?, binary.into())], 1, &folder)?;
    Ok(folder)
}

/// The folder that Cargo builds in, which holds this program too.
fn cargo_target() -> Result<PathBuf> {
    Ok(env::current_exe()?.ancestors().nth(2).context("xtask is in no target folder")?.into())
}

/// Replaces `folder` with the files of a release.
fn pack(binaries: &[(Target, PathBuf)], compression: u8, folder: &Path) -> Result<Packed> {
    for target in Target::ALL {
        let count = binaries.iter().filter(|(its, _)| *its == target).count();
        ensure!(count <= 1, "{count} binaries are for {}; give one", target.debian_name());
    }
    let generator = match binaries.iter().find(|(target, _)| target.is_host()) {
        Some((_, binary)) => binary.clone(),
        None => checks::build(&[])?,
    };
    let time = env::var("SOURCE_DATE_EPOCH").or_else(|_| git(&["log", "-1", "--format=%ct"]))?;
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    fs::create_dir(folder)?;
    let manifest = image::copy_manifest(folder)?;

    let (mut releases, mut packages) = (Vec::new(), Vec::new());
    for (target, binary) in binaries.iter().cloned() {
        let release = Release {
            target,
            binary,
            generator: generator.clone(),
            notices: notices::collect(target)?,
            time: time.clone(),
            compression,
            folder: folder.into(),
        };
        packages.push((target, [release.archive()?, deb::build(&release)?]));
        releases.push(release);
    }
    let image = image::build(&releases)?;

    let files = packages.iter().flat_map(|(_, files)| files).chain([&image, &manifest]);
    let names = files.filter_map(|file| file.file_name());
    let sums = read(Command::new("sha256sum").args(names).current_dir(folder))?;
    fs::write(folder.join("SHA256SUMS"), &sums)?;
    print!("in {}:\n{sums}", folder.display());
    Ok(Packed { packages, image })
}

impl Release {
    fn archive(&self) -> Result<PathBuf> {
        let (top, name) = (TempDir::new()?, format!("mcptrace-{VERSION}-{}", self.target.triple()));
        let prefix = top.path().join(&name);
        self.install(&prefix)?;
        self.install_licences(&prefix)?;
        set_modes(&prefix, &prefix)?;
        let archive = self.folder.join(format!("{name}.tar.gz"));
        let gzip = format!("gzip -{}n", self.compression);
        run(self.tar(&archive).args(["-I", &gzip, &name]).current_dir(&top))?;
        Ok(archive)
    }

    /// A tar command that writes the same `archive` whoever runs it, and whenever. The caller adds the files.
    fn tar(&self, archive: &Path) -> Command {
        let mut tar = Command::new("tar");
        tar.args(["--format=gnu", "--sort=name", "--owner=0", "--group=0", "--numeric-owner"]);
        tar.arg(format!("--mtime=@{}", self.time)).arg("-cf").arg(archive);
        tar
    }

    fn install_binary(&self, prefix: &Path) -> Result<PathBuf> {
        let binary = prefix.join("bin/mcptrace");
        write(&binary, fs::read(&self.binary)?)?;
        run(Command::new(self.target.tool("strip")).arg("--remove-section=.comment").arg(&binary))?;
        Ok(binary)
    }

    fn install_licences(&self, prefix: &Path) -> Result<()> {
        ["LICENSE-MIT", "LICENSE-APACHE"].into_iter().try_for_each(|licence| {
            write(&prefix.join(DOC).join(licence), fs::read(paths::root().join(licence))?)
        })
    }

    /// Lays out the binary and its documents as they stand under `/usr` or `/usr/local`.
    fn install(&self, prefix: &Path) -> Result<()> {
        self.install_binary(prefix)?;
        let generate = || {
            let mut generate = Command::new(&self.generator);
            generate.arg("generate");
            generate
        };
        run(generate().arg("man").arg(prefix.join(MAN)))?;
        for (shell, file) in [
            ("bash", "share/bash-completion/completions/mcptrace"),
            ("fish", "share/fish/vendor_completions.d/mcptrace.fish"),
            ("zsh", &format!("{ZSH}/_mcptrace")),
        ] {
            write(&prefix.join(file), read(generate().args(["completions", shell]))?)?;
        }
        for page in
            git(&["ls-files", "README.md", "SECURITY.md", "CONTRIBUTING.md", "deploy", "docs"])?
                .lines()
        {
            write(&prefix.join(DOC).join(page), fs::read(paths::root().join(page))?)?;
        }
        write(&prefix.join(DOC).join("THIRD-PARTY-LICENSES"), &self.notices)
    }
}

/// Gives an installed tree the usual modes, whatever the umask.
fn set_modes(top: &Path, prefix: &Path) -> Result<()> {
    run(Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(top))?;
    Ok(fs::set_permissions(prefix.join("bin/mcptrace"), Permissions::from_mode(0o755))?)
}

fn write(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    let folder = path.parent().map_or(Ok(()), fs::create_dir_all);
    folder
        .and_then(|()| fs::write(path, content))
        .with_context(|| format!("cannot write {}", path.display()))
}

fn git(arguments: &[&str]) -> Result<String> {
    Ok(read(Command::new("git").args(arguments).current_dir(paths::root()))?.trim_end().into())
}
