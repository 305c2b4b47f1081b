use std::path::PathBuf;

use crate::Lsn;

/// The result of reading one of PostgreSQL's formats.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why some bytes are not what PostgreSQL would have written.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("PostgreSQL {0} is not supported: expected a version from 14 to 18")]
    UnsupportedVersion(u32),
    #[error("invalid {subject}: expected {expected}, found {found}")]
    Invalid { subject: &'static str, expected: String, found: String },
    #[error("invalid WAL at {position}: expected {expected}, found {found}")]
    Wal { position: Lsn, expected: String, found: String },
    #[error("could not read configuration file {path:?}: {cause}")]
    UnreadableConfiguration { path: PathBuf, cause: String },
}

impl Error {
    pub(crate) fn invalid(
        subject: &'static str,
        expected: impl ToString,
        found: impl ToString,
    ) -> Self {
        Error::Invalid { subject, expected: expected.to_string(), found: found.to_string() }
    }

    pub(crate) fn wal(position: Lsn, expected: impl ToString, found: impl ToString) -> Self {
        Error::Wal { position, expected: expected.to_string(), found: found.to_string() }
    }
}
