//! The process that `restore --instant` leaves behind, which fills a server's data directory.

use std::path::Path;

use anyhow::{Context, Result};
use testkit::Cleanup;

use crate::deployment::Deployment;
use crate::sandbox::Sandbox;

/// The flags of a restore whose fill lasts until [`Deployment::finish_fills`].
pub const INSTANT: [&str; 3] = ["--instant", "--max-rate", "1kB"];

/// Dropping it kills the process and removes its mount.
pub struct Filler {
    pid: String,
    _cleanup: Cleanup,
}

impl Filler {
    /// Returns `None` if the directory is not being filled.
    pub fn find(sandbox: &Sandbox, host: &str, data_dir: &str) -> Result<Option<Self>> {
        if !Path::new(data_dir).join("recovery.conf").is_symlink() {
            return Ok(None);
        }
        let mut pgrep = sandbox.command(host, "pgrep");
        pgrep.arg("--full").arg(format!("restore -D {data_dir} .*--serve"));
        let pid = sandbox.run(&mut pgrep)?.expect(&[0])?.stdout.trim().to_owned();
        let script =
            r#"grep -qF "$2" "/proc/$1/cmdline" && kill -9 "$1"; fusermount3 -uz "$2/base""#;
        Ok(Some(Filler { _cleanup: Cleanup::new(script, &[&pid, &data_dir]), pid }))
    }
}

impl Deployment {
    pub fn finish_fills(&mut self) -> Result<()> {
        let standbys = self.standbys.iter().map(|it| &it.server);
        for server in standbys.chain(&self.diverged).chain([&self.primary]) {
            let Some(Filler { pid, .. }) = &server.filler else { continue };
            if server.file("recovery.conf").is_symlink() {
                let pace = ["pace", "--pid", pid, "--max-rate", "none"];
                self.sandbox.pgquiet(&server.host, &pace)?;
                let fill = ["fill", "--wait", "-D", &server.data_dir()];
                let filled = (self.sandbox)
                    .pgquiet(&server.host, &[&fill[..], &self.first.reading_flags()].concat());
                filled?.expect(&[0]).context("a fill did not finish")?;
            }
        }
        Ok(())
    }
}
