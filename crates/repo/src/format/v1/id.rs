//! The ids of backups, of pack files, and of the compressed frames in those files. No id is ever used twice.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A backup's id, such as `20260301-140300-9f3a61c2`: when the backup began, in UTC, and a random part.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BackupId {
    unix_seconds: u32,
    random: u32,
}

const TIME_FORMAT: &str = "%Y%m%d-%H%M%S";

impl BackupId {
    pub fn generate() -> Self {
        let random =
            getrandom::u32().expect("cannot get a random number for a backup id from the kernel");
        BackupId { unix_seconds: Timestamp::now().as_second() as u32, random }
    }

    pub fn began_at(self) -> Timestamp {
        Timestamp::from_second(self.unix_seconds.into()).expect("every u32 is in range")
    }
}

impl fmt::Display for BackupId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}-{:08x}", self.began_at().strftime(TIME_FORMAT), self.random)
    }
}

impl fmt::Debug for BackupId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

impl FromStr for BackupId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let parse = || {
            let (time, random) = text.rsplit_once('-')?;
            let time =
                TimeZone::UTC.to_timestamp(DateTime::strptime(TIME_FORMAT, time).ok()?).ok()?;
            let id = BackupId {
                unix_seconds: time.as_second().try_into().ok()?,
                random: u32::from_str_radix(random, 16).ok()?,
            };
            id.to_string().eq_ignore_ascii_case(text).then_some(id)
        };
        parse().ok_or("a backup id looks like 20260301-140300-9f3a61c2; `pgquiet list` shows them")
    }
}

impl Serialize for BackupId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(self)
        } else {
            (self.unix_seconds, self.random).serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for BackupId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
        } else {
            Deserialize::deserialize(deserializer)
                .map(|(unix_seconds, random)| BackupId { unix_seconds, random })
        }
    }
}

/// Identifies a pack file, which holds backed-up blocks, by the backup that wrote it. The id displays as the
/// file's name in the repository.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PackId {
    pub writer: BackupId,
    pub number: u32,
}

impl fmt::Display for PackId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "packs/{}/{:06}", self.writer, self.number)
    }
}

/// One stored revision of a pack file of backed-up blocks: the original, or a rewrite from which expiry
/// dropped blocks or to which `pgquiet copy` added some.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PackObject {
    pub id: PackId,
    pub revision: u32,
}

impl PackObject {
    pub fn first(id: PackId) -> Self {
        PackObject { id, revision: 0 }
    }

    pub fn parse(name: &str) -> Option<Self> {
        let (writer, rest) = name.strip_prefix("packs/")?.split_once('/')?;
        let (number, revision) = rest.split_once('.').unwrap_or((rest, "0"));
        let id = PackId { writer: writer.parse().ok()?, number: number.parse().ok()? };
        Some(PackObject { id, revision: revision.parse().ok()? })
            .filter(|object| object.to_string() == name)
    }
}

impl fmt::Display for PackObject {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.revision {
            0 => self.id.fmt(out),
            revision => write!(out, "{}.{revision}", self.id),
        }
    }
}

/// Identifies a compressed frame of blocks. The id stays the same when expiry rewrites the pack file that
/// holds the frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FrameId {
    pub pack: PackId,
    pub ordinal: u32,
}
