//! Headless Chromium, driven through chromedriver by the W3C WebDriver protocol.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{Ipv4Addr, TcpStream},
    path::Path,
    process::{Command, Stdio},
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{PATIENCE, Process, until};

/// Names a folder in which to save screenshots.
const SCREENSHOTS: &str = "DASHBOARD_SCREENSHOTS";

/// The key of an element's id in the protocol.
const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";

pub const ENTER: &str = "\u{e007}";
pub const RIGHT: &str = "\u{e014}";

const FLAGS: [&str; 10] = [
    "--headless",
    // It loads only our own page, and its sandbox cannot start as root or in most containers.
    "--no-sandbox",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--hide-scrollbars",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    // It then ends with its driver.
    "--remote-debugging-pipe",
];

pub struct Browser {
    port: u16,
    session: String,
    _driver: Process,
    _folder: TempDir,
}

impl Browser {
    pub fn start() -> Self {
        let found = Command::new("chromedriver").arg("--version").output();
        found.expect("this test needs Chromium and chromedriver: see .ci/run");
        let (folder, mut command) = (TempDir::new().unwrap(), Command::new("chromedriver"));
        command.arg("--port=0").env("TMPDIR", folder.path()).stdin(Stdio::null());
        let driver = Process::start(&mut command);
        let port = until(|| {
            let said = driver.stdout();
            let rest = said.split_once("successfully on port ").and_then(|it| it.1.split_once('.'));
            rest.and_then(|(port, _)| port.parse().ok()).ok_or(said.clone())
        });
        let wanted = json!({ "capabilities": { "alwaysMatch": {
            "goog:chromeOptions": { "args": FLAGS },
            "goog:loggingPrefs": { "browser": "ALL", "performance": "ALL" },
        }}});
        let opened = exchange(port, "POST /session", &wanted).unwrap();
        let id = opened["sessionId"].as_str().unwrap_or_else(|| panic!("no session: {opened}"));
        let session = format!("/session/{id}");
        let browser = Self { port, session, _driver: driver, _folder: folder };
        browser.resize(1440, 900);
        browser
    }

    pub fn open(&self, url: &str) {
        self.post("url", json!({ "url": url })).unwrap();
    }

    pub fn reload(&self) {
        self.post("refresh", json!({})).unwrap();
    }

    pub fn resize(&self, width: u64, height: u64) {
        let size =
            json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": false });
        let command = json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": size });
        self.post("goog/cdp/execute", command).unwrap();
    }

    /// The body of a function, which finds `argument` in `arguments[0]`.
    pub fn run(&self, script: &str, argument: impl Into<Value>) -> Value {
        self.post("execute/sync", json!({ "script": script, "args": [argument.into()] })).unwrap()
    }

    /// Of each element that matches, as it is rendered.
    pub fn texts(&self, selector: &str) -> Vec<String> {
        let script = "return [...document.querySelectorAll(arguments[0])]
            .map((it) => (it.innerText ?? it.textContent).replace(/\\s+/g, ' ').trim())";
        serde_json::from_value(self.run(script, selector)).unwrap()
    }

    /// Waits until the texts of what matches pass `test`.
    #[track_caller]
    pub fn wait(&self, selector: &str, test: impl Fn(&[String]) -> bool) {
        until(|| match self.texts(selector) {
            texts if test(&texts) => Ok(()),
            texts => Err(format!("{selector} has {texts:?}, in {:?}", self.texts("body"))),
        });
    }

    /// Waits until one element that matches has all of `parts` in its text.
    #[track_caller]
    pub fn shows(&self, selector: &str, parts: &[&str]) {
        self.wait(selector, |all| all.iter().any(|text| parts.iter().all(|it| text.contains(it))));
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        self.act(selector, "click", &json!({}));
    }

    /// Gives the element the focus, and presses keys.
    #[track_caller]
    pub fn press(&self, selector: &str, keys: &str) {
        self.act(selector, "value", &json!({ "text": keys }));
    }

    /// The console's warnings and errors since the last call.
    pub fn complaints(&self) -> Vec<String> {
        let is_complaint = |it: &Value| it["level"] == "SEVERE" || it["level"] == "WARNING";
        let complaints = self.log("browser").into_iter().filter(is_complaint);
        complaints.map(|it| it["message"].as_str().unwrap().to_owned()).collect()
    }

    /// The URLs that were asked for since the last call.
    pub fn requests(&self) -> Vec<String> {
        let urls = self.log("performance").into_iter().filter_map(|entry| {
            let event: Value = serde_json::from_str(entry["message"].as_str()?).ok()?;
            Some(event["message"]["params"]["request"]["url"].as_str()?.to_owned())
        });
        urls.collect()
    }

    /// Saves the whole page, if screenshots are wanted.
    pub fn screenshot(&self, name: &str) {
        let Some(folder) = std::env::var_os(SCREENSHOTS) else { return };
        let size = self.run("return [innerWidth, innerHeight, document.body.scrollHeight]", ());
        let [width, height, whole] = serde_json::from_value::<[u64; 3]>(size).unwrap();
        self.resize(width, whole.max(height));
        let line = format!("GET {}/screenshot", self.session);
        let picture = exchange(self.port, &line, &Value::Null).unwrap();
        std::fs::create_dir_all(&folder).unwrap();
        let file = Path::new(&folder).join(format!("{name}.png"));
        std::fs::write(file, from_base64(picture.as_str().unwrap())).unwrap();
        self.resize(width, height);
    }

    /// Tries again if the page replaces the element meanwhile.
    #[track_caller]
    fn act(&self, selector: &str, action: &str, body: &Value) {
        until(|| {
            let found = self.post("element", json!({ "using": "css selector", "value": selector }));
            let id = found?[ELEMENT].as_str().unwrap().to_owned();
            self.post(&format!("element/{id}/{action}"), body.clone())
        });
    }

    fn log(&self, kind: &str) -> Vec<Value> {
        serde_json::from_value(self.post("se/log", json!({ "type": kind })).unwrap()).unwrap()
    }

    fn post(&self, path: &str, body: Value) -> Result<Value, String> {
        let value = exchange(self.port, &format!("POST {}/{path}", self.session), &body).unwrap();
        match value.get("error") {
            Some(_) => Err(format!("{path}: {}", value["message"])),
            None => Ok(value),
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = exchange(self.port, &format!("DELETE {}", self.session), &Value::Null);
    }
}

fn exchange(port: u16, line: &str, body: &Value) -> io::Result<Value> {
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let body = if body.is_null() { String::new() } else { body.to_string() };
    let head = format!("{line} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {}", body.len());
    stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes())?;
    let (mut answer, mut length) = (BufReader::new(stream), 0);
    for header in answer.by_ref().lines() {
        match header?.to_lowercase().as_str() {
            "" => break,
            header => {
                let stated = header.strip_prefix("content-length:");
                length = stated.and_then(|it| it.trim().parse().ok()).unwrap_or(length);
            }
        }
    }
    let mut body = vec![0; length];
    answer.read_exact(&mut body)?;
    Ok(serde_json::from_slice::<Value>(&body)?["value"].take())
}

fn from_base64(text: &str) -> Vec<u8> {
    const DIGITS: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    let digits: Vec<_> =
        text.bytes().filter_map(|it| DIGITS.iter().position(|d| *d == it)).collect();
    let bytes = digits.chunks(4).flat_map(|group| {
        let bits = group.iter().fold(0, |bits, &digit| (bits << 6) | digit as u32);
        (bits << (6 * (4 - group.len()))).to_be_bytes().into_iter().take(group.len()).skip(1)
    });
    bytes.collect()
}
