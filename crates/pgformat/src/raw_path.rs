//! File paths as bytes, since a path need not be valid in any encoding.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A path as bytes. In JSON it is a string if it is UTF-8, and `{"hex": ...}` otherwise.
///
/// Repositories store this type: do not change how it is serialized.
///
/// `Debug` prints the path quoted and escaped, so that a file name cannot be mistaken for part of a message.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Debug)]
#[debug("{:?}", self.as_path())]
pub struct RawPath(pub Vec<u8>);

impl RawPath {
    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }

    /// Whether the path is relative and has no zero byte and no empty, `.` or `..` component. Such a path
    /// cannot lead out of the directory that it is joined to, and has only one spelling.
    pub fn is_contained(&self) -> bool {
        !self.0.contains(&0)
            && self.0.split(|&byte| byte == b'/').all(|name| !matches!(name, b"" | b"." | b".."))
    }
}

impl AsRef<Path> for RawPath {
    fn as_ref(&self) -> &Path {
        self.as_path()
    }
}

impl<P: AsRef<Path> + ?Sized> From<&P> for RawPath {
    fn from(path: &P) -> Self {
        RawPath(path.as_ref().as_os_str().as_bytes().to_vec())
    }
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Json {
    Text(String),
    Bytes {
        #[serde(with = "hex")]
        hex: Vec<u8>,
    },
}

impl Serialize for RawPath {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if !serializer.is_human_readable() {
            return serializer.serialize_bytes(&self.0);
        }
        String::from_utf8(self.0.clone())
            .map_or_else(|error| Json::Bytes { hex: error.into_bytes() }, Json::Text)
            .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for RawPath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return Vec::deserialize(deserializer).map(RawPath);
        }
        Ok(RawPath(match Json::deserialize(deserializer)? {
            Json::Text(text) => text.into_bytes(),
            Json::Bytes { hex } => hex,
        }))
    }
}
