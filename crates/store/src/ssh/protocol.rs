//! The messages between pgquiet and `pgquiet serve`.
//!
//! Each side first sends [`GREETING`]. Then each message is the length of its head as four little-endian bytes, a
//! [`Head`] in the postcard encoding, and a body. The client need not wait for a reply before its next request, and
//! replies come in any order.

use std::io::{self, BufRead, ErrorKind, Read, Write};

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The number is the protocol's version, which any change to a message must raise.
pub(super) const GREETING: &str = "pgquiet serve protocol 1\n";
const MAX_HEAD_BYTES: u32 = 64 << 10;

#[derive(Serialize, Deserialize)]
pub(super) struct Head<T> {
    /// The client's number for a request, which the reply repeats.
    pub id: u64,
    pub message: T,
    pub body_bytes: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Request {
    /// The first request, which names the repository's folder as the URL does.
    Open {
        path: String,
    },
    IsEmpty,
    /// Reads from `offset`, or without one, the object's last bytes.
    Read {
        name: String,
        offset: Option<u64>,
        length: u64,
    },
    /// The reply's body has the objects.
    List {
        prefix: String,
    },
    /// Stores the body as an upload that is not visible yet. Only the `Finish` or `Discard` of this request's id is answered.
    Upload {
        name: String,
    },
    Finish {
        upload: u64,
        may_replace: bool,
    },
    Discard {
        upload: u64,
    },
    Delete {
        name: String,
    },
    MakeDurable {
        prefix: String,
    },
    RemoveEmptyPrefix {
        prefix: String,
    },
    DiscardAbandonedUploads,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Done(bool),
    Read { object_size: u64, stored_at: Timestamp, offset: u64 },
    Failed(Failure),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Failure {
    errno: Option<i32>,
    is_not_found: bool,
    is_denied: bool,
    message: String,
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        let (is_not_found, is_denied) =
            (error.kind() == ErrorKind::NotFound, error.kind() == ErrorKind::PermissionDenied);
        Failure { errno: error.raw_os_error(), is_not_found, is_denied, message: error.to_string() }
    }
}

impl From<Failure> for io::Error {
    fn from(failure: Failure) -> Self {
        let kind = match failure {
            Failure { errno: Some(errno), .. } => return io::Error::from_raw_os_error(errno),
            Failure { is_not_found: true, .. } => ErrorKind::NotFound,
            Failure { is_denied: true, .. } => ErrorKind::PermissionDenied,
            Failure { .. } => ErrorKind::Other,
        };
        io::Error::new(kind, failure.message.replace(char::is_control, " "))
    }
}

pub(super) fn write(
    output: &mut impl Write,
    id: u64,
    message: &impl Serialize,
    body: &[u8],
) -> io::Result<()> {
    let head = postcard::to_stdvec(&Head { id, message, body_bytes: body.len() as u64 })
        .map_err(io::Error::other)?;
    output.write_all(&[&(head.len() as u32).to_le_bytes(), &head[..]].concat())?;
    output.write_all(body)?;
    output.flush()
}

pub(super) fn read_head<T: DeserializeOwned>(input: &mut impl Read) -> io::Result<Head<T>> {
    let mut length = [0; 4];
    input.read_exact(&mut length)?;
    let length = Some(u32::from_le_bytes(length))
        .filter(|&it| it <= MAX_HEAD_BYTES)
        .ok_or(ErrorKind::InvalidData)?;
    let mut head = vec![0; length as usize];
    input.read_exact(&mut head)?;
    postcard::from_bytes(&head).map_err(|_| ErrorKind::InvalidData.into())
}

/// Reads the other side's greeting. The error is `UnexpectedEof` if there is none, and `InvalidData` if it is wrong.
pub(super) fn read_greeting(input: &mut impl BufRead) -> io::Result<()> {
    let mut line = Vec::new();
    input.take(200).read_until(b'\n', &mut line)?;
    let line = String::from_utf8_lossy(&line);
    let (name, ours) = GREETING.trim_end().rsplit_once(' ').unwrap_or_default();
    let problem = match line.strip_prefix(name) {
        _ if line == GREETING => return Ok(()),
        _ if line.is_empty() => return Err(ErrorKind::UnexpectedEof.into()),
        Some(theirs) => format!(
            "the pgquiet at the other end speaks protocol {:?}, and this one protocol {ours}; install the same release on both hosts",
            theirs.trim()
        ),
        None => format!(
            "the other end sent {:?} in place of pgquiet's greeting; a shell's startup file must print nothing",
            line.trim()
        ),
    };
    Err(io::Error::new(ErrorKind::InvalidData, problem))
}
