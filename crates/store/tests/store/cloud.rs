use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use quietio::Interrupt;
use store::{CloudStore, Store};
use testkit::{HttpProxy, ObjectServer, ProxyAction};

use crate::contract::{contents, random_data};
use crate::services::{
    an_upload_that_is_damaged_on_the_way_is_sent_again, keeps_the_contract_over_https,
};

const PREFIX: &str = "a folder/ü";

pub fn connect(url: &str, variables: &[(&str, &str)]) -> CloudStore {
    let environment =
        |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
    CloudStore::new(&url.parse().unwrap(), &environment, Arc::default(), Interrupt::default())
        .unwrap()
}

fn behind_proxy(server: &ObjectServer, settings: &str) -> (CloudStore, HttpProxy) {
    let proxy = HttpProxy::to(server.port());
    (connect(&(server.url(PREFIX, proxy.port()) + settings), &server.credentials()), proxy)
}

/// Runs every contract check, both over HTTPS and through a proxy that fails every fifth request. A server
/// takes seconds to start, so the checks share one server and each uses its own prefix.
fn run_contract_checks(server: &ObjectServer, bundle_variable: &str) {
    let proxy = HttpProxy::to(server.port());
    proxy.fail_every(5);
    for (name, check) in crate::contract::CHECKS {
        println!("{name}");
        check(&connect(
            &server.url(&format!("it's a+b%20/{name}"), proxy.port()),
            &server.credentials(),
        ));
    }
    keeps_the_contract_over_https(server, bundle_variable);
    an_upload_that_is_damaged_on_the_way_is_sent_again(server);
}

#[test]
fn minio_keeps_the_contract_even_when_a_fifth_of_the_requests_fail() {
    run_contract_checks(&ObjectServer::minio(), "AWS_CA_BUNDLE");
}

#[test]
fn azurite_keeps_the_contract_even_when_a_fifth_of_the_requests_fail() {
    run_contract_checks(&ObjectServer::azurite(), "REQUESTS_CA_BUNDLE");
}

fn inject_once(proxy: &HttpProxy, request: &'static str, fate: ProxyAction) {
    let was_injected = AtomicBool::new(false);
    proxy.decide(move |_, line| {
        if line.contains(request) && !was_injected.swap(true, Ordering::SeqCst) {
            fate
        } else {
            ProxyAction::Served
        }
    });
}

#[test]
fn a_write_is_stored_once_whatever_becomes_of_its_first_attempt() {
    let server = ObjectServer::minio();
    let (store, proxy) = behind_proxy(&server, "&timeout=4s");
    let error_with_200 =
        ProxyAction::Answered("200 OK", "<Error><Code>InternalError</Code></Error>");
    let idle =
        ProxyAction::Answered("400 Bad Request", "<Error><Code>RequestTimeout</Code></Error>");
    let conflict = ProxyAction::Answered(
        "409 Conflict",
        "<Error><Code>ConditionalRequestConflict</Code></Error>",
    );
    for (number, fate) in ProxyAction::TRANSIENT_FAILURES
        .into_iter()
        .chain([error_with_200, idle, conflict, ProxyAction::Stalled])
        .enumerate()
    {
        let name = format!("written{number}");
        inject_once(&proxy, "/written", fate);
        assert!(store.put_if_absent(&name, b"first").unwrap(), "{fate:?}");
        inject_once(&proxy, "/written", fate);
        assert!(!store.put_if_absent(&name, b"first").unwrap(), "{fate:?}");
        assert_eq!(contents(&store, &name).unwrap(), b"first");
    }
}

fn lasting_failures_give_an_error_and_never_an_absence(server: &ObjectServer) {
    let not_found = |body| ProxyAction::Answered("404 Not Found", body);
    let (store, proxy) = behind_proxy(server, "&timeout=1s");
    // On a busy machine, a healthy server can miss the short timeout too.
    testkit::wait_until("the server answers in time", || store.put_if_absent("a/b", b"1").is_ok());
    let patient_store = connect(&server.url(PREFIX, proxy.port()), &server.credentials());
    for fate in [
        ProxyAction::TRANSIENT_FAILURES[0],
        not_found("<Error><Code>NoSuchBucket</Code></Error>"),
        not_found("<Error><Code>ContainerNotFound</Code></Error>"),
        not_found("<html>default backend</html>"),
        not_found(""),
    ] {
        proxy.decide(move |_, _| fate);
        let errors = [
            store.open("a/b").err(),
            store.has("a/b").err(),
            store.list("a").err(),
            store.delete("a/b").err(),
            store.put_if_absent("c", b"").err(),
        ];
        assert!(
            errors.iter().all(|error| error.as_ref().is_some_and(|it| !it.is_not_found())),
            "{fate:?}: {errors:?}"
        );
    }
    for page in [
        "<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>",
        "<EnumerationResults><Blobs/></EnumerationResults>",
        "<Error><Code>InternalError</Code></Error>",
    ] {
        let fate = ProxyAction::Answered("200 OK", page);
        proxy.decide(move |_, _| fate);
        assert!(store.list("a").is_err() && store.is_empty().is_err(), "{page}");
        inject_once(&proxy, "list", fate);
        assert_eq!(patient_store.list("a").unwrap().len(), 1, "{page}");
    }
}

#[test]
fn lasting_failures_of_minio_give_an_error_and_never_an_absence() {
    lasting_failures_give_an_error_and_never_an_absence(&ObjectServer::minio());
}

#[test]
fn lasting_failures_of_azurite_give_an_error_and_never_an_absence() {
    lasting_failures_give_an_error_and_never_an_absence(&ObjectServer::azurite());
}

#[test]
fn a_listing_of_several_pages_is_whole_though_one_is_cut_short() {
    let server = ObjectServer::minio();
    let (store, proxy) = behind_proxy(&server, "");
    let names: Vec<_> = (0..1010).map(|number| format!("{number:04}")).collect();
    std::thread::scope(|scope| {
        for share in names.chunks(200) {
            scope.spawn(|| {
                share.iter().for_each(|name| {
                    assert!(store.put_if_absent(&format!("a/{name}"), b"").unwrap())
                })
            });
        }
    });
    inject_once(&proxy, "continuation-token", ProxyAction::CutShort);
    let before = proxy.requests();
    assert!(store.list("a").unwrap().into_iter().map(|object| object.name).eq(names));
    assert!(proxy.requests() - before > 2);
}

#[test]
fn a_prefetched_range_takes_few_requests_however_it_is_read() {
    let server = ObjectServer::minio();
    let ((store, proxy), bytes) = (behind_proxy(&server, ""), random_data(12 << 20));
    store.put_if_absent("a", &bytes).unwrap();
    let before = proxy.requests();
    let object = store.open("a").unwrap();
    let _fetched = object.prefetch(0..object.size());
    for (offset, expected) in (0..).step_by(70_001).zip(bytes.chunks(70_001)) {
        assert!(object.read(offset, expected.len()).unwrap() == expected);
    }
    assert_eq!(proxy.requests() - before, 3);
}

#[test]
fn a_refusal_names_its_cause_and_no_secret() {
    let server = ObjectServer::minio();
    let (proxy, [name, (variable, _)]) = (HttpProxy::to(server.port()), server.credentials());
    let store = connect(&server.url("a", proxy.port()), &[name, (variable, "wrong-secret")]);
    let refusal = store.open("a").err().unwrap().to_string();
    assert!(
        refusal.contains("SignatureDoesNotMatch") && refusal.contains("check the credentials"),
        "{refusal}"
    );

    let leaks_secrets = "<Error><Code>Odd</Code><Message>wrong-secret</Message><CanonicalRequest>token</CanonicalRequest></Error>";
    proxy.decide(move |_, _| ProxyAction::Answered("403 Forbidden", leaks_secrets));
    let refusal = store.list("a").unwrap_err().to_string();
    assert!(refusal.contains("Odd: [hidden]") && !refusal.contains("token"), "{refusal}");
}
