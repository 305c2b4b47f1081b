//! Each way of getting credentials, against one mock on loopback that plays both the issuer and an empty store.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use testkit::{HttpMessage, HttpMock, Run, Scratch};

use crate::harness::{Invocation, pgquiet};

const LATER: &str = "2099-01-01T00:00:00Z";

struct Cloud {
    mock: HttpMock,
    home: Scratch,
    /// What the store was last shown as proof, and the requests to the issuer.
    seen: Arc<Mutex<(String, Vec<String>)>>,
}

fn issue(request: &HttpMessage) -> HttpMessage {
    let (line, body) = (&request.line, request.text());
    let keys = |id| json!({ "Code": "Success", "AccessKeyId": id, "SecretAccessKey": "s", "Token": "t", "Expiration": LATER });
    let token = |token| json!({ "access_token": token, "token_type": "Bearer", "expires_in": 3600, "expires_on": "4070908800", "issued_token_type": "urn:ietf:params:oauth:token-type:access_token" });
    let assumed = |action, id| {
        let keys = format!(
            "<AccessKeyId>{id}</AccessKeyId><SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken><Expiration>{LATER}</Expiration>"
        );
        HttpMessage::response(
            200,
            format!(
                "<{action}Response><{action}Result><Credentials>{keys}</Credentials></{action}Result></{action}Response>"
            ),
        )
    };
    let answer = match () {
        _ if body.contains("WebIdentityToken=outside-token") => {
            return assumed("AssumeRoleWithWebIdentity", "WEB");
        }
        _ if body.contains("Action=AssumeRole&")
            && request.header("authorization").contains("=BASE/") =>
        {
            return assumed("AssumeRole", "ROLE");
        }
        _ if request.header("x-amz-sso_bearer_token") == "signed-in" => {
            json!({ "roleCredentials": { "accessKeyId": "SSO", "secretAccessKey": "s", "sessionToken": "t", "expiration": 4070908800000_u64 } })
        }
        _ if line.contains("/pod") && request.header("authorization") == "outside-token" => {
            keys("POD")
        }
        _ if line.contains("/latest/api/token") => {
            return HttpMessage::response(200, "session")
                .with_header("x-aws-ec2-metadata-token-ttl-seconds", "21600");
        }
        _ if line.contains("/security-credentials/machine") => keys("MACHINE"),
        _ if line.contains("/security-credentials") => {
            return HttpMessage::response(200, "machine");
        }
        _ if line.contains("/tenant/") && body.contains("client_secret=hush") => token("of-secret"),
        _ if line.contains("/tenant/") && body.contains("client_assertion=outside-token") => {
            token("of-workload")
        }
        _ if line.contains("/identity?") || line.contains("/computeMetadata/") => {
            token("of-machine")
        }
        _ if line.contains("/exchange") && body.contains("subject_token=outside-token") => {
            token("of-federation")
        }
        _ if line.contains("/refresh") && body.contains("renewable") => token("of-user"),
        _ if line.contains(":generateAccessToken")
            && request.header("authorization") == "Bearer of-federation" =>
        {
            json!({ "accessToken": "of-impersonation", "expireTime": LATER })
        }
        _ => return HttpMessage::refusal(403, "AccessDenied"),
    };
    HttpMessage::response(200, answer.to_string())
        .with_header("content-type", "application/json")
        .with_header("metadata-flavor", "Google")
}

impl Cloud {
    fn start() -> Self {
        let seen = Arc::<Mutex<(String, Vec<String>)>>::default();
        let noted = Arc::clone(&seen);
        let mock = HttpMock::start(move |request| {
            if !request.line.contains("/store/") {
                noted.lock().unwrap().1.push(request.line.clone());
                return issue(&request);
            }
            noted.lock().unwrap().0 =
                format!("{} {}", request.line, request.header("authorization"));
            match request.line.contains("prefix=") {
                true => HttpMessage::response(
                    200,
                    "<Page><IsTruncated>false</IsTruncated><Blobs/><NextMarker/></Page>",
                ),
                false => HttpMessage::refusal(404, "NoSuchKey"),
            }
        });
        let cloud = Cloud { mock, home: Scratch::new(), seen };
        cloud.write("token", "outside-token");
        cloud
    }

    fn write(&self, name: &str, text: impl ToString) -> String {
        let path = self.home.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text.to_string()).unwrap();
        path.to_str().unwrap().into()
    }

    /// Every endpoint that a library could ask, the metadata services' included, is the mock, which is also the proxy for any other.
    fn list(&self, scheme: &str, parameters: &str, variables: &[(&str, &str)]) -> Invocation {
        let url = self.mock.url();
        let repo = format!("{scheme}://bucket/main?endpoint={url}/store&{parameters}");
        let endpoints = [
            "AWS_ENDPOINT_URL",
            "AWS_EC2_METADATA_SERVICE_ENDPOINT",
            "AZURE_AUTHORITY_HOST",
            "HTTP_PROXY",
            "HTTPS_PROXY",
        ]
        .map(|it| (it, url.clone()));
        let others = [
            ("IDENTITY_ENDPOINT", format!("{url}/identity")),
            ("GCE_METADATA_HOST", url.replace("http://", "")),
        ];
        let command = pgquiet("list").option("--repo", repo).env("HOME", &*self.home);
        let command = endpoints
            .into_iter()
            .chain(others)
            .fold(command, |it, (name, value)| it.env(name, value));
        variables.iter().fold(command, |it, (name, value)| it.env(name, value))
    }

    #[track_caller]
    fn assert_shows(&self, proof: &str, command: Invocation) {
        *self.seen.lock().unwrap() = Default::default();
        command.fails_with(&["no repository"]);
        let (shown, issued) = self.seen.lock().unwrap().clone();
        assert!(shown.contains(proof) && issued.len() <= 3, "{shown} after {issued:?}");
    }

    #[track_caller]
    fn assert_asks_nobody(&self, command: Invocation) {
        *self.seen.lock().unwrap() = Default::default();
        command.fails_with(&["credentials=instance"]);
        assert_eq!(*self.seen.lock().unwrap(), Default::default());
    }
}

#[test]
fn aws_credentials_are_found_as_its_command_line_finds_them() {
    let cloud = Cloud::start();
    let printed = cloud.write(
        "printed",
        json!({ "Version": 1, "AccessKeyId": "PROGRAM", "SecretAccessKey": "s" }),
    );
    let role = "role_arn = arn:aws:iam::1:role/r";
    cloud.write(
        ".aws/config",
        format!(
            "[profile base]\naws_access_key_id = BASE\naws_secret_access_key = s\n\
         [profile role]\n{role}\nsource_profile = base\n\
         [profile machine]\n{role}\ncredential_source = Ec2InstanceMetadata\n\
         [profile program]\ncredential_process = cat {printed}\n\
         [profile sso]\nsso_session = abc\nsso_account_id = 1\nsso_role_name = r\n\
         [sso-session abc]\nsso_region = us-east-1\nsso_start_url = {}\n",
            cloud.mock.url()
        ),
    );
    // The file is named by the SHA-1 digest of the session's name.
    cloud.write(
        ".aws/sso/cache/a9993e364706816aba3e25717850c26c9cd0d89d.json",
        json!({ "accessToken": "signed-in", "expiresAt": LATER }),
    );
    for (profile, proof) in [("role", "=ROLE/"), ("program", "=PROGRAM/"), ("sso", "=SSO/")] {
        cloud.assert_shows(proof, cloud.list("s3", "", &[("AWS_PROFILE", profile)]));
    }
    let (token, agent) = (cloud.write("token", "outside-token"), cloud.mock.url() + "/pod");
    let web = [("AWS_WEB_IDENTITY_TOKEN_FILE", &*token), ("AWS_ROLE_ARN", "arn:aws:iam::1:role/r")];
    cloud.assert_shows("=WEB/", cloud.list("s3", "", &web));
    let pod = [
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", &*agent),
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", &*token),
    ];
    cloud.assert_shows("=POD/", cloud.list("s3", "", &pod));
    cloud.assert_shows("=MACHINE/", cloud.list("s3", "credentials=instance", &[]));
    cloud.assert_asks_nobody(cloud.list("s3", "", &[]));
    cloud.assert_asks_nobody(cloud.list("s3", "profile=machine", &[]));
}

#[test]
fn azure_credentials_are_found_as_its_tools_find_them() {
    let cloud = Cloud::start();
    let text =
        format!("BlobEndpoint={}/store;SharedAccessSignature=sv=1&sig=a%2Bb", cloud.mock.url());
    cloud.assert_shows(
        "sig=a%2Bb",
        cloud.list("az", "", &[("AZURE_STORAGE_CONNECTION_STRING", &text)]),
    );
    let token = cloud.write("token", "outside-token");
    for (proof, variable) in [
        ("of-secret", ("AZURE_CLIENT_SECRET", "hush")),
        ("of-workload", ("AZURE_FEDERATED_TOKEN_FILE", &*token)),
    ] {
        cloud.assert_shows(
            proof,
            cloud.list(
                "az",
                "account=a",
                &[("AZURE_CLIENT_ID", "c"), ("AZURE_TENANT_ID", "tenant"), variable],
            ),
        );
    }
    cloud.assert_shows("of-machine", cloud.list("az", "account=a&credentials=instance", &[]));
    cloud.assert_asks_nobody(cloud.list("az", "account=a", &[]));

    cloud.write(".azure/azureProfile.json", "{}");
    let answer = json!({ "accessToken": "of-az", "expiresOn": "2099-01-01 00:00:00.000000", "tokenType": "Bearer" });
    let script = cloud.write("az.sh", format!("#!/bin/sh\necho '{answer}'\n"));
    testkit::command("cp").arg(script).arg(cloud.home.join("az")).run();
    fs::set_permissions(cloud.home.join("az"), fs::Permissions::from_mode(0o755)).unwrap();
    cloud.assert_shows(
        "of-az",
        cloud.list("az", "account=a", &[("PATH", cloud.home.to_str().unwrap())]),
    );
}

#[test]
fn google_credentials_are_found_as_its_libraries_find_them() {
    let cloud = Cloud::start();
    let url = cloud.mock.url();
    cloud.assert_asks_nobody(cloud.list("gs", "", &[]));
    let federation = json!({
        "type": "external_account", "audience": "pool", "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": format!("{url}/exchange"), "credential_source": { "file": cloud.home.join("token") },
    });
    let mut impersonation = federation.clone();
    impersonation["service_account_impersonation_url"] =
        json!(format!("{url}/v1/projects/-/serviceAccounts/a@b:generateAccessToken"));
    let user = json!({ "type": "authorized_user", "client_id": "c", "client_secret": "s", "refresh_token": "renewable", "token_uri": format!("{url}/refresh") });
    let key = testkit::command("openssl").args(["genpkey", "-quiet", "-algorithm", "RSA"]).run();
    let account = json!({ "type": "service_account", "client_email": "a@b", "private_key_id": "1", "private_key": key, "project_id": "p" });
    let files: [(&str, Value); 4] = [
        ("of-federation", federation),
        ("of-impersonation", impersonation),
        ("of-user", user),
        ("Bearer eyJ", account),
    ];
    for (proof, file) in files {
        cloud.write(".config/gcloud/application_default_credentials.json", file);
        cloud.assert_shows(proof, cloud.list("gs", "", &[]));
    }
    cloud.assert_shows("of-machine", cloud.list("gs", "credentials=instance", &[]));
}
