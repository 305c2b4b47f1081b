//! Stores write-once objects with `/`-separated names in a folder, on another host over ssh, or in S3, GCS or Azure Blob
//! Storage. This crate does not know what the objects contain.
//!
//! The operations are only those that every object store has: put-if-absent, put, ranged get, list and
//! delete.

mod as_of;
mod cloud;
mod error;
mod folder;
mod remote_object;
mod ssh;
mod traits;

use std::time::Duration;

pub use as_of::AsOf;
pub use cloud::{
    Bucket, CloudStore, ConditionalWrites, DefaultRetention, RequestCounter, RequestCounts,
    Service, StoreUrl, Version,
};
pub use error::{Error, Result};
pub use folder::{FolderStore, as_owner_of};
pub use ssh::{Server, SshStore, SshUrl};
pub use traits::{ListedObject, MAX_BUFFERED_READ, Object, PrefetchGuard, Store, Upload};

/// A function that returns the value of an environment variable.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// How long a failing request over a network is retried.
const DEFAULT_RETRY_TIMEOUT: Duration = Duration::from_secs(120);

/// Parses the `timeout` parameter of a URL.
fn parse_timeout(text: &str) -> std::result::Result<Duration, &'static str> {
    let seconds = text.strip_suffix('s').and_then(|it| it.parse::<u32>().ok()).filter(|&it| it > 0);
    let problem = "the timeout parameter must be a positive number of seconds, such as 60s";
    seconds.map(|it| Duration::from_secs(it.into())).ok_or(problem)
}

/// Whether `name` can be an object's name in every store.
fn is_valid_name(name: &str) -> bool {
    !name.contains(char::is_control) && name.split('/').all(|part| !["", ".", ".."].contains(&part))
}
