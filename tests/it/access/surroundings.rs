//! What the broker shares with the system: its outputs and its file descriptors.

use std::io::{BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Stdio};

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::{Pid, Resource, Rlimit, kill_process, prlimit};
use tempfile::TempDir;

use crate::support::{Broker, Client, PERSISTENT, Signal, tickwell, wait_for, wait_until};

/// `tickwell serve` with outputs of the test's choosing.
struct Served {
    child: Child,
    dir: TempDir,
}

impl Served {
    fn start(stdout: impl Into<Stdio>, stderr: impl Into<Stdio>) -> Self {
        let dir = TempDir::new().unwrap();
        let mut command = tickwell();
        command.current_dir(&dir).arg("serve").stdout(stdout).stderr(stderr);
        command.args(["--set=listen.nats=127.0.0.1:0", "--set=listen.http=127.0.0.1:0"]);
        command.args(["--set=listen.amqp=off", "--config=tickwell.toml"]);
        std::fs::write(dir.path().join("tickwell.toml"), "").unwrap();
        Self { child: command.spawn().unwrap(), dir }
    }

    /// The NATS and HTTP addresses of the ready line.
    fn addresses(&mut self) -> Vec<SocketAddr> {
        let line = BufReader::new(self.child.stdout.take().unwrap()).lines().next();
        let line = line.unwrap().unwrap();
        line.split(' ').filter_map(|word| word.split_once('=')?.1.parse().ok()).collect()
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    fn exit_code(&mut self) -> Option<i32> {
        wait_for("the broker to end", || self.child.try_wait().unwrap()).code()
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// A pipe on which the next write blocks.
fn full_pipe() -> (PipeReader, PipeWriter) {
    let (reader, mut writer) = std::io::pipe().unwrap();
    fcntl_setfl(&writer, OFlags::NONBLOCK).unwrap();
    while writer.write(&[b'\n'; 4096]).is_ok() {}
    fcntl_setfl(&writer, OFlags::empty()).unwrap();
    (reader, writer)
}

fn lines_lost(http: SocketAddr) -> u64 {
    let agent = ureq::config::Config::builder().proxy(None).build().new_agent();
    let mut reply = agent.get(format!("http://{http}/metrics")).call().unwrap();
    let text = reply.body_mut().read_to_string().unwrap();
    let sample = text.lines().find_map(|line| line.strip_prefix("tickwell_log_lines_lost_total "));
    sample.unwrap().parse().unwrap()
}

#[test]
fn a_blocked_log_holds_nothing_and_its_losses_are_counted_and_told() {
    let (unread, stderr) = full_pipe();
    let mut broker = Served::start(Stdio::piped(), stderr);
    let [nats, http] = broker.addresses()[..] else { panic!("two listeners") };
    assert_eq!(lines_lost(http), 0);

    // Each reload logs the bad value, which is the quickest way to a mebibyte of log.
    let settings = format!("log.level = '{}'", "x".repeat(200_000));
    std::fs::write(broker.dir.path().join("tickwell.toml"), settings).unwrap();
    wait_until("a lost line", || {
        broker.signal(Signal::HUP);
        lines_lost(http) > 0
    });
    let mut client = Client::connect(nats);
    client.publish("md.A", r#"{"MdMsgType":"INITIAL","wBidSize":5}"#);
    assert_eq!(client.request("$GET.md.A", "").json()["wBidSize"], 5);

    let mut log = BufReader::new(unread).lines().map(Result::unwrap);
    assert!(log.any(|line| line.contains("lines were lost")));
}

#[test]
fn blocked_outputs_hold_up_neither_a_clean_exit_nor_a_failed_one() {
    for (is_saved, code) in [(true, 0), (false, 1)] {
        let (_unread, stderr) = full_pipe();
        let mut broker = Served::start(Stdio::piped(), stderr);
        let mut client = Client::connect(broker.addresses()[0]);
        client.publish("md.A", r#"{"MdMsgType":"INITIAL"}"#);
        client.flush();
        if !is_saved {
            std::fs::remove_dir_all(broker.dir.path().join("tickwell-data")).unwrap();
        }
        broker.signal(Signal::TERM);
        assert_eq!(broker.exit_code(), Some(code));
    }

    let (_unread, output) = full_pipe();
    let mut broker = Served::start(output.try_clone().unwrap(), output);
    // The signals are handled from before the data directory is made.
    wait_until("the start", || broker.dir.path().join("tickwell-data").exists());
    broker.signal(Signal::TERM);
    assert_eq!(broker.exit_code(), Some(0));
}

#[test]
fn a_crowd_on_every_listener_leaves_the_stores_their_descriptors() {
    let broker = Broker::start("save_interval = '50ms'\nflow.max_connection_buffer_size = '16KiB'");
    let mut feed = broker.client();
    let mut slow = broker.client();
    slow.subscribe("$SUB.window=1.load");
    slow.messages_until_event("start");
    let mut durable = broker.client();
    durable.subscribe("$SUB.durable=d.orders");
    durable.messages_until_event("start");
    let limit = Rlimit { current: Some(128), maximum: Some(128) };
    prlimit(Pid::from_raw(broker.pid() as i32), Resource::Nofile, limit).unwrap();

    let crowd_on = |address| Vec::from_iter((0..130).map(|_| TcpStream::connect(address).unwrap()));
    let mut crowd = crowd_on(broker.nats());
    let refusal = wait_for("a client to be refused", || {
        let mut lines = BufReader::new(TcpStream::connect(broker.nats()).unwrap()).lines();
        lines.next().and_then(|_info| lines.next()?.ok())
    });
    assert!(refusal.contains("Maximum Connections Exceeded"), "{refusal}");
    crowd.extend(crowd_on(broker.amqp()));
    assert!(broker.metric(r#"tickwell_limit_refusals_total{limit="open_files"}"#) > 0.0);
    crowd.extend(crowd_on(broker.http()));
    assert_eq!(BufReader::new(crowd.last().unwrap()).lines().count(), 0, "closed at once");

    for number in 0..200 {
        feed.publish("load", format!("{number:01000}"));
    }
    feed.publish("md.A", r#"{"MdMsgType":"INITIAL"}"#);
    assert_eq!(feed.request_with("orders", PERSISTENT, "buy").json()["ok"], true);
    assert_eq!(durable.message().text(), "buy");
    wait_until("the images to be saved", || broker.data_dir().join("images").exists());
    wait_until("a spill", || {
        feed.request("$TICKWELL.stats", "").json()["counters"]["messages_spilled"] != 0
    });
    for number in 0..200 {
        let message = slow.message();
        assert_eq!(message.text(), format!("{number:01000}"));
        slow.publish(&message.reply.unwrap(), "");
    }
}
