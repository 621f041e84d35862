//! The device's weights and slots.

use std::time::Duration;

use forebay_device::{Accelerator, Error, Footprint, Lease, Pinner, VramAssignment, VramLease, VramSlot};
use forebay_format::View;
use forebay_program::{BankId, WeightId};

use crate::Vulkan;
use crate::launch::Sorted;
use crate::uploads::copies;

impl Accelerator for Vulkan {
    fn load_weight(&mut self, weight: WeightId, first_row: usize, rows: View) -> Result<(), Error> {
        let (format, cols, (planes, room)) =
            (rows.format(), rows.cols(), self.model.schedule.weights[weight.0]);
        let scales = format.scale_plane().map_or(0, |it| first_row / it.tile_rows * it.row_bytes(cols));
        let factor = rows.factor().to_le_bytes();
        let parts =
            [(first_row * format.row_bytes(cols), rows.data()), (scales, rows.scales()), (0, &factor[..])];
        for (plane, (skipped, bytes)) in planes.offsets.into_iter().zip(parts) {
            let Some(offset) = plane.map(|plane| plane + skipped) else { continue };
            assert!(offset + bytes.len() <= room, "the rows are not of this weight");
            // SAFETY: the bytes fit.
            unsafe { self.write(bytes, self.model.weight(weight.0) + offset) }?;
        }
        Ok(())
    }

    fn take_slots(&mut self) -> Vec<VramSlot> {
        std::mem::take(&mut self.unclaimed)
    }

    fn upload(&mut self, expert: Lease, to: VramSlot) -> Result<VramLease, Error> {
        // SAFETY: this is the slot's memory.
        unsafe {
            self.uploads.start(expert, to.index(), self.model.slot(to.index()), self.model.schedule.slot())
        }?;
        Ok(to.filled())
    }

    fn relocate(&mut self, from: &VramLease, to: VramSlot) -> Result<VramLease, Error> {
        let slots = [from.index(), to.index()];
        let copy = [(self.model.slot(slots[0]), self.model.slot(slots[1]), self.model.schedule.slot())];
        // SAFETY: both are whole slots.
        unsafe { self.uploads.using(&mut self.compute, &slots, copies(&copy)) }?;
        Ok(to.filled())
    }

    fn run_wave(&mut self, _: usize, wave: Vec<VramAssignment>) -> Result<(), Error> {
        let request = self.request.as_mut().expect("a request was run");
        let (bank, known) = (request.bank, request.sorted.take());
        let experts = self.model.schedule.program.banks[bank.0].experts.len();
        let mut sorted = known.map_or_else(|| self.ids().map(|ids| Sorted::new(ids, experts)), Ok)?;
        let (step, slots) =
            (self.model.step(self.extent), wave.iter().map(|it| it.slot.index()).collect::<Vec<_>>());
        // SAFETY: `begin` checked that the step fits the memory, which outlives the lane.
        unsafe {
            self.uploads.using(&mut self.compute, &slots, |it| step.wave(it, bank, &mut sorted, wave))
        }?;
        self.request.as_mut().expect("it is still there").sorted = Some(sorted);
        Ok(())
    }

    fn settle(&mut self, bank: BankId, experts: Vec<VramLease>) -> Result<(), Error> {
        let (model, slots) = (&self.model, experts.iter().map(VramLease::index).collect::<Vec<_>>());
        let (kinds, tables) =
            (&model.schedule.kinds[bank.0].kind_of, &model.schedule.constants.tables[bank.0]);
        assert_eq!(slots.len(), kinds.len());
        // SAFETY: each table has room for an address for each expert.
        unsafe {
            self.uploads.using(&mut self.compute, &slots, |commands| {
                for (kind, &table) in tables.iter().enumerate() {
                    let address = |(&slot, &own)| if own == kind { model.slot(slot).address } else { 0 };
                    commands.write(
                        model.constants() + table,
                        &slots.iter().zip(kinds).map(address).collect::<Vec<_>>(),
                    );
                }
                Ok(())
            })
        }?;
        self.settled[bank.0] = Some(experts);
        Ok(())
    }

    fn retire(&mut self, wait: bool) -> Result<usize, Error> {
        self.uploads.retire(wait)
    }

    fn pinner(&self) -> Pinner {
        let gpu = self.model.gpu.clone();
        Box::new(move |memory| gpu.import(memory))
    }

    fn upload_rate(&self, pinned: bool) -> f64 {
        self.rates[usize::from(pinned)]
    }

    fn stalled(&self) -> Duration {
        self.uploads.stalled
    }
}
