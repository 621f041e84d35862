//! The real server on a loopback port, in front of a scripted queue, and a client that can misbehave.

#![allow(dead_code, reason = "each test program uses its own part")]

#[path = "script.rs"]
pub mod script;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use forebay_scheduler::Queue;
use forebay_server::Settings;
use forebay_testbed::Case;
use script::Scripted;
use serde_json::Value;

pub const CONTEXT: usize = 8192;
/// Only a test that fails waits this long.
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Server {
    pub queue: Arc<Scripted>,
    pub address: SocketAddr,
    stop: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Server {
    /// Serves DeepSeek V4's format over a vocabulary of single bytes, nearly.
    pub fn start(rules: Value) -> Self {
        Self::with(Settings::default(), rules)
    }

    pub fn with(settings: Settings, rules: Value) -> Self {
        Self::behind(Case::DeepseekV4, settings, rules, |queue| queue)
    }

    /// `wrap` may put another queue in front of the scripted one.
    pub fn behind(
        case: Case,
        settings: Settings,
        rules: Value,
        wrap: impl FnOnce(Arc<dyn Queue>) -> Arc<dyn Queue>,
    ) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (model, queue) = script::scripted(&case.write(folder.path()), CONTEXT, rules);
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let address = listener.local_addr().unwrap();
        let stop = Arc::new(AtomicBool::new(false));
        let (front, stopped) = (wrap(queue.clone()), stop.clone());
        let thread = thread::spawn(move || {
            forebay_server::serve(listener, model, front, settings, || stopped.load(Ordering::SeqCst))
                .unwrap();
        });
        Self { queue, address, stop, thread }
    }

    pub fn stop(&self) {
        self.stop.store(true, Ordering::SeqCst);
    }

    pub fn has_returned(&self) -> bool {
        self.thread.is_finished()
    }

    pub fn connect(&self) -> Client {
        let socket = TcpStream::connect(self.address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_nodelay(true).unwrap();
        Client(BufReader::new(socket))
    }

    /// `target` is a method and a path.
    pub fn ask(&self, target: &str, headers: &[&str], body: impl AsRef<[u8]>) -> Answer {
        let mut client = self.connect();
        client.request(target, headers, body);
        if target.starts_with("HEAD") { client.head() } else { client.answer() }
    }

    pub fn get(&self, path: &str) -> Answer {
        self.ask(&format!("GET {path}"), &[], "")
    }

    pub fn post(&self, path: &str, body: &Value) -> Answer {
        self.ask(&format!("POST {path}"), &[], body.to_string())
    }

    /// Sends a request, and reads nothing yet.
    pub fn begin(&self, path: &str, body: &Value) -> Client {
        let mut client = self.connect();
        client.request(&format!("POST {path}"), &[], body.to_string());
        client
    }

    /// The text of the last prompt that was queued.
    pub fn prompt(&self) -> String {
        self.queue.prompts().pop().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}

pub struct Client(BufReader<TcpStream>);

impl Client {
    pub fn write(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    /// Adds `Host` and `Content-Length`, unless `headers` has its own or is chunked.
    pub fn request(&mut self, target: &str, headers: &[&str], body: impl AsRef<[u8]>) {
        let has = |name| headers.iter().any(|header| header.starts_with(name));
        let mut head = format!("{target} HTTP/1.1\r\n");
        if !has("Host") {
            head += &format!("Host: {}\r\n", self.0.get_ref().peer_addr().unwrap());
        }
        if !has("Content-Length") && !has("Transfer-Encoding") {
            head += &format!("Content-Length: {}\r\n", body.as_ref().len());
        }
        headers.iter().for_each(|header| head += &format!("{header}\r\n"));
        self.write(head + "\r\n");
        self.write(body);
    }

    fn line(&mut self) -> String {
        let mut line = String::new();
        assert!(self.0.read_line(&mut line).unwrap() > 0, "the server closed the connection");
        line.trim_end().into()
    }

    fn text(&mut self, length: usize) -> String {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes).unwrap();
        String::from_utf8(bytes).unwrap()
    }

    /// An answer without its body.
    pub fn head(&mut self) -> Answer {
        let status = self.line()["HTTP/1.1 ".len()..][..3].parse().unwrap();
        let lines = std::iter::repeat_with(|| self.line()).take_while(|line| !line.is_empty());
        Answer { status, headers: lines.collect(), body: String::new() }
    }

    /// The next piece of a stream.
    pub fn chunk(&mut self) -> Option<String> {
        let length = usize::from_str_radix(&self.line(), 16).unwrap();
        let text = self.text(length);
        assert_eq!(self.line(), "");
        (length > 0).then_some(text)
    }

    pub fn finish(&mut self, head: Answer) -> Answer {
        let body = match head.header("content-length") {
            Some(length) => self.text(length.parse().unwrap()),
            None => std::iter::from_fn(|| self.chunk()).collect(),
        };
        Answer { body, ..head }
    }

    pub fn answer(&mut self) -> Answer {
        let head = self.head();
        self.finish(head)
    }

    /// Whether the server closes the connection without another byte.
    pub fn is_closed(&mut self) -> bool {
        self.0.fill_buf().unwrap().is_empty()
    }
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: Vec<String>,
    pub body: String,
}

impl Answer {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    /// The body, which must be JSON and come with this status.
    #[track_caller]
    pub fn json(&self, status: u16) -> Value {
        assert_eq!(
            (self.status, self.header("content-type")),
            (status, Some("application/json")),
            "{self:?}"
        );
        serde_json::from_str(&self.body).unwrap()
    }

    /// The data of a stream's events, without a last `[DONE]`.
    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        let kind = self.header("content-type");
        assert_eq!((self.status, kind), (200, Some("text/event-stream; charset=utf-8")), "{self:?}");
        assert!(self.body.ends_with("\n\n"), "{self:?}");
        let lines = self.body.strip_suffix("data: [DONE]\n\n").unwrap_or(&self.body).lines();
        lines.filter_map(|line| Some(serde_json::from_str(line.strip_prefix("data: ")?).unwrap())).collect()
    }
}

/// An object with more fields, or other values in them.
pub fn with(base: &Value, more: Value) -> Value {
    let mut merged = base.as_object().unwrap().clone();
    merged.extend(more.as_object().unwrap().clone());
    merged.into()
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "the condition never held");
        thread::sleep(Duration::from_millis(5));
    }
}
