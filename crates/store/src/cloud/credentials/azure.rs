//! Finds Azure's account, endpoint and credentials. `object_store` gets the tokens.

use object_store::RetryConfig;
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use url::Url;

use super::{ConfigError, Credentials, EnvVars, config_error};
use crate::cloud::address::StoreUrl;
use crate::cloud::http_client::LazyClient;

pub(super) fn find(
    address: &mut StoreUrl,
    variables: &EnvVars<'_>,
) -> Result<(Credentials, LazyClient), ConfigError> {
    use AzureConfigKey as Key;

    let connection_string =
        variables.first(&["AZURE_STORAGE_CONNECTION_STRING"]).unwrap_or_default();
    let part = |name: &str| {
        let mut pairs =
            connection_string.trim_matches('"').split(';').filter_map(|it| it.split_once('='));
        let value = pairs.find(|(key, _)| key.trim().eq_ignore_ascii_case(name))?.1.trim();
        (!value.is_empty()).then(|| value.to_owned())
    };
    let own_account = part("AccountName").or_else(|| account_of(&part("BlobEndpoint")?));
    // The connection string of another account would send the data to that account's endpoint.
    let is_other =
        address.account.as_ref().zip(own_account.as_ref()).is_some_and(|(ours, its)| ours != its);
    let part = |name: &str| part(name).filter(|_| !is_other);
    let in_variable = variables.first(&["AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME"]);
    address.account = address.account.take().or(own_account).or(in_variable);
    let account = address.account.clone().ok_or_else(|| {
        let problem = "no Azure storage account was given";
        config_error(problem, "set AZURE_STORAGE_ACCOUNT, or add ?account=NAME to the URL")
    })?;
    let regional = part("EndpointSuffix").map(|suffix| format!("https://{account}.blob.{suffix}"));
    let in_variable = variables.first(&["AZURE_STORAGE_SERVICE_ENDPOINT"]);
    address.endpoint =
        address.endpoint.take().or(part("BlobEndpoint")).or(regional).or(in_variable);

    let principal = |name| {
        variables
            .first(&["AZURE_CLIENT_ID"])
            .and(variables.first(&["AZURE_TENANT_ID"]))
            .and(variables.first(&[name]))
    };
    let profile =
        variables.file("AZURE_CONFIG_DIR", ".azure").map(|it| it.join("azureProfile.json"));
    let key = variables.first(&["AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCOUNT_KEY"]);
    let with = |key: Key, value: Option<String>| value.map(|value| Some((key, value)));
    let methods = [
        ("managed_identity", address.uses_instance_identity.then_some(None)),
        ("access_key", with(Key::AccessKey, part("AccountKey"))),
        ("sas_token", with(Key::SasKey, part("SharedAccessSignature"))),
        ("access_key", with(Key::AccessKey, key)),
        ("sas_token", with(Key::SasKey, variables.first(&["AZURE_STORAGE_SAS_TOKEN"]))),
        ("client_secret", with(Key::ClientSecret, principal("AZURE_CLIENT_SECRET"))),
        (
            "workload_identity",
            with(Key::FederatedTokenFile, principal("AZURE_FEDERATED_TOKEN_FILE")),
        ),
        ("azure_cli", profile.is_some_and(|it| it.exists()).then_some(None)),
    ];
    let (kind, proof) = methods.into_iter().find_map(|(kind, proof)| Some((kind, proof?))).ok_or_else(|| {
        config_error(
            format!("no credentials for the Azure storage account {account:?} were found in the environment"),
            "set AZURE_STORAGE_KEY, AZURE_STORAGE_SAS_TOKEN or AZURE_STORAGE_CONNECTION_STRING, or run `az login`; for this \
             machine's own identity, add ?credentials=instance to the URL",
        )
    })?;
    let secret = proof.clone().filter(|(key, _)| *key != Key::FederatedTokenFile).map(|it| it.1);
    let others = [
        (Key::ClientId, "AZURE_CLIENT_ID"),
        (Key::AuthorityId, "AZURE_TENANT_ID"),
        (Key::AuthorityHost, "AZURE_AUTHORITY_HOST"),
        (Key::MsiEndpoint, "IDENTITY_ENDPOINT"),
    ];
    let others = others
        .map(|(key, name)| Some((key, variables.first(&[name])?.trim_end_matches('/').into())));
    let client = LazyClient::trusting(variables.first(&["REQUESTS_CA_BUNDLE"]))?;
    let builder = MicrosoftAzureBuilder::new()
        .with_account(&account)
        .with_container_name(&address.bucket)
        .with_credential_type(kind)
        .with_retry(RetryConfig { max_retries: 2, ..RetryConfig::default() })
        .with_http_connector(client.clone());
    let settings = others.into_iter().chain([proof]).flatten();
    let built =
        settings.fold(builder, |builder, (key, value)| builder.with_config(key, value)).build();
    // The library's message may quote the secret.
    let store = built.map_err(|_| {
        config_error(
            "the Azure account's name, key or shared access signature is malformed",
            "check the credentials",
        )
    })?;
    Ok((Credentials::Azure { account, provider: store.credentials().clone(), secret }, client))
}

/// The account in an endpoint: its path on an emulator, and otherwise its host's first label.
fn account_of(endpoint: &str) -> Option<String> {
    let url = Url::parse(endpoint).ok()?;
    let in_path = url.path_segments()?.next().filter(|it| !it.is_empty());
    in_path.or(url.host_str()?.split('.').next()).map(Into::into)
}

#[cfg(test)]
mod tests {
    use crate::cloud::credentials::tests::completed;

    #[test]
    fn a_connection_string_needs_no_account_name_and_serves_only_its_own_account() {
        let text =
            "BlobEndpoint=https://mine.blob.example/;\r\n SharedAccessSignature=sv=1&sig=a%3D";
        let variables = [("AZURE_STORAGE_CONNECTION_STRING", text)];
        assert_eq!(
            completed("az://c", &variables).unwrap(),
            "az://c?endpoint=https%3A%2F%2Fmine.blob.example&account=mine"
        );
        assert!(
            completed("az://c?account=other", &variables)
                .unwrap_err()
                .problem
                .contains("\"other\"")
        );
    }
}
