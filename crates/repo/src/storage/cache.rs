//! Reads and replaces the cache, which spares `status` and `list` a request for each record.
//!
//! The cache never says that anything exists. A copy of a record counts only while the listing shows the
//! record's object unchanged, so a cache that is old, damaged or missing costs only requests.

use std::io::Read;

use store::ListedObject;

use crate::Result;
use crate::format::v1::{Cache, CacheRecord, CachedRecord};
use crate::storage::objects::Objects;

const CACHE: &str = "cache";
const LARGEST_JSON_BYTES: u64 = 256 << 20;

fn name_of(number: u64) -> String {
    format!("{CACHE}/{number:06}")
}

impl CachedRecord {
    pub fn is_copy_of(&self, listed: &ListedObject) -> bool {
        self.size == listed.size && (self.etag.is_none() || self.etag == listed.etag)
    }
}

impl Objects {
    /// Reads the newest cache. Returns an empty one if that fails for any reason: if the store is at fault,
    /// reading the records themselves reports it.
    pub fn read_cache(&self) -> Cache {
        let read = || {
            let newest = *self.parse_names(CACHE, "").ok()?.last()?;
            let CacheRecord { zstd } = self.stored_record(&name_of(newest)).ok()??;
            let mut json = Vec::new();
            let decoder = zstd::Decoder::with_buffer(&zstd[..]).ok()?;
            decoder.take(LARGEST_JSON_BYTES).read_to_end(&mut json).ok()?;
            serde_json::from_slice(&json).ok()
        };
        // The second attempt finds the cache of a writer that has just deleted the listed one.
        read().or_else(read).unwrap_or_default()
    }

    /// Stores `cache` as the successor of the caches that are listed, and deletes those. Returns false if
    /// another writer has stored a successor first.
    pub fn replace_cache(&self, cache: &Cache) -> Result<bool> {
        let json = serde_json::to_vec(cache).expect("the cache can always be encoded as JSON");
        let zstd = zstd::bulk::compress(&json, 3).expect("compressing in memory cannot fail");
        let older = self.parse_names::<u64>(CACHE, "")?;
        let number = older.last().map_or(0, |last| last.wrapping_add(1));
        if !self.put_record(&name_of(number), &CacheRecord { zstd })? {
            return Ok(false);
        }
        // A writer that may not delete leaves the older caches to `pgquiet expire`.
        let _ = older.into_iter().try_for_each(|number| self.tidy(&name_of(number)).map(drop));
        Ok(true)
    }
}
