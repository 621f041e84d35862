//! One layer's experts: the device runs the hits, and shares the misses with the processor.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use forebay_device::{Assignment, Error, VramAssignment, VramSlot};
use forebay_eviction::ExpertId;
use forebay_program::{BankId, Value};

use super::split::Processor;
use super::{Fault, HORIZON, Vram, priority, work};
use crate::{Cache, Wave};

/// The most uploads that one wave waits for.
const WAVE: usize = 8;

/// An upload into a slot waits for the wave that last read it. So a slot is not refilled before this
/// many other uploads, and that is also how many experts a long step displaces with worse ones.
const WINDOW: usize = 32;

/// Even an upload that nothing waits for takes this share of its time from the processor's reads.
const CONTENTION: f64 = 0.25;

/// The work of a request on its way into the device's queue. Uploads go first, since the link is
/// the slowest part.
struct Queue {
    bank: usize,
    node: usize,
    hits: Vec<VramAssignment>,
    /// Uploaded, and in no wave yet.
    uploaded: Vec<VramAssignment>,
    /// Uploaded and in a wave, oldest first. They are held.
    window: VecDeque<ExpertId>,
    /// The others that are held.
    kept: Vec<ExpertId>,
    /// When the last upload that this request needs will be done.
    uploaded_at: f64,
}

impl Vram {
    /// Serves the request at the start of `nodes`, whose `Experts` op is at their end. The nodes
    /// before them must have been queued. `progress` is called between waves.
    pub fn request<E: Fault>(
        &mut self,
        cache: &mut Cache,
        BankId(bank): BankId,
        ids: Value,
        nodes: Range<usize>,
        progress: &mut dyn FnMut() -> Result<(), E>,
    ) -> Result<(), E> {
        // The device works on these while the host decides.
        self.device.run(nodes.clone())?;
        self.learn(cache);
        bytemuck::cast_slice::<_, u32>(self.device.read(ids)?).clone_into(&mut self.ids);
        let long = self.is_long(cache, bank);
        self.link.requested(long, self.rows);
        self.link.correct(self.device.retire(false)?);
        (self.unseen, self.table.reached) = (Some(bank), long.then_some(bank));
        if long {
            // Here the delay is nothing, and the step says much about which uploads should stay.
            self.learn(cache);
        }

        let ids = std::mem::take(&mut self.ids);
        let result = self.serve(cache, bank, &ids, nodes.end, progress);
        self.ids = ids;
        if result.is_err() {
            self.learn(cache);
        }
        result
    }

    fn serve<E: Fault>(
        &mut self,
        cache: &mut Cache,
        bank: usize,
        ids: &[u32],
        node: usize,
        progress: &mut dyn FnMut() -> Result<(), E>,
    ) -> Result<(), E> {
        let mut queue = self.take_hits(cache, bank, ids, node);
        let mut fetch = cache.fetch(bank, ids);
        let (mut misses, mut last) = (fetch.take_ready(), false);
        while !last {
            let id = |miss: &Assignment| ExpertId { bank, expert: ids[miss.choices[0] as usize] as usize };
            let misses_by_id = misses.drain(..).map(|miss| (id(&miss), miss)).collect();
            let left = self.upload_share(fetch.cache, &mut queue, misses_by_id)?;
            self.flush(fetch.cache, &mut queue)?;
            self.promote(fetch.cache, &mut queue, &left)?;
            last = fetch.is_done();
            if last {
                self.upload_likely(fetch.cache, bank + 1, &mut |vram, cache| {
                    queue.window.pop_front().into_iter().for_each(|id| vram.table.release(cache, id));
                })?;
            }
            self.compute(fetch.cache, &queue, left)?;
            progress()?;
            if !last {
                self.link.correct(self.device.retire(false)?);
                match fetch.wave()? {
                    Wave::Ready(wave) => misses = wave,
                    Wave::Starved => _ = self.device.retire(true)?,
                    Wave::Done => break,
                }
            }
        }
        self.link.served(queue.uploaded_at);
        Ok(())
    }

    fn assign(&mut self, id: ExpertId, choices: usize) -> Option<VramAssignment> {
        self.table.hold(id);
        self.table.lease(id).map(|slot| VramAssignment { expert: id.expert, slot: slot.clone(), choices })
    }

    /// Holds the request's experts that the device has, or is getting.
    fn take_hits(&mut self, cache: &mut Cache, bank: usize, ids: &[u32], node: usize) -> Queue {
        let mut queue = Queue {
            bank,
            node,
            hits: Vec::new(),
            uploaded: Vec::new(),
            window: VecDeque::new(),
            kept: Vec::new(),
            uploaded_at: 0.0,
        };
        let mut named = self.count(bank, ids);
        let uses = named.len();
        let early: Vec<_> = self.early.extract_if(.., |early| early.id.bank == bank).collect();
        for early in early {
            match named.iter().position(|&(id, _)| id == early.id) {
                Some(at) if early.uploaded => {
                    queue.uploaded.extend(self.assign(early.id, named.swap_remove(at).1));
                }
                Some(_) => {}
                None => self.table.release(cache, early.id),
            }
        }
        queue.hits.extend(named.into_iter().filter_map(|(id, choices)| self.assign(id, choices)));
        self.traffic.counts.hits += queue.hits.len() as u64;
        self.traffic.counts.misses += (uses - queue.hits.len()) as u64;
        cache.counts.hits += queue.uploaded.len() as u64;
        // Only a guess can be uploaded beyond its share, and that debt is not carried far.
        self.owed = self.owed.min(1.0) + self.settings.cpu_share.unwrap_or(0.0) * queue.uploaded.len() as f64;
        queue
    }

    fn window(&self) -> usize {
        (self.table.usable() / 8).clamp(2, WINDOW)
    }

    fn wave(&self) -> usize {
        (self.window() / 2).min(WAVE)
    }

    /// Queues all that has been decided.
    fn flush(&mut self, cache: &Cache, queue: &mut Queue) -> Result<(), Error> {
        let bank = queue.bank;
        let id = |assignment: &VramAssignment| ExpertId { bank, expert: assignment.expert };
        if !queue.hits.is_empty() {
            queue.kept.extend(queue.hits.iter().map(id));
            self.device.run_wave(queue.node, std::mem::take(&mut queue.hits))?;
        }
        while !queue.uploaded.is_empty() {
            let wave: Vec<_> = queue.uploaded.drain(..queue.uploaded.len().min(WAVE)).collect();
            queue.window.extend(wave.iter().map(id));
            self.device.run_wave(queue.node, wave)?;
        }
        let excess = queue.window.len().saturating_sub(self.window() - self.wave());
        queue.window.drain(..excess).for_each(|id| self.table.release(cache, id));
        Ok(())
    }

    /// A slot for a miss that must be uploaded. It recycles the request's own before it sends an
    /// expert back to disk.
    fn make_room(&mut self, cache: &mut Cache, queue: &mut Queue, id: ExpertId) -> Result<VramSlot, Error> {
        while !self.has_room(cache, id) {
            if queue.window.is_empty() {
                self.flush(cache, queue)?;
            }
            match queue.window.pop_front().or_else(|| queue.kept.pop()) {
                Some(held) => self.table.release(cache, held),
                None => break,
            }
        }
        Ok(self.table.take(cache).expect("later requests hold at most a quarter of the slots"))
    }

    /// Uploads the link's share of some misses that are in RAM, and returns the processor's.
    fn upload_share(
        &mut self,
        cache: &mut Cache,
        queue: &mut Queue,
        mut misses: Vec<(ExpertId, Assignment)>,
    ) -> Result<Vec<(ExpertId, Assignment)>, Error> {
        misses.sort_unstable_by_key(|(id, miss)| priority(cache, *id, miss.choices.len()));
        let all = misses.iter().map(|(id, miss)| work(cache, *id, miss.choices.len())).sum();
        let (mut computing, long) =
            (self.processor(cache, queue.bank).time(all), self.is_long(cache, queue.bank));
        let quota = self.settings.cpu_share.map(|share| {
            self.owed += share * misses.len() as f64;
            let computed = (self.owed as usize).min(misses.len());
            self.owed -= computed as f64;
            misses.len() - computed
        });
        let (mut left, count) = (Vec::new(), misses.len());
        for (index, (id, miss)) in misses.into_iter().enumerate() {
            let (choices, pinned) = (miss.choices.len(), miss.expert.is_pinned());
            let saved = self.processor(cache, queue.bank).time(work(cache, id, choices));
            let wanted = match quota {
                Some(quota) => index < quota,
                // An empty slot is worth a read from disk.
                None if self.table.free() > 0 && !cache.holds_all() => true,
                None => {
                    self.link.is_quicker(self.price(cache, id, pinned), saved, self.link.now() + computing)
                        && (long || self.has_room(cache, id))
                }
            };
            if !wanted {
                left.push((id, miss));
                continue;
            }
            if !pinned || queue.uploaded.len() >= self.wave() {
                self.flush(cache, queue)?;
            }
            let slot = self.make_room(cache, queue, id)?;
            self.upload(cache, id, miss.expert, slot)?;
            queue.uploaded.extend(self.assign(id, choices));
            (queue.uploaded_at, computing) = (self.link.idle_at(), computing - saved);
        }
        if count > 1 && left.is_empty() {
            self.processors[usize::from(long)].forgive(&Processor::new(self.settings.threads));
        }
        Ok(left)
    }

    /// Uploads the best of the processor's share too, if its later hits pay for that. No wave waits
    /// for it. Otherwise a layer with one miss at a time would never cache anything new.
    fn promote(
        &mut self,
        cache: &mut Cache,
        queue: &mut Queue,
        left: &[(ExpertId, Assignment)],
    ) -> Result<(), Error> {
        let best = left.iter().max_by_key(|(id, _)| cache.policy.worth(*id).to_bits());
        let Some(&(id, Assignment { ref expert, .. })) = best else { return Ok(()) };
        let all = left.iter().map(|(id, miss)| work(cache, *id, miss.choices.len())).sum();
        let done_at = queue.uploaded_at.max(self.link.now() + self.processor(cache, queue.bank).time(all));
        let (upload, start) = (self.price(cache, id, expert.is_pinned()), self.link.idle_at());
        let cost = (start + upload.time - done_at).max(upload.blocks) + CONTENTION * upload.time;
        let miss = self.processor(cache, queue.bank).time(work(cache, id, 1));
        let pays = match self.table.free() {
            0 => self.table.victim(cache).is_some_and(|victim| {
                f64::from((cache.policy.worth(id) - victim.loss) * HORIZON) * miss > cost
            }),
            _ => start <= done_at,
        };
        if pays && let Some(slot) = self.table.take(cache) {
            self.upload(cache, id, expert.clone(), slot)?;
            queue.kept.push(id);
        }
        Ok(())
    }

    /// Runs the processor's share. It blocks, so all else must have been queued.
    fn compute(
        &mut self,
        cache: &Cache,
        queue: &Queue,
        share: Vec<(ExpertId, Assignment)>,
    ) -> Result<(), Error> {
        if share.is_empty() {
            return Ok(());
        }
        let all = share.iter().map(|(id, miss)| work(cache, *id, miss.choices.len())).sum();
        self.traffic.cpu_experts += share.len() as u64;
        let started = Instant::now();
        self.device.run_experts(queue.node, share.into_iter().map(|(_, miss)| miss).collect())?;
        let took = started.elapsed();
        self.traffic.cpu_time += took;
        let long = self.is_long(cache, queue.bank);
        self.processors[usize::from(long)].observe(all, took.as_secs_f64(), started - self.computed_at);
        self.computed_at = started + took;
        Ok(())
    }
}
