//! Three servers and three nodes under load, with one fault after another.

use std::collections::HashSet;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use super::proxy::Proxy;
use super::*;
use crate::support::Signal;

const SUBJECTS: u64 = 20;
/// An update sets one of this many fields, so a lost one shows for as many numbers.
const FIELDS: u64 = 64;

fn state(seq: u64) -> serde_json::Map<String, Value> {
    let recent = seq.saturating_sub(FIELDS - 1).max(1)..=seq;
    recent.map(|seq| (format!("f{}", seq % FIELDS), seq.into())).collect()
}

fn message(kind: &str, seq: u64) -> String {
    let mut fields = state(seq);
    fields.retain(|_, set_at| kind != "QUOTE" || *set_at == seq);
    fields.extend([("MdMsgType".into(), kind.into()), ("MdSeqNum".into(), seq.into())]);
    Value::Object(fields).to_string()
}

/// The number of a reply marked `ok`, which must be the publisher's state at that number.
#[track_caller]
fn checked(reply: &Message) -> Option<u64> {
    (reply.header("Tickwell-Cache") == Some("ok")).then(|| {
        let Value::Object(mut fields) = reply.json() else { panic!("{reply:?}") };
        let seq = fields["MdSeqNum"].as_u64().unwrap();
        fields.retain(|name, _| !name.starts_with("Md"));
        assert_eq!(fields, state(seq), "{reply:?}");
        seq
    })
}

#[derive(Default)]
struct Run {
    seq: AtomicU64,
    good_replies: AtomicU64,
    quiet: AtomicBool,
    over: AtomicBool,
}

impl Run {
    /// Even subjects go through the first client and odd ones through the second.
    fn publish(&self, mut feeds: [Client; 2]) {
        feeds.iter_mut().for_each(|feed| _ = feed.subscribe("$RECAP.md.>"));
        while !self.over.load(Relaxed) {
            let is_quiet = self.quiet.load(Relaxed);
            let seq = self.seq.load(Relaxed) + u64::from(!is_quiet);
            for (side, feed) in (0..).zip(&mut feeds) {
                for subject in (0..SUBJECTS).filter(|n| n % 2 == side && !is_quiet) {
                    let kind = if seq == 1 { "INITIAL" } else { "QUOTE" };
                    feed.publish(&format!("md.{subject}"), message(kind, seq));
                }
                for request in feed.drain() {
                    let subject: u64 = request.subject["$RECAP.md.".len()..].parse().unwrap();
                    if subject % 2 == side {
                        feed.publish(&format!("md.{subject}"), message("RECAP", seq));
                    }
                }
            }
            self.seq.store(seq, Relaxed);
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    fn ask(&self, mut client: Client) {
        client.subscribe("answers.*");
        let mut answered = HashSet::new();
        for number in (0..).take_while(|_| !self.over.load(Relaxed)) {
            let (request, inbox) =
                (format!("$GET.md.{}", number % SUBJECTS), format!("answers.{number}"));
            client.publish_with(&request, Some(&inbox), &[], "");
            for reply in client.drain() {
                assert!(answered.insert(reply.subject.clone()), "answered twice: {reply:?}");
                self.good_replies.fetch_add(checked(&reply).is_some().into(), Relaxed);
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    #[track_caller]
    fn wait_for_good_replies(&self) {
        let enough = self.good_replies.load(Relaxed) + 100;
        wait_until("good replies", || self.good_replies.load(Relaxed) >= enough);
    }

    /// Waits until a node has every subject `ok`, at the feed's present number or later.
    #[track_caller]
    fn wait_until_right(&self, node: &Broker, name: &str) {
        let seq = self.seq.load(Relaxed);
        wait_until(&format!("{name} to be right"), || {
            let (images, _) = gather(&mut node.client(), name, "");
            images.iter().filter_map(checked).filter(|&at| at >= seq).count() as u64 == SUBJECTS
        });
    }
}

#[test]
fn every_reply_marked_ok_is_the_publishers_state_whatever_fails() {
    survive_faults("");
}

#[test]
fn that_holds_without_help_from_the_feeds_numbers() {
    survive_faults("[cache.md]\ncheck_sequence = false");
}

fn survive_faults(settings: &str) {
    let first = start_server(&[]);
    let second = start_server(&[first.route_address()]);
    let mut third = start_server(&[first.route_address(), second.route_address()]);
    let links = [Proxy::to(first.address), Proxy::to(second.address)];
    let [a, mut b, mut c] = start_nodes([
        (&links[0].url(), settings),
        (&links[1].url(), settings),
        (&third.url(), settings),
    ]);
    let run = &Run::default();
    std::thread::scope(|scope| {
        let _ending = Ending(&run.over);
        let feeds = [a.client(), first.client()];
        scope.spawn(move || run.publish(feeds));
        for asker in [a.client(), second.client()] {
            scope.spawn(move || run.ask(asker));
        }
        run.wait_for_good_replies();

        b.kill();
        run.wait_for_good_replies();
        b.restart();
        run.wait_until_right(&b, "b");

        c.signal(Signal::STOP);
        wait_until("c to be silent", || instances(&a)[2]["state"] == "silent");
        c.signal(Signal::CONT);
        run.wait_until_right(&c, "c");

        links[1].swallow();
        wait_for_image(&mut b.client(), "md.1", "suspect", None);
        links[1].mend();
        run.wait_until_right(&b, "b");

        links[0].swallow();
        wait_until("an update to be lost", || links[0].has_swallowed("HPUB md."));
        links[0].mend();
        run.wait_until_right(&b, "b");

        third.process.kill();
        wait_for_image(&mut c.client(), "md.0", "suspect", None);
        run.wait_for_good_replies();
        c.configure(&format!(
            "name = \"c\"\n[bus]\nservers = [{:?}, {:?}]\n{settings}",
            third.url(),
            first.url()
        ));
        c.restart();
        run.wait_until_right(&c, "c");

        run.quiet.store(true, Relaxed);
        run.wait_for_good_replies();
        for (node, name) in [(&a, "a"), (&b, "b"), (&c, "c")] {
            run.wait_until_right(node, name);
        }
    });
}
