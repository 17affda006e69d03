//! Embeds a broker whose cache refuses crossed quotes, and shows one being refused.

use tickwell::{Decision, Message, Plugin, Server};

struct NoCrossedQuotes;

impl Plugin for NoCrossedQuotes {
    fn decide(&self, message: &Message<'_>) -> Decision {
        let prices = message.number("wBidPrice").zip(message.number("wAskPrice"));
        match message.msg_type() {
            _ if prices.is_some_and(|(bid, ask)| bid > ask) => Decision::DiscardAndMarkSuspect,
            Some("INITIAL" | "RECAP") => Decision::Store,
            Some("QUOTE" | "TRADE") => Decision::Merge,
            Some("DELETE") => Decision::Remove,
            _ => Decision::Discard,
        }
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let data_dir = tempfile::tempdir()?;
    let settings = format!(
        r#"
        data_dir = {:?}
        listen = {{ nats = "127.0.0.1:0", amqp = "off", http = "off" }}
        cache.md = {{ subjects = ["md.>"], plugin = "no-crossed-quotes" }}
        "#,
        data_dir.path()
    );
    let server =
        Server::builder(&settings).plugin("no-crossed-quotes", NoCrossedQuotes).start().await?;

    let address = server.nats_address().ok_or("the NATS listener is off")?;
    let client = async_nats::connect(address.to_string()).await?;
    for message in [
        r#"{"MdMsgType":"INITIAL","wBidPrice":100,"wAskPrice":102}"#,
        r#"{"MdMsgType":"QUOTE","wBidPrice":101,"wAskPrice":102}"#,
        r#"{"MdMsgType":"QUOTE","wBidPrice":103,"wAskPrice":102}"#,
    ] {
        client.publish("md.IBM", message.into()).await?;
        let image = client.request("$GET.md.IBM", "".into()).await?;
        let quality = image.headers.as_ref().and_then(|headers| headers.get("Tickwell-Cache"));
        println!("{} {}", quality.ok_or("no header")?, str::from_utf8(&image.payload)?);
    }
    Ok(server.shutdown().await?)
}
