//! Everything that a run found. Its fields are the JSON output.

use serde::Serialize;

use crate::advice::Advice;
use crate::document::Document;
use crate::host::Host;
use crate::storage::Storage;
use crate::{latency, wal, write};

#[derive(Debug, Serialize)]
pub struct Report {
    pub host: Host,
    pub storage: Vec<Storage>,
    pub runs: usize,
    pub seed: u64,
    pub seconds: f64,
    /// As stated beforehand.
    pub most_written_bytes: u64,
    pub space_bytes: u64,
    pub latency: Option<latency::Findings>,
    pub write: Option<write::Findings>,
    pub wal: Option<wal::Findings>,
    pub advice: Vec<Advice>,
}

impl Report {
    pub fn to_text(&self) -> String {
        Document::of(self).to_text()
    }

    /// One page that needs no other file, no script and no network.
    pub fn to_html(&self) -> String {
        Document::of(self).to_html()
    }
}
