//! What differs between the services: TLS, checksums, regions, encryption, and conditional writes.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use store::{ConditionalWrites, Store};
use testkit::{Authority, HttpMessage, HttpMock, KMS_KEY, ObjectServer};

use crate::cloud::connect;
use crate::contract::{CHECKS, contents, random_data};

/// Runs the contract's checks over HTTPS, where `variable` names the private authority.
pub fn keeps_the_contract_over_https(server: &ObjectServer, variable: &str) {
    let authority = Authority::generate();
    let (front, bundle) = (server.behind_tls(&authority), authority.bundle());
    let url = |folder| server.url(folder, front.port()).replace("http:", "https:");
    let refusal = connect(&url("a"), &server.credentials()).list("").unwrap_err().to_string();
    assert!(refusal.contains("private certificate authority"), "{refusal}");
    let variables = [&server.credentials()[..], &[(variable, bundle.to_str().unwrap())]].concat();
    for (name, check) in CHECKS {
        println!("{name}");
        check(&connect(&url(name), &variables));
    }
}

#[test]
#[ignore = "needs fake-gcs-server"]
fn fake_gcs_server_keeps_the_contract_over_https() {
    keeps_the_contract_over_https(&ObjectServer::fake_gcs(), "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE");
}

/// The service itself must notice that a byte has changed on the way.
pub fn an_upload_that_is_damaged_on_the_way_is_sent_again(server: &ObjectServer) {
    let (port, attempts) = (server.port(), Arc::new(AtomicU32::new(0)));
    let counted = Arc::clone(&attempts);
    let mock = HttpMock::start(move |mut request| {
        if request.body == b"intact" && counted.fetch_add(1, Ordering::SeqCst) == 0 {
            request.body = b"broken".into();
        }
        let response = request.forward(port);
        // Azurite has a code of its own for Azure's Md5Mismatch.
        if response.text().contains("contentMD5") {
            HttpMessage::refusal(400, "Md5Mismatch")
        } else {
            response
        }
    });
    let store = connect(&server.url("damaged", mock.port()), &server.credentials());
    assert!(store.put_if_absent("a", b"intact").unwrap());
    assert_eq!(
        (contents(&store, "a").unwrap(), attempts.load(Ordering::SeqCst)),
        (b"intact".into(), 2)
    );
}

#[test]
fn uploads_have_their_key_and_class_and_find_the_region_and_retries_are_signed_afresh() {
    let server = ObjectServer::minio();
    let (port, dates, is_slowed) =
        (server.port(), Arc::new(Mutex::new(Vec::new())), AtomicBool::new(false));
    let seen = Arc::clone(&dates);
    let mock = HttpMock::start(move |request| {
        if !request.header("authorization").contains("/far-north-1/") {
            return HttpMessage::refusal(400, "AuthorizationHeaderMalformed")
                .with_header("x-amz-bucket-region", "far-north-1");
        } else if request.line.starts_with("PUT /backups/main/large") {
            seen.lock().unwrap().push(request.header("x-amz-date").to_owned());
            if !is_slowed.swap(true, Ordering::SeqCst) {
                return HttpMessage::refusal(400, "KMS.ThrottlingException")
                    .with_header("retry-after", "1");
            }
        }
        request.forward(port)
    });
    let url = server.url("main", mock.port())
        + &format!("&kms-key={KMS_KEY}&storage-class=reduced-redundancy");
    let store = connect(&url, &server.credentials());
    assert!(store.put_if_absent("large", &random_data(200 << 10)).unwrap());
    assert!(contents(&store, "large") == Some(random_data(200 << 10)));
    assert!(matches!(&dates.lock().unwrap()[..], [first, second] if first < second));
    let described = server.mc("stat --json store/backups/main/large");
    assert!(described.contains(KMS_KEY) && described.contains("REDUCED_REDUNDANCY"), "{described}");
}

#[test]
fn a_store_whose_conditional_writes_fall_short_is_found_out_and_overwrites_nothing() {
    let server = ObjectServer::minio();
    let port = server.port();
    let refusing = HttpMock::start(move |request| match request.header("if-none-match") {
        "" => request.forward(port),
        _ => HttpMessage::refusal(501, "NotImplemented"),
    });
    // MinIO checks the header together with the signature, so these two keep the objects themselves.
    let keeping = |pause: Option<Duration>| {
        let objects = Mutex::new(std::collections::HashMap::<String, HttpMessage>::new());
        HttpMock::start(move |request| {
            let name = request.line.split(' ').nth(1).unwrap().to_owned();
            let known = objects.lock().unwrap().get(&name).cloned();
            match (request.line.starts_with("PUT"), known) {
                (false, known) => known.unwrap_or(HttpMessage::refusal(404, "NoSuchKey")),
                (true, Some(_)) if pause.is_some() => {
                    HttpMessage::refusal(412, "PreconditionFailed")
                }
                (true, _) => {
                    std::thread::sleep(pause.unwrap_or_default());
                    let stored = HttpMessage { line: "HTTP/1.1 200 OK".into(), ..request }
                        .with_header("etag", "1");
                    objects.lock().unwrap().insert(
                        name,
                        stored.with_header("last-modified", "Thu, 01 Jan 2026 00:00:00 GMT"),
                    );
                    HttpMessage::response(200, "").with_header("etag", "1")
                }
            }
        })
    };
    for (mock, expected) in [
        (refusing, ConditionalWrites::Refused),
        (keeping(None), ConditionalWrites::Unreliable),
        (keeping(Some(Duration::from_millis(500))), ConditionalWrites::Unreliable),
    ] {
        let [first, second] =
            [(); 2].map(|()| connect(&server.url("main", mock.port()), &server.credentials()));
        assert!(first.put_if_absent("a", b"first").unwrap());
        assert!(!second.put_if_absent("a", b"other").unwrap());
        assert_eq!(second.fetch("a").unwrap().read(0, 9).unwrap(), b"first");
        assert_eq!([&first, &second].map(|it| it.conditional_writes().unwrap()), [expected; 2]);
    }
    let direct = connect(&server.url("direct", port), &server.credentials());
    assert_eq!(direct.conditional_writes().unwrap(), ConditionalWrites::Atomic);
    assert!(direct.is_empty().unwrap());

    // Credentials that may only create are denied a name that is taken, as Azure's are.
    let creating = HttpMock::start(move |request| match request.forward(port) {
        response if response.line.contains(" 412") => {
            HttpMessage::refusal(403, "UnauthorizedBlobOverwrite")
        }
        response => response,
    });
    let store = connect(&server.url("direct", creating.port()), &server.credentials());
    assert!(
        store.put_if_absent("a", b"first").unwrap() && !store.put_if_absent("a", b"other").unwrap()
    );
}

#[test]
fn a_slow_upload_is_not_taken_for_a_stalled_one() {
    let server = ObjectServer::minio();
    let link = testkit::Link { bytes_per_second: Some(12 << 20), ..Default::default() };
    let port = server.port();
    let proxy = testkit::Proxy::choosing(move |_| port, link);
    let store = connect(&(server.url("main", proxy.port()) + "&timeout=8s"), &server.credentials());
    assert!(store.put_if_absent("a", &vec![0; 64 << 20]).unwrap());
}
