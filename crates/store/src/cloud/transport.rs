//! Sends each request to object storage: adds a checksum, signs it, and retries it.
//!
//! `object_store` builds most requests, but leaves those steps to this layer, because it would resend a signature that
//! may have expired, and it does not read the error codes that tell a passing failure from a final one.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use aws_lc_rs::digest;
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::header::{CONTENT_LENGTH, ETAG};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use md5::{Digest, Md5};
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody,
    HttpResponse, HttpResponseBody, HttpService,
};
use parking_lot::Mutex;
use quietio::{Interrupt, OpenFileBudget, Wait};
use tokio::sync::{Semaphore, watch};

use super::address::{self, DEFAULT_REGION, Service, StoreUrl};
use super::credentials::Credentials;
use super::failure::{Failure, FailureKind};

/// Retries stop after this many failures if the service has never responded, since a wrong address is then
/// more likely than an outage.
const MAX_FAILURES_BEFORE_FIRST_RESPONSE: u32 = 5;
/// How often a request is sent if its response is malformed, or its credentials or its region are refused.
const MAX_DOUBTFUL_ATTEMPTS: u32 = 5;
const BACKOFF: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(5)];
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A body is sent in pieces of this size, so that a slow upload can be told from a stalled one.
const PIECE_BYTES: usize = 256 << 10;

/// Counts HTTP requests by kind. Retries are counted too, as the provider bills them.
#[derive(Debug, Default)]
pub struct RequestCounter([AtomicU64; 4]);

#[derive(Debug, Clone, Copy, serde::Serialize)]
pub struct RequestCounts {
    pub total: u64,
    pub reads: u64,
    pub writes: u64,
    pub lists: u64,
    pub deletes: u64,
}

impl RequestCounter {
    pub fn counts(&self) -> RequestCounts {
        let [reads, writes, lists, deletes] =
            self.0.each_ref().map(|it| it.load(Ordering::Relaxed));
        RequestCounts { total: reads + writes + lists + deletes, reads, writes, lists, deletes }
    }

    fn count(&self, request: &HttpRequest) {
        let kind = match *request.method() {
            Method::GET if request.uri().query().is_some_and(|it| it.contains("prefix=")) => 2,
            Method::GET | Method::HEAD => 0,
            Method::PUT => 1,
            _ => 3,
        };
        self.0[kind].fetch_add(1, Ordering::Relaxed);
    }
}

/// An extension of the request that uploads an object.
#[derive(Clone, Default)]
pub(super) struct UploadOptions {
    pub headers: HeaderMap,
    /// The body's last byte is held back, so that the object cannot come to exist, until this turns true.
    pub may_finish: Option<watch::Receiver<bool>>,
}

type Response = http::Response<Vec<Bytes>>;

pub(super) struct Transport {
    address: StoreUrl,
    client: reqwest::Client,
    credentials: Credentials,
    /// The bucket's region, which the service may have corrected.
    region: Mutex<String>,
    requests: Arc<RequestCounter>,
    interrupt: Interrupt,
    /// Limits the concurrent requests, since each has its own socket.
    sockets: Semaphore,
    has_responded: AtomicBool,
    failures: AtomicU32,
}

/// A request's body, with its SHA-256 digest if the service's signature covers that.
struct Body {
    pieces: Vec<Bytes>,
    sha256: Vec<u8>,
}

impl Transport {
    pub fn new(
        address: StoreUrl,
        client: reqwest::Client,
        credentials: Credentials,
        requests: Arc<RequestCounter>,
        interrupt: Interrupt,
    ) -> Self {
        Transport {
            region: Mutex::new(address.region.clone().unwrap_or(DEFAULT_REGION.into())),
            address,
            client,
            credentials,
            requests,
            interrupt,
            sockets: Semaphore::new(OpenFileBudget::of_this_process().requests),
            has_responded: false.into(),
            failures: 0.into(),
        }
    }

    /// Sends a request until it has a successful response that `parse` accepts, or retrying is pointless. All of
    /// pgquiet's requests are safe to repeat.
    pub async fn send<T>(
        &self,
        request: HttpRequest,
        parse: impl Fn(Response) -> Result<T, &'static str>,
    ) -> Result<T, Failure> {
        let _wait = Wait::begin(format!(
            "object storage at {} to complete a request, which is retried if it fails",
            self.address.base_url()
        ));
        let (request, body) = self.prepare(request).await;
        let may_finish =
            request.extensions().get::<UploadOptions>().and_then(|it| it.may_finish.clone());
        let (mut first_failure, mut doubts, mut backoff) = (None, 0, BACKOFF[0]);
        loop {
            // An upload that waits for another must not keep that one from getting a socket.
            let socket =
                if may_finish.is_none() { self.sockets.acquire().await.ok() } else { None };
            let response = self.attempt(request.clone(), &body, may_finish.clone()).await;
            drop(socket);
            let malformed = |problem| Failure::new(FailureKind::Malformed, problem);
            let failure = match response.and_then(|it| parse(it).map_err(malformed)) {
                Ok(parsed) => return Ok(parsed),
                Err(failure) => failure,
            };
            if self.adopt_region(&failure) || failure.kind == FailureKind::Malformed {
                doubts += 1;
            } else if failure.has_stale_credentials() {
                self.credentials.forget().await;
                doubts += 1;
            } else if !failure.is_passing() || self.seems_unreachable(&failure) {
                return Err(failure);
            }
            let failing_for = first_failure.get_or_insert_with(Instant::now).elapsed();
            let wait = failure.retry_after.unwrap_or_default().min(MAX_RETRY_AFTER);
            if doubts == MAX_DOUBTFUL_ATTEMPTS
                || failing_for >= self.address.retry_timeout()
                || !self.sleep(wait + backoff.mul_f64(0.5 + fastrand::f64() / 2.0)).await
            {
                return Err(failure);
            }
            backoff = BACKOFF[1].min(2 * backoff);
        }
    }

    /// Takes the body out of a request, and adds the headers that describe it. Content-MD5 is the one checksum that
    /// every service checks, and S3 stores nothing under Object Lock without a checksum.
    async fn prepare(&self, request: HttpRequest) -> (HttpRequest, Body) {
        let (mut head, body) = request.into_parts();
        let chunks: Vec<Bytes> =
            body.into_data_stream().try_collect().await.expect("a body in memory can be read");
        let (mut md5, mut sha256) = (Md5::new(), digest::Context::new(&digest::SHA256));
        let mut pieces = Vec::new();
        for chunk in &chunks {
            for piece in chunk.chunks(PIECE_BYTES) {
                md5.update(piece);
                if self.address.service == Service::S3 {
                    sha256.update(piece);
                }
                pieces.push(chunk.slice_ref(piece));
                tokio::task::yield_now().await;
            }
        }
        if head.method == Method::PUT {
            let checksum =
                HeaderValue::try_from(BASE64.encode(md5.finalize())).expect("Base64 is ASCII");
            head.headers.insert("content-md5", checksum);
            head.headers
                .insert(CONTENT_LENGTH, pieces.iter().map(Bytes::len).sum::<usize>().into());
        }
        head.headers.extend(
            head.extensions.get::<UploadOptions>().map(|it| it.headers.clone()).unwrap_or_default(),
        );
        let body = Body { pieces, sha256: sha256.finish().as_ref().into() };
        (HttpRequest::from_parts(head, HttpRequestBody::empty()), body)
    }

    async fn attempt(
        &self,
        mut request: HttpRequest,
        body: &Body,
        may_finish: Option<watch::Receiver<bool>>,
    ) -> Result<Response, Failure> {
        let region = self.region.lock().clone();
        if self.address.service == Service::S3 && self.address.endpoint.is_none() {
            let path = request.uri().path_and_query().map_or("", |it| it.as_str());
            let url = format!("{}{path}", address::aws_endpoint(&region));
            *request.uri_mut() = url.parse().expect("a region's name should be valid in a URL");
        }
        let secrets = self.credentials.sign(&mut request, &region, &body.sha256).await.map_err(
            |problem| {
                Failure::new(
                    FailureKind::Credentials,
                    &format!("cannot get credentials: {problem}"),
                )
            },
        )?;
        self.requests.count(&request);
        let progress = Arc::new(Mutex::new(Instant::now()));
        let is_held_back = || may_finish.as_ref().is_some_and(|it| !*it.borrow());
        let request = request
            .map(|_| outgoing(body.pieces.clone(), may_finish.clone(), Arc::clone(&progress)));
        let mut exchange = pin!(self.exchange(request, &progress));
        let response = loop {
            match tokio::time::timeout(POLL_INTERVAL, &mut exchange).await {
                Ok(response) => break response.map_err(Failure::of_network)?,
                Err(_) if is_held_back() => *progress.lock() = Instant::now(),
                // Half of the time limit leaves time to try again.
                Err(_) if progress.lock().elapsed() >= self.address.retry_timeout() / 2 => {
                    return Err(Failure::new(FailureKind::Network, "the request timed out"));
                }
                Err(_) => {}
            }
        };
        if response.status().is_success() {
            return Ok(response);
        }
        let text = response.body().concat();
        Err(Failure::of_response(
            response.status(),
            response.headers(),
            &String::from_utf8_lossy(&text),
            &secrets,
        ))
    }

    async fn exchange(
        &self,
        request: http::Request<reqwest::Body>,
        progress: &Mutex<Instant>,
    ) -> reqwest::Result<Response> {
        let mut incoming = self.client.execute(request.try_into()?).await?;
        self.has_responded.store(true, Ordering::Relaxed);
        let mut response = Response::default();
        (*response.status_mut(), *response.headers_mut()) =
            (incoming.status(), incoming.headers().clone());
        while let Some(chunk) = incoming.chunk().await? {
            *progress.lock() = Instant::now();
            response.body_mut().push(chunk);
        }
        Ok(response)
    }

    /// Takes the region that a refusal names, and returns whether the request went to a wrong one.
    fn adopt_region(&self, failure: &Failure) -> bool {
        let named =
            failure.region.as_ref().filter(|it| !it.is_empty() && address::is_host_label(it));
        let is_misdirected = failure.has_status(StatusCode::MOVED_PERMANENTLY)
            || failure.has_status(StatusCode::TEMPORARY_REDIRECT)
            || ["AuthorizationHeaderMalformed", "IllegalLocationConstraintException"]
                .contains(&&*failure.code)
            || (failure.has_status(StatusCode::BAD_REQUEST) && failure.code.is_empty());
        named
            .filter(|_| is_misdirected)
            .map(|region| self.region.lock().clone_from(region))
            .is_some()
    }

    fn seems_unreachable(&self, failure: &Failure) -> bool {
        !self.has_responded.load(Ordering::Relaxed)
            && (failure.kind == FailureKind::Credentials
                || self.failures.fetch_add(1, Ordering::Relaxed) + 1
                    >= MAX_FAILURES_BEFORE_FIRST_RESPONSE)
    }

    /// Returns false at once if the command is interrupted.
    async fn sleep(&self, duration: Duration) -> bool {
        let began = Instant::now();
        while self.interrupt.check().is_ok() && began.elapsed() < duration {
            tokio::time::sleep(POLL_INTERVAL.min(duration.saturating_sub(began.elapsed()))).await;
        }
        self.interrupt.check().is_ok()
    }
}

fn outgoing(
    mut pieces: Vec<Bytes>,
    may_finish: Option<watch::Receiver<bool>>,
    progress: Arc<Mutex<Instant>>,
) -> reqwest::Body {
    let Some(last) = pieces.last_mut() else { return Bytes::new().into() };
    let last_byte = last.split_off(if may_finish.is_some() { last.len() - 1 } else { last.len() });
    let ending = async move {
        if let Some(mut may_finish) = may_finish {
            may_finish.wait_for(|it| *it).await?;
        }
        Ok::<_, watch::error::RecvError>(last_byte)
    };
    let all = stream::iter(pieces).map(Ok).chain(stream::once(ending));
    reqwest::Body::wrap_stream(all.inspect(move |_| *progress.lock() = Instant::now()))
}

/// The transport as `object_store` uses it.
#[derive(Clone, derive_more::Debug)]
pub(super) struct Connector(#[debug(skip)] pub Arc<Transport>);

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait::async_trait]
impl HttpService for Connector {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let method = request.method().clone();
        let check = |response: Response| {
            let range = response.headers().get("content-range").and_then(|it| it.to_str().ok());
            let length = |range: &str| {
                let (first, last) =
                    range.strip_prefix("bytes ")?.split('/').next()?.split_once('-')?;
                (last.parse::<usize>().ok()? + 1).checked_sub(first.parse().ok()?)
            };
            let received = response.body().iter().map(Bytes::len).sum();
            match method {
                // Every successful write has an ETag, so such a response is an error despite its status.
                Method::PUT if !response.headers().contains_key(ETAG) => {
                    Err("the response to the write has no ETag")
                }
                // The caller would conclude that the object is damaged.
                Method::GET if range.is_some_and(|it| length(it) != Some(received)) => {
                    Err("the response was truncated")
                }
                _ => Ok(response),
            }
        };
        let response = self
            .0
            .send(request, check)
            .await
            .map_err(|it| HttpError::new(HttpErrorKind::Unknown, it))?;
        let frames =
            |chunks: Vec<Bytes>| stream::iter(chunks).map(|it| Ok(http_body::Frame::data(it)));
        Ok(response.map(|chunks| HttpResponseBody::new(StreamBody::new(frames(chunks)))))
    }
}
