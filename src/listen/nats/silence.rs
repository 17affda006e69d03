//! Noticing a feed handler that is still connected but no longer runs.

use std::pin::Pin;
use std::time::Duration;

use tokio::time::{Instant, Sleep};

use super::write::Control;
use crate::broker::Client;

/// A publisher is sent a PING after this part of its `publisher_timeout`, and has the rest to answer.
const PING_AFTER_ONE_IN: u32 = 3;

#[derive(Default)]
pub struct Silence {
    /// Kept from wait to wait, because putting off a timer costs less than starting one.
    alarm: Option<Pin<Box<Sleep>>>,
}

impl Silence {
    /// Waits for something that only the peer can bring about, such as more input. If the peer is a
    /// feed and takes longer than `publisher_timeout`, its subjects turn suspect meanwhile.
    pub async fn watch<T>(
        &mut self,
        client: &Client,
        control: &Control<'_>,
        peer: Pin<&mut impl Future<Output = T>>,
    ) -> T {
        tokio::select! {
            biased;
            result = peer => result,
            never = self.keep_time(client, control) => match never {},
        }
    }

    async fn keep_time(
        &mut self,
        client: &Client,
        control: &Control<'_>,
    ) -> std::convert::Infallible {
        let mut next = client.publisher_timeout_above(Duration::ZERO);
        if let Some(shortest) = next {
            let mut waited = shortest / PING_AFTER_ONE_IN;
            self.sleep(waited).await;
            control.send(b"PING\r\n");
            while let Some(timeout) = next {
                self.sleep(timeout - waited).await;
                client.fell_silent(timeout);
                waited = timeout;
                next = client.publisher_timeout_above(timeout);
            }
        }
        std::future::pending().await
    }

    /// Counts from now, so that a broker that was itself stopped leaves the peer its time to answer.
    fn sleep(&mut self, time: Duration) -> Pin<&mut Sleep> {
        let alarm = self.alarm.get_or_insert_with(|| Box::pin(tokio::time::sleep(time)));
        alarm.as_mut().reset(Instant::now() + time);
        alarm.as_mut()
    }
}
