//! Stores objects in S3, GCS or Azure Blob Storage.
//!
//! Each object is written by one conditional request. Multipart uploads are not used: they cannot be
//! conditional, and the parts of a killed upload stay billed without appearing in listings. Callers therefore
//! keep objects small, and store several concurrently.

mod address;
mod client;
mod conditional;
mod credentials;
mod failure;
mod http_client;
mod listing;
mod transport;
mod versions;

use std::io;
use std::ops::Range;
use std::sync::Arc;

pub use address::{Service, StoreUrl};
use bytes::Bytes;
pub use conditional::ConditionalWrites;
use object_store::GetRange;
use parking_lot::Mutex;
use quietio::{Interrupt, WriteWindow};
use tokio::sync::watch;
use tokio::task::JoinHandle;
pub use transport::{RequestCounter, RequestCounts};
pub use versions::{Bucket, DefaultRetention, Version};

use self::client::{Client, Put};
pub(crate) use self::conditional::TRIAL;
use self::failure::Failure;
use crate::remote_object::{
    FetchedRange, OnFetched, PrefetchedRanges, RangeSource, RemoteObject, TAIL_BYTES,
};
use crate::{Environment, Error, ListedObject, Object, Result, Store, Upload};

/// An upload is held in memory until it finishes, so its size is limited. The limit leaves room for
/// PostgreSQL's largest WAL segment, 1 GiB.
const MAX_OBJECT_BYTES: usize = 1280 << 20;

#[derive(Clone)]
pub struct CloudStore {
    client: Arc<Client>,
    prefetched: Arc<PrefetchedRanges>,
    conditional_writes: Arc<Mutex<Option<ConditionalWrites>>>,
}

impl CloudStore {
    /// Creates a client for `address`, without making a request. Once `interrupt` is raised, failed requests
    /// are not retried.
    pub fn new(
        address: &StoreUrl,
        environment: Environment<'_>,
        requests: Arc<RequestCounter>,
        interrupt: Interrupt,
    ) -> Result<Self> {
        let client = Arc::new(Client::new(address, environment, requests, interrupt)?);
        Ok(CloudStore { client, prefetched: Arc::default(), conditional_writes: Arc::default() })
    }

    /// Returns the store's address, including the endpoint, region and other settings found in the
    /// environment, so that a process with a different environment finds the same store.
    pub fn address(&self) -> &StoreUrl {
        &self.client.address
    }

    fn open_range(
        &self,
        name: &str,
        version: Option<String>,
        range: Option<GetRange>,
    ) -> Result<Box<dyn Object>> {
        let tail = self.client.runtime().block_on(self.client.get(name, version.clone(), range))?;
        let source = CloudRanges { client: Arc::clone(&self.client), version };
        Ok(Box::new(RemoteObject::new(source, &self.prefetched, name, tail)))
    }

    /// A range request on an empty object would fail.
    fn open_sized(
        &self,
        name: &str,
        version: Option<String>,
        size: u64,
    ) -> Result<Box<dyn Object>> {
        self.open_range(
            name,
            version,
            (size > TAIL_BYTES).then(|| GetRange::Offset(size - TAIL_BYTES)),
        )
    }

    fn size_of(&self, name: &str) -> Result<Option<u64>> {
        let found = self.client.runtime().block_on(self.client.head(name));
        Ok(found
            .map_err(|failure| self.client.failed("read", name, failure))?
            .map(|it| it.meta.size))
    }
}

struct CloudRanges {
    client: Arc<Client>,
    version: Option<String>,
}

impl RangeSource for CloudRanges {
    fn location(&self) -> String {
        self.client.address.base_url()
    }

    fn get(&self, name: &str, range: Range<u64>) -> Result<FetchedRange> {
        self.client.runtime().block_on(self.client.get(
            name,
            self.version.clone(),
            Some(range.into()),
        ))
    }

    fn get_in_background(&self, name: &str, range: Range<u64>, on_fetched: OnFetched) {
        let (client, name, version) =
            (Arc::clone(&self.client), name.to_owned(), self.version.clone());
        self.client.runtime().spawn(async move {
            on_fetched(client.get(&name, version, Some(range.into())).await.ok())
        });
    }
}

fn is_data(object: &ListedObject) -> bool {
    !object.name.starts_with(TRIAL)
}

impl Store for CloudStore {
    fn location(&self) -> String {
        self.client.address.base_url()
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn is_empty(&self) -> Result<bool> {
        Ok(!self.client.list("", is_data)?.iter().any(is_data))
    }

    fn clone_alignment(&self) -> u32 {
        1
    }

    fn create(&self, name: &str, _: Arc<WriteWindow>) -> Result<Box<dyn Upload>> {
        let (store, name) = (self.clone(), name.to_owned());
        Ok(Box::new(CloudUpload { store, name, parts: Vec::new(), length: 0, running: None }))
    }

    fn open(&self, name: &str) -> Result<Box<dyn Object>> {
        // Azure does not support suffix ranges.
        if self.client.address.service == Service::Azure {
            return self.open_sized(name, None, self.size_of(name)?.unwrap_or(0));
        }
        match self.open_range(name, None, Some(GetRange::Suffix(TAIL_BYTES))) {
            Err(error)
                if !error.is_not_found()
                    && !is_outage(&error)
                    && self.size_of(name).is_ok_and(|it| it == Some(0)) =>
            {
                self.fetch(name)
            }
            opened => opened,
        }
    }

    fn fetch(&self, name: &str) -> Result<Box<dyn Object>> {
        self.open_range(name, None, None)
    }

    fn has(&self, name: &str) -> Result<bool> {
        Ok(self.size_of(name)?.is_some())
    }

    fn list(&self, prefix: &str) -> Result<Vec<ListedObject>> {
        let mut found = self.client.list(prefix, |_| false)?;
        found.retain(is_data);
        found.sort();
        Ok(found)
    }

    fn list_before(&self, end: &str) -> Result<Option<Vec<ListedObject>>> {
        let mut found = self.client.list("", |object| *object.name >= *end)?;
        // S3's directory buckets list names in no order, so a listing that is cut short proves nothing there.
        let is_sorted = found.is_sorted_by_key(|object| object.name.split('/').next());
        found.retain(|object| *object.name < *end && is_data(object));
        Ok(is_sorted.then_some(found))
    }

    fn bucket(&self) -> Option<Bucket> {
        (self.client.address.service == Service::S3).then(|| Bucket(self.clone()))
    }

    fn conditional_writes(&self) -> Result<ConditionalWrites> {
        let mut known = self.conditional_writes.lock();
        let found = known.map_or_else(|| self.client.find_conditional_writes(), Ok)?;
        Ok(*known.insert(found))
    }

    fn delete(&self, name: &str) -> Result<()> {
        self.client.delete(name)
    }

    /// Does nothing, because an object in cloud storage is durable once it is visible.
    fn make_durable(&self, _: &str) -> Result<()> {
        Ok(())
    }

    /// Does nothing, because an interrupted single-request upload leaves no data in the bucket.
    fn discard_abandoned_uploads(&self) -> Result<()> {
        Ok(())
    }
}

/// Whether a request has failed despite its retries, so that another would only wait as long again.
fn is_outage(error: &Error) -> bool {
    error
        .cause
        .get_ref()
        .and_then(|it| it.downcast_ref::<Failure>())
        .is_some_and(Failure::is_passing)
}

struct CloudUpload {
    store: CloudStore,
    name: String,
    parts: Vec<Bytes>,
    length: usize,
    running: Option<RunningPut>,
}

/// An upload that has sent all but its last byte, or is about to. Dropping it breaks the request off.
struct RunningPut {
    may_finish: watch::Sender<bool>,
    task: JoinHandle<std::result::Result<bool, Failure>>,
}

impl Drop for RunningPut {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl CloudUpload {
    fn check_length(&self) -> Result<()> {
        if self.length <= MAX_OBJECT_BYTES {
            return Ok(());
        }
        let cause = io::Error::other(
            "the upload is larger than pgquiet's limit of 1280 MiB for one file in object storage",
        );
        let location = format!("{}/{}", self.store.location(), self.name);
        Err(Error { action: "write", location, cause, hint: Some("use a smaller --pack-size") })
    }

    fn put(&self) -> Result<Put> {
        self.check_length()?;
        Ok(Put::conditional(&self.name, self.parts.iter().cloned().collect()))
    }

    fn create(&mut self) -> Result<bool> {
        let (put, writes, client) =
            (self.put()?, self.store.conditional_writes()?, &self.store.client);
        let created = client.runtime().block_on(async {
            match self.running.take() {
                Some(mut running) => {
                    running.may_finish.send_replace(true);
                    (&mut running.task).await.expect("an upload's task should not panic")
                }
                None if writes == ConditionalWrites::Atomic => client.put_conditionally(&put).await,
                None => client.put_after_looking(put, writes).await,
            }
        });
        created.map_err(|failure| client.failed("write", &self.name, failure))
    }
}

impl Upload for CloudUpload {
    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.length += bytes.len();
        self.check_length()?;
        self.parts.extend((!bytes.is_empty()).then(|| Bytes::copy_from_slice(bytes)));
        Ok(())
    }

    fn send_ahead(&mut self) -> Result<()> {
        if self.length > 0 && self.store.conditional_writes()? == ConditionalWrites::Atomic {
            let ((may_finish, gate), client) =
                (watch::channel(false), Arc::clone(&self.store.client));
            let put = Put { may_finish: Some(gate), ..self.put()? };
            let task = self
                .store
                .client
                .runtime()
                .spawn(async move { client.put_conditionally(&put).await });
            self.running = Some(RunningPut { may_finish, task });
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<bool> {
        self.create()
    }

    /// A bucket's policy may allow only conditional writes, so one is tried first.
    fn finish_replacing(mut self: Box<Self>) -> Result<()> {
        if self.create()? {
            return Ok(());
        }
        let client = &self.store.client;
        let replaced = client.runtime().block_on(client.put(&self.put()?.unconditional()));
        replaced.map_err(|failure| client.failed("replace", &self.name, failure))
    }
}
