//! Stores objects in a folder on another host, through the system's ssh and `pgquiet serve` at the far end.

mod address;
mod command;
mod connection;
mod pool;
mod protocol;
mod server;

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

pub use address::SshUrl;
use quietio::{Interrupt, WriteWindow};
pub use server::Server;

use self::pool::{Pool, Session};
use self::protocol::{Reply, Request};
use crate::remote_object::{
    FetchedRange, OnFetched, PrefetchedRanges, RangeSource, RemoteObject, TAIL_BYTES,
};
use crate::{Environment, Error, ListedObject, Object, Result, Store, Upload};

#[derive(Clone)]
pub struct SshStore {
    pool: Arc<Pool>,
    prefetched: Arc<PrefetchedRanges>,
}

impl SshStore {
    /// Creates a client for `address`, without connecting. Once `interrupt` is raised, a cut link is not waited for.
    pub fn new(
        address: &SshUrl,
        environment: Environment<'_>,
        interrupt: Interrupt,
    ) -> Result<Self> {
        let words = command::words(address, environment).map_err(|problem| Error {
            action: "connect to",
            location: address.base_url(),
            cause: io::Error::other(problem),
            hint: Some("correct the URL"),
        })?;
        Ok(SshStore {
            pool: Arc::new(Pool::new(address.clone(), words, interrupt)),
            prefetched: Arc::default(),
        })
    }

    fn failed(&self, action: &'static str, name: &str) -> impl FnOnce(io::Error) -> Error {
        let location = format!("{}/{name}", self.pool.address.base_url());
        move |cause| {
            let hint = match cause.kind() {
                _ if cause.raw_os_error().is_some() => None,
                ErrorKind::InvalidInput => Some("check the path in the URL"),
                ErrorKind::PermissionDenied => Some(
                    "run this command on the repository's host, or with a key that is not --append-only",
                ),
                _ => Some(
                    "check that ssh logs in to that host without a prompt, and finds pgquiet there; the URL's ?program= gives its path",
                ),
            };
            Error { action, location, cause, hint }
        }
    }

    fn call(&self, request: Request) -> io::Result<(Reply, Vec<u8>)> {
        let bytes =
            if let Request::Read { offset: Some(_), length, .. } = request { length } else { 0 };
        match self.pool.retrying(|| Ok(self.pool.session(bytes)?.connection.call(&request)))? {
            (Reply::Failed(failure), _) => Err(failure.into()),
            reply => Ok(reply),
        }
    }

    fn read(&self, name: &str, offset: Option<u64>, length: u64) -> Result<FetchedRange> {
        self.call(Request::Read { name: name.into(), offset, length })
            .and_then(fetched_range)
            .map_err(self.failed("read", name))
    }
}

fn fetched_range((reply, bytes): (Reply, Vec<u8>)) -> io::Result<FetchedRange> {
    let Reply::Read { object_size, stored_at, offset } = reply else {
        return Err(ErrorKind::InvalidData.into());
    };
    let range = offset..offset.saturating_add(bytes.len() as u64);
    Ok(FetchedRange { object_size, stored_at, range, chunks: vec![bytes.into()] })
}

impl RangeSource for SshStore {
    fn location(&self) -> String {
        self.pool.address.base_url()
    }

    fn get(&self, name: &str, range: Range<u64>) -> Result<FetchedRange> {
        self.read(name, Some(range.start), range.end.saturating_sub(range.start))
    }

    fn get_in_background(&self, name: &str, range: Range<u64>, on_fetched: OnFetched) {
        let length = range.end - range.start;
        let Ok(Session { connection, load }) = self.pool.session(length) else {
            return on_fetched(None);
        };
        let on_reply = move |reply: Option<_>| {
            drop(load);
            on_fetched(reply.and_then(|it| fetched_range(it).ok()))
        };
        let request = Request::Read { name: name.into(), offset: Some(range.start), length };
        connection.send(&request, &[], Some(Box::new(on_reply)));
    }
}

impl Store for SshStore {
    fn location(&self) -> String {
        self.pool.address.base_url()
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn is_empty(&self) -> Result<bool> {
        Ok(matches!(
            self.call(Request::IsEmpty).map_err(self.failed("list", ""))?.0,
            Reply::Done(true)
        ))
    }

    fn clone_alignment(&self) -> u32 {
        1
    }

    fn create(&self, name: &str, _: Arc<WriteWindow>) -> Result<Box<dyn Upload>> {
        Ok(Box::new(SshUpload {
            store: self.clone(),
            name: name.into(),
            bytes: Vec::new(),
            sent: None,
        }))
    }

    fn open(&self, name: &str) -> Result<Box<dyn Object>> {
        Ok(Box::new(RemoteObject::new(
            self.clone(),
            &self.prefetched,
            name,
            self.read(name, None, TAIL_BYTES)?,
        )))
    }

    fn has(&self, name: &str) -> Result<bool> {
        match self.read(name, None, 0) {
            Err(error) if error.is_not_found() => Ok(false),
            found => found.map(|_| true),
        }
    }

    fn list(&self, prefix: &str) -> Result<Vec<ListedObject>> {
        let parse =
            |(_, body): (Reply, Vec<u8>)| postcard::from_bytes(&body).map_err(io::Error::other);
        match self.call(Request::List { prefix: prefix.into() }).and_then(parse) {
            Ok::<Vec<ListedObject>, _>(all) => {
                Ok(all.into_iter().filter(|it| crate::is_valid_name(&it.name)).collect())
            }
            Err(error) => Err(self.failed("list", prefix)(error)),
        }
    }

    fn delete(&self, name: &str) -> Result<()> {
        self.call(Request::Delete { name: name.into() })
            .map(drop)
            .map_err(self.failed("delete", name))
    }

    fn make_durable(&self, prefix: &str) -> Result<()> {
        self.call(Request::MakeDurable { prefix: prefix.into() })
            .map(drop)
            .map_err(self.failed("sync", prefix))
    }

    fn remove_empty_prefix(&self, prefix: &str) {
        let _ = self.call(Request::RemoveEmptyPrefix { prefix: prefix.into() });
    }

    fn discard_abandoned_uploads(&self) -> Result<()> {
        self.call(Request::DiscardAbandonedUploads).map(drop).map_err(self.failed("clean up", ""))
    }
}

/// An upload is held in memory until it finishes, so that it can be sent again.
struct SshUpload {
    store: SshStore,
    name: String,
    bytes: Vec<u8>,
    /// The session that has the bytes, and its number for them.
    sent: Option<(Session, u64)>,
}

impl SshUpload {
    fn send(&mut self) -> io::Result<(Session, u64)> {
        if let Some(sent) = self.sent.take() {
            return Ok(sent);
        }
        let session = self.store.pool.session(self.bytes.len() as u64)?;
        let id = session.connection.send(
            &Request::Upload { name: self.name.clone() },
            &self.bytes,
            None,
        );
        Ok((session, id))
    }

    fn publish(&mut self, may_replace: bool) -> io::Result<bool> {
        let (store, mut attempts) = (self.store.clone(), 0);
        let (reply, _) = store.pool.retrying(|| {
            let (session, upload) = self.send()?;
            attempts += 1;
            Ok(session.connection.call(&Request::Finish { upload, may_replace }))
        })?;
        // An earlier attempt may have stored the object before its reply was lost.
        let is_ours = || {
            let stored = store.open(&self.name).and_then(|it| it.read(0, self.bytes.len() + 1));
            stored.map(|it| it == self.bytes).map_err(|error| error.cause)
        };
        match reply {
            Reply::Done(true) => Ok(true),
            Reply::Failed(failure) => Err(failure.into()),
            _ => Ok(attempts > 1 && is_ours()?),
        }
    }
}

impl Upload for SshUpload {
    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    /// After a failure, finishing sends the bytes again.
    fn send_ahead(&mut self) -> Result<()> {
        self.sent = self.send().ok();
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<bool> {
        let outcome = self.publish(false);
        outcome.map_err(self.store.failed("write", &self.name))
    }

    fn finish_replacing(mut self: Box<Self>) -> Result<()> {
        let outcome = self.publish(true);
        outcome.map(drop).map_err(self.store.failed("replace", &self.name))
    }
}

impl Drop for SshUpload {
    fn drop(&mut self) {
        if let Some((session, upload)) = self.sent.take() {
            session.connection.send(&Request::Discard { upload }, &[], None);
        }
    }
}
