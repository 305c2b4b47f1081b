//! Small objects: a JSON document, then a line with the digest of all that came before it.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use store::Store;

use crate::{Digest, Error, Result};

const FORMAT: u32 = 1;
const DIGEST_LINE_BYTES: usize = 33;
const LARGEST_RECORD_BYTES: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    /// Features without which the record, or what it names, would be misread.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    requires: Vec<String>,
    #[serde(flatten)]
    body: T,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Empty {}

/// Returns false if the name is taken.
pub(crate) fn put(store: &dyn Store, name: &str, body: &impl Serialize) -> Result<bool> {
    let envelope = Envelope { format: FORMAT, requires: Vec::new(), body };
    let mut bytes = serde_json::to_vec_pretty(&envelope).expect("records have only string keys");
    bytes.push(b'\n');
    bytes.extend_from_slice(digest_line(&bytes).as_bytes());
    Ok(store.put_if_absent(name, &bytes)?)
}

pub(crate) fn get<T: DeserializeOwned>(store: &dyn Store, name: &str) -> Result<Option<T>> {
    let object = match store.open(name) {
        Err(error) if error.is_absent() => return Ok(None),
        object => object.map_err(|error| Error::reading(name, error))?,
    };
    let bytes = object
        .read(0, object.size().min(LARGEST_RECORD_BYTES) as usize)
        .map_err(|error| Error::reading(name, error))?;
    let (json, digest) = bytes.split_at(bytes.len().saturating_sub(DIGEST_LINE_BYTES));
    if digest != digest_line(json).as_bytes() {
        return Err(Error::damaged(name, "does not match its digest"));
    }
    let malformed = |error| Error::damaged(name, format!("is malformed: {error}"));
    let Envelope { format, requires, body: Empty {} } =
        serde_json::from_slice(json).map_err(malformed)?;
    if let Some(needs) = (format != FORMAT)
        .then(|| format!("format {format}"))
        .or(requires.first().map(|name| format!("the feature {name:?}")))
    {
        return Err(Error::TooNew { object: name.into(), needs });
    }
    serde_json::from_slice(json).map(Some).map_err(malformed)
}

pub(crate) fn exists(store: &dyn Store, name: &str) -> Result<bool> {
    match store.open(name) {
        Err(error) if error.is_absent() => Ok(false),
        object => Ok(object.map(|_| true)?),
    }
}

fn digest_line(json: &[u8]) -> String {
    format!("{}\n", hex::encode(Digest::of(json).0))
}
