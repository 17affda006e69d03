//! Finding, removing, backing up and weighing the cached images.

use std::collections::{BTreeMap, BinaryHeap};

use base64::prelude::{BASE64_STANDARD, Engine};

use super::Admin;
use super::needle::Needle;
use crate::broker::picture::Renderings;
use crate::broker::refusal::Refusal;
use crate::broker::report::{
    DEFAULT_PAGE, Exported, ImagePage, ImageReport, ImageSearch, MAX_PAGE, PoolReport, PoolsReport,
    Restored,
};
use crate::broker::router::{Asked, Import};
use crate::cache::{Cache, Image, Position, Reason, SavedImage, Serving, best_sizes};
use crate::market::Encoding;
use crate::market::view::View;
use crate::{clock, subject};

const EXPORT_PAGE_BYTES: usize = 256 << 10;

impl Admin {
    /// Walks the caches.
    pub fn images(&self, search: &ImageSearch) -> Result<ImagePage, Refusal> {
        let pattern = search.pattern.as_deref().unwrap_or(">");
        Self::check_pattern(&self.account, pattern)?;
        let (limit, rights) =
            (search.limit.unwrap_or(DEFAULT_PAGE).clamp(1, MAX_PAGE), self.account.rights.load());
        let needle = Needle::new(search.contains.as_deref());
        let after = search.after.as_deref().unwrap_or_default().as_bytes();
        let (mut first, mut total) = (BinaryHeap::<Vec<u8>>::new(), 0);
        let view = View::new(None, None, search.filter.as_deref())
            .map_err(|error| Refusal::BadRequest(error.to_string()))?;
        self.vpn.caches().for_each(|cache, image| {
            let subject = image.subject();
            let matches = (!search.suspect || image.suspicion().is_some())
                && needle.is_in(subject)
                && subject::covers(pattern.as_bytes(), subject)
                && rights.may_hear(subject)
                && image.is_in(&view, cache.dictionary(subject));
            total += u64::from(matches);
            // One more than a page is kept, to know whether another follows.
            if matches
                && subject > after
                && (first.len() <= limit || first.peek().is_some_and(|l| subject < &l[..]))
            {
                first.push(subject.to_vec());
                if first.len() > limit + 1 {
                    first.pop();
                }
            }
        });
        let subjects = first.into_sorted_vec();
        let next = (subjects.len() > limit).then(|| subject::text(&subjects[limit - 1]).into());
        let images = subjects.iter().take(limit).filter_map(|s| self.with_image(s, image_report));
        Ok(ImagePage { images: images.collect(), total, next })
    }

    fn with_image<T>(&self, subject: &[u8], read: impl FnOnce(&Cache, &Image) -> T) -> Option<T> {
        let (locked, slot) = self.vpn.caches().holding(subject)?.lock(subject);
        Some(read(locked.cache, locked.image(slot?)?))
    }

    /// An image as it is served in `format`, and as a view shows it if there is one. An image that
    /// the `raw` plug-in holds may be any bytes.
    pub fn image_in(
        &self,
        view: Option<&View>,
        subject: &str,
        format: Option<Encoding>,
    ) -> Result<Option<Renderings>, Refusal> {
        Self::check_pattern(&self.account, subject)?;
        Ok(self.with_image(subject.as_bytes(), |cache, image| {
            let mut made = Renderings::default();
            made.image_in(view, cache, image, Serving { format, as_recap: false });
            made
        }))
    }

    /// Removes the images that match, as a DELETE would. Walks the caches.
    pub fn delete_images(&self, pattern: &str) -> Result<u64, Refusal> {
        self.require_admin()?;
        Self::check_pattern(&self.account, pattern)?;
        if let Some(remote) = self.vpn.remote.get() {
            // Other nodes are sent patterns, and would delete what is denied to this user too.
            let patterns = self.account.rights.load().audible_part(pattern);
            remote.share_deletion(&patterns.ok_or(Refusal::NotPermitted)?, clock::nanos());
        }
        self.note("delete-images", pattern.into());
        Ok(self.vpn.act_on_images(self.matching(pattern), |router, image| router.remove(image)))
    }

    fn matching<'a>(&self, pattern: &'a str) -> impl Fn(&Cache, &Image) -> bool + use<'a> {
        let rights = self.account.rights.load_full();
        move |_, image| {
            subject::covers(pattern.as_bytes(), image.subject()) && rights.may_hear(image.subject())
        }
    }

    /// Asks the subject's publisher for an image. Returns whether anyone listens for that.
    pub fn recap(&self, subject: &str) -> Result<bool, Refusal> {
        self.require_admin()?;
        if !subject::is_literal(subject.as_bytes()) {
            return Err(Refusal::BadSubject);
        }
        Self::check_pattern(&self.account, subject)?;
        self.note("recap", subject.into());
        let asked = self
            .vpn
            .maintain(clock::now(), |router| router.ask_for_recap(subject.as_bytes(), "admin"));
        Ok(asked != Asked::NobodyListens)
    }

    pub(super) fn export(&self, pattern: &str, from: u64) -> Result<Exported, Refusal> {
        Self::check_pattern(&self.account, pattern)?;
        if from == 0 {
            self.audit_request("backup", pattern)?;
        }
        let mut records = Vec::new();
        let (images, next) = self.vpn.export(
            Position(from),
            EXPORT_PAGE_BYTES,
            self.matching(pattern),
            &mut records,
        );
        Ok(Exported {
            records: BASE64_STANDARD.encode(records),
            images,
            next: next.map(|next| next.0),
        })
    }

    /// Restored images are suspect, as after a restart, and never replace a live one.
    pub(super) fn restore(&self, records: &[u8]) -> Result<Restored, Refusal> {
        self.require_admin()?;
        let images =
            SavedImage::read_all(records).map_err(|bad| Refusal::BadRequest(bad.to_string()))?;
        if !images.iter().all(|image| self.account.rights.load().may_publish(image.subject)) {
            return Err(Refusal::NotPermitted);
        }
        let (how, mut result) =
            (Import { mark: Some(Reason::Crash), replace: false }, Restored::default());
        for image in &images {
            let taken = self.vpn.maintain(clock::now(), |router| router.import(image, how))?;
            *if taken { &mut result.restored } else { &mut result.skipped } += 1;
        }
        self.note("restore-images", result.restored.into());
        Ok(result)
    }

    /// Walks the caches.
    pub fn pools(&self) -> PoolsReport {
        let sizes = self.vpn.resources.pools.sizes();
        let mut pools = sizes.map(|size| PoolReport { size, ..PoolReport::default() });
        let (mut larger, mut histogram) = (PoolReport::default(), BTreeMap::new());
        self.vpn.caches().for_each(|_, image| {
            // One that has shrunk may still be in a larger buffer than its size calls for.
            let held = image.buffer_size() as u64;
            let pool = pools.iter_mut().find(|pool| pool.size == held).unwrap_or(&mut larger);
            pool.images += 1;
            pool.used_bytes += image.len() as u64;
            pool.held_bytes += held;
            *histogram.entry(self.vpn.resources.pools.size_class(image.len())).or_default() += 1;
        });
        let held: u64 = pools.iter().chain([&larger]).map(|pool| pool.held_bytes).sum();
        let best =
            best_sizes(&histogram).map(|best| if best.1 < held { best } else { (sizes, held) });
        let histogram = histogram.into_iter().map(|(size, images)| [size, images]).collect();
        let (best_sizes, best_bytes) = best.unzip();
        PoolsReport { pools: pools.into(), larger, histogram, best_sizes, best_bytes }
    }
}

fn image_report(cache: &Cache, image: &Image) -> ImageReport {
    ImageReport {
        subject: subject::text(image.subject()).into(),
        cache: cache.name.clone(),
        suspect: image.suspicion().map(|reason| reason.name().into()),
        seq: image.seq(),
        age_ms: clock::now().saturating_sub(image.updated),
        bytes: image.footprint() as u64,
        book: image.is_book(),
    }
}
