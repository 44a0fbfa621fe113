//! The binary under test.

use std::env;
use std::path::PathBuf;

/// `MCPTRACE_BIN`, or else the `mcptrace` of the profile that the caller was built with.
pub fn binary() -> PathBuf {
    let path = env::var_os("MCPTRACE_BIN").map(PathBuf::from).unwrap_or_else(|| {
        let caller = env::current_exe().expect("the path of this program");
        let profile = caller.ancestors().skip(1).find(|folder| !folder.ends_with("deps"));
        profile.expect("a target folder").join("mcptrace")
    });
    assert!(path.is_file(), "{} is missing; run `cargo build`", path.display());
    path
}

/// A clean [`std::process::Command`] for a program and arguments of mixed string and path types.
#[macro_export]
macro_rules! cmd {
    ($program:expr $(, $argument:expr)* $(,)?) => {{
        let mut command = $crate::command(&$program);
        command.args::<&[&::std::ffi::OsStr], _>(&[$(::std::ffi::OsStr::new(&$argument)),*]);
        command
    }};
}

/// Runs `mcptrace` to its end with these arguments, and gives the [`crate::Run`].
#[macro_export]
macro_rules! mcptrace {
    ($($argument:expr),* $(,)?) => {
        $crate::Run::of(&mut $crate::cmd!($crate::binary() $(, $argument)*))
    };
}
