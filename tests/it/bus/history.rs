//! Each node's own history, and what it says of the messages that it may have missed.

use super::proxy::Proxy;
use super::*;
use crate::history::{KEEPS, history, now, option, outline, replay};

#[test]
fn a_node_that_was_cut_off_or_down_says_where_its_history_has_gaps() {
    let server = NatsServer::start();
    let link = Proxy::to(server.address);
    let [a, mut b] = start_nodes([(&*server.url(), KEEPS), (&*link.url(), KEEPS)]);
    let feed = &mut a.client();
    let told = |node: &Broker, question| outline(&history(&mut node.client(), "md.X", question));
    let from = now(&mut b.client());
    feed.publish("md.X", quote(1));
    wait_until("b to have it", || told(&b, json!({})) == "1 end-of-history");

    link.cut();
    wait_until("b to say so at once", || told(&b, json!({})).contains("history-gap"));
    (2..=3).for_each(|seq| feed.publish("md.X", quote(seq)));
    feed.flush();
    link.mend();
    wait_until("b to have a copy", || told(&b, json!({})).ends_with("3 ok end-of-history"));
    wait_until_serving(&b, 2);
    assert_eq!(told(&a, json!({})).replace("history-gap ", ""), "1 2 3 end-of-history");
    let (_, past) = replay(&b, &format!("image,from={}.md.X", option(&from)), "live");
    assert!(
        outline(&past).contains("history-gap") && outline(&past).ends_with("3 ok live"),
        "{}",
        outline(&past)
    );

    let later = wait_for("the gap to end", || {
        let time = now(&mut b.client());
        (told(&b, json!({"from": time})) == "end-of-history").then_some(time)
    });
    b.restart();
    wait_until_serving(&b, 2);
    assert!(told(&b, json!({"from": later})).contains("history-gap"));
    assert_eq!(told(&b, json!({})).matches("history-gap").count(), 2);
}
