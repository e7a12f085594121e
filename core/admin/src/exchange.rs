//! One request and its response.

use std::io::{self, BufWriter, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use crate::Site;
use crate::digest::Guard;

const HEAD_BYTES: usize = 64 << 10;
const MOST_HEADERS: usize = 100;
/// For the whole request to arrive, and for each step of the response.
const PATIENCE: Duration = Duration::from_secs(10);
/// Closing with bytes unread would reset the connection and could destroy the response on its way.
const FAREWELL: Duration = Duration::from_secs(1);
/// Nothing loads from elsewhere, and no text that found its way into a page could run.
const POLICY: &str = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'";

pub struct Request {
    pub path: String,
    query: Vec<(String, String)>,
}

impl Request {
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.query.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }
}

/// It is made as it is sent. After an error the connection is cut, so a part is never taken for the whole.
pub type Body = Box<dyn Iterator<Item = kvferry_wire::Result<Vec<u8>>>>;

pub struct Response {
    status: u16,
    content_type: &'static str,
    challenge: Option<String>,
    whole: Vec<u8>,
    pieces: Option<Body>,
}

impl Response {
    pub fn new(status: u16, content_type: &'static str, body: impl Into<Vec<u8>>) -> Self {
        Self { status, content_type, challenge: None, whole: body.into(), pieces: None }
    }

    pub fn text(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self::new(status, "text/plain; charset=utf-8", body)
    }

    pub fn json(status: u16, body: impl ToString) -> Self {
        Self::new(status, "application/json", body.to_string())
    }

    pub fn metrics(body: String) -> Self {
        Self::new(200, "text/plain; version=0.0.4; charset=utf-8", body)
    }

    pub fn long_text(pieces: Body) -> Self {
        Self { pieces: Some(pieces), ..Self::text(200, "") }
    }

    fn write(self, out: &mut impl Write, has_body: bool) -> io::Result<()> {
        let Self { status, content_type, challenge, whole, pieces } = self;
        let reason = if status == 200 { "OK" } else { "Refused" };
        write!(out, "HTTP/1.1 {status} {reason}\r\nContent-Type: {content_type}\r\nConnection: close\r\n")?;
        write!(out, "Cache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\n")?;
        write!(out, "Content-Security-Policy: {POLICY}\r\n")?;
        challenge.iter().try_for_each(|challenge| write!(out, "WWW-Authenticate: {challenge}\r\n"))?;
        let Some(pieces) = pieces else {
            write!(out, "Content-Length: {}\r\n\r\n", whole.len())?;
            return out.write_all(if has_body { &whole } else { &[] });
        };
        write!(out, "Transfer-Encoding: chunked\r\n\r\n")?;
        if !has_body {
            return Ok(());
        }
        for piece in pieces.filter(|piece| !piece.as_ref().is_ok_and(Vec::is_empty)) {
            let piece = piece.map_err(io::Error::other)?;
            write!(out, "{:x}\r\n", piece.len())?;
            out.write_all(&piece).and_then(|()| out.write_all(b"\r\n"))?;
        }
        out.write_all(b"0\r\n\r\n")
    }
}

/// An error is the peer's doing, and nobody needs to hear of it.
pub(crate) fn serve(stream: &TcpStream, guard: Option<&Guard>, site: &dyn Site) -> io::Result<()> {
    let (deadline, mut head, mut length) = (Instant::now() + PATIENCE, vec![0; HEAD_BYTES], 0);
    let (response, has_body) = loop {
        length += read_until(stream, &mut head[length..], deadline)?;
        let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
        let mut parsed = httparse::Request::new(&mut headers);
        match parsed.parse(&head[..length]) {
            Ok(status) if status.is_complete() => {
                break (respond(&parsed, guard, site), parsed.method != Some("HEAD"));
            }
            Ok(_) if length < HEAD_BYTES => {}
            Ok(_) => {
                break (Response::text(431, format!("a request can have {HEAD_BYTES} bytes at most")), true);
            }
            Err(cause) => break (Response::text(400, format!("this port speaks HTTP: {cause}")), true),
        }
    };
    stream.set_write_timeout(Some(PATIENCE))?;
    let mut out = BufWriter::new(stream);
    response.write(&mut out, has_body).and_then(|()| out.flush())?;
    stream.shutdown(Shutdown::Write)?;
    let deadline = Instant::now() + FAREWELL;
    while read_until(stream, &mut head, deadline).is_ok() {}
    Ok(())
}

fn read_until(mut stream: &TcpStream, into: &mut [u8], deadline: Instant) -> io::Result<usize> {
    // A timeout of zero is an error.
    stream.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
    Some(stream.read(into)?).filter(|read| *read > 0).ok_or(io::ErrorKind::UnexpectedEof.into())
}

fn respond(parsed: &httparse::Request<'_, '_>, guard: Option<&Guard>, site: &dyn Site) -> Response {
    let (method, target) = (parsed.method.unwrap_or_default(), parsed.path.unwrap_or_default());
    if !matches!(method, "GET" | "HEAD") {
        return Response::text(405, "this port only reads; use GET");
    }
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    if let Some(guard) = guard.filter(|_| site.private_pages().contains(&path)) {
        let header = parsed.headers.iter().find(|header| header.name.eq_ignore_ascii_case("authorization"));
        let authorization = String::from_utf8_lossy(header.map_or(&[], |header| header.value));
        if let Some(challenge) = guard.challenge_for(method, target, &authorization) {
            let refusal =
                Response::text(401, "this needs the cluster token: curl --digest --user kvferry:TOKEN");
            return Response { challenge: Some(challenge), ..refusal };
        }
    }
    let request =
        Request { path: path.into(), query: form_urlencoded::parse(query.as_bytes()).into_owned().collect() };
    site.page(&request)
        .unwrap_or_else(|| Response::text(404, "there is no such page; try /health or /metrics"))
}
