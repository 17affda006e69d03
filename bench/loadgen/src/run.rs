//! One run: joins the subscribers, publishes, and reports.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::cache;
use crate::feed::{self, Feed};
use crate::options::{Options, Pick};
use crate::publisher::{Audience, Publisher};
use crate::subscriber::{Progress, Schedule, Subscriber, Timings};

/// The unit of the times in /proc/PID/stat.
const NS_PER_TICK: u64 = 10_000_000;

pub fn run(options: &Options) -> Result<Value> {
    let feed = &*feed::open(options)?;
    let connections = options.subs + usize::from(options.stall_secs.is_some());
    let watchlists = watchlists(options, feed, connections)?;
    let mut subscribers = Vec::new();
    for index in 0..connections {
        let watchlist = watchlists.as_ref().map(|lists| &lists[index][..]);
        subscribers.push(Subscriber::join(options, feed, watchlist)?);
    }
    if let Some(stalling) = subscribers.get_mut(options.subs) {
        stalling.stall = options.stall_secs.map(Duration::from_secs);
    }
    let progress: Vec<Progress> = (0..connections).map(|_| Progress::default()).collect();
    let is_over = &AtomicBool::new(false);
    let watchers = watchlists.map(|lists| watchers(&lists, feed.subjects().len()));
    let audience = Audience { progress: &progress, prompt: options.subs, watchers, is_over };
    let mut publisher = Publisher::connect(options, feed, audience)?;
    eprintln!("publishing");

    let server_before = options.pid.map(cpu_ns).transpose()?;
    let own_before = cpu_ns(std::process::id())?;
    let start = Instant::now();
    let schedule = options.rate.map(|rate| Schedule { start, rate: rate.get() });
    let publishing_thread = &thread::current();
    let (seconds, timings) = thread::scope(|scope| {
        let mut threads = Vec::new();
        for (subscriber, progress) in subscribers.iter_mut().zip(&progress) {
            let schedule = schedule.filter(|_| subscriber.stall.is_none());
            threads.push(scope.spawn(move || {
                let outcome = subscriber.follow(schedule, progress, publishing_thread, is_over);
                is_over.store(true, SeqCst);
                outcome
            }));
        }
        let published = publisher.publish(schedule);
        let seconds = start.elapsed().as_secs_f64();
        is_over.store(true, SeqCst);
        let outcomes = threads.into_iter().map(|thread| thread.join().expect("no panic"));
        // A subscriber's error comes first, since it is the cause of the publisher's.
        let timings = outcomes.collect::<Result<Vec<Timings>>>()?;
        published.map(|()| (seconds, timings))
    })?;
    let server_after = options.pid.map(cpu_ns).transpose()?;
    let own_ns = cpu_ns(std::process::id())? - own_before;

    let counts: Vec<u64> = progress.iter().map(|each| each.delivered.load(SeqCst)).collect();
    ensure!(counts == publisher.owed, "more was delivered than was published");
    if options.check_cache {
        cache::check(options, feed, publisher.sent)?;
    }
    let delivered: u64 = counts[..options.subs].iter().sum();
    // With no subscriber, the cost is that of each message.
    let per_delivery =
        |ns| ns as f64 / if delivered > 0 { delivered } else { publisher.sent } as f64;
    let server_ns = server_after.zip(server_before).map(|(after, before)| after - before);
    let prompt = &timings[..options.subs];
    let mut latencies: Vec<f32> =
        prompt.iter().flat_map(|each| &each.latencies_us).copied().collect();
    let silence = prompt.iter().map(|each| each.longest_silence).max().unwrap_or_default();
    Ok(json!({
        "sent": publisher.sent,
        "delivered": delivered,
        "delivered_to_stalled": counts.get(options.subs),
        "delivered_per_sec": (delivered as f64 / seconds).round(),
        "server_cpu_ns": server_ns.map(per_delivery),
        "own_cpu_ns": per_delivery(own_ns),
        "p50_us": quantile(&mut latencies, 0.5),
        "p99_us": quantile(&mut latencies, 0.99),
        "worst_us": quantile(&mut latencies, 1.0),
        "longest_silence_ms": silence.as_secs_f64() * 1e3,
    }))
}

/// The subjects of each connection, if they subscribe to single subjects.
fn watchlists(
    options: &Options,
    feed: &dyn Feed,
    connections: usize,
) -> Result<Option<Vec<Vec<usize>>>> {
    let Some(length) = options.watch else { return Ok(None) };
    let subjects = feed.subjects().len();
    ensure!(length.get() <= subjects, "--watch is more than the feed's {subjects} subjects");
    let mut random = fastrand::Rng::with_seed(options.seed);
    let mut scratch = Vec::new();
    let mut watchlist = || {
        let mut picked = BTreeSet::new();
        while picked.len() < length.get() {
            picked.insert(match options.pick {
                Pick::Evenly => random.usize(..subjects),
                Pick::Busy => feed.message(random.u32(..).into(), &mut scratch).subject,
            });
        }
        Vec::from_iter(picked)
    };
    Ok(Some((0..connections).map(|_| watchlist()).collect()))
}

/// By subject, the connections that watch it.
fn watchers(watchlists: &[Vec<usize>], subjects: usize) -> Vec<Vec<usize>> {
    let mut watchers = vec![Vec::new(); subjects];
    for (connection, watchlist) in watchlists.iter().enumerate() {
        for &subject in watchlist {
            watchers[subject].push(connection);
        }
    }
    watchers
}

/// The user and system time of all threads of a process.
fn cpu_ns(pid: u32) -> Result<u64> {
    let path = format!("/proc/{pid}/stat");
    let stat = std::fs::read_to_string(&path).context(path)?;
    // proc_pid_stat(5): the name, in brackets, is field 2, and the two times are 14 and 15.
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    let times = after_name.split_whitespace().skip(11).take(2).map(str::parse::<u64>);
    Ok(times.sum::<Result<u64, _>>()? * NS_PER_TICK)
}

fn quantile(values: &mut [f32], share: f64) -> Option<f32> {
    let place = (values.len().checked_sub(1)? as f64 * share) as usize;
    Some(*values.select_nth_unstable_by(place, f32::total_cmp).1)
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use clap::Parser;

    use super::*;
    use crate::{relay, wire};

    fn through_the_relay(flags: &str) -> Value {
        let listener = TcpListener::bind((wire::HOST, 0)).unwrap();
        let line = format!("run --port {} {flags}", listener.local_addr().unwrap().port());
        let relay = thread::spawn(move || relay::serve(&listener));
        let report = run(&Options::parse_from(line.split(' '))).unwrap();
        relay.join().unwrap().unwrap();
        report
    }

    #[test]
    fn every_subscriber_gets_every_message_of_each_feed() {
        for feed in ["raw", "quotes", "equities", "orders"] {
            let size = "--subjects 20 --updates 500 --count 2000 --secs 600 --window 64";
            let report = through_the_relay(&format!("--feed {feed} --subs 3 {size}"));
            assert_eq!((&report["sent"], &report["delivered"]), (&json!(2000), &json!(6000)));
        }
    }

    #[test]
    fn a_paced_run_sends_all_that_was_due_and_times_it() {
        let report = through_the_relay("--rate 200 --secs 1");
        assert_eq!(report["delivered"], 200);
        assert!(report["worst_us"].as_f64().unwrap() >= report["p50_us"].as_f64().unwrap());
    }
}
