//! Finds credentials where each provider's own tools do, and signs requests with them.
//!
//! Those tools fall back on the machine's metadata service. Here finding no credentials is an error, unless the URL
//! has `credentials=instance`.

mod aws;
mod azure;
mod google;

use std::path::{Path, PathBuf};

use object_store::aws::AwsAuthorizer;
use object_store::azure::{AzureAuthorizer, AzureCredential, AzureCredentialProvider};
use object_store::client::HttpRequest;

use super::address::{self, Service, StoreUrl};
use super::http_client::LazyClient;
use crate::Environment;

#[derive(Debug, PartialEq)]
pub(super) struct ConfigError {
    pub problem: String,
    pub hint: &'static str,
}

pub(super) fn config_error(problem: impl Into<String>, hint: &'static str) -> ConfigError {
    ConfigError { problem: problem.into(), hint }
}

struct EnvVars<'a>(Environment<'a>);

impl EnvVars<'_> {
    fn first(&self, names: &[&str]) -> Option<String> {
        let mut values = names.iter().filter_map(|name| self.0(name));
        values.find(|value| !value.trim().is_empty()).map(|value| value.trim().into())
    }

    fn file(&self, variable: &str, under_home: &str) -> Option<PathBuf> {
        let usual = || Some(Path::new(&self.first(&["HOME"])?).join(under_home));
        self.first(&[variable]).map(PathBuf::from).or_else(usual)
    }
}

pub(super) enum Credentials {
    Aws(aws::Provider),
    Azure { account: String, provider: AzureCredentialProvider, secret: Option<String> },
    Google(google::Provider),
}

/// Returns the credentials for `address`, and a client that trusts the authorities which the provider's tools would.
/// Also fills in the endpoint, region, profile and account of `address`. Makes no request.
pub(super) fn find(
    address: &mut StoreUrl,
    environment: Environment<'_>,
) -> Result<(Credentials, LazyClient), ConfigError> {
    let variables = EnvVars(environment);
    let found = match address.service {
        Service::S3 => aws::find(address, &variables)?,
        Service::Gcs => google::find(address, &variables)?,
        Service::Azure => azure::find(address, &variables)?,
    };
    let endpoint = address.endpoint.as_deref().map(address::endpoint).transpose();
    address.endpoint = endpoint.map_err(|problem| {
        config_error(
            problem,
            "correct the endpoint in AWS_ENDPOINT_URL_S3, AWS_ENDPOINT_URL, the AWS profile or \
             AZURE_STORAGE_CONNECTION_STRING",
        )
    })?;
    if !address.region.iter().chain(&address.account).all(|it| address::is_host_label(it)) {
        return Err(config_error(
            "the region or account name may contain only letters, digits, dashes and underscores",
            "correct the region or account name in the URL, the environment or the AWS profile",
        ));
    }
    Ok(found)
}

impl Credentials {
    /// Signs a request whose body has this SHA-256 digest, and returns the secrets that no message may show. The error
    /// says why there are no valid credentials.
    pub async fn sign(
        &self,
        request: &mut HttpRequest,
        region: &str,
        sha256: &[u8],
    ) -> Result<Vec<String>, String> {
        match self {
            Credentials::Aws(provider) => {
                let keys = provider.keys().await?;
                let signed =
                    AwsAuthorizer::new(&keys, "s3", region).try_authorize(request, Some(sha256));
                signed.map_err(|error| error.to_string())?;
                Ok([keys.key_id, keys.secret_key].into_iter().chain(keys.token).collect())
            }
            Credentials::Azure { account, provider, secret } => {
                let found = provider.get_credential().await.map_err(|error| {
                    let text = error.to_string();
                    secret.iter().fold(text, |text, secret| text.replace(secret, "[hidden]"))
                })?;
                let signed = AzureAuthorizer::new(&found, account).try_authorize(request);
                signed.map_err(|error| error.to_string())?;
                let token = match &*found {
                    AzureCredential::BearerToken(token) => Some(token),
                    AzureCredential::SASToken(pairs) => {
                        pairs.iter().find(|(name, _)| name == "sig").map(|(_, value)| value)
                    }
                    AzureCredential::AccessKey(_) => None,
                };
                Ok(token.into_iter().chain(secret).cloned().collect())
            }
            Credentials::Google(provider) => provider.authorize(request.headers_mut()).await,
        }
    }

    /// Makes the next request look its credentials up again, since the service has refused the present ones.
    pub async fn forget(&self) {
        if let Credentials::Aws(provider) = self {
            provider.forget().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The address after a search for its credentials among these environment variables.
    pub fn completed(url: &str, variables: &[(&str, &str)]) -> Result<String, ConfigError> {
        let mut address: StoreUrl = url.parse().unwrap();
        let environment =
            |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
        find(&mut address, &environment).map(|_| address.to_string())
    }

    #[test]
    fn instance_identity_is_never_a_fallback() {
        let halves = [
            ("AWS_ACCESS_KEY_ID", "id"),
            ("AWS_SECRET_ACCESS_KEY", " "),
            ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "/keys"),
            ("AZURE_CLIENT_ID", "id"),
        ];
        for url in ["s3://b?", "gs://b?", "az://b?account=a&"] {
            assert!(completed(url, &halves).unwrap_err().hint.contains("?credentials=instance"));
            assert!(completed(&format!("{url}credentials=instance"), &halves).is_ok());
        }
    }
}
