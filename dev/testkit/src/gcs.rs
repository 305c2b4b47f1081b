//! What fake-gcs-server lacks of Google Cloud Storage's XML API. It has reads and deletions, but takes uploads only
//! through the JSON API, and leaves out the end of a listing and the code of a missing object.

use crate::{BUCKET, HttpMessage};

pub(crate) fn answer(request: HttpMessage, port: u16) -> HttpMessage {
    let mut words = request.line.split(' ');
    let (method, target) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    let request = request.clone().with_header("host", format!("127.0.0.1:{port}"));
    let mut response = match (method, target.strip_prefix(&format!("/{BUCKET}/"))) {
        ("PUT", Some(name)) => upload(&request, name).forward(port),
        ("DELETE", Some(name)) => HttpMessage {
            line: format!("DELETE /storage/v1/b/{BUCKET}/o/{} HTTP/1.1", name.replace('/', "%2F")),
            ..request.clone()
        }
        .forward(port),
        _ => request.forward(port),
    };
    if response.line.contains(" 404") {
        return HttpMessage::refusal(404, "NoSuchKey");
    } else if target.contains("list-type=2") {
        response.body = response
            .text()
            .replace("</ListBucketResult>", "<IsTruncated>false</IsTruncated></ListBucketResult>")
            .into();
    } else if method == "PUT" {
        response = response.with_header("etag", "\"stored\"");
    }
    response
}

fn upload(request: &HttpMessage, name: &str) -> HttpMessage {
    let condition = if request.header("x-goog-if-generation-match") == "0" {
        "&ifGenerationMatch=0"
    } else {
        ""
    };
    let metadata = serde_json::json!({ "metadata": { "pgquietwriter": request.header("x-goog-meta-pgquietwriter") } });
    let head = format!(
        "--cut-here\r\nContent-Type: application/json\r\n\r\n{metadata}\r\n--cut-here\r\nContent-Type: application/octet-stream\r\n\r\n"
    );
    HttpMessage {
        line: format!(
            "POST /upload/storage/v1/b/{BUCKET}/o?uploadType=multipart&name={name}{condition} HTTP/1.1"
        ),
        headers: [
            ("host".into(), request.header("host").into()),
            ("content-type".into(), "multipart/related; boundary=cut-here".into()),
        ]
        .into(),
        body: [head.as_bytes(), &request.body, b"\r\n--cut-here--\r\n"].concat(),
    }
}
