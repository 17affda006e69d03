//! Driving the stand-in for OpenMAMA in `host.c`.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, mpsc};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::{PATIENCE, Process, openmama_bridge, repository};

/// A subscription's inbox has its id and this.
pub const INBOX: usize = 32;

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let built = tempfile::NamedTempFile::new_in(folder).unwrap().into_temp_path();
    let mut compile = Command::new("cc");
    compile.args(["-std=gnu2x", "-Wall", "-Wextra", "-Werror", "-rdynamic", "-o"]).arg(&built);
    Process::spawn(compile.arg(repository("tests/it/openmama/host.c"))).finish().success();
    let program = folder.join("openmama-host");
    built.persist(&program).unwrap();
    program
});

pub struct Host {
    child: Child,
    lines: mpsc::Receiver<String>,
    /// Printed lines that no test has asked for yet.
    pub unread: VecDeque<String>,
}

/// A message that the bridge gave to a subscription.
#[derive(Debug)]
pub struct Received {
    /// Where a request's reply goes, or a dash.
    pub inbox: String,
    /// For a wildcard subscription.
    pub topic: String,
    /// The numbers and strings at the top level, by fid.
    pub fields: BTreeMap<u16, Value>,
}

impl Received {
    /// `MdMsgType`, `MdMsgStatus` and `MdSeqNum`.
    pub fn header(&self) -> [u64; 3] {
        [1, 2, 10].map(|fid| self.fields.get(&fid).and_then(Value::as_u64).unwrap_or(0))
    }
}

impl Host {
    #[track_caller]
    pub fn start(url: &str, more: &[(&str, &str)]) -> Self {
        let (host, status) = Self::try_start(url, more);
        assert_eq!(status, 0, "{:?}", host.unread);
        host
    }

    /// Also gives the status with which the transport was made.
    #[track_caller]
    pub fn try_start(url: &str, more: &[(&str, &str)]) -> (Self, u32) {
        let mut command = Command::new(&*PROGRAM);
        command.arg(openmama_bridge()).stdin(Stdio::piped()).stdout(Stdio::piped());
        for (key, value) in [("url", url)].iter().chain(more) {
            command.arg(format!("mama.tickwell.transport.t.{key}={value}"));
        }
        let mut child = command.spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            output.lines().try_for_each(|line| sender.send(line.ok()?).ok())
        });
        let mut host = Self { child, lines, unread: VecDeque::new() };
        let status = host.line("done ").parse().unwrap();
        (host, status)
    }

    /// Takes the first line that starts so, and gives the rest of it.
    #[track_caller]
    pub fn line(&mut self, start: &str) -> String {
        if let Some(index) = self.unread.iter().position(|line| line.starts_with(start)) {
            return self.unread.remove(index).unwrap().split_off(start.len());
        }
        loop {
            let Ok(mut line) = self.lines.recv_timeout(PATIENCE) else {
                panic!("no line {start:?} after {:#?}", self.unread)
            };
            if line.starts_with(start) {
                return line.split_off(start.len());
            }
            self.unread.push_back(line);
        }
    }

    pub fn has_printed(&self, text: &str) -> bool {
        self.unread.iter().any(|line| line.contains(text))
    }

    /// Gives the command's status.
    #[track_caller]
    pub fn try_run(&mut self, command: &str) -> u32 {
        let line = format!("{command}\n");
        self.child.stdin.as_ref().unwrap().write_all(line.as_bytes()).unwrap();
        self.line("done ").parse().unwrap()
    }

    #[track_caller]
    pub fn run(&mut self, command: &str) {
        assert_eq!(self.try_run(command), 0, "{command}: {:?}", self.unread);
    }

    /// Sends a request about `TEST.<symbol>` from the inbox of subscription `id`.
    #[track_caller]
    pub fn ask(&mut self, id: usize, queue: usize, symbol: &str, kind: u8, purpose: u8) {
        let inbox = INBOX + id;
        let request =
            json!({"MdSubscSymbol": symbol, "MdSubscriptionType": kind, "MdSubscMsgType": purpose});
        self.run(&format!("subscribe {inbox} {queue} basic _INBOX.{} -", fastrand::u64(..)));
        self.run(&format!("send _MD TEST {symbol} {inbox} {request}"));
    }

    /// Subscribes to `TEST.<symbol>` as OpenMAMA does.
    #[track_caller]
    pub fn follow(&mut self, id: usize, queue: usize, symbol: &str) {
        self.run(&format!("subscribe {id} {queue} data TEST {symbol}"));
        self.ask(id, queue, symbol, 0, 0);
    }

    /// Returns once the broker has carried out all that the bridge has sent.
    #[track_caller]
    pub fn flush(&mut self) {
        self.run("subscribe 63 1 basic _INBOX.flush -");
        self.run("send _MDDD FLUSH DATA_DICT 63 {}");
        self.message(63);
        self.run("destroy 63");
    }

    #[track_caller]
    pub fn message(&mut self, id: usize) -> Received {
        let line = self.line(&format!("message {id} "));
        let [inbox, hex, topic] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
        let payload: Vec<u8> = (0..hex.len()).step_by(2).map(byte).collect();
        Received { inbox: inbox.into(), topic: topic.into(), fields: fields_of(&payload) }
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Destroys the transport, and requires a clean exit.
    #[track_caller]
    pub fn finish(mut self) {
        drop(self.child.stdin.take());
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// Takes one AMQP value: its code, and what follows its size and count.
fn take<'a>(bytes: &mut &'a [u8]) -> (u8, &'a [u8]) {
    let code = *bytes.split_off_first().unwrap();
    let width = if code & 0x10 == 0 { 1 } else { 4 };
    let len = match code >> 4 {
        4 => 0,
        fixed @ 5..10 => 1 << (fixed - 5),
        _ => number(bytes.split_off(..width).unwrap()) as usize,
    };
    (code, &bytes.split_off(..len).unwrap()[if code >= 0xc0 { width } else { 0 }..])
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

fn fields_of(qpidmsg: &[u8]) -> BTreeMap<u16, Value> {
    let mut list = qpidmsg.strip_prefix(b"Q\0\x53\x70\x45\0\x53\x73\x45\0\x53\x77").unwrap();
    let mut fields = take(&mut list).1;
    assert!(list.is_empty());
    let mut by_fid = BTreeMap::new();
    while !fields.is_empty() {
        let mut field = take(&mut fields).1;
        let [_name, (_, fid), value] = [(); 3].map(|()| take(&mut field));
        let value = match value {
            (0x82, bits) => f64::from_bits(number(bits)).into(),
            (0xa1, text) => String::from_utf8_lossy(text).into(),
            (0x40..0x90, digits) => number(digits).into(),
            _ => Value::Null,
        };
        by_fid.insert(number(fid) as u16, value);
    }
    by_fid
}
