//! A measure of the time spent in one turn, taken without reading a clock. A task that has done
//! enough lets go of its locks and its worker.

/// About half a millisecond, in units of about 25 ns.
const ENOUGH: usize = 20_000;

#[derive(Clone, Copy, Debug, Default)]
pub struct Work(usize);

impl Work {
    #[inline]
    pub fn is_enough(self) -> bool {
        self.0 >= ENOUGH
    }

    pub fn add(&mut self, more: Self) {
        self.0 += more.0;
    }

    /// A subscription that was made or ended. It holds up every publisher, so it counts for more
    /// than it takes.
    pub fn add_subscription(&mut self) {
        self.0 += ENOUGH / 256;
    }

    /// Images, routes or sessions that were looked at.
    #[inline]
    pub fn add_lookups(&mut self, count: usize) {
        self.0 += count;
    }

    /// Messages or runs that were each put into a session.
    #[inline]
    pub fn add_deliveries(&mut self, count: usize) {
        self.0 += 2 * count;
    }

    /// Bytes of payload that were encoded.
    #[inline]
    pub fn add_rendered(&mut self, bytes: usize) {
        self.0 += bytes / 16;
    }

    #[inline]
    pub fn add_copied(&mut self, bytes: usize) {
        self.0 += bytes / 256;
    }
}
