//! The earlier versions of an S3 bucket's objects, and Object Lock, which keeps versions from being deleted.

use std::collections::BTreeMap;
use std::time::Duration;

use http::{Method, StatusCode};
use jiff::Timestamp;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::CloudStore;
use super::failure::FailureKind;
use super::listing::{MALFORMED, name_within};
use crate::{ListedObject, Object, Result};

const DAY: Duration = Duration::from_secs(24 * 3600);

/// An S3 bucket, which may or may not keep versions.
pub struct Bucket(pub(super) CloudStore);

/// One version of an object, or the marker that deleted it.
#[derive(Debug, Clone)]
pub struct Version {
    pub object: ListedObject,
    pub id: String,
    pub is_latest: bool,
    pub is_delete_marker: bool,
}

/// How the bucket locks each new version.
#[derive(Debug, Clone, PartialEq)]
pub struct DefaultRetention {
    /// `COMPLIANCE`, or `GOVERNANCE`, which a user with the permission can bypass.
    pub mode: String,
    pub period: Duration,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListVersionsResult {
    is_truncated: bool,
    #[serde(default)]
    next_key_marker: String,
    #[serde(default)]
    next_version_id_marker: String,
    #[serde(default, rename = "$value")]
    entries: Vec<Entry>,
}

#[derive(Deserialize)]
enum Entry {
    Version(EntryFields),
    DeleteMarker(EntryFields),
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct EntryFields {
    key: String,
    version_id: String,
    is_latest: bool,
    last_modified: Timestamp,
    #[serde(default)]
    size: u64,
    e_tag: Option<String>,
}

/// The elements of the bucket's and the objects' small XML documents that matter here.
#[derive(Deserialize, Default)]
#[serde(rename_all = "PascalCase", default)]
struct Settings {
    status: String,
    rule: Vec<Settings>,
    default_retention: Option<Box<Settings>>,
    mode: String,
    days: u32,
    years: u32,
    retain_until_date: Option<Timestamp>,
}

fn parse<T: DeserializeOwned>(text: &str) -> std::result::Result<T, &'static str> {
    quick_xml::de::from_str(text).map_err(|_| MALFORMED)
}

impl Bucket {
    /// Reads a setting of the bucket or of a version. It is empty if there is no such setting, which services say in many ways.
    fn settings(&self, name: Option<&str>, query: &[(&str, &str)]) -> Result<Settings> {
        match self.0.client.request(Method::GET, name, query, String::new(), parse) {
            Err(failure)
                if matches!(failure.kind, FailureKind::Status(status) if status.is_client_error() || status == StatusCode::NOT_IMPLEMENTED)
                    && !failure.is_denied()
                    && !failure.is_passing() =>
            {
                Ok(Settings::default())
            }
            found => found.map_err(|it| {
                self.0.client.failed("read the settings of", name.unwrap_or_default(), it)
            }),
        }
    }

    pub fn keeps_versions(&self) -> Result<bool> {
        Ok(self.settings(None, &[("versioning", "")])?.status == "Enabled")
    }

    pub(crate) fn has_kept_versions(&self) -> Result<bool> {
        Ok(!self.settings(None, &[("versioning", "")])?.status.is_empty())
    }

    pub fn default_retention(&self) -> Result<Option<DefaultRetention>> {
        let rules = self.settings(None, &[("object-lock", "")])?.rule.into_iter();
        let retention = |it: Box<Settings>| DefaultRetention {
            period: DAY * it.days + DAY * 365 * it.years,
            mode: it.mode,
        };
        Ok(rules.filter_map(|it| it.default_retention).map(retention).next())
    }

    /// Until when the version `id` of an object is locked, or without an id, the latest.
    pub fn locked_until(&self, name: &str, id: Option<&str>) -> Result<Option<Timestamp>> {
        let query =
            Vec::from_iter([("retention", "")].into_iter().chain(id.map(|it| ("versionId", it))));
        Ok(self.settings(Some(name), &query)?.retain_until_date)
    }

    /// Locks a version at least until `until`.
    pub fn lock(&self, version: &Version, mode: &str, until: Timestamp) -> Result<()> {
        let (name, mode) = (&version.object.name, quick_xml::escape::escape(mode));
        let body = format!(
            "<Retention xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\"><Mode>{mode}</Mode><RetainUntilDate>{until:.0}</RetainUntilDate></Retention>"
        );
        let query = [("retention", ""), ("versionId", &*version.id)];
        match self.0.client.request(Method::PUT, Some(name), &query, body, |_| Ok(())) {
            // The service refuses to shorten a lock.
            Err(_)
                if self.locked_until(name, Some(&version.id)).is_ok_and(|it| it >= Some(until)) =>
            {
                Ok(())
            }
            locked => {
                locked.map_err(|failure| self.0.client.failed("extend the lock on", name, failure))
            }
        }
    }

    /// Deletes one version for good.
    pub fn delete_version(&self, version: &Version) -> Result<()> {
        let (name, query) = (&version.object.name, [("versionId", &*version.id)]);
        let deleted =
            self.0.client.request(Method::DELETE, Some(name), &query, String::new(), |_| Ok(()));
        deleted.map_err(|failure| self.0.client.failed("delete a version of", name, failure))
    }

    /// Lists the versions of the objects whose names begin with `start`, each object's newest first. Returns `None` if
    /// the service has no such request.
    pub fn versions(&self, start: &str) -> Result<Option<Vec<Version>>> {
        let client = &self.0.client;
        let (root, prefix) = (client.folder_key(""), client.key_of(start));
        let (mut found, mut markers) = (Vec::new(), [String::new(), String::new()]);
        loop {
            let mut query = vec![("versions", ""), ("prefix", &*prefix)];
            let given = ["key-marker", "version-id-marker"]
                .into_iter()
                .zip(markers.iter().map(String::as_str));
            query.extend(given.filter(|(_, marker)| !marker.is_empty()));
            let check = |text: &str| {
                let page: ListVersionsResult = parse(text)?;
                let is_stuck = page.next_key_marker.is_empty()
                    || [&page.next_key_marker, &page.next_version_id_marker] == markers.each_ref();
                if page.is_truncated && is_stuck { Err(MALFORMED) } else { Ok(page) }
            };
            let page = match client.request(Method::GET, None, &query, String::new(), check) {
                Err(failure) if failure.has_status(StatusCode::NOT_IMPLEMENTED) => return Ok(None),
                page => {
                    page.map_err(|failure| client.failed("list the versions of", start, failure))?
                }
            };
            found.extend(page.entries.into_iter().filter_map(|entry| {
                let (it, is_delete_marker) = match entry {
                    Entry::Version(fields) => (fields, false),
                    Entry::DeleteMarker(fields) => (fields, true),
                    Entry::Other => return None,
                };
                let name = name_within(&it.key, &root)?;
                let object = ListedObject {
                    name,
                    size: it.size,
                    etag: it.e_tag,
                    stored_at: it.last_modified,
                };
                Some(Version {
                    object,
                    id: it.version_id,
                    is_latest: it.is_latest,
                    is_delete_marker,
                })
            }));
            if !page.is_truncated {
                return Ok(Some(found));
            }
            markers = [page.next_key_marker, page.next_version_id_marker];
        }
    }

    /// The versions that were the latest at `time`, of the objects whose names begin with `start`, sorted by name.
    pub(crate) fn versions_at(&self, start: &str, time: Timestamp) -> Result<Option<Vec<Version>>> {
        let Some(all) = self.versions(start)? else { return Ok(None) };
        let mut latest = BTreeMap::<String, Version>::new();
        for version in all.into_iter().filter(|it| it.object.stored_at <= time) {
            // Times may be whole seconds, so the listing's order decides between equal ones.
            let age = |it: &Version| (it.object.stored_at, it.is_latest);
            if latest.get(&version.object.name).is_none_or(|known| age(known) < age(&version)) {
                latest.insert(version.object.name.clone(), version);
            }
        }
        Ok(Some(latest.into_values().filter(|it| !it.is_delete_marker).collect()))
    }

    pub(crate) fn open(&self, version: Version) -> Result<Box<dyn Object>> {
        self.0.open_sized(&version.object.name, Some(version.id), version.object.size)
    }
}
