//! Finds Google's application default credentials. The `google-cloud-auth` crate gets the tokens.

use google_cloud_auth::credentials::service_account::AccessSpecifier;
use google_cloud_auth::credentials::{
    self as auth, CacheableResource, external_account, external_account_authorized_user,
    impersonated, mds, service_account, user_account,
};
use http::HeaderMap;
use http::header::AUTHORIZATION;
use serde_json::Value;
use tokio::sync::OnceCell;
use url::{Host, Url};

use super::{ConfigError, Credentials, EnvVars, config_error};
use crate::cloud::address::StoreUrl;
use crate::cloud::failure::with_causes;
use crate::cloud::http_client::LazyClient;

const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";

pub(in crate::cloud) enum Provider {
    Token(String),
    /// The contents of a credentials file, or `None` for the machine's own account.
    Library(Option<Value>, OnceCell<auth::Credentials>),
}

pub(super) fn find(
    address: &StoreUrl,
    variables: &EnvVars<'_>,
) -> Result<(Credentials, LazyClient), ConfigError> {
    let client = LazyClient::trusting(variables.first(&["CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE"]))?;
    let token = variables.first(&["GOOGLE_OAUTH_ACCESS_TOKEN"]);
    if let Some(token) = token.filter(|_| !address.uses_instance_identity) {
        return Ok((Credentials::Google(Provider::Token(token)), client));
    }
    let folder = variables.file("CLOUDSDK_CONFIG", ".config/gcloud");
    let usual = folder.map(|it| it.join("application_default_credentials.json"));
    let named = variables.first(&["GOOGLE_APPLICATION_CREDENTIALS"]).map(Into::into);
    let read = |path| {
        let text = std::fs::read_to_string(&path).map_err(|error| error.to_string());
        let parse = |text: String| {
            serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|it| it.to_string())
        };
        text.and_then(parse).map_err(|problem| {
            config_error(
                format!("cannot read {path:?}: {problem}"),
                "check that Google Cloud credentials file",
            )
        })
    };
    let file: Option<Value> = named.or(usual.filter(|it| it.exists())).map(read).transpose()?;
    let file = file.filter(|it| asks_metadata(it) == address.uses_instance_identity);
    if file.is_none() && !address.uses_instance_identity {
        return Err(config_error(
            "no Google Cloud credentials were found that work without a metadata service",
            "set GOOGLE_APPLICATION_CREDENTIALS to a credentials file; for this machine's own \
             account, or to federate its identity, add ?credentials=instance to the URL",
        ));
    }
    Ok((Credentials::Google(Provider::Library(file, OnceCell::new())), client))
}

/// Whether a file for workload identity federation takes its first token from a cloud's metadata service.
fn asks_metadata(file: &Value) -> bool {
    let source = &file["credential_source"];
    let url = source["url"].as_str().and_then(|it| Url::parse(it).ok());
    let is_metadata = |host: Host<&str>| match host {
        Host::Domain(name) => name.split('.').next() == Some("metadata"),
        Host::Ipv4(address) => address.is_link_local(),
        Host::Ipv6(address) => address.is_unicast_link_local() || address.is_unique_local(),
    };
    source.get("environment_id").is_some()
        || url.as_ref().and_then(Url::host).is_some_and(is_metadata)
        || file.get("source_credentials").is_some_and(asks_metadata)
}

fn build(file: Option<Value>) -> Result<auth::Credentials, String> {
    let Some(file) = file else {
        return mds::Builder::default().build().map_err(|it| with_causes(&it));
    };
    let built = match file["type"].as_str().unwrap_or_default() {
        "service_account" => {
            let scopes = AccessSpecifier::from_scopes([SCOPE]);
            service_account::Builder::new(file).with_access_specifier(scopes).build()
        }
        "authorized_user" => user_account::Builder::new(file).build(),
        "external_account" => external_account::Builder::new(file).build(),
        "external_account_authorized_user" => {
            external_account_authorized_user::Builder::new(file).build()
        }
        "impersonated_service_account" => impersonated::Builder::new(file).build(),
        other => return Err(format!("the credentials file has the unknown type {other:?}")),
    };
    built.map_err(|error| with_causes(&error))
}

impl Provider {
    /// Adds a token to a request's headers, and returns it.
    pub async fn authorize(&self, headers: &mut HeaderMap) -> Result<Vec<String>, String> {
        match self {
            Provider::Token(token) => {
                let value = format!("Bearer {token}").parse();
                headers.insert(
                    AUTHORIZATION,
                    value.map_err(|_| "the access token has an invalid character")?,
                );
            }
            Provider::Library(file, built) => {
                let credentials = built.get_or_try_init(|| async { build(file.clone()) }).await?;
                let found = credentials.headers(http::Extensions::new()).await;
                if let CacheableResource::New { data, .. } = found.map_err(|it| with_causes(&it))? {
                    headers.extend(data.get(AUTHORIZATION).map(|it| (AUTHORIZATION, it.clone())));
                }
            }
        }
        let token = headers.get(AUTHORIZATION).and_then(|it| it.to_str().ok()?.split(' ').nth(1));
        Ok(Vec::from_iter(token.map(Into::into)))
    }
}

#[cfg(test)]
mod tests {
    use crate::cloud::credentials::tests::completed;

    #[test]
    fn federation_through_a_metadata_service_needs_the_parameter() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let variables = [("GOOGLE_APPLICATION_CREDENTIALS", file.path().to_str().unwrap())];
        for (source, is_metadata) in [
            (r#"{"file": "/token"}"#, false),
            (r#"{"url": "https://tokens.example/"}"#, false),
            (r#"{"url": "http://169.254.0.1/"}"#, true),
            (r#"{"environment_id": "aws1"}"#, true),
        ] {
            std::fs::write(&file, format!(r#"{{"credential_source": {source}}}"#)).unwrap();
            assert_eq!(completed("gs://b", &variables).is_err(), is_metadata, "{source}");
        }
    }
}
