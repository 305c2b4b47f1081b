//! Makes requests about single objects in a cloud store, mostly as blocking calls.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use futures_util::TryStreamExt;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::client::HttpRequest;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::path::Path;
use object_store::{
    Attribute, GetOptions, GetRange, GetResult, ObjectStore, PutMode, PutOptions, PutPayload,
    RetryConfig,
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use quietio::Interrupt;
use tokio::runtime::{self, Runtime};
use tokio::sync::watch;

use super::address::{Service, StoreUrl};
use super::credentials::{self, ConfigError, config_error};
use super::failure::{Failure, with_causes};
use super::transport::{Connector, RequestCounter, Transport, UploadOptions};
use crate::remote_object::FetchedRange;
use crate::{Environment, Error, Result};

/// The metadata key for a random token that identifies an upload. When a retry finds that the object exists,
/// the token shows whether an earlier attempt created it and the response was lost, or another writer created
/// it.
const WRITER_TOKEN: Attribute = Attribute::Metadata(std::borrow::Cow::Borrowed("pgquietwriter"));
/// Smaller objects keep the bucket's default storage class, since the colder classes bill each object as this much.
const MIN_COLD_BYTES: usize = 128 << 10;
/// The characters that a signed URL escapes.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub(super) struct Client {
    pub address: StoreUrl,
    store: Box<dyn ObjectStore>,
    transport: Arc<Transport>,
    /// The async runtime that runs the requests. `None` only while the client is being dropped.
    runtime: Option<Runtime>,
}

/// One upload of an object.
#[derive(Clone)]
pub(super) struct Put {
    pub name: String,
    pub payload: PutPayload,
    pub token: String,
    pub mode: PutMode,
    pub may_finish: Option<watch::Receiver<bool>>,
}

impl Put {
    /// An upload that the service is asked to refuse if the object exists.
    pub fn conditional(name: &str, payload: PutPayload) -> Self {
        let token = getrandom::u64()
            .expect("cannot get a random number to identify an upload from the kernel");
        Put {
            name: name.into(),
            payload,
            token: format!("{token:016x}"),
            mode: PutMode::Create,
            may_finish: None,
        }
    }

    pub fn unconditional(self) -> Self {
        Put { mode: PutMode::Overwrite, ..self }
    }
}

impl Client {
    pub fn new(
        address: &StoreUrl,
        environment: Environment<'_>,
        requests: Arc<RequestCounter>,
        interrupt: Interrupt,
    ) -> Result<Self> {
        let location = address.base_url();
        Client::connect(address.clone(), environment, requests, interrupt).map_err(
            |ConfigError { problem, hint }| Error {
                action: "connect to",
                location,
                cause: io::Error::other(problem),
                hint: Some(hint),
            },
        )
    }

    fn connect(
        mut address: StoreUrl,
        environment: Environment<'_>,
        requests: Arc<RequestCounter>,
        interrupt: Interrupt,
    ) -> std::result::Result<Self, ConfigError> {
        let failed = |error: &dyn std::error::Error| {
            config_error(
                with_causes(error),
                "check the URL, and that this host has certificate authorities",
            )
        };
        let (credentials, http) = credentials::find(&mut address, environment)?;
        let endpoint = address.service_endpoint();
        let http = http.for_store(endpoint.starts_with("https:")).map_err(|it| failed(&it))?;
        let transport =
            Arc::new(Transport::new(address.clone(), http, credentials, requests, interrupt));
        // The transport signs and retries. A library that is given no credentials looks for the machine's own.
        macro_rules! build {
            ($builder:expr) => {{
                let builder = $builder
                    .with_skip_signature(true)
                    .with_http_connector(Connector(Arc::clone(&transport)));
                let built = builder
                    .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
                    .build();
                Box::new(built.map_err(|it| failed(&it))?)
            }};
        }
        let (bucket, account) = (&address.bucket, address.account.clone().unwrap_or_default());
        let store: Box<dyn ObjectStore> = match address.service {
            Service::S3 => build!(
                AmazonS3Builder::new()
                    .with_bucket_name(bucket)
                    .with_endpoint(endpoint)
                    .with_access_key_id("")
                    .with_secret_access_key("")
            ),
            Service::Gcs => {
                build!(
                    GoogleCloudStorageBuilder::new()
                        .with_bucket_name(bucket)
                        .with_base_url(&endpoint)
                        .with_bearer_token("")
                )
            }
            Service::Azure => build!(
                MicrosoftAzureBuilder::new()
                    .with_container_name(bucket)
                    .with_account(account)
                    .with_endpoint(endpoint)
                    .with_bearer_token_authorization("")
            ),
        };
        let threads = (quietio::default_jobs() / 2).clamp(2, 8);
        let runtime =
            runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build();
        Ok(Client { address, store, transport, runtime: Some(runtime.map_err(|it| failed(&it))?) })
    }

    pub fn runtime(&self) -> &Runtime {
        self.runtime.as_ref().expect(
            "the object storage client's async runtime must exist until the client is destroyed",
        )
    }

    /// The object's whole name in the bucket.
    pub fn key_of(&self, name: &str) -> String {
        format!("{}/{name}", self.address.prefix).trim_start_matches('/').into()
    }

    fn path_of(&self, name: &str) -> Path {
        let key = self.key_of(name);
        Path::parse(&key).unwrap_or_else(|_| Path::from(key))
    }

    /// Only a read can report a missing object. For any other request, "not found" means that the bucket is missing.
    pub fn failed(&self, action: &'static str, name: &str, failure: Failure) -> Error {
        let kind = match failure {
            _ if action == "read" && failure.is_object_not_found() => ErrorKind::NotFound,
            _ if failure.is_denied() => ErrorKind::PermissionDenied,
            _ => ErrorKind::Other,
        };
        let (location, hint) =
            (format!("{}/{name}", self.address.base_url()), Some(failure.hint()));
        Error { action, location, cause: io::Error::new(kind, failure), hint }
    }

    /// Makes a request that `object_store` does not offer, about the object `name` or else about the bucket.
    pub fn request<T>(
        &self,
        method: Method,
        name: Option<&str>,
        query: &[(&str, &str)],
        body: String,
        parse: impl Fn(&str) -> std::result::Result<T, &'static str>,
    ) -> std::result::Result<T, Failure> {
        let escape = |text: &str| utf8_percent_encode(text, RESERVED).to_string();
        let mut url = format!("{}/{}", self.address.service_endpoint(), self.address.bucket);
        for key in name.iter().map(|name| self.key_of(name)) {
            url.extend(key.split('/').map(|part| format!("/{}", escape(part))));
        }
        for (index, (name, value)) in query.iter().enumerate() {
            url += &format!("{}{name}={}", if index == 0 { '?' } else { '&' }, escape(value));
        }
        let mut request = HttpRequest::new(body.into());
        (*request.method_mut(), *request.uri_mut()) =
            (method, url.parse().expect("an escaped URL should be valid"));
        let parse = |response: http::Response<Vec<bytes::Bytes>>| {
            parse(&String::from_utf8_lossy(&response.body().concat()))
        };
        self.runtime().block_on(self.transport.send(request, parse))
    }

    /// Returns an object's metadata, or `None` if the service says that the object does not exist.
    pub async fn head(&self, name: &str) -> std::result::Result<Option<GetResult>, Failure> {
        let path = self.path_of(name);
        let get = async |head| {
            self.store
                .get_opts(&path, GetOptions { head, ..GetOptions::default() })
                .await
                .map_err(Failure::from)
        };
        let found = match get(true).await {
            // A response to HEAD has no body, so a GET is needed to learn whether the object or the bucket is
            // missing, or that the credentials have expired.
            Err(failure)
                if failure.code.is_empty()
                    && [StatusCode::NOT_FOUND, StatusCode::BAD_REQUEST]
                        .iter()
                        .any(|it| failure.has_status(*it)) =>
            {
                get(false).await
            }
            found => found,
        };
        match found {
            Err(failure) if failure.is_object_not_found() => Ok(None),
            found => found.map(Some),
        }
    }

    /// Reads a range of an object, or without a range, all of it.
    pub async fn get(
        &self,
        name: &str,
        version: Option<String>,
        range: Option<GetRange>,
    ) -> Result<FetchedRange> {
        let get = async {
            let options = GetOptions { range, version, ..GetOptions::default() };
            let found = self.store.get_opts(&self.path_of(name), options).await?;
            let (object_size, range) = (found.meta.size, found.range.clone());
            let stored_at = jiff::Timestamp::from_second(found.meta.last_modified.timestamp())
                .unwrap_or_default();
            Ok::<_, object_store::Error>(FetchedRange {
                object_size,
                stored_at,
                range,
                chunks: found.into_stream().try_collect().await?,
            })
        };
        get.await.map_err(|error| self.failed("read", name, error.into()))
    }

    pub async fn put(&self, put: &Put) -> std::result::Result<(), Failure> {
        let class = self
            .address
            .storage_class
            .clone()
            .filter(|_| put.payload.content_length() >= MIN_COLD_BYTES);
        let attributes = [(WRITER_TOKEN, put.token.clone())]
            .into_iter()
            .chain(class.map(|it| (Attribute::StorageClass, it)));
        let mut options = PutOptions {
            mode: put.mode.clone(),
            attributes: attributes.collect(),
            ..PutOptions::default()
        };
        options.extensions.insert(UploadOptions {
            headers: self.encryption_headers(),
            may_finish: put.may_finish.clone(),
        });
        self.store.put_opts(&self.path_of(&put.name), put.payload.clone(), options).await?;
        Ok(())
    }

    /// Whether the stored object is the one that `put` sent. `None` if there is no such object.
    pub async fn is_result_of(&self, put: &Put) -> std::result::Result<Option<bool>, Failure> {
        let has_token = |found: GetResult| {
            found.attributes.get(&WRITER_TOKEN).is_some_and(|it| **it == put.token)
        };
        Ok(self.head(&put.name).await?.map(has_token))
    }

    fn encryption_headers(&self) -> HeaderMap {
        let Some(key) = self.address.kms_key.as_deref() else { return HeaderMap::new() };
        let headers: &[_] = match self.address.service {
            Service::S3 => &[
                ("x-amz-server-side-encryption", "aws:kms"),
                ("x-amz-server-side-encryption-aws-kms-key-id", key),
            ],
            Service::Gcs => &[("x-goog-encryption-kms-key-name", key)],
            Service::Azure => &[("x-ms-encryption-scope", key)],
        };
        let value = |text| {
            HeaderValue::from_str(text)
                .expect("the URL's parser should have checked the key's name")
        };
        headers.iter().map(|&(name, text)| (HeaderName::from_static(name), value(text))).collect()
    }

    /// `object_store` would delete from Azure in a batch, whose inner failures cannot be told apart.
    pub fn delete(&self, name: &str) -> Result<()> {
        match self.request(Method::DELETE, Some(name), &[], String::new(), |_| Ok(())) {
            Err(failure) if failure.is_object_not_found() => Ok(()),
            deleted => deleted.map_err(|failure| self.failed("delete", name, failure)),
        }
    }
}

impl Drop for Client {
    /// Shuts the runtime down without waiting. One of the runtime's own tasks may drop the last reference to
    /// the client, and that task must not wait for itself.
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
