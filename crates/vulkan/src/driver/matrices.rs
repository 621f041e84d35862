//! Which of a device's cooperative matrices to use.

use ash::vk::{self, ComponentTypeKHR as Component};

use super::instance::Instance;

/// The largest that multiplies signed bytes into exact sums, and divides every tile and a block.
///
/// The device must have Vulkan 1.3 and the extension.
pub fn best_shape(instance: &Instance, raw: vk::PhysicalDevice) -> Option<[usize; 3]> {
    let mut v12 = vk::PhysicalDeviceVulkan12Features::default();
    let mut own = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default();
    let mut features = vk::PhysicalDeviceFeatures2::default().push_next(&mut v12).push_next(&mut own);
    let extension = ash::khr::cooperative_matrix::Instance::new(&instance.entry, &instance.raw);
    // SAFETY: the device is the instance's, and knows each struct of the chain.
    let offered = unsafe {
        instance.raw.get_physical_device_features2(raw, &mut features);
        extension.get_physical_device_cooperative_matrix_properties(raw).ok()?
    };
    largest(&offered).filter(|_| own.cooperative_matrix != 0 && v12.shader_int8 != 0)
}

fn largest(offered: &[vk::CooperativeMatrixPropertiesKHR]) -> Option<[usize; 3]> {
    let of_subgroups = || offered.iter().filter(|it| it.scope == vk::ScopeKHR::SUBGROUP);
    let exact = of_subgroups().filter(|it| {
        [it.a_type, it.b_type] == [Component::SINT8; 2]
            && [it.c_type, it.result_type] == [Component::SINT32; 2]
            // The sums are scaled in matrices of floats, whose type must be on offer too.
            && of_subgroups().any(|of_floats| {
                (of_floats.m_size, of_floats.n_size, of_floats.c_type) == (it.m_size, it.n_size, Component::FLOAT32)
            })
            && it.saturating_accumulation == 0
    });
    exact
        .map(|it| [it.m_size, it.n_size, it.k_size].map(|size| size as usize))
        .filter(|shape| matches!(shape, [8 | 16, 8 | 16, 8 | 16 | 32]))
        .max_by_key(|shape| shape.iter().product::<usize>())
}

#[test]
fn only_exact_products_of_signed_bytes_that_divide_a_block_are_taken() {
    let bytes = |[m_size, n_size, k_size]: [u32; 3]| vk::CooperativeMatrixPropertiesKHR {
        m_size,
        n_size,
        k_size,
        a_type: Component::SINT8,
        b_type: Component::SINT8,
        c_type: Component::SINT32,
        result_type: Component::SINT32,
        scope: vk::ScopeKHR::SUBGROUP,
        ..Default::default()
    };
    let large = bytes([16, 16, 32]);
    let floats = |shape| bytes(shape).c_type(Component::FLOAT32);
    let unfit = [
        floats([16, 16, 16]),
        floats([16, 8, 16]),
        floats([8, 8, 16]),
        floats([64, 64, 16]),
        bytes([8, 16, 32]),
        large.b_type(Component::UINT8),
        large.result_type(Component::FLOAT32),
        large.scope(vk::ScopeKHR::WORKGROUP),
        large.saturating_accumulation(true),
        bytes([16, 16, 64]),
        bytes([64, 64, 16]),
    ];
    assert_eq!(largest(&unfit), None);
    assert_eq!(largest(&[&unfit[..], &[bytes([16, 8, 32]), bytes([8, 8, 32])]].concat()), Some([16, 8, 32]));
}
