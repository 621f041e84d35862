//! `forebay serve`, with real engines.

mod conversation;
mod crowd;
mod handoff;
mod lifetime;

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::JoinHandle;

use serde_json::Value;
use ureq::http::Response;
use ureq::{Agent, Body};

use crate::Place;

const CHAT: &str = "/v1/chat/completions";

/// A running server, which is killed when dropped.
struct Server {
    child: Child,
    url: String,
    agent: Agent,
    key: &'static str,
    log: Option<JoinHandle<String>>,
}

impl Server {
    fn new(place: &Place, flags: &str) -> Self {
        Self::start(place.command(&format!("serve --port 0 --threads 1 {flags}")))
    }

    fn with_key(place: &Place, flags: &str, key: &'static str) -> Self {
        let mut server = Self::new(place, &format!("{flags} --api-key {key}"));
        server.key = key;
        server
    }

    fn start(mut command: Command) -> Self {
        // A console's events go to whole groups.
        #[cfg(windows)]
        std::os::windows::process::CommandExt::creation_flags(
            &mut command,
            windows_sys::Win32::System::Threading::CREATE_NEW_PROCESS_GROUP,
        );
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let (mut stderr, mut log) = (BufReader::new(child.stderr.take().unwrap()), String::new());
        let url = loop {
            assert!(stderr.read_line(&mut log).unwrap() > 0, "{log}");
            if let Some((_, url)) = log.split_once("listening on ") {
                break url.trim().to_owned();
            }
        };
        let log = std::thread::spawn(move || stderr.read_to_string(&mut log).map(|_| log).unwrap());
        let agent = Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
        Self { child, url, agent, key: "none", log: Some(log) }
    }

    fn send(&self, route: &str, body: &Value) -> Response<Body> {
        self.agent
            .post(format!("{}{route}", self.url))
            .header("x-api-key", self.key)
            .send(body.to_string())
            .unwrap()
    }

    #[track_caller]
    fn post(&self, route: &str, body: &Value) -> Value {
        let mut response = self.send(route, body);
        let text = response.body_mut().read_to_string().unwrap();
        assert_eq!(response.status(), 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    /// The data of each event.
    fn stream(&self, route: &str, body: &Value) -> impl Iterator<Item = String> + use<> {
        let mut body = body.clone();
        body["stream"] = true.into();
        let lines = BufReader::new(self.send(route, &body).into_body().into_reader()).lines();
        lines.filter_map(|line| Some(line.unwrap().strip_prefix("data: ")?.to_owned()))
    }

    fn metric(&self, name: &str) -> f64 {
        let text = self
            .agent
            .get(format!("{}/metrics", self.url))
            .header("x-api-key", self.key)
            .call()
            .unwrap()
            .body_mut()
            .read_to_string()
            .unwrap();
        let value = text.lines().find_map(|line| line.strip_prefix(&format!("forebay_{name} ")));
        value.unwrap_or_else(|| panic!("no {name} in {text}")).parse().unwrap()
    }

    #[cfg(windows)]
    fn terminate(&self) {
        use windows_sys::Win32::System::Console::{CTRL_BREAK_EVENT, GenerateConsoleCtrlEvent};
        // SAFETY: it takes only numbers.
        let sent = unsafe { GenerateConsoleCtrlEvent(CTRL_BREAK_EVENT, self.child.id()) };
        assert!(sent != 0, "{}", std::io::Error::last_os_error());
    }

    #[cfg(unix)]
    fn terminate(&self) {
        let kill = format!("kill -TERM {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    fn wait(mut self) -> (ExitStatus, String) {
        (self.child.wait().unwrap(), self.log.take().unwrap().join().unwrap())
    }

    /// Stops it as a service manager does, and returns its log.
    fn stop(self) -> String {
        self.terminate();
        let (status, log) = self.wait();
        assert!(status.success() && !log.contains("panicked"), "{status}: {log}");
        log
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// Each choice's text, calls, logprobs and ending, without the ids that are drawn afresh.
fn outcome(reply: &Value) -> Value {
    let mut choices = reply["choices"].clone();
    for choice in choices.as_array_mut().unwrap() {
        assert!(choice["logprobs"]["content"].as_array().is_some_and(|tokens| !tokens.is_empty()), "{reply}");
        let calls = choice["message"].get_mut("tool_calls").and_then(Value::as_array_mut);
        calls.into_iter().flatten().for_each(|call| call["id"] = Value::Null);
    }
    choices
}

fn cached(reply: &Value) -> usize {
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() as usize
}

fn words(random: &mut fastrand::Rng, letters: usize) -> String {
    (0..letters).map(|_| if random.usize(..6) == 0 { ' ' } else { random.lowercase() }).collect()
}

fn tools() -> Value {
    let parameters = serde_json::json!({
        "type": "object",
        "properties": { "path": { "type": "string", "maxLength": 6 }, "lines": { "enum": [1, 20] } },
        "required": ["path"],
        "additionalProperties": false,
    });
    serde_json::json!([{ "type": "function", "function": { "name": "read", "parameters": parameters } }])
}
