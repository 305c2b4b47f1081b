//! The error of a failed operation on a store.

use std::io;

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {location}: {cause}\nhint: {}", self.hint.unwrap_or_else(|| self.default_hint()))]
pub struct Error {
    pub action: &'static str,
    pub location: String,
    pub cause: io::Error,
    pub hint: Option<&'static str>,
}

impl Error {
    pub fn is_not_found(&self) -> bool {
        self.cause.kind() == io::ErrorKind::NotFound
    }

    /// Whether the store does not allow this user the operation.
    pub fn is_denied(&self) -> bool {
        self.cause.kind() == io::ErrorKind::PermissionDenied
    }

    pub fn is_out_of_space(&self) -> bool {
        quietio::is_out_of_space(&self.cause)
    }

    pub fn is_media_error(&self) -> bool {
        quietio::is_media_error(&self.cause)
    }

    fn default_hint(&self) -> &'static str {
        match self.cause.kind() {
            _ if self.is_out_of_space() => {
                "free some space on the repository's disk, or use a larger disk"
            }
            io::ErrorKind::PermissionDenied => {
                "run pgquiet as the user who owns the repository, or name a folder that this user can write to"
            }
            io::ErrorKind::ReadOnlyFilesystem => "mount the repository's filesystem read-write",
            _ => "check the repository's path and the health of its disk",
        }
    }
}

pub type Result<T> = std::result::Result<T, Error>;
