//! JMS programs. Each runs with the real Apache Qpid JMS client if `QPID_JMS_LIB` names its jars,
//! and always as a replay of the same conversation with Proton.

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use crate::amqp::{PASSWORD, run_python};
use crate::bus::replicated::with_a_node;
use crate::support::{Broker, Process, repository};

/// The client's jars and the compiled programs. `QPID_JMS_LIB` is a folder of jars, or a class path.
static CLASS_PATH: LazyLock<String> = LazyLock::new(|| {
    let jars = std::env::var("QPID_JMS_LIB").expect("QPID_JMS_LIB is set");
    let jars = if Path::new(&jars).is_dir() { format!("{jars}:{jars}/*") } else { jars };
    let classes = concat!(env!("CARGO_TARGET_TMPDIR"), "/jms");
    let programs = std::fs::read_dir(repository("tests/it/jms/programs")).unwrap();
    let mut javac = Command::new("javac");
    javac.args(["-Xlint:all,-path,-classfile", "-Werror", "-cp", &jars, "-d", classes]);
    javac
        .args(programs.map(|file| file.unwrap().path()))
        .arg(repository("examples/jms/Orders.java"));
    Process::spawn(&mut javac).finish().success();
    format!("{classes}:{jars}")
});

fn run_java(class: &str, method: &str, broker: &Broker) {
    let mut java = Command::new("java");
    java.args(["-XX:TieredStopAtLevel=1", "-cp", &CLASS_PATH, "Program", class, method]);
    java.args([broker.amqp(), broker.nats()].map(|address| address.port().to_string()));
    Process::spawn(java.env("TEST_PASSWORD", PASSWORD)).finish().success();
}

fn replay(class: &str, function: &str, broker: &Broker) {
    run_python(&format!("jms/replay/{}", class.to_lowercase()), function, broker);
}

type Run = fn(&str, &str, &Broker);

/// A program with a crash in its name has a second part, which runs after the broker is killed.
fn check(run: Run, class: &str, name: &str, broker: &mut Broker) {
    run(class, name, broker);
    if name.contains("crash") {
        broker.kill();
        broker.restart();
        run(class, &format!("{name}_afterwards"), broker);
    }
    assert!(!broker.log().contains("panicked"), "{}", broker.log());
}

fn alone(run: Run, class: &str, name: &str, settings: &str) {
    check(run, class, name, &mut Broker::start(settings));
}

fn replicated(run: Run, class: &str, name: &str, settings: &str) {
    with_a_node(settings, |node| check(run, class, name, node));
}

/// Each program becomes two tests for each of the places where it is to run.
macro_rules! programs {
    ($module:ident in $places:tt: $($class:ident { $($name:ident $(: $settings:expr)?,)* })*) => {
        mod $module {
            $($(programs!(@one $class, $name, $places $(, $settings)?);)*)*
        }
    };
    (@one $class:ident, $name:ident, [$($place:ident),*] $(, $settings:expr)?) => {
        mod $name {
            fn settings() -> String {
                [$(String::from($settings),)? String::new()].concat()
            }

            $(mod $place {
                use crate::jms;

                #[test]
                #[ignore = "needs QPID_JMS_LIB"]
                fn real_client() {
                    jms::$place(jms::run_java, stringify!($class), stringify!($name), &super::settings());
                }

                #[test]
                fn replay() {
                    jms::$place(jms::replay, stringify!($class), stringify!($name), &super::settings());
                }
            })*
        }
    };
}

programs! {
    anywhere in [alone, replicated]:
    Messages {
        all_six_types_arrive_as_sent,
        header_fields_and_typed_properties_arrive_as_sent,
        json_from_nats_is_text_and_can_be_answered,
        a_map_message_is_market_data,
        a_priority_reorders_nothing_and_an_expired_message_stays_away,
        what_is_not_honoured_is_refused,
        rights_hold_for_topics_and_queues: crate::amqp::users(),
    }
    Topics {
        no_local_leaves_out_the_connections_own_messages,
        a_durable_keeps_messages_across_a_crash,
        unsubscribing_or_another_selector_starts_a_durable_afresh,
        a_shared_subscription_gives_each_message_to_one_and_ends_with_the_last,
        a_shared_durable_waits_for_its_members,
        a_client_id_is_one_connections,
        a_slow_consumer_gets_everything_from_its_disk_queue: "flow.MaxConnectionBufferSize = 16384",
        dups_ok_acknowledges_in_batches: "flow.DupsOkBatchSize = 3",
    }
    Queues {
        each_message_goes_to_one_consumer,
        a_browser_takes_nothing,
        temporary_destinations_carry_replies_and_end_with_their_connection,
        what_a_client_did_not_acknowledge_comes_again,
        closing_a_consumer_does_not_mark_what_it_only_fetched_ahead,
        a_message_that_always_fails_ends_in_the_dead_queue,
    }
}

programs! {
    on_one_node in [alone]:
    Topics {
        selectors_choose_on_topics_durables_and_queues,
    }
    Transactions {
        sends_wait_for_the_commit,
        a_rollback_delivers_again_in_order,
        a_crash_leaves_no_transaction_half_done,
        a_refused_send_fails_the_commit,
    }
}

programs! {
    on_a_bus in [replicated]:
    Transactions {
        transactions_and_selectors_on_replicated_queues_are_refused,
    }
}

#[test]
#[ignore = "needs QPID_JMS_LIB"]
fn real_client_runs_the_manuals_example() {
    let broker = Broker::start("");
    let properties = std::fs::read_to_string(repository("examples/jms/jndi.properties")).unwrap();
    let properties = properties.replace("127.0.0.1:5672", &broker.amqp().to_string());
    std::fs::write(broker.dir().join("jndi.properties"), properties).unwrap();
    let mut java = Command::new("java");
    java.args(["-cp", &format!("{}:{}", broker.dir().display(), *CLASS_PATH), "Orders"]);
    assert_eq!(Process::spawn(&mut java).finish().success(), "filled IBM\n");
}
