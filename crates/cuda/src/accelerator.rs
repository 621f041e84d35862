//! The GPU's weights and slots.

use std::time::Duration;

use forebay_device::{Accelerator, Error, Lease, Pinner, VramAssignment, VramLease, VramSlot};
use forebay_format::View;
use forebay_program::{BankId, WeightId};

use crate::Cuda;
use crate::device::launch_all;
use crate::launch::Listed;

impl Accelerator for Cuda {
    fn load_weight(&mut self, weight: WeightId, first_row: usize, rows: View) -> Result<(), Error> {
        let (format, cols) = (rows.format(), rows.cols());
        let scales =
            format.scale_plane().map_or(0, |plane| first_row / plane.tile_rows * plane.row_bytes(cols));
        let skipped = [first_row * format.row_bytes(cols), scales, 0];
        let offsets = self.model.schedule.constants.weights[weight.0].offsets;
        // A dense weight's factor is kept as f32, whatever the checkpoint has.
        let planes = [rows.data(), rows.scales(), &rows.factor().to_le_bytes()];
        for ((offset, skipped), plane) in offsets.into_iter().zip(skipped).zip(planes) {
            offset.map_or(Ok(()), |offset| self.write_constant(offset + skipped, plane))?;
        }
        Ok(())
    }

    fn take_slots(&mut self) -> Vec<VramSlot> {
        std::mem::take(&mut self.unclaimed)
    }

    fn upload(&mut self, expert: Lease, to: VramSlot) -> Result<VramLease, Error> {
        // SAFETY: this is the slot's memory.
        unsafe { self.uploads.start(expert, to.index(), self.model.slot(to.index())) }?;
        Ok(to.filled())
    }

    fn relocate(&mut self, from: &VramLease, to: VramSlot) -> Result<VramLease, Error> {
        let slots = [from.index(), to.index()];
        let [source, target] = slots.map(|slot| self.model.slot(slot));
        // SAFETY: both are whole slots.
        let copy =
            || unsafe { self.stream.copy(target.start, source.start, (source.end - source.start) as usize) };
        self.uploads.using(&self.stream, &slots, copy)?;
        Ok(to.filled())
    }

    fn run_wave(&mut self, node: usize, wave: Vec<VramAssignment>) -> Result<(), Error> {
        let slots: Vec<_> = wave.iter().map(|it| it.slot.index()).collect();
        let listed = wave.iter().map(|&VramAssignment { expert, ref slot, choices }| Listed {
            expert,
            slot: self.model.slot(slot.index()).start,
            choices,
        });
        let bank = self.model.bank(node).expect("an `Experts` op");
        let launches = self.model.step(&self.frame).wave(bank, listed.collect(), self.requested(bank)?);
        self.uploads.using(&self.stream, &slots, || launch_all(&self.stream, launches))
    }

    fn settle(&mut self, bank: BankId, experts: Vec<VramLease>) -> Result<(), Error> {
        let (schedule, slots) =
            (&self.model.schedule, experts.iter().map(VramLease::index).collect::<Vec<_>>());
        let kinds = &schedule.kinds[bank.0].kind_of;
        assert_eq!(slots.len(), kinds.len());
        self.uploads.using(&self.stream, &slots, || Ok(()))?;
        for (kind, &table) in schedule.constants.tables[bank.0].iter().enumerate() {
            let address =
                |(&slot, &own): (&usize, &usize)| if own == kind { self.model.slot(slot).start } else { 0 };
            let addresses: Vec<_> = slots.iter().zip(kinds).map(address).collect();
            self.write_constant(table, bytemuck::cast_slice(&addresses))?;
        }
        self.settled[bank.0] = Some(experts);
        self.forget_graphs();
        Ok(())
    }

    fn retire(&mut self, wait: bool) -> Result<usize, Error> {
        self.uploads.retire(wait)
    }

    fn pinner(&self) -> Pinner {
        let gpu = self.model.gpu.clone();
        Box::new(move |memory| gpu.pin(memory))
    }

    fn upload_rate(&self, pinned: bool) -> f64 {
        self.rates[usize::from(pinned)]
    }

    fn stalled(&self) -> Duration {
        self.uploads.stalled()
    }
}
