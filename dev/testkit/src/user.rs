//! Which user runs each program. PostgreSQL refuses to run as root, and mounting needs root.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use nix::unistd::{User, geteuid};

/// Whether this process runs as root.
pub fn is_root() -> bool {
    geteuid().is_root()
}

/// Returns the user that servers run as. That is this process's user, unless the process runs as root; then
/// it is `postgres`, or `nobody` if there is no such user.
pub fn server_user() -> &'static User {
    static USER: LazyLock<User> = LazyLock::new(|| {
        // Starting a program as another user forks this process, at a cost for each page that it has, so freed memory must go back.
        // SAFETY: mallopt only sets a parameter of the allocator, under its lock.
        unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10) };
        let found = if is_root() {
            ["postgres", "nobody"].into_iter().find_map(|name| User::from_name(name).ok()?)
        } else {
            User::from_uid(geteuid()).ok().flatten()
        };
        found.expect("the user database has no account that can run PostgreSQL")
    });
    &USER
}

/// Makes `command` run as the server's user, who must be able to reach the program.
pub fn as_server_user(command: &mut Command) -> &mut Command {
    if is_root() {
        let user = server_user();
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw()).env("HOME", &user.dir);
    }
    command
}

/// Makes the server's user the owner of one file or folder, but not of its contents.
pub fn give_to_server_user(path: &Path) {
    if is_root() {
        let user = server_user();
        std::os::unix::fs::lchown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw()))
            .unwrap_or_else(|error| panic!("cannot chown {}: {error}", path.display()));
    }
}

/// A command that runs as root, through passwordless sudo if need be.
pub fn privileged(program: impl AsRef<OsStr>) -> Command {
    if is_root() {
        return Command::new(program);
    }
    let mut sudo = Command::new("sudo");
    sudo.arg("-n").arg(program);
    sudo
}
