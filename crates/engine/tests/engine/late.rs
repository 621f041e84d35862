//! A drive and a device that complete their work late and out of order.

use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

use forebay_cpu::Cpu;
use forebay_device::{Assignment, Batch, BlockId, Device, Error, PageId, StatePart};
use forebay_experts::{Files, ReadError, Source};
use forebay_format::Extent;
use forebay_program::Value;

/// Ruins each buffer at once and fills it after a random delay, so that an early reader is caught.
pub struct LateDrive {
    files: Files,
    random: Mutex<fastrand::Rng>,
}

impl LateDrive {
    pub fn new(files: Files) -> Self {
        Self { files, random: Mutex::new(fastrand::Rng::with_seed(1)) }
    }
}

impl Source for LateDrive {
    fn read_aligned(&self, extent: Extent, buffer: &mut [u8]) -> Result<(), ReadError> {
        buffer.fill(0xff);
        let delay = self.random.lock().unwrap().u64(0..400);
        std::thread::sleep(Duration::from_micros(delay));
        self.files.read_aligned(extent, buffer)
    }

    fn read_small(&self, extent: Extent) -> Result<Vec<u8>, ReadError> {
        self.files.read_small(extent)
    }

    fn bytes_read(&self) -> u64 {
        self.files.bytes_read()
    }
}

enum Queued {
    Nodes(Range<usize>),
    Experts(usize, Vec<Assignment>),
}

/// Does nothing until it is waited for, holding its leases meanwhile, and then shuffles the experts.
pub struct LateDevice {
    cpu: Cpu,
    queue: Vec<Queued>,
    random: fastrand::Rng,
}

impl LateDevice {
    pub fn new(cpu: Cpu) -> Self {
        Self { cpu, queue: Vec::new(), random: fastrand::Rng::with_seed(2) }
    }
}

impl Device for LateDevice {
    fn begin(&mut self, batch: Batch) -> Result<(), Error> {
        assert!(self.queue.is_empty());
        self.cpu.begin(batch)
    }

    fn input(&mut self, value: Value) -> &mut [f32] {
        self.cpu.input(value)
    }

    fn run(&mut self, nodes: Range<usize>) -> Result<(), Error> {
        self.queue.push(Queued::Nodes(nodes));
        Ok(())
    }

    fn run_experts(&mut self, node: usize, wave: Vec<Assignment>) -> Result<(), Error> {
        match self.queue.last_mut() {
            Some(Queued::Experts(_, earlier)) => earlier.extend(wave),
            _ => self.queue.push(Queued::Experts(node, wave)),
        }
        Ok(())
    }

    fn wait(&mut self) -> Result<(), Error> {
        for queued in std::mem::take(&mut self.queue) {
            match queued {
                Queued::Nodes(nodes) => self.cpu.run(nodes)?,
                Queued::Experts(node, mut all) => {
                    self.random.shuffle(&mut all);
                    all.into_iter().try_for_each(|one| self.cpu.run_experts(node, vec![one]))?;
                }
            }
        }
        Ok(())
    }

    fn read(&mut self, value: Value) -> Result<&[f32], Error> {
        self.wait()?;
        self.cpu.read(value)
    }

    fn release_scratch(&mut self) -> Result<(), Error> {
        self.cpu.release_scratch()
    }

    fn copy_page(&mut self, from: PageId, to: PageId) -> Result<(), Error> {
        self.cpu.copy_page(from, to)
    }

    fn set_block(&mut self, from: Option<BlockId>, to: BlockId) -> Result<(), Error> {
        self.cpu.set_block(from, to)
    }

    fn read_state(&mut self, part: StatePart, offset: usize, out: &mut [u8]) -> Result<(), Error> {
        self.cpu.read_state(part, offset, out)
    }

    fn write_state(&mut self, part: StatePart, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.cpu.write_state(part, offset, bytes)
    }
}
