//! Tries a device's cooperative matrices before a model relies on them. Some drivers misread their strides, which would
//! give wrong logits that are still finite.

use std::sync::Arc;

use forebay_device::Error;
use forebay_format::Format;

use super::products::{Matrices, input_bytes};
use crate::driver::{Gpu, Lane, Launch, Mapped, Mark};
use crate::params::{CHUNK, Product, WORD};

/// It has scales and minimums for each half of a block, so it takes every kind of load.
const FORMAT: Format = Format::Q2K;
const ROWS: usize = 144;
const TOKENS: usize = 32;

/// Weights, activations and each result have this much room.
const ROOM: usize = 32 << 10;

/// The shape of the device's matrices, if they give the bits of the plain shader. Each device is tried once.
pub fn sound_matrices(gpu: &Arc<Gpu>) -> Result<Option<[usize; 3]>, Error> {
    let Some(shape) = gpu.adapter.matrices else { return Ok(None) };
    let sound = match gpu.matrices_are_sound.get() {
        Some(&sound) => sound,
        None => {
            let sound = gives_plain_bits(gpu, |of| of.cooperative(gpu, shape, TOKENS, 1))?;
            if !sound {
                let name = &gpu.adapter.name;
                log::warn!(
                    "{name}'s cooperative matrices fail a test, so prefill will be slower; update its driver"
                );
            }
            *gpu.matrices_are_sound.get_or_init(|| sound)
        }
    };
    Ok(sound.then_some(shape))
}

fn gives_plain_bits(gpu: &Arc<Gpu>, candidate: impl Fn(Matrices) -> Launch) -> Result<bool, Error> {
    let mut memory = Mapped::new(gpu, 4 * ROOM)?;
    let (mut lane, start) = (Lane::new(gpu, false)?, memory.spot());
    // SAFETY: nothing is queued.
    for (index, byte) in (0u32..).zip(unsafe { memory.items::<u8>(0, 2 * ROOM) }) {
        // With these bits fixed, every f16 and f32 is finite and normal.
        *byte = (index.wrapping_mul(index).wrapping_mul(0x9e37_79b9) >> 24) as u8 & 0xbb | 0x30;
    }
    let into = |result: usize| {
        let params = Product {
            base: start.address,
            frame: start.address,
            x: ROOM as u32,
            result: result as u32,
            rows: ROWS as u32,
            cols: CHUNK as u32,
            x_stride: input_bytes(CHUNK, true) as u32,
            result_stride: (ROWS * WORD) as u32,
            tokens: TOKENS as u32,
            used: 1,
            ..Product::default()
        };
        Matrices { format: FORMAT, rounded: true, runs: 1, params }
    };
    let launches = [into(2 * ROOM).many(gpu, false, TOKENS, 1), candidate(into(3 * ROOM))];
    if !launches[1].compiles(gpu) {
        return Ok(false);
    }
    // SAFETY: both stay within the memory, which outlives the lane.
    unsafe {
        lane.submit(Mark::default(), |commands| {
            commands.launch_in_turn(&launches)?;
            commands.show_host();
            Ok(())
        })
    }?;
    lane.finish()?;
    // SAFETY: the work has passed.
    let (plain, other) = unsafe { memory.items::<u8>(2 * ROOM, 2 * ROOM) }.split_at(ROOM);
    Ok(plain == other)
}

#[test]
#[ignore = "needs Vulkan, with cooperative matrices"]
fn vulkan_matrices_are_used_only_if_they_give_the_plain_bits() {
    let gpu = Gpu::open(0).unwrap();
    let shape = gpu.adapter.matrices.expect("the device has cooperative matrices");
    assert_eq!(sound_matrices(&gpu).unwrap(), Some(shape));
    let faults: [fn(&mut Product); 3] = [|it| it.x_stride /= 2, |it| it.first_row = 1, |it| it.tokens -= 1];
    for fault in faults {
        let faulty = |mut of: Matrices| {
            fault(&mut of.params);
            of.cooperative(&gpu, shape, TOKENS, 1)
        };
        assert!(!gives_plain_bits(&gpu, faulty).unwrap());
    }
}
