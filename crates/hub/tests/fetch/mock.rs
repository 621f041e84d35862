//! A hub on the loopback interface.

use std::collections::{BTreeMap, HashMap};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use ring::digest::{Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::{Value, json};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const PAGE: usize = 3;

#[derive(Clone, Debug)]
pub struct Request {
    pub path: String,
    pub headers: HashMap<String, String>,
}

pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    /// Sends only so much of the body.
    pub cut: Option<usize>,
    /// Then stays silent until the client leaves.
    pub stall: bool,
}

type Fault = Box<dyn FnMut(&Request, &mut Reply) + Send>;

pub struct State {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    pub requests: Vec<Request>,
    pub fault: Fault,
}

#[derive(Clone)]
pub struct Mock {
    pub port: u16,
    state: Arc<Mutex<State>>,
}

fn hex(algorithm: &'static Algorithm, bytes: &[u8]) -> String {
    digest(algorithm, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn sha256(bytes: &[u8]) -> String {
    hex(&SHA256, bytes)
}

fn is_large(path: &str) -> bool {
    path.ends_with(".safetensors") || path.ends_with(".gguf")
}

impl Request {
    /// The first and the last byte that it asks for.
    pub fn range(&self) -> Option<(usize, usize)> {
        let (from, last) = self.headers.get("range")?["bytes=".len()..].split_once('-').unwrap();
        Some((from.parse().unwrap(), if last.is_empty() { usize::MAX } else { last.parse().unwrap() }))
    }
}

impl Reply {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: Vec::new(), body: body.into(), cut: None, stall: false }
    }

    pub fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    pub fn replace(&mut self, old: &str, new: &str) {
        self.body = String::from_utf8_lossy(&self.body).replace(old, new).into_bytes();
    }
}

impl Mock {
    /// Serves `files` as the repository `o/m`.
    pub fn start(files: BTreeMap<String, Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = State { commit: COMMIT.into(), files, requests: Vec::new(), fault: Box::new(|_, _| {}) };
        let mock = Self { port: listener.local_addr().unwrap().port(), state: Arc::new(Mutex::new(state)) };
        let server = mock.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let server = server.clone();
                std::thread::spawn(move || server.serve(&stream));
            }
        });
        mock
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Alters the replies to paths that contain `part`.
    pub fn fault(&self, part: &'static str, mut alter: impl FnMut(&mut Reply) + Send + 'static) {
        self.state().fault = Box::new(move |request, reply| {
            if request.path.contains(part) {
                alter(reply);
            }
        });
    }

    pub fn heal(&self) {
        self.fault("", |_| {});
    }

    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state().requests)
    }

    fn serve(&self, mut stream: &TcpStream) -> std::io::Result<()> {
        let lines = BufReader::new(stream).lines().map_while(Result::ok);
        let mut lines = lines.take_while(|line| !line.is_empty());
        let Some(first) = lines.next() else { return Ok(()) };
        let path = percent_encoding::percent_decode_str(first.split(' ').nth(1).unwrap()).decode_utf8_lossy();
        let headers =
            lines.filter_map(|line| line.split_once(": ").map(|(k, v)| (k.to_lowercase(), v.into())));
        let request = Request { path: path.into(), headers: headers.collect() };
        self.state().requests.push(request.clone());
        if first.starts_with("CONNECT") {
            stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
            return self.serve(stream);
        }

        let mut reply = self.route(&request);
        (self.state().fault)(&request, &mut reply);
        let mut head = format!("HTTP/1.1 {} X\r\nconnection: close\r\n", reply.status);
        for (name, value) in reply.headers.iter().chain([&("content-length", reply.body.len().to_string())]) {
            head += &format!("{name}: {value}\r\n");
        }
        reply.body.truncate(reply.cut.unwrap_or(usize::MAX));
        stream.write_all(&[head.as_bytes(), b"\r\n", &reply.body].concat())?;
        if reply.stall {
            stream.read_to_end(&mut Vec::new())?;
        }
        Ok(())
    }

    /// Like the real hub, it redirects small files within its host and large ones to another.
    fn route(&self, request: &Request) -> Reply {
        let State { commit, files, .. } = &*self.state();
        let (path, elsewhere) = (request.path.as_str(), format!("http://localhost:{}", self.port));
        let tree = format!("/api/models/o/m/tree/{commit}?recursive=true");
        if path == "/api/models/o/m/revision/main" {
            Reply::new(200, json!({"id": "o/m", "sha": commit}).to_string())
        } else if let Some(query) = path.strip_prefix(&tree) {
            let skip = query.strip_prefix("&cursor=").map_or(0, |cursor| cursor.parse().unwrap());
            let folder = json!({"type": "directory", "oid": COMMIT, "size": 0, "path": "docs"});
            let items = files.iter().skip(skip).take(PAGE).map(|(path, bytes)| item(path, bytes));
            let reply = Reply::new(200, items.chain([folder]).collect::<Value>().to_string());
            let next = format!("<{elsewhere}{tree}&cursor={}>; rel=\"next\"", skip + PAGE);
            if skip + PAGE < files.len() { reply.header("link", next) } else { reply }
        } else if let Some(file) = path.strip_prefix(&format!("/o/m/resolve/{commit}/")) {
            let (status, host) = if is_large(file) { (302, &*elsewhere) } else { (307, "") };
            let file = percent_encoding::utf8_percent_encode(file, percent_encoding::NON_ALPHANUMERIC);
            Reply::new(status, "").header("location", format!("{host}/store/{file}?%2Fo%2Fm=&etag=%22a%22"))
        } else if let Some(bytes) =
            path.strip_prefix("/store/").and_then(|rest| files.get(rest.split_once('?')?.0))
        {
            let Some((from, last)) = request.range() else { return Reply::new(200, &**bytes) };
            let last = last.min(bytes.len() - 1);
            let range = format!("bytes {from}-{last}/{}", bytes.len());
            Reply::new(206, &bytes[from..=last]).header("content-range", range)
        } else {
            Reply::new(404, "")
        }
    }
}

fn item(path: &str, bytes: &[u8]) -> Value {
    let oid = hex(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat());
    let mut item = json!({"type": "file", "path": path, "size": bytes.len(), "oid": oid});
    if is_large(path) {
        item["oid"] = COMMIT.into();
        item["lfs"] = json!({"oid": sha256(bytes), "size": bytes.len(), "pointerSize": 135});
        item["xetHash"] = "ab".repeat(32).into();
    }
    item
}
