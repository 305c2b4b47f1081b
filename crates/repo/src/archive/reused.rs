//! Additional WAL archives, for timeline numbers that two servers have both chosen.
//!
//! A server that is promoted while it cannot see the repository may pick a number that is in use. Its WAL
//! files have the same names as the other server's, so they go into a new archive. The new archive holds the
//! timelines from the reused number on, and shares the earlier ones with its parent archive.

use pgformat::Timeline;

use super::{Layer, WalObjects};
use crate::format::v1::ReusedTimelineRecord;
use crate::{Error, Repository, Result};

fn folder(generation: u32) -> String {
    format!("reused/{generation:04}")
}

fn record_name(generation: u32, number: u32) -> String {
    format!("{}/{number:04}", folder(generation))
}

impl Repository {
    /// The first WAL archive of a cluster generation (the cluster between two runs of pg_upgrade), which is
    /// usually its only one. This reads nothing from the store.
    pub fn archive(&self, generation: u32) -> WalObjects<'_> {
        let layers = vec![Layer { first: Timeline(0), number: 0 }];
        WalObjects { repository: self, generation, layers }
    }

    /// All WAL archives of a cluster generation, oldest first. There are several only if two servers chose
    /// the same timeline number.
    pub fn archives(&self, generation: u32) -> Result<Vec<WalObjects<'_>>> {
        let numbers = [0].into_iter().chain(self.store.parse_names(&folder(generation), "")?);
        numbers.map(|number| self.numbered_archive(generation, number)).collect()
    }

    pub fn numbered_archive(&self, generation: u32, number: u32) -> Result<WalObjects<'_>> {
        if number == 0 {
            return Ok(self.archive(generation));
        }
        let name = record_name(generation, number);
        let ReusedTimelineRecord { parent, timeline } = self.store.required_record(&name)?;
        if parent >= number || timeline <= Timeline(1) {
            return Err(Error::damaged(name, "is malformed"));
        }
        Ok(self.numbered_archive(generation, parent)?.with_layer(timeline, number))
    }
}

impl<'r> WalObjects<'r> {
    fn with_layer(mut self, first: Timeline, number: u32) -> Self {
        self.layers.retain(|layer| layer.first < first);
        self.layers.push(Layer { first, number });
        self
    }

    /// This WAL archive's number: 0 for a cluster's first archive, and higher for those that were added
    /// because two servers chose the same timeline number.
    pub fn number(&self) -> u32 {
        self.layers.last().map_or(0, |layer| layer.number)
    }

    /// The number of the WAL archive that stores a timeline's files. A cluster gets a further numbered
    /// archive when a server reuses a timeline number, and the timelines before that number stay in an older
    /// one.
    pub fn holder_of(&self, timeline: Timeline) -> u32 {
        self.layers.iter().rfind(|layer| layer.first <= timeline).map_or(0, |layer| layer.number)
    }

    /// Whether this WAL archive stores the timeline's files itself. If two servers chose the same timeline
    /// number, the second server gets a separate archive, which reads the earlier timelines from the first
    /// server's archive.
    pub fn owns(&self, timeline: Timeline) -> bool {
        self.holder_of(timeline) == self.number()
    }

    /// Makes a separate WAL archive, numbered `number`, for a server that chose a `timeline` number which
    /// another server already uses. The new archive reads earlier timelines from this archive, and has no
    /// later ones yet. Returns `None` if `number` is taken.
    pub fn branch_off(&self, timeline: Timeline, number: u32) -> Result<Option<WalObjects<'r>>> {
        assert!(timeline > Timeline(1), "timeline 1 cannot be reused");
        assert!(
            number > self.number(),
            "a new WAL archive must be numbered higher than the archive that it splits off from"
        );
        let record = ReusedTimelineRecord { parent: self.number(), timeline };
        let is_new =
            self.repository.store.put_record(&record_name(self.generation, number), &record)?;
        Ok(is_new.then(|| self.clone().with_layer(timeline, number)))
    }

    /// Returns the WAL archive with this archive's number in the repository `other`, creating it if need be.
    /// If this archive reads its earlier timelines from an older archive, `other` must already have that one.
    pub fn counterpart_in<'o>(&self, other: &'o Repository) -> Result<WalObjects<'o>> {
        if let [.., parent, own] = self.layers[..] {
            let record = ReusedTimelineRecord { parent: parent.number, timeline: own.first };
            other.store.put_record(&record_name(self.generation, own.number), &record)?;
        }
        let counterpart = other.numbered_archive(self.generation, self.number())?;
        (counterpart.layers == self.layers).then_some(counterpart).ok_or_else(|| {
            Error::refused(
                "cannot copy the WAL archive: several servers have used the same timeline numbers, and the two repositories have recorded those servers differently",
                "fill the --to repository either with `pgquiet copy` or by archiving WAL to it directly, but not both",
            )
        })
    }
}
