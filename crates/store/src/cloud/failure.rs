//! Why a request to object storage failed, and whether the vendors say that such a failure passes.

use std::time::Duration;

use http::{HeaderMap, StatusCode};

/// The codes with which S3 and GCS, and Azure, report a missing object in an existing bucket. Status 404 alone is not
/// proof, since a proxy or a missing bucket also causes it.
const OBJECT_NOT_FOUND_CODES: [&str; 2] = ["NoSuchKey", "BlobNotFound"];
/// The passing errors that come with a status which is otherwise final.
const PASSING_CODES: [&str; 14] = [
    "BadDigest",
    "BandwidthLimitExceeded",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "LimitExceededException",
    "Md5Mismatch",
    "OperationAborted",
    "PriorRequestNotComplete",
    "RequestLimitExceeded",
    "RequestTimeout",
    "RequestTimeoutException",
    "SlowDown",
    "TooManyRequestsException",
    "XAmzContentSHA256Mismatch",
];
/// The errors that new credentials or a new signature may end.
const STALE_CODES: [&str; 3] = ["ExpiredToken", "RequestTimeTooSkewed", "TokenRefreshRequired"];
const MAX_MESSAGE_CHARS: usize = 400;

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub(super) struct Failure {
    pub kind: FailureKind,
    /// The service's error code, or nothing.
    pub code: String,
    pub retry_after: Option<Duration>,
    /// The bucket's region, if the service has named it.
    pub region: Option<String>,
    message: String,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum FailureKind {
    Network,
    Credentials,
    /// The status was a success, but the response is not what the service sends then.
    Malformed,
    Status(StatusCode),
}

/// An error and its causes, in one line.
pub(super) fn with_causes(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |&it| it.source()).map(ToString::to_string) {
        text.extend((!text.contains(&cause)).then(|| format!(": {cause}")));
    }
    text
}

impl Failure {
    pub fn new(kind: FailureKind, message: &str) -> Self {
        let message =
            message.replace(char::is_control, " ").chars().take(MAX_MESSAGE_CHARS).collect();
        Failure { kind, code: String::new(), retry_after: None, region: None, message }
    }

    pub fn of_network(error: reqwest::Error) -> Self {
        // The URL may have a shared access signature.
        Failure::new(FailureKind::Network, &with_causes(&error.without_url()))
    }

    /// Keeps only the code and the message of the response's XML, because the rest may echo the request, including its
    /// session token.
    pub fn of_response(
        status: StatusCode,
        headers: &HeaderMap,
        body: &str,
        secrets: &[String],
    ) -> Self {
        let element =
            |name: &str| body.split_once(&format!("<{name}>"))?.1.split(['<', '\n']).next();
        let header = |name: &str| headers.get(name)?.to_str().ok();
        let code = element("Code").or(header("x-ms-error-code")).unwrap_or_default();
        let explanation = element("Message").map_or(String::new(), |it| format!(": {it}"));
        let mut message = format!("the service answered {status} {code}{explanation}");
        for secret in secrets.iter().filter(|it| !it.is_empty()) {
            message = message.replace(secret, "[hidden]");
        }
        Failure {
            code: code.into(),
            retry_after: header("retry-after")
                .and_then(|it| it.parse().ok())
                .map(Duration::from_secs),
            region: header("x-amz-bucket-region").or(element("Region")).map(Into::into),
            ..Failure::new(FailureKind::Status(status), message.trim_end())
        }
    }

    pub fn has_status(&self, status: StatusCode) -> bool {
        self.kind == FailureKind::Status(status)
    }

    pub fn is_passing(&self) -> bool {
        match self.kind {
            FailureKind::Status(status) => {
                (status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED)
                    || [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS]
                        .contains(&status)
                    || PASSING_CODES.contains(&&*self.code)
                    || self.code.contains("Throttl")
            }
            FailureKind::Network | FailureKind::Credentials => true,
            FailureKind::Malformed => false,
        }
    }

    pub fn has_stale_credentials(&self) -> bool {
        self.has_status(StatusCode::UNAUTHORIZED) || STALE_CODES.contains(&&*self.code)
    }

    pub fn is_object_not_found(&self) -> bool {
        self.has_status(StatusCode::NOT_FOUND) && OBJECT_NOT_FOUND_CODES.contains(&&*self.code)
    }

    /// Whether the credentials, or a lock on the object, do not allow the request.
    pub fn is_denied(&self) -> bool {
        self.has_status(StatusCode::FORBIDDEN)
            || self.has_status(StatusCode::UNAUTHORIZED)
            || self.code.starts_with("BlobImmutable")
    }

    /// Whether a conditional write was refused because the object exists.
    pub fn is_name_taken(&self) -> bool {
        self.has_status(StatusCode::PRECONDITION_FAILED) || self.code == "BlobAlreadyExists"
    }

    pub fn hint(&self) -> &'static str {
        match &*self.code {
            "InvalidObjectState" | "BlobArchived" | "BlobBeingRehydrated" => {
                "a lifecycle rule has moved the object to an archive tier; bring the repository's objects back, and remove that rule"
            }
            _ if self.kind == FailureKind::Credentials => "check the credentials, or sign in again",
            _ if self.is_denied() => {
                "check the credentials, their permissions in the bucket, and this host's clock"
            }
            _ if self.message.contains("certificate") => {
                "if the service has a private certificate authority, name its file in SSL_CERT_FILE, or for S3 in AWS_CA_BUNDLE"
            }
            _ => {
                "check that the bucket exists, that the region or endpoint is right, and that the network \
                 works; to wait longer for it, give the URL a timeout above the default, timeout=120s"
            }
        }
    }
}

/// Finds the transport's failure in the error that `object_store` has wrapped around it.
impl From<object_store::Error> for Failure {
    fn from(error: object_store::Error) -> Self {
        let mut causes =
            std::iter::successors(Some(&error as &dyn std::error::Error), |&it| it.source());
        let own = causes.find_map(|it| it.downcast_ref::<Failure>()).cloned();
        own.unwrap_or_else(|| Failure::new(FailureKind::Malformed, &error.to_string()))
    }
}
