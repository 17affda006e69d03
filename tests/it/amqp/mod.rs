//! The AMQP listener, with Qpid Proton, OpenMAMA's recorded bytes and OpenMAMA's own programs.

mod programs;

use std::process::Command;

use crate::support::{Broker, Process, passwd, repository};

pub const PASSWORD: &str = "correct-horse";

/// `feed` may do anything. `desk` may only subscribe to `TEST.IBM` and fetch a dictionary.
pub fn users() -> String {
    let password = format!("password = {:?}", passwd(PASSWORD));
    let rights = r#"subscribe = ["TEST.IBM", "_MDDD.>"]"#;
    format!("[users.feed]\n{password}\n[users.desk]\n{password}\npublish = []\n{rights}")
}

/// Runs one function of a Python file under `tests/it`.
pub fn run_python(file: &str, function: &str, broker: &Broker) {
    start_python(file, function, broker).finish().success();
}

pub fn start_python(file: &str, function: &str, broker: &Broker) -> Process {
    // Debian's Python is the one that sees python3-qpid-proton.
    let mut python = Command::new("/usr/bin/python3");
    python.arg("-B").arg(repository(&format!("tests/it/{file}.py"))).arg(function);
    python.args([broker.amqp(), broker.nats()].map(|address| address.port().to_string()));
    let modules = std::env::join_paths(["", "tests/it/amqp"].map(repository)).unwrap();
    Process::spawn(python.env("PYTHONPATH", modules).env("TEST_PASSWORD", PASSWORD))
}

/// Runs one function of a Python file in this folder against a broker with these settings.
fn scenario(file: &str, name: &str, settings: &str) {
    let broker = Broker::start(settings);
    run_python(&format!("amqp/{file}"), name, &broker);
    assert!(
        !broker.log().contains(PASSWORD) && !broker.log().contains("panicked"),
        "{}",
        broker.log()
    );
}

macro_rules! scenarios {
    ($file:ident { $($name:ident $(: $settings:expr)?,)* }) => {
        mod $file {
            $(#[test]
            fn $name() {
                super::scenario(stringify!($file), stringify!($name), &[$(String::from($settings),)? String::new()].concat());
            })*
        }
    };
}

scenarios!(ordinary {
    a_late_joiner_gets_the_merged_image_and_then_updates,
    a_link_takes_a_view,
    a_durable_keeps_what_was_not_accepted,
    properties_and_replies_cross_to_nats_and_back,
    get_answers_a_request,
    large_messages_are_split_both_ways,
    a_link_without_credit_spills_and_holds_up_no_other: "flow.max_connection_buffer_size = '16KiB'",
    a_drain_is_answered,
    what_cannot_be_served_is_refused_with_a_reason: "limits.max_payload = '64KiB'",
    protons_own_selectors_and_durable_subscriptions_work,
    a_bad_frame_closes_only_its_own_connection,
    a_client_that_wants_heartbeats_gets_them,
    a_durable_that_is_taken_over_is_detached,
    only_a_user_with_the_right_gets_in: crate::amqp::users(),
});

scenarios!(conformance {
    a_message_that_is_given_back_comes_again_on_its_link,
    an_update_that_comes_again_out_of_turn_is_followed_by_the_image,
    a_client_that_never_settles_is_not_held_up,
    the_content_encoding_is_kept,
    a_drain_waits_for_the_sessions_window,
    a_receivers_size_limit_and_settle_mode_are_kept,
    a_bad_target_is_refused_at_its_attach: crate::amqp::users(),
    what_a_source_asks_for_is_honoured_or_refused,
    an_unknown_message_format_is_rejected,
    a_flow_on_an_unattached_handle_ends_only_its_session,
    a_repeated_link_name_is_stolen,
    plain_without_a_first_response_is_challenged: crate::amqp::users(),
});

scenarios!(stock {
    recorded_subscribers_get_the_image_and_then_each_update_once: "cache.md.subjects = ['TEST.>']",
    recorded_snapshots_recaps_and_unknown_symbols_are_answered,
    a_recorded_book_subscriber_gets_a_json_book: "cache.md.subjects = ['TEST.>']",
    a_book_too_deep_for_one_message_comes_in_parts: "cache.md.subjects = ['TEST.>']",
    the_publisher_is_asked_once_and_again_when_it_restarts,
    a_gap_reaches_the_program_as_stale_status_and_then_a_recap,
    an_initial_that_its_updates_overtook_is_followed_by_a_recap,
    a_loss_reaches_the_program_as_stale_status_and_then_a_recap: "cache.md.subjects = ['TEST.>']
         flow = { max_connection_buffer_size = '16KiB', store_message_to_disk = false }",
    every_address_shape_serves_a_subscriber_that_wants_no_initial: "cache.md.subjects = ['TEST.>']",
    an_address_can_ask_for_conflation: "cache.md.subjects = ['TEST.>']",
    a_publisher_on_a_single_address_is_found,
    a_publisher_that_stops_listening_before_its_first_answer_leaves_it_suspect,
    an_image_waits_until_its_subscription_can_be_active: "cache.md.subjects = ['TEST.>']",
    the_members_of_a_group_stay_apart: "cache.md.subjects = ['TEST.>']",
    a_published_dictionary_wins_over_the_file_and_outlives_its_publisher,
    a_source_that_is_not_cached_is_relayed: "cache.md.subjects = ['TEST.>']",
    basic_topics_and_inboxes_cross_to_nats_and_back,
    an_envelope_that_would_stop_a_client_goes_no_further,
    rights_hold_and_passwords_stay_private: crate::amqp::users(),
});
