//! Makes HTTP clients, and lends one to the libraries that fetch credentials.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use aws_smithy_runtime_api::client::http as aws;
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use quietio::OpenFileBudget;
use reqwest::{Certificate, ClientBuilder};

use super::credentials::{ConfigError, config_error};

const TOKEN_TIMEOUT: Duration = Duration::from_secs(30);

/// A client for credentials, which is made at its first use, because loading the system's certificates would take a
/// good part of the time of a `wal push`.
#[derive(Clone, Debug)]
pub(super) struct LazyClient {
    /// The only authorities to trust, in place of the system's.
    roots: Option<Vec<Certificate>>,
    client: Arc<OnceLock<reqwest::Client>>,
}

impl LazyClient {
    pub fn trusting(bundle: Option<String>) -> Result<Self, ConfigError> {
        let read = |path: String| {
            let text = std::fs::read(&path).map_err(|error| error.to_string());
            let parse = |text: Vec<u8>| {
                let roots = Certificate::from_pem_bundle(
                    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text),
                );
                roots
                    .ok()
                    .filter(|it| !it.is_empty())
                    .ok_or("it has no certificate in PEM format".to_owned())
            };
            text.and_then(parse).map_err(|problem| {
                config_error(
                    format!("cannot read {path:?}: {problem}"),
                    "check that file of certificate authorities",
                )
            })
        };
        Ok(LazyClient { roots: bundle.map(read).transpose()?, client: Arc::default() })
    }

    fn builder(roots: Option<Vec<Certificate>>) -> ClientBuilder {
        let builder = reqwest::Client::builder()
            .user_agent("pgquiet")
            .redirect(reqwest::redirect::Policy::none());
        roots.into_iter().fold(builder, ClientBuilder::tls_certs_only)
    }

    /// Makes a client for the store itself. It has no time limits, and opens a connection for each running request.
    pub fn for_store(&self, uses_tls: bool) -> reqwest::Result<reqwest::Client> {
        let roots = if uses_tls { self.roots.clone() } else { Some(Vec::new()) };
        let idle = OpenFileBudget::of_this_process().requests;
        Self::builder(roots).http1_only().pool_max_idle_per_host(idle).build()
    }

    fn get(&self) -> reqwest::Result<&reqwest::Client> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let client = Self::builder(self.roots.clone()).timeout(TOKEN_TIMEOUT).build()?;
        Ok(self.client.get_or_init(|| client))
    }
}

impl HttpConnector for LazyClient {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait::async_trait]
impl HttpService for LazyClient {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let client = self.get().map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))?;
        HttpService::call(client, request).await
    }
}

impl aws::HttpConnector for LazyClient {
    fn call(&self, request: aws_smithy_runtime_api::http::Request) -> aws::HttpConnectorFuture {
        let client = self.clone();
        let exchange = async move {
            let request =
                request.try_into_http1x()?.map(|it| it.bytes().unwrap_or_default().to_vec().into());
            let (head, body) = HttpService::call(&client, request).await?.into_parts();
            Ok(http::Response::from_parts(head, SdkBody::from(body.bytes().await?)).try_into()?)
        };
        aws::HttpConnectorFuture::new(async { exchange.await.map_err(ConnectorError::io) })
    }
}
