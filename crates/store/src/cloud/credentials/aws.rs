//! Chooses among AWS's sources of credentials in the order of its command line. The `aws-config` crate then gets the
//! keys, by assuming a role, by single sign-on or from a program.

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use aws_config::Region;
use aws_config::ecs::EcsCredentialsProvider;
use aws_config::imds::credentials::ImdsCredentialsProvider;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::web_identity_token::WebIdentityTokenCredentialsProvider;
use aws_credential_types::credential_fn::provide_credentials_fn;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{self, ProvideCredentials};
use aws_runtime::env_config::file::{EnvConfigFileKind, EnvConfigFiles};
use aws_smithy_runtime_api::client::http::{SharedHttpConnector, http_client_fn};
use configparser::ini::Ini;
use object_store::aws::AwsCredential;
use tokio::sync::Mutex;

use super::{ConfigError, Credentials, EnvVars, config_error};
use crate::cloud::address::{DEFAULT_REGION, StoreUrl};
use crate::cloud::failure::with_causes;
use crate::cloud::http_client::LazyClient;

/// A profile with any of these settings says how to get credentials.
const CREDENTIAL_SETTINGS: [&str; 5] =
    ["aws_access_key_id", "role_arn", "sso_session", "sso_start_url", "credential_process"];
/// How long before their end temporary keys are renewed.
const RENEWAL_MARGIN: Duration = Duration::from_secs(300);

enum Source {
    Keys(aws_credential_types::Credentials),
    WebIdentity,
    Profile { name: String, files: [Option<PathBuf>; 2], may_ask_metadata: bool },
    Container,
    Instance,
}

pub(in crate::cloud) struct Provider {
    source: Source,
    region: String,
    client: LazyClient,
    /// The keys, and when to renew them.
    cached: Mutex<Option<(aws_credential_types::Credentials, Option<SystemTime>)>>,
}

type Section = HashMap<String, String>;

pub(super) fn find(
    address: &mut StoreUrl,
    variables: &EnvVars<'_>,
) -> Result<(Credentials, LazyClient), ConfigError> {
    let named =
        address.profile.clone().or(variables.first(&["AWS_PROFILE", "AWS_DEFAULT_PROFILE"]));
    let name = named.unwrap_or("default".into());
    let files = [
        variables.file("AWS_CONFIG_FILE", ".aws/config"),
        variables.file("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials"),
    ];
    let (mut config, mut credentials) = (read_sections(&files[0])?, read_sections(&files[1])?);
    let parts = [
        config.remove("default").filter(|_| name == "default"),
        config.remove(&format!("profile {name}")),
        credentials.remove(&name),
    ];
    let profile: Section = parts.into_iter().flatten().flatten().collect();
    let in_profile = |key: &str| profile.get(key).cloned();

    let region = variables.first(&["AWS_REGION", "AWS_DEFAULT_REGION"]).or(in_profile("region"));
    address.region = address.region.take().or(region);
    let services = in_profile("services").and_then(|it| config.remove(&format!("services {it}")));
    let of_service = services.and_then(|it| sub_setting(it.get("s3")?, "endpoint_url"));
    let endpoint = variables.first(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"]);
    address.endpoint =
        address.endpoint.take().or(endpoint).or(of_service).or(in_profile("endpoint_url"));
    let bundle = variables.first(&["AWS_CA_BUNDLE"]).or(in_profile("ca_bundle"));
    let client = LazyClient::trusting(bundle.or(variables.first(&["REQUESTS_CA_BUNDLE"])))?;

    let may_ask_metadata = address.uses_instance_identity;
    let has = |name| variables.first(&[name]).is_some();
    let keys =
        variables.first(&["AWS_ACCESS_KEY_ID"]).zip(variables.first(&["AWS_SECRET_ACCESS_KEY"]));
    let uses_profile = match may_ask_metadata {
        true => profile.contains_key("credential_source"),
        false => CREDENTIAL_SETTINGS.iter().any(|it| profile.contains_key(*it)),
    };
    let uses_variables = address.profile.is_none();
    let source = if let Some((id, secret)) = keys.filter(|_| uses_variables && !may_ask_metadata) {
        let token = variables.first(&["AWS_SESSION_TOKEN"]);
        Source::Keys(aws_credential_types::Credentials::new(id, secret, token, None, "environment"))
    } else if uses_variables && has("AWS_WEB_IDENTITY_TOKEN_FILE") && has("AWS_ROLE_ARN") {
        Source::WebIdentity
    } else if uses_profile {
        address.profile = Some(name.clone()).filter(|it| it != "default" || !uses_variables);
        Source::Profile { name, files, may_ask_metadata }
    } else if has("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI") && may_ask_metadata {
        Source::Container
    } else if has("AWS_CONTAINER_CREDENTIALS_FULL_URI")
        && !has("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI")
        && (uses_variables || may_ask_metadata)
    {
        // EKS Pod Identity. The variable names the agent, so no metadata service is asked on a guess.
        Source::Container
    } else if may_ask_metadata {
        Source::Instance
    } else {
        return Err(config_error(
            format!("no AWS access keys were found in the environment or in the profile {name:?}"),
            "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or put the keys in ~/.aws/credentials; for this \
             machine's own role, add ?credentials=instance to the URL",
        ));
    };
    let region = address.region.clone().unwrap_or(DEFAULT_REGION.into());
    let provider = Provider { source, region, client: client.clone(), cached: Mutex::default() };
    Ok((Credentials::Aws(provider), client))
}

/// One of the indented `name = value` lines that make up a setting's value.
fn sub_setting(value: &str, name: &str) -> Option<String> {
    let mut pairs = value.lines().filter_map(|line| line.split_once('='));
    pairs.find(|(it, _)| it.trim() == name).map(|(_, value)| value.trim().into())
}

/// Writes a configuration file out again for `aws-config`, which unlike the command line refuses indented settings.
fn as_text(sections: HashMap<String, Section>) -> String {
    let line =
        |(key, value): (String, String)| format!("{key} = {}\n", value.replace('\n', "\n  "));
    let section = |(name, all): (String, Section)| {
        format!("[{name}]\n{}", String::from_iter(all.into_iter().map(line)))
    };
    sections.into_iter().map(section).collect()
}

fn read_sections(path: &Option<PathBuf>) -> Result<HashMap<String, Section>, ConfigError> {
    let unreadable = |problem: String| {
        let problem = format!("cannot read {:?}: {problem}", path.clone().unwrap_or_default());
        config_error(problem, "check the syntax and permissions of that AWS configuration file")
    };
    let mut parser = Ini::new_cs();
    parser.set_multiline(true);
    // Inline comments are turned off, because a secret key may contain `#` or `;`.
    parser.set_inline_comment_symbols(Some(&[]));
    let text = match path.as_ref().map_or(Ok(String::new()), fs::read_to_string) {
        Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
        text => text.map_err(|error| unreadable(error.to_string()))?,
    };
    let sections =
        parser.read(text.trim_start_matches('\u{feff}').into()).map_err(unreadable)?.into_iter();
    let with_value = |(key, value): (String, Option<String>)| Some((key.to_lowercase(), value?));
    Ok(sections
        .map(|(name, all)| (name, all.into_iter().filter_map(with_value).collect()))
        .collect())
}

impl Provider {
    pub async fn keys(&self) -> Result<AwsCredential, String> {
        let (mut cached, now) = (self.cached.lock().await, SystemTime::now());
        let keys = match cached.clone().filter(|(_, renewal)| renewal.is_none_or(|at| now < at)) {
            Some((keys, _)) => keys,
            None => {
                let keys = self.load().await.map_err(|error| with_causes(&error))?;
                let renewal = keys.expiry().map(|end| {
                    end - RENEWAL_MARGIN.min(end.duration_since(now).unwrap_or_default() / 2)
                });
                cached.insert((keys, renewal)).0.clone()
            }
        };
        let (key_id, token) = (keys.access_key_id(), keys.session_token());
        // Both go into headers.
        if !key_id.bytes().chain(token.unwrap_or_default().bytes()).all(|it| it.is_ascii_graphic())
        {
            return Err("the access key's ID or the session token has an invalid character".into());
        }
        let (key_id, secret_key) = (key_id.into(), keys.secret_access_key().into());
        Ok(AwsCredential { key_id, secret_key, token: token.map(Into::into) })
    }

    pub async fn forget(&self) {
        *self.cached.lock().await = None;
    }

    /// The files are read anew each time, since another program may have put fresh keys there.
    async fn load(&self) -> provider::Result {
        let client = self.client.clone();
        let config = || {
            ProviderConfig::without_region()
                .with_region(Some(Region::new(self.region.clone())))
                .with_http_client(http_client_fn(move |_, _| {
                    SharedHttpConnector::new(client.clone())
                }))
        };
        match &self.source {
            Source::Keys(keys) => Ok(keys.clone()),
            Source::WebIdentity => {
                let builder = WebIdentityTokenCredentialsProvider::builder().configure(&config());
                builder.build().provide_credentials().await
            }
            Source::Container => {
                let builder = EcsCredentialsProvider::builder().configure(&config());
                builder.build().provide_credentials().await
            }
            Source::Instance => {
                let builder = ImdsCredentialsProvider::builder().configure(&config());
                builder.build().provide_credentials().await
            }
            Source::Profile { name, files: [config_file, credentials_file], may_ask_metadata } => {
                let text = |path| {
                    let sections = read_sections(path);
                    sections
                        .map(as_text)
                        .map_err(|it| CredentialsError::invalid_configuration(it.problem))
                };
                let files = EnvConfigFiles::builder()
                    .with_contents(EnvConfigFileKind::Config, text(config_file)?)
                    .with_contents(EnvConfigFileKind::Credentials, text(credentials_file)?);
                let mut builder = ProfileFileCredentialsProvider::builder().configure(&config());
                for source in ["Ec2InstanceMetadata", "EcsContainer"]
                    .into_iter()
                    .filter(|_| !may_ask_metadata)
                {
                    let refuse = || async {
                        Err(CredentialsError::invalid_configuration(
                            "the profile's credential_source is a metadata service, so the URL needs ?credentials=instance",
                        ))
                    };
                    builder = builder.with_custom_provider(source, provide_credentials_fn(refuse));
                }
                let provider = builder.profile_name(name).profile_files(files.build()).build();
                provider.provide_credentials().await
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cloud::credentials::tests::completed;

    fn keys(url: &str, variables: &[(&str, &str)]) -> [String; 2] {
        let environment =
            |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
        let found = find(&mut url.parse().unwrap(), &EnvVars(&environment)).unwrap();
        let Credentials::Aws(provider) = found.0 else { unreachable!() };
        let keys = tokio::runtime::Runtime::new().unwrap().block_on(provider.keys()).unwrap();
        [keys.key_id, keys.secret_key]
    }

    #[test]
    fn a_profile_reads_the_same_however_it_was_saved_and_yields_to_variables_unless_named() {
        let home = tempfile::tempdir().unwrap();
        let (folder, home) = (home.path().join(".aws"), ("HOME", home.path().to_str().unwrap()));
        fs::create_dir(&folder).unwrap();
        let config = "[profile far]\nregion = eu-1\nendpoint_url = http://other:1\nservices = own\n\
                      [services own]\nsts =\n  endpoint_url = http://sts:1\ns3 =\n  endpoint_url = http://h:1/\n";
        fs::write(folder.join("config"), config).unwrap();
        let others = [home, ("AWS_ACCESS_KEY_ID", "other"), ("AWS_SECRET_ACCESS_KEY", "other")];
        for text in [
            "[far]\naws_access_key_id = id\naws_secret_access_key = a#b;c=\n",
            "\u{feff}[far] \r\n# ours\r\n\r\nAWS_ACCESS_KEY_ID=id \r\naws_secret_access_key\t=a#b;c=",
            "[far]\n  aws_access_key_id = id\n  aws_secret_access_key = a#b;c=\n",
        ] {
            fs::write(folder.join("credentials"), text).unwrap();
            let address = completed("s3://b", &[home, ("AWS_PROFILE", "far")]).unwrap();
            assert_eq!(address, "s3://b?endpoint=http%3A%2F%2Fh%3A1&region=eu-1&profile=far");
            assert_eq!(keys(&address, &others), ["id", "a#b;c="]);
        }
        assert_eq!(keys("s3://b", &others), ["other", "other"]);
    }
}
