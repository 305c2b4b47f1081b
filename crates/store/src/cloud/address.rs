//! The URL of a cloud store. The URL holds no credentials, so it may be printed and written into a
//! configuration file.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use object_store::path::Path;
use url::{Url, form_urlencoded};

use crate::{DEFAULT_RETRY_TIMEOUT, parse_timeout};

pub(super) const DEFAULT_REGION: &str = "us-east-1";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Service {
    S3,
    Gcs,
    Azure,
}

const SCHEMES: [(&str, Service); 3] =
    [("s3", Service::S3), ("gs", Service::Gcs), ("az", Service::Azure)];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StoreUrl {
    pub service: Service,
    pub(super) bucket: String,
    pub(super) prefix: Path,
    pub(super) endpoint: Option<String>,
    pub(super) region: Option<String>,
    pub(super) profile: Option<String>,
    pub(super) account: Option<String>,
    /// Set by `credentials=instance`. The machine's metadata service is asked for credentials only if this is
    /// true.
    pub(super) uses_instance_identity: bool,
    /// The key for server-side encryption, or on Azure the encryption scope.
    pub(super) kms_key: Option<String>,
    pub(super) storage_class: Option<String>,
    timeout: Option<Duration>,
}

impl StoreUrl {
    /// Returns how long a failing request to object storage is retried.
    pub(super) fn retry_timeout(&self) -> Duration {
        self.timeout.unwrap_or(DEFAULT_RETRY_TIMEOUT)
    }

    /// The URL of the service, without a slash at its end.
    pub(super) fn service_endpoint(&self) -> String {
        self.endpoint.clone().unwrap_or_else(|| match self.service {
            Service::S3 => aws_endpoint(self.region.as_deref().unwrap_or(DEFAULT_REGION)),
            Service::Gcs => "https://storage.googleapis.com".into(),
            Service::Azure => format!(
                "https://{}.blob.core.windows.net",
                self.account.as_deref().unwrap_or_default()
            ),
        })
    }

    /// Returns the scheme, bucket and prefix as a URL, without the query parameters.
    pub fn base_url(&self) -> String {
        let (scheme, _) =
            SCHEMES.iter().find(|it| it.1 == self.service).expect("every service has a scheme");
        format!("{scheme}://{}/{}", self.bucket, self.prefix).trim_end_matches('/').into()
    }

    /// Returns the URL with only the parameters that identify the bucket: `endpoint` and `account`. They are
    /// needed because two hosts may each have a bucket with the same name.
    pub fn url_with_endpoint(&self) -> String {
        let (region, profile, kms_key, storage_class, timeout) = Default::default();
        StoreUrl {
            region,
            profile,
            kms_key,
            storage_class,
            timeout,
            uses_instance_identity: false,
            ..self.clone()
        }
        .to_string()
    }

    fn set(&mut self, name: &str, value: String) -> Result<(), &'static str> {
        match (name, self.service) {
            ("endpoint", _) => self.endpoint = Some(endpoint(&value)?),
            ("region", Service::S3) => self.region = Some(value),
            ("profile", Service::S3) => self.profile = Some(value),
            ("account", Service::Azure) => self.account = Some(value),
            ("credentials", _) if value == "instance" => self.uses_instance_identity = true,
            ("timeout", _) => self.timeout = Some(parse_timeout(&value)?),
            ("kms-key" | "storage-class", _)
                if value.is_empty() || !value.bytes().all(|it| it.is_ascii_graphic()) =>
            {
                return Err("the kms-key and storage-class parameters need a value without spaces");
            }
            ("kms-key", _) => self.kms_key = Some(value),
            ("storage-class", service) => {
                self.storage_class = Some(storage_class(service, &value)?)
            }
            _ => {
                return Err(
                    "the only parameters allowed are endpoint, timeout, kms-key, storage-class and credentials=instance, plus region and \
                     profile for s3, and account for az; keys and tokens must not be in the URL",
                );
            }
        }
        Ok(())
    }
}

/// The class as its service spells it.
fn storage_class(service: Service, text: &str) -> Result<String, &'static str> {
    let class = text.to_uppercase().replace('-', "_");
    match (service, &*class) {
        (Service::S3, "GLACIER" | "DEEP_ARCHIVE") | (Service::Azure, "ARCHIVE") => Err(
            "objects of that storage class cannot be read at once, which every backup and restore must do",
        ),
        (Service::Azure, _) => Ok(class[..1].to_owned() + &class[1..].to_lowercase()),
        _ => Ok(class),
    }
}

pub(super) fn aws_endpoint(region: &str) -> String {
    format!(
        "https://s3.{region}.amazonaws.com{}",
        if region.starts_with("cn-") { ".cn" } else { "" }
    )
}

/// Whether a region's or an account's name can be part of a host name.
pub(super) fn is_host_label(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

pub(super) fn endpoint(text: &str) -> Result<String, &'static str> {
    let is_plain = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && !url.authority().contains('@')
            && url.query().is_none()
    };
    let url = Url::parse(text).ok().filter(is_plain);
    let url = url.ok_or("the endpoint must look like https://host:9000, with no user or query")?;
    Ok(url.as_str().trim_end_matches('/').into())
}

/// Parses a store's URL. Errors never quote the URL, in case a user has put a secret into it.
impl FromStr for StoreUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or_default();
        let service = SCHEMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(scheme));
        let &(_, service) =
            service.ok_or("the URL must begin with s3://, gs://, az:// or ssh://")?;
        // The path is the literal key prefix, with no percent-decoding, as in the providers' own command-line
        // tools.
        let (place, settings) = rest.split_once('?').unwrap_or((rest, ""));
        let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
        if bucket.is_empty() || !bucket.bytes().all(is_allowed) {
            return Err(
                "only a bucket name may follow ://; give a host with ?endpoint=, and keys in environment variables",
            );
        }
        let mut address = StoreUrl {
            service,
            bucket: bucket.into(),
            prefix: Path::parse(prefix)
                .map_err(|_| "the URL's path has a component that is empty, `.` or `..`")?,
            endpoint: None,
            region: None,
            profile: None,
            account: None,
            uses_instance_identity: false,
            kms_key: None,
            storage_class: None,
            timeout: None,
        };
        for (name, value) in form_urlencoded::parse(settings.as_bytes()) {
            address.set(&name.to_lowercase().replace('_', "-"), value.into_owned())?;
        }
        Ok(address)
    }
}

impl fmt::Display for StoreUrl {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let settings = [
            ("endpoint", self.endpoint.clone()),
            ("region", self.region.clone()),
            ("profile", self.profile.clone()),
            ("account", self.account.clone()),
            ("credentials", self.uses_instance_identity.then(|| "instance".into())),
            ("kms-key", self.kms_key.clone()),
            ("storage-class", self.storage_class.clone()),
            ("timeout", self.timeout.map(|it| format!("{}s", it.as_secs()))),
        ];
        let given = settings.into_iter().filter_map(|(name, value)| Some((name, value?)));
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
        write!(out, "{}{}{query}", self.base_url(), if query.is_empty() { "" } else { "?" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_as_typed_prints_as_one_that_means_the_same() {
        let clean: StoreUrl = "s3://b/my db/ü?endpoint=http://h:9000&timeout=5s".parse().unwrap();
        let typed = " S3://b/my db/ü/?Timeout=5s&endpoint=http://H:9000/&\n";
        assert_eq!(typed.parse(), Ok(clean.clone()));
        assert_eq!(clean.to_string().parse(), Ok(clean.clone()));
        assert_eq!(clean.base_url(), "s3://b/my db/ü");
    }

    #[test]
    fn secrets_and_stray_settings_are_refused() {
        for text in [
            "s3://key:secret@b/p",
            "az://c/p?sv=2024&sig=secret",
            "s3://b?endpoint=https://key:secret@h",
            "s3://b?endpoint=h:9000",
            "gs://b?region=eu",
            "s3://b?storage-class=glacier",
            "az://b?storage-class=Archive",
            "s3://b?kms-key=a%0Ab",
            "s3://b/../p",
            "s3:///p",
            "https://b/p",
        ] {
            assert!(text.parse::<StoreUrl>().is_err(), "{text}");
        }
    }
}
