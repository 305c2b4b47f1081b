#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Cluster(cluster::Error),
    #[error(transparent)]
    Repository(repo::Error),
    #[error("{problem}\nhint: {hint}")]
    Refused { problem: String, hint: &'static str },
    #[error("interrupted before every page was checked\nhint: run it again with --resume")]
    Interrupted,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn refused(problem: impl Into<String>, hint: &'static str) -> Self {
        Error::Refused { problem: problem.into(), hint }
    }
}

impl From<quietio::Interrupted> for Error {
    fn from(_: quietio::Interrupted) -> Self {
        Error::Interrupted
    }
}

impl From<cluster::Error> for Error {
    fn from(error: cluster::Error) -> Self {
        match error {
            cluster::Error::Interrupted(_) => Error::Interrupted,
            other => Error::Cluster(other),
        }
    }
}

impl From<repo::Error> for Error {
    fn from(error: repo::Error) -> Self {
        match error {
            repo::Error::Interrupted(_) => Error::Interrupted,
            other => Error::Repository(other),
        }
    }
}

impl From<pgformat::Error> for Error {
    fn from(error: pgformat::Error) -> Self {
        Error::Cluster(error.into())
    }
}
