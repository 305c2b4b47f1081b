//! Mounts and detaches the filling directories: directly as root, and otherwise through fusermount3.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::thread::JoinHandle;

use fuser::{Config, MountOption, Session, SessionACL};
use quietio::{Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags};

use crate::Filler;
use crate::descriptor::{list, set_mode};
use crate::directory::Directory;
use crate::filesystem::Filesystem;
use crate::layout::STAGING;

/// How many requests a mount answers at once. Each that waits for a fetch takes a thread.
const THREADS: usize = 32;
/// The mode of a real directory beneath its mount. A server that loses the mount can then neither list it nor
/// create a database's folder in it, as WAL replay would.
pub(crate) const SEARCH_ONLY: u32 = 0o100;
const FUSERMOUNT: &str = "fusermount3";
const MOUNT_TABLE: &str = "/proc/self/mounts";

/// The cause of an error that says that this user cannot mount.
#[derive(Debug, thiserror::Error)]
#[error("FUSE is not available")]
pub struct NoFuse;

/// The mounts of a fill, each with the thread that serves it. Dropping this detaches them.
pub struct Mounts {
    filler: Arc<Filler>,
    threads: Vec<JoinHandle<io::Result<()>>>,
}

impl Mounts {
    pub fn new(filler: &Arc<Filler>) -> Result<Self> {
        let mut mounts = Mounts { filler: Arc::clone(filler), threads: Vec::new() };
        // A server can start once `base` is mounted, so that comes last.
        for directory in filler.directories.values().rev() {
            let Directory { location, beneath, .. } = &**directory;
            let filesystem = || Filesystem::new(Arc::clone(filler), Arc::clone(directory));
            let mounted = mount(filesystem, location, beneath, THREADS);
            let is_locked = set_mode(beneath, SEARCH_ONLY).and_then(|()| beneath.sync_all());
            let session = mounted.map_err(cannot_mount)?;
            (is_locked.and_then(|()| refuse_strays(directory)))
                .map_err(Error::file("fill", location))?;
            mounts.threads.push(std::thread::spawn(move || session.run()));
        }
        let table = File::open(MOUNT_TABLE).map_err(Error::file("open", MOUNT_TABLE.as_ref()))?;
        let filler = Arc::clone(filler);
        std::thread::spawn(move || watch_for_unmounting(&filler, &table));
        Ok(mounts)
    }

    /// Whether every mount is detached, and has no open descriptor left.
    pub fn have_ended(&self) -> bool {
        self.threads.iter().all(JoinHandle::is_finished)
    }
}

impl Drop for Mounts {
    fn drop(&mut self) {
        self.filler.journal.fail("the filler is stopping".into());
        for directory in self.filler.directories.values().filter(|it| !it.names.lock().is_finished)
        {
            let _ = detach(&directory.location);
        }
    }
}

/// Ends the fill as soon as somebody detaches a mount too early. A server could otherwise go on reading a table's
/// first segment through an open descriptor, fail to open the second, and take that for the end of the table.
fn watch_for_unmounting(filler: &Filler, table: &File) {
    let timeout = Timespec { tv_sec: 1, tv_nsec: 0 };
    while filler.journal.check().is_ok() {
        let is_lost = |it: &&Arc<Directory>| {
            is_mounted(&it.location).is_ok_and(|yes| !yes) && !it.names.lock().is_finished
        };
        if let Some(lost) = filler.directories.values().find(is_lost) {
            filler.journal.fail(format!("{:?} has been unmounted", lost.location));
        }
        let _ = rustix::event::poll(&mut [PollFd::new(table, PollFlags::PRI)], Some(&timeout));
    }
}

/// The mount itself is not asked. A filler that was killed while it waited for its own answer could never exit.
fn is_mounted(location: &Path) -> io::Result<bool> {
    let escape = |&byte: &u8| match byte {
        b' ' | b'\t' | b'\n' | b'\\' => format!("\\{byte:03o}").into_bytes(),
        _ => vec![byte],
    };
    let path = location.as_os_str().as_encoded_bytes().iter().flat_map(escape);
    let wanted = [b"pgquiet ", &*Vec::from_iter(path), b" fuse.pgquiet "].concat();
    Ok(fs::read(MOUNT_TABLE)?.split(|&byte| byte == b'\n').any(|line| line.starts_with(&wanted)))
}

/// The real directory must be writable for a moment before it is mounted. A standby that has outlived an earlier
/// filler could just then replay into it.
fn refuse_strays(directory: &Directory) -> io::Result<()> {
    let is_stray = |(name, kind): &(_, rustix::fs::FileType)| name != STAGING && kind.is_dir();
    match list(&directory.beneath)?.into_iter().find(is_stray) {
        None => Ok(()),
        Some((name, _)) => Err(io::Error::other(format!(
            "its folder {name:?} was created while no filler was running; stop the server with `pg_ctl stop -m immediate`, and remove that folder"
        ))),
    }
}

fn mount<F: fuser::Filesystem>(
    filesystem: impl Fn() -> F,
    location: &Path,
    folder: &File,
    threads: usize,
) -> io::Result<Session<F>> {
    let mut config = Config::default();
    (config.n_threads, config.acl) = (Some(threads), SessionACL::All);
    if rustix::process::geteuid().is_root() {
        // Root mounts over the open folder, since the server's user could make its path lead elsewhere.
        let device = File::options().read(true).write(true).open("/dev/fuse")?;
        let options = CString::new(format!(
            "fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions",
            device.as_raw_fd()
        ))?;
        let (target, flags) =
            (quietio::descriptor_path(folder), MountFlags::NOSUID | MountFlags::NODEV);
        rustix::mount::mount("pgquiet", target, "fuse.pgquiet", flags, options.as_c_str())?;
        return Session::from_fd(filesystem(), device.into(), config.acl, config);
    }
    // fusermount3 mounts only over a folder that its user may write.
    set_mode(folder, 0o700)?;
    let name = || "pgquiet".to_owned();
    config.mount_options = vec![MountOption::FSName(name()), MountOption::Subtype(name())];
    // Others, such as root or the server's group, get access only if /etc/fuse.conf has `user_allow_other`.
    let mut shared = config.clone();
    shared.mount_options.push(MountOption::DefaultPermissions);
    config.acl = SessionACL::Owner;
    Session::new(filesystem(), location, &shared)
        .or_else(|_| Session::new(filesystem(), location, &config))
}

/// Detaches pgquiet's mount at `location`, if there is one. Descriptors that are open on it keep working.
pub(crate) fn detach(location: &Path) -> io::Result<()> {
    let (parent, name) = location.parent().zip(location.file_name()).ok_or(Errno::INVAL)?;
    let location = &parent.canonicalize()?.join(name);
    if !is_mounted(location)? {
        return Ok(());
    } else if rustix::process::geteuid().is_root() {
        return Ok(rustix::mount::unmount(
            location,
            UnmountFlags::DETACH | UnmountFlags::NOFOLLOW,
        )?);
    }
    let output = Command::new(FUSERMOUNT).args(["-u", "-z", "--"]).arg(location).output()?;
    let complaint = || io::Error::other(String::from_utf8_lossy(&output.stderr).trim().to_owned());
    output.status.success().then_some(()).ok_or_else(complaint)
}

/// Detaches the mount that a killed filler has left on a filling directory, and makes the real directory writable
/// again, as opening and deleting need it to be. No filler may be running there.
pub fn release(location: &Path) -> io::Result<()> {
    detach(location)?;
    let found = location.symlink_metadata()?;
    if found.is_dir() && found.mode() & 0o777 == SEARCH_ONLY {
        fs::set_permissions(location, Permissions::from_mode(0o700))?;
    }
    Ok(())
}

/// Fails unless this user can mount with FUSE, which is tried on a temporary folder.
pub fn check_availability() -> Result<()> {
    struct Empty;
    impl fuser::Filesystem for Empty {}
    let try_mounting = || {
        let folder = tempfile::tempdir()?;
        drop(mount(|| Empty, folder.path(), &File::open(folder.path())?, 1)?);
        detach(folder.path())
    };
    try_mounting().map_err(cannot_mount)
}

fn cannot_mount(cause: io::Error) -> Error {
    Error::refused(
        format!("this user cannot mount with FUSE: {}", cause.to_string().trim()),
        "install fuse3, and let this user open /dev/fuse; a container also needs CAP_SYS_ADMIN",
    )
    .caused_by(NoFuse)
}
