//! A repository's folder, and the outages and damage that the campaign injects into it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use fastrand::Rng;
use testkit::{files_under, give_to_server_user, parity};

use crate::reports::Point;
use crate::sandbox::Sandbox;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Availability {
    Reachable,
    /// Every access fails.
    Failing,
    /// The mount point is an empty folder.
    Unmounted,
}

pub struct Repository {
    mount_point: PathBuf,
    pub path: String,
    /// The file with the private key, if the repository is encrypted.
    pub identity: Option<String>,
    pub availability: Availability,
    /// Production's timeline at the time when this repository last received WAL or a backup from production.
    pub timeline: u32,
    /// A restored copy has been backed up, so a default restore may ask which branch is production's.
    pub branch_may_be_ambiguous: bool,
    /// A clock has been wrong, which may also leave it uncertain which branch is production's.
    pub has_wrong_dates: bool,
    /// The last point that a restore has been seen to reach. Restoring to it again would show nothing new.
    pub restored: Option<Point>,
    /// An object has been damaged since the last `verify`.
    pub has_unread_damage: bool,
    /// Every object that the campaign has damaged, with its bytes after the damage. Some objects may have
    /// been replaced or expired since.
    pub damaged: BTreeMap<String, Vec<u8>>,
    /// The damaged objects that parity need not heal.
    pub may_be_lost: BTreeSet<String>,
    /// The damaged objects that `verify` has ever named.
    pub reported: RefCell<BTreeSet<String>>,
}

impl Repository {
    pub fn new(sandbox: &Sandbox, name: &str, encrypted: bool) -> Self {
        Self {
            mount_point: sandbox.folder.create_dir(name),
            path: sandbox.path(&format!("{name}/repository")),
            identity: encrypted.then(|| sandbox.path(&format!("{name}.key"))),
            availability: Availability::Reachable,
            timeline: 1,
            branch_may_be_ambiguous: false,
            has_wrong_dates: false,
            restored: None,
            has_unread_damage: false,
            damaged: BTreeMap::new(),
            may_be_lost: BTreeSet::new(),
            reported: RefCell::default(),
        }
    }

    pub fn is_reachable(&self) -> bool {
        self.availability == Availability::Reachable
    }

    /// Returns `--repo`, and `--identity` if the repository is encrypted, for a command that reads stored
    /// data.
    pub fn reading_flags(&self) -> Vec<&str> {
        let identity = self.identity.iter().flat_map(|file| ["--identity", file]);
        ["--repo", &self.path].into_iter().chain(identity).collect()
    }

    pub fn fail(&mut self) -> Result<()> {
        self.availability = Availability::Failing;
        Ok(fs::set_permissions(&self.mount_point, Permissions::from_mode(0o000))?)
    }

    pub fn unmount(&mut self) -> Result<()> {
        let elsewhere = self.mount_point.with_extension("unmounted");
        fs::create_dir(&elsewhere)?;
        give_to_server_user(&elsewhere);
        self.availability = Availability::Unmounted;
        self.exchange_mount_point().map(drop)
    }

    /// Swaps the mount point with the folder beside it. Returns the new path of the folder that was at the
    /// mount point.
    fn exchange_mount_point(&self) -> Result<PathBuf> {
        use rustix::fs::{CWD, RenameFlags, renameat_with};

        let elsewhere = self.mount_point.with_extension("unmounted");
        renameat_with(CWD, &self.mount_point, CWD, &elsewhere, RenameFlags::EXCHANGE)?;
        Ok(elsewhere)
    }

    /// Ends an outage. Fails if any file was written to the empty mount point, where the mount would now hide
    /// it.
    pub fn end_outage(&mut self) -> Result<()> {
        match std::mem::replace(&mut self.availability, Availability::Reachable) {
            Availability::Reachable => {}
            Availability::Failing => {
                fs::set_permissions(&self.mount_point, Permissions::from_mode(0o755))?;
            }
            Availability::Unmounted => {
                let hidden = self.exchange_mount_point()?;
                let files = files_under(&hidden);
                ensure!(files.is_empty(), "files were stored in the empty mount point: {files:?}");
                fs::remove_dir_all(hidden)?;
            }
        }
        Ok(())
    }

    /// Acts as a hostile writer who may only add, and claims that all WAL of the first generation has expired.
    pub fn forge_expiry(&self) -> Result<()> {
        for name in ["append-only", "expired/0001/FFFFFFFFFFFFFFFF-FFFFFFFF"] {
            let path = PathBuf::from(&self.path).join(name);
            fs::create_dir_all(path.parent().expect("an object is in a folder"))?;
            File::create(&path)?;
            path.ancestors()
                .take_while(|it| it.starts_with(&self.path))
                .for_each(give_to_server_user);
        }
        Ok(())
    }

    /// Flips a bit of a random stored object, or truncates the object. Half of the objects also lose their
    /// parity. Returns the object's name, or `None` if no object could be damaged.
    ///
    /// No object is deleted, since no tool could tell that the newest WAL file is missing.
    pub fn damage(&mut self, rng: &mut Rng) -> Result<Option<String>> {
        let kinds = ["wal", "wal", "packs", "backups"];
        let folder = PathBuf::from(&self.path).join(kinds[rng.usize(..kinds.len())]);
        let files = if folder.is_dir() { files_under(&folder) } else { Vec::new() };
        // Prefer the newest object, since running commands read it again.
        let Some(path) = (if rng.bool() { files.last() } else { rng.choice(&files) }) else {
            return Ok(None);
        };
        let object = path.strip_prefix(&self.path)?.display().to_string();
        // The file may be gone: the receiver removes a partial segment after storing a longer one.
        let opened = fs::set_permissions(path, Permissions::from_mode(0o600))
            .and_then(|()| File::options().read(true).write(true).open(path));
        let Ok(mut file) = opened else { return Ok(None) };
        let mut bytes = Vec::new();
        if file.read_to_end(&mut bytes)? == 0 {
            return Ok(None);
        }
        let keeps_parity = rng.bool();
        if !keeps_parity {
            let _ = fs::remove_file(parity::parity_of(path));
            bytes.truncate(parity::length_without_parity(&bytes));
        }
        let (offset, is_flip) = ((rng.f64() * bytes.len() as f64) as usize, rng.bool());
        if !(is_flip && keeps_parity) || self.damaged.contains_key(&object) {
            self.may_be_lost.insert(object.clone());
        }
        if is_flip {
            bytes[offset] ^= 0x10;
        } else {
            bytes.truncate(offset);
        }
        file.write_all_at(&bytes, 0)?;
        file.set_len(bytes.len() as u64)?;
        self.damaged.insert(object.clone(), bytes);
        (self.has_unread_damage, self.restored) = (true, None);
        Ok(Some(object))
    }
}
