//! A new cgroup, of version 1 or 2, that limits how fast its members write to one disk.

use std::fs;
use std::path::{Path, PathBuf};

use procfs::process::Process;
use quietio::Interrupt;

use crate::child::Child;
use crate::storage::{Storage, mounts};
use crate::sweeper::Sweeper;
use crate::{Error, Result};

#[derive(Clone, Copy)]
enum Version {
    One,
    Two,
}

pub struct Cgroup {
    folder: Sweeper,
    version: Version,
    disk_number: String,
}

impl Cgroup {
    /// It is tried out, and has no limit yet. The error is the reason why there can be none.
    pub fn create(storage: &Storage, interrupt: &Interrupt) -> Result<Self, String> {
        let disk = storage.disk.as_ref().ok_or("the folder is not on one block device")?;
        let (parent, version) =
            parent().ok_or("no cgroup above this process hands down the I/O controller")?;
        let create = || {
            let path = parent.join(format!("pgquiet-probe-{:016x}", fastrand::u64(..)));
            fs::create_dir(&path).map_err(Error::io("create a cgroup in", &parent))?;
            let folder = Sweeper::new(path, |path| fs::remove_dir(path))?;
            let cgroup = Cgroup { folder, version, disk_number: disk.number.clone() };
            cgroup.limit(u64::MAX)?;
            Child::start(|| cgroup.join())?.finish(interrupt)?;
            Ok(cgroup)
        };
        create().map_err(|error: Error| error.to_string().lines().take(1).collect())
    }

    pub fn limit(&self, bytes_per_second: u64) -> Result<()> {
        let (file, key) = match self.version {
            Version::One => ("blkio.throttle.write_bps_device", ""),
            Version::Two => ("io.max", "wbps="),
        };
        self.write(file, &format!("{} {key}{bytes_per_second}", self.disk_number))
    }

    /// Moves the calling process in.
    pub fn join(&self) -> Result<()> {
        self.write("cgroup.procs", "0")
    }

    fn write(&self, file: &str, text: &str) -> Result<()> {
        let path = self.folder.path().join(file);
        fs::write(&path, text).map_err(Error::io("write", &path))
    }
}

/// As close to our own cgroup as the kernel allows, so as to stay under its limits.
fn parent() -> Option<(PathBuf, Version)> {
    let (memberships, mounts) = (Process::myself().ok()?.cgroups().ok()?.0, mounts());
    let own_folder = |controller: Option<&str>| {
        let own = memberships.iter().find(|own| match controller {
            Some(name) => own.controllers.iter().any(|other| other == name),
            None => own.hierarchy == 0,
        })?;
        let mount = mounts.iter().find(|mount| match controller {
            Some(name) => mount.fs_type == "cgroup" && mount.super_options.contains_key(name),
            None => mount.fs_type == "cgroup2",
        })?;
        Some(mount.mount_point.join(Path::new(&own.pathname).strip_prefix(&mount.root).ok()?))
    };
    if let Some(own) = own_folder(Some("blkio")) {
        return Some((own, Version::One));
    }
    // In version 2 a cgroup with members hands nothing down, and write-back is charged by memory.
    let hands_down = |folder: &&Path| {
        fs::read_to_string(folder.join("cgroup.subtree_control")).is_ok_and(|list| {
            ["io", "memory"].iter().all(|needed| list.split_whitespace().any(|it| it == *needed))
        })
    };
    Some((own_folder(None)?.ancestors().find(hands_down)?.to_owned(), Version::Two))
}
