//! Opens a repository by its location.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use jiff::Timestamp;
use quietio::{Error, Result};
use repo::{Keyring, KnownRepositories, Repository, StateFolder};
use store::{CloudStore, RequestCounter, SshStore, SshUrl, StoreUrl};

use crate::JobContext;

#[derive(Clone)]
pub enum Location {
    Folder(PathBuf),
    /// An ssh://, s3://, gs:// or az:// URL. [`open`] parses it, with errors that never repeat a secret in the URL.
    Url(String),
}

impl Location {
    /// The absolute path, or the URL without its parameters, found without any I/O. `None` for an invalid URL,
    /// which may hold a secret.
    pub fn name(&self) -> Option<String> {
        match self {
            Location::Folder(folder) => {
                let whole = PathBuf::from_iter(std::path::absolute(folder).ok()?.components());
                Some(format!("{whole:?}").trim_matches('"').into())
            }
            Location::Url(text) if SshUrl::has_scheme(text) => {
                Some(text.parse::<SshUrl>().ok()?.base_url())
            }
            Location::Url(text) => Some(text.parse::<StoreUrl>().ok()?.base_url()),
        }
    }
}

/// What the host that runs pgquiet needs to open repositories: its keys, its credentials, and its record of
/// the repositories that it has used.
#[derive(Default)]
pub struct Host {
    pub keyring: Keyring,
    /// The folders in which this host records the ID of the repository that it has used at each path or URL.
    /// Without that record, a repository that has vanished, as on a disk that is not mounted, is taken for a
    /// new one.
    pub state_folders: Vec<StateFolder>,
    /// Looks up the variables with object storage's settings and credentials, such as `AWS_REGION`.
    pub variables: Option<fn(&str) -> Option<String>>,
    /// Counts the requests to object storage. The counter stays unset until a repository in object storage is
    /// opened.
    pub requests: Arc<OnceLock<Arc<RequestCounter>>>,
    /// Reads the repository as it was at this time.
    pub as_of: Option<Timestamp>,
}

/// A repository, with what a restored server needs to open it from its `restore_command`.
#[derive(derive_more::Deref)]
pub struct OpenRepository {
    #[deref]
    repository: Repository,
    /// The repository's absolute path or complete URL, which means the same in any working directory and
    /// environment.
    pub(crate) address: PathBuf,
    pub(crate) second_address: Option<PathBuf>,
    /// The file of the private key that decrypts the repository.
    pub(crate) identity: Option<PathBuf>,
}

impl OpenRepository {
    /// Makes readers take from `second` whatever this repository lacks or has damaged.
    ///
    /// Comparing their WAL takes a listing of both archives, which is too slow for each `wal fetch`.
    pub fn with_second(
        self,
        context: &JobContext,
        second: OpenRepository,
        compares_wal: bool,
    ) -> Result<Self> {
        if compares_wal {
            self.repository.check_agrees_with(&second.repository)?;
        }
        let repository =
            self.repository.with_second(second.repository, Arc::clone(&context.observer))?;
        Ok(OpenRepository { repository, second_address: Some(second.address), ..self })
    }

    /// The repository's address, as the value of `--repo` in a command that is printed for the user.
    pub fn shell_word(&self) -> String {
        crate::text::shell_word(&self.address.to_string_lossy())
    }
}

/// Returns a handle on the repository at `location`, which need not exist yet.
pub fn open(context: &JobContext, location: &Location, host: Host) -> Result<OpenRepository> {
    let (identity, variables) = (host.keyring.identity.clone(), host.variables.unwrap_or(|_| None));
    let (mut repository, spellings, address) = match location {
        Location::Folder(folder) => (
            Repository::in_folder(folder.clone(), context.reader.clone(), host.keyring),
            KnownRepositories::spellings_of(folder),
            std::path::absolute(folder).map_err(Error::file("locate", folder))?,
        ),
        Location::Url(text) if SshUrl::has_scheme(text) => {
            let address: SshUrl = text.parse().map_err(|problem| {
                let hint = "write the URL as ssh://USER@HOST/FOLDER";
                Error::refused(format!("the repository's URL is not valid: {problem}"), hint)
            })?;
            let store = SshStore::new(&address, &variables, context.interrupt().clone())
                .map_err(repo::Error::from)?;
            (
                Repository::in_store(Box::new(store), host.keyring),
                vec![address.base_url()],
                address.to_string().into(),
            )
        }
        Location::Url(text) => {
            let address = text.parse().map_err(|problem| {
                let hint = "write the URL as s3://BUCKET/FOLDER?endpoint=https://HOST";
                Error::refused(format!("the repository's URL is not valid: {problem}"), hint)
            })?;
            let requests = Arc::clone(host.requests.get_or_init(Arc::default));
            let store =
                CloudStore::new(&address, &variables, requests, context.interrupt().clone())
                    .map_err(repo::Error::from)?;
            let (place, url) = (store.address().url_with_endpoint(), store.address().to_string());
            (Repository::in_store(Box::new(store), host.keyring), vec![place], url.into())
        }
    };
    if let Some(time) = host.as_of {
        let reads_versions;
        (repository, reads_versions) = repository.at_earlier_time(time)?;
        if !reads_versions {
            context.observer.note("this store keeps no versions, so --as-of cannot read what has been deleted since, such as the streamed start of a WAL segment that was finished later");
        }
    }
    repository = repository.observed_by(Arc::clone(&context.observer));
    // The repository may have been replaced since that time, and this host's record is of the present one.
    if !host.state_folders.is_empty() && host.as_of.is_none() {
        let observer = Arc::clone(&context.observer);
        repository =
            repository.known_to(KnownRepositories::new(spellings, host.state_folders, observer));
    }
    Ok(OpenRepository { repository, address, second_address: None, identity })
}
