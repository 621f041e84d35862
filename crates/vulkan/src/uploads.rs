//! Copies to the device, on a queue of their own, and what orders them with the work that reads their slots.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forebay_device::{Error, Lease};

use crate::driver::{Commands, Gpu, Lane, Mapped, Mark, Spot, Stopwatch};
use crate::schedule::Cursor;

/// Bytes that are not imported pass through this many pieces of page-locked RAM, so that the host fills one while the
/// device empties another.
pub const RING: usize = 4;

#[derive(Clone, Copy, Default)]
struct History {
    /// The slot's last upload, and the last work that used it.
    filled: Mark,
    used: Mark,
}

pub struct Uploads {
    /// It comes first, since dropping it waits for the copies.
    lane: Lane,
    gpu: Arc<Gpu>,
    ring: Mapped,
    piece_bytes: usize,
    /// The offset of each piece and its last copy, the oldest first.
    pieces: VecDeque<(usize, u64)>,
    /// Each with the copy that ends it.
    leases: VecDeque<(u64, Lease)>,
    slots: Vec<History>,
    stalls: Stopwatch,
    pub stalled: Duration,
}

impl Uploads {
    pub fn new(gpu: &Arc<Gpu>, slots: usize, piece_bytes: usize) -> Result<Self, Error> {
        Ok(Self {
            lane: Lane::new(gpu, true)?,
            gpu: gpu.clone(),
            ring: Mapped::new(gpu, RING * piece_bytes)?,
            piece_bytes,
            pieces: (0..RING).map(|index| (index * piece_bytes, 0)).collect(),
            leases: VecDeque::new(),
            slots: vec![History::default(); slots],
            stalls: Stopwatch::new(gpu)?,
            stalled: Duration::ZERO,
        })
    }

    /// Waits for the oldest piece, and returns its offset.
    fn free_piece(&mut self) -> Result<usize, Error> {
        self.lane.wait(self.pieces[0].1).map(|()| self.pieces[0].0)
    }

    /// Queues a copy through the ring.
    ///
    /// # Safety
    /// `to` has room for the bytes, and outlives this.
    pub unsafe fn send(&mut self, bytes: &[u8], to: Spot, after: Mark) -> Result<(), Error> {
        for (piece, done) in bytes.chunks(self.piece_bytes).zip((0..).step_by(self.piece_bytes)) {
            let (offset, ring) = (self.free_piece()?, self.ring.spot());
            // SAFETY: the piece is free, and the caller vouches for the other end.
            self.pieces[0].1 = unsafe {
                self.ring.items(offset, piece.len()).copy_from_slice(piece);
                self.lane.submit(after, copies(&[(ring + offset, to + done, piece.len())]))?.number
            };
            self.pieces.rotate_left(1);
        }
        Ok(())
    }

    /// Waits, and copies from the device.
    ///
    /// # Safety
    /// `from` has this many bytes.
    pub unsafe fn receive(&mut self, from: Spot, out: &mut [u8], after: Mark) -> Result<(), Error> {
        for (piece, done) in out.chunks_mut(self.piece_bytes).zip((0..).step_by(self.piece_bytes)) {
            let (offset, ring) = (self.free_piece()?, self.ring.spot());
            let download = |commands: &Commands| {
                commands.download(from + done, ring + offset, piece.len());
                Ok(())
            };
            // SAFETY: the piece is free, and is read once the copy has passed.
            unsafe {
                self.pieces[0].1 = self.lane.submit(after, download)?.number;
                self.lane.finish()?;
                piece.copy_from_slice(self.ring.items(offset, piece.len()));
            }
        }
        Ok(())
    }

    /// Bytes a second, through the ring and straight from page-locked RAM.
    ///
    /// # Safety
    /// Nothing uses the `room` bytes at `to`.
    pub unsafe fn rates(&mut self, to: Spot, room: usize) -> Result<[f64; 2], Error> {
        let (bytes, mut best) = (vec![1; room.min(RING * self.piece_bytes)], [0.0; 2]);
        for round in 0..6 {
            let (started, ring) = (Instant::now(), self.ring.spot());
            // SAFETY: both ends are long enough, and the copy is waited for.
            unsafe {
                match round % 2 {
                    0 => self.send(&bytes, to, Mark::default())?,
                    _ => _ = self.lane.submit(Mark::default(), copies(&[(ring, to, bytes.len())]))?,
                }
            }
            self.lane.finish()?;
            best[round % 2] = f64::max(best[round % 2], bytes.len() as f64 / started.elapsed().as_secs_f64());
        }
        Ok(best)
    }

    /// # Safety
    /// `to` is the slot, which has `room` bytes.
    pub unsafe fn start(&mut self, expert: Lease, slot: usize, to: Spot, room: usize) -> Result<(), Error> {
        let (after, mut cursor, mut direct) = (self.slots[slot].used, Cursor::default(), Vec::new());
        for plane in expert.planes() {
            let to = to + cursor.take(plane.len());
            assert!(cursor.0 <= room, "the expert is not of this program");
            match self.gpu.imported(plane) {
                Some(from) => direct.push((from, to, plane.len())),
                // SAFETY: the plane fits the slot.
                None => unsafe { self.send(plane, to, after) }?,
            }
        }
        if !direct.is_empty() {
            // SAFETY: the planes fit the slot, and the lease keeps the import until the copy has passed.
            unsafe { self.lane.submit(after, copies(&direct)) }?;
        }
        self.slots[slot].filled = self.lane.last();
        self.leases.push_back((self.lane.last().number, expert));
        Ok(())
    }

    /// Queues work on `compute` after the uploads to some slots, and before any later ones.
    ///
    /// # Safety
    /// As for [`Lane::record`].
    pub unsafe fn using(
        &mut self,
        compute: &mut Lane,
        slots: &[usize],
        work: impl FnOnce(&Commands) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let filled =
            slots.iter().map(|&slot| self.slots[slot].filled).max_by_key(|it| it.number).unwrap_or_default();
        let timed = !self.lane.has_passed(filled.number)? && self.stalls.has_room();
        let mut stamp = |commands: &Commands| {
            if timed {
                self.stalls.stamp(commands);
            }
            Ok(())
        };
        // SAFETY: a stamp reaches no memory, and the caller vouches for the work.
        let queued = unsafe {
            let before = if timed { compute.submit(Mark::default(), &mut stamp).map(drop) } else { Ok(()) };
            before.and_then(|()| {
                compute.submit(filled, |commands| stamp(commands).and_then(|()| work(commands)))
            })
        };
        let used = queued.inspect_err(|_| self.stalls.clear())?;
        slots.iter().for_each(|&slot| self.slots[slot].used = used);
        Ok(())
    }

    /// Ends the leases of finished uploads, and returns how many are left.
    pub fn retire(&mut self, wait: bool) -> Result<usize, Error> {
        if let Some(&(number, _)) = self.leases.front().filter(|_| wait) {
            self.lane.wait(number)?;
        }
        while let Some(&(number, _)) = self.leases.front()
            && self.lane.has_passed(number)?
        {
            self.leases.pop_front();
        }
        Ok(self.leases.len())
    }

    /// After all other work: waits for the copies, and ends their leases even if that fails.
    pub fn finish(&mut self) -> Result<(), Error> {
        let result = self.lane.finish();
        self.leases.clear();
        self.stalled += self.stalls.take();
        result
    }
}

/// Records copies, each from one spot to another.
pub fn copies(all: &[(Spot, Spot, usize)]) -> impl FnOnce(&Commands) -> Result<(), Error> {
    move |commands| {
        all.iter().for_each(|&(from, to, bytes)| commands.copy(from, to, bytes));
        Ok(())
    }
}
