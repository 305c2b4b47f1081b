//! The simulated hosts' clocks. libfaketime shifts a program's clock from its start, so a running program
//! must be restarted to see a jump. The times of files are never shifted, as if the storage had its own clock.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Context, Result, anyhow};

/// How many seconds each host's clock is ahead of the true time.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Clocks {
    everywhere: i64,
    /// What single hosts add to `everywhere`.
    hosts: BTreeMap<String, i64>,
}

impl Clocks {
    /// Moves the clock of one host, or with `None` of every host.
    pub fn jump(&mut self, host: Option<&str>, seconds: i64) {
        *host.map_or(&mut self.everywhere, |it| self.hosts.entry(it.into()).or_default()) +=
            seconds;
    }

    pub fn offset(&self, host: &str) -> i64 {
        self.everywhere + self.hosts.get(host).unwrap_or(&0)
    }

    pub fn have_jumped(&self) -> bool {
        self.everywhere != 0 || !self.hosts.is_empty()
    }

    /// Gives a command the clock of `host`. `library` is the result of `find_libfaketime`.
    pub fn apply(&self, host: &str, library: &str, command: &mut Command) {
        let offset = self.offset(host);
        if offset != 0 {
            command.env("LD_PRELOAD", library).env("FAKETIME", format!("{offset:+}"));
            let switches = ["DONT_FAKE_MONOTONIC", "NO_FAKE_STAT", "FAKETIME_DISABLE_SHM"];
            command.envs(switches.map(|name| (name, "1")));
        }
    }
}

/// Returns the `LD_PRELOAD` that loads the thread-safe build of libfaketime.
pub fn find_libfaketime() -> Result<String> {
    testkit::libfaketime()
        .map_err(|report| anyhow!(report))
        .context("the step jump-clock needs faketime; install it, or give --without jump-clock")
}
