//! Lists a bucket, page by page.
//!
//! `object_store` is not used, because it takes any page without a continuation token for the last, and for S3 and GCS
//! any XML document for an empty page, so that objects would seem not to exist. It also fails on a name such as `a//b`,
//! which anybody who may write can add.

use http::Method;
use jiff::Timestamp;
use serde::Deserialize;

use super::address::Service;
use super::client::Client;
use crate::{ListedObject, Result};

pub(super) const MALFORMED: &str = "the bucket listing is truncated or malformed";

/// The objects of one page, by their whole names, and the token of the next page.
type Page = (Vec<ListedObject>, Option<String>);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListBucketResult {
    #[serde(default)]
    contents: Vec<Contents>,
    key_count: Option<usize>,
    is_truncated: Option<bool>,
    #[serde(default)]
    next_continuation_token: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Contents {
    key: String,
    size: u64,
    e_tag: Option<String>,
    last_modified: Timestamp,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct EnumerationResults {
    blobs: Blobs,
    next_marker: String,
}

#[derive(Deserialize)]
struct Blobs {
    #[serde(default, rename = "Blob")]
    all: Vec<Blob>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Blob {
    name: String,
    properties: Properties,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Properties {
    #[serde(rename = "Content-Length")]
    size: u64,
    etag: Option<String>,
    #[serde(rename = "Last-Modified")]
    last_modified: String,
    /// `directory` for a folder in an account with a hierarchical namespace.
    resource_type: Option<String>,
}

fn parse_bucket_page(text: &str) -> std::result::Result<Page, &'static str> {
    let page: ListBucketResult = quick_xml::de::from_str(text).map_err(|_| MALFORMED)?;
    if page.key_count > Some(page.contents.len()) {
        return Err("the bucket listing has fewer objects than its KeyCount");
    }
    let next = match (page.is_truncated, page.next_continuation_token) {
        (_, token) if !token.is_empty() => Some(token),
        (Some(false), _) => None,
        (Some(true), _) => {
            return Err("the bucket listing has more pages but no continuation token");
        }
        (None, _) => return Err("the bucket listing does not say whether more pages follow"),
    };
    let listed = |it: Contents| ListedObject {
        name: it.key,
        size: it.size,
        etag: it.e_tag,
        stored_at: it.last_modified,
    };
    Ok((page.contents.into_iter().map(listed).collect(), next))
}

fn parse_container_page(text: &str) -> std::result::Result<Page, &'static str> {
    let page: EnumerationResults =
        quick_xml::de::from_str(text.trim_start_matches('\u{feff}')).map_err(|_| MALFORMED)?;
    let listed = |Blob { name, properties }| {
        let stored_at = jiff::fmt::rfc2822::parse(&properties.last_modified)
            .map_err(|_| MALFORMED)?
            .timestamp();
        Ok::<_, &str>(ListedObject {
            name,
            size: properties.size,
            etag: properties.etag,
            stored_at,
        })
    };
    let files = page
        .blobs
        .all
        .into_iter()
        .filter(|it| it.properties.resource_type.as_deref() != Some("directory"));
    Ok((
        files.map(listed).collect::<std::result::Result<_, _>>()?,
        Some(page.next_marker).filter(|it| !it.is_empty()),
    ))
}

fn parse_page(
    service: Service,
    text: &str,
    token: Option<&str>,
) -> std::result::Result<Page, &'static str> {
    let page = if service == Service::Azure {
        parse_container_page(text)
    } else {
        parse_bucket_page(text)
    }?;
    match token.is_some() && page.1.as_deref() == token {
        true => Err("the bucket listing names the same page as its next page"),
        false => Ok(page),
    }
}

/// The name of the object `key` within `folder`. `None` for a name that pgquiet never gives, such as that of the empty
/// object by which a web console shows a folder.
pub(super) fn name_within(key: &str, folder: &str) -> Option<String> {
    key.strip_prefix(folder).filter(|name| crate::is_valid_name(name)).map(Into::into)
}

impl Client {
    /// The start of the whole names of the objects under `prefix/`.
    pub(super) fn folder_key(&self, prefix: &str) -> String {
        self.key_of(format!("{prefix}/").trim_start_matches('/'))
    }

    /// Lists the objects under `prefix` in the service's order, up to the end of the first page that has an object for
    /// which `is_last` returns true.
    pub(super) fn list(
        &self,
        prefix: &str,
        is_last: impl Fn(&ListedObject) -> bool,
    ) -> Result<Vec<ListedObject>> {
        let (folder, service) = (self.folder_key(prefix), self.address.service);
        let (fixed, token_name): (&[_], _) = match service {
            Service::Azure => (&[("restype", "container"), ("comp", "list")], "marker"),
            Service::S3 | Service::Gcs => (&[("list-type", "2")], "continuation-token"),
        };
        let (mut found, mut token) = (Vec::new(), None::<String>);
        loop {
            let mut query = [fixed, &[("prefix", &*folder)]].concat();
            query.extend(token.as_deref().map(|it| (token_name, it)));
            let parse = |text: &str| parse_page(service, text, token.as_deref());
            let page = self.request(Method::GET, None, &query, String::new(), parse);
            let (objects, next) = page.map_err(|failure| self.failed("list", prefix, failure))?;
            let start = found.len();
            found.extend(objects.into_iter().filter_map(|it| {
                Some(ListedObject { name: name_within(&it.name, &folder)?, ..it })
            }));
            token = next;
            if token.is_none() || found[start..].iter().any(&is_last) {
                return Ok(found);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_page_that_is_the_last_or_names_a_next_one_passes() {
        let bucket =
            |inner: &str| format!("<ListBucketResult xmlns='x'>{inner}</ListBucketResult>");
        let container = |inner| format!("<EnumerationResults><Blobs/>{inner}</EnumerationResults>");
        let object = "<Contents><Key>a</Key><Size>1</Size><LastModified>2026-01-01T00:00:00Z</LastModified></Contents>";
        let passes = |body: &str| {
            [Service::S3, Service::Azure]
                .iter()
                .any(|it| parse_page(*it, body, Some("a+b")).is_ok())
        };
        for whole in [
            bucket(&format!("<KeyCount>1</KeyCount><IsTruncated>false</IsTruncated>{object}")),
            bucket(
                "<IsTruncated>true</IsTruncated><NextContinuationToken>c</NextContinuationToken>",
            ),
            container("<NextMarker/>"),
            container("<NextMarker>c</NextMarker>"),
        ] {
            assert!(passes(&whole), "{whole}");
            assert!((0..whole.len()).all(|length| !passes(&whole[..length])), "{whole}");
        }
        for doubtful in [
            bucket(""),
            bucket("<IsTruncated>true</IsTruncated><NextContinuationToken/>"),
            bucket("<IsTruncated>true</IsTruncated><NextMarker>c</NextMarker>"),
            bucket(&format!("<KeyCount>2</KeyCount><IsTruncated>false</IsTruncated>{object}")),
            bucket("<NextContinuationToken>a+b</NextContinuationToken>"),
            container(""),
            container("<NextMarker>a+b</NextMarker>"),
            "<Error><Code>InternalError</Code></Error>".into(),
            "<html><body>Sign in</body></html>".into(),
        ] {
            assert!(!passes(&doubtful), "{doubtful}");
        }
    }
}
