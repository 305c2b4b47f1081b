//! The records by which `pgquiet copy --follow` tells `pgquiet status` how far the second repository has got.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use quietio::Digest;
use serde::{Deserialize, Serialize};

use crate::{Repository, Result};

const FOLLOWERS: &str = "followers";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FollowerRecord {
    /// The second repository's location.
    pub to: String,
    /// The second repository has all the WAL that the first had at this time.
    pub copied_until: Timestamp,
    pub backups_to_copy: u64,
    /// Why the last attempt to copy backups or WAL left something out.
    pub problem: Option<String>,
    /// The folder of the record's series, for messages.
    #[serde(skip)]
    pub series: String,
}

impl Repository {
    fn follower_numbers(&self) -> Result<BTreeMap<String, BTreeSet<u64>>> {
        let mut all = BTreeMap::<String, BTreeSet<u64>>::new();
        for listed in self.store.list(FOLLOWERS)? {
            if let Some((series, Ok(number))) =
                listed.name.split_once('.').map(|(it, number)| (it, number.parse()))
            {
                all.entry(format!("{FOLLOWERS}/{series}")).or_default().insert(number);
            }
        }
        Ok(all)
    }

    /// The latest record of each second repository that follows this one, or of this one if it follows another.
    pub fn followers(&self) -> Result<Vec<FollowerRecord>> {
        let mut found = Vec::new();
        for (series, numbers) in self.follower_numbers()? {
            // The listed record may just have been replaced.
            for number in numbers.last().into_iter().flat_map(|&last| [last, last.wrapping_add(1)])
            {
                if let Some(record) =
                    self.live().store.undamaged_record(&format!("{series}.{number:06}"))?
                {
                    found.push(FollowerRecord { series, ..record });
                    break;
                }
            }
        }
        Ok(found)
    }

    pub fn record_follower(&self, record: &FollowerRecord) -> Result<()> {
        let series =
            format!("{FOLLOWERS}/{}", hex::encode(&Digest::of(record.to.as_bytes()).0[..8]));
        let earlier = self.follower_numbers()?.remove(&series).unwrap_or_default();
        let name_of = |number: u64| format!("{series}.{number:06}");
        if self
            .store
            .put_record(&name_of(earlier.last().map_or(0, |last| last.wrapping_add(1))), record)?
        {
            earlier
                .into_iter()
                .try_for_each(|number| self.store.tidy(&name_of(number)).map(drop))?;
        }
        Ok(())
    }
}
