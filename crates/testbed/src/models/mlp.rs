//! Gated MLPs under the names that DeepSeek V2 and V3 and the Qwen models share.

use forebay_format::Format;

use crate::layouts::Layout;
use crate::tensors::{Names, Tensors};

#[derive(Clone, Copy)]
pub(super) struct Mlp {
    pub hidden: usize,
    pub inner: usize,
    /// Of gate and up, and of down.
    pub formats: [Format; 2],
    pub gains: [f32; 2],
}

impl Mlp {
    /// One MLP, given a prefix for safetensors and a suffix for GGUF.
    pub fn single(self, t: &mut Tensors, affixes: Names) {
        self.declare(t, affixes, &[], &["gate", "up", "down"]);
    }

    pub fn experts(self, t: &mut Tensors, layout: Layout, count: usize) {
        match layout {
            Layout::Gguf { .. } => {
                self.declare(t, ["experts.*.", "_exps"], &[count], &["gate", "up", "down"])
            }
            Layout::Safetensors { .. } => {
                (0..count).for_each(|expert| self.single(t, [&format!("experts.{expert}."), ""]));
            }
        }
    }

    /// GGUF experts whose gate and up rows are one tensor.
    pub fn fused_experts(self, t: &mut Tensors, count: usize) {
        t.merged(
            ("experts.*.gate_proj.weight", self.inner),
            ["experts.*.up_proj.weight", "ffn_gate_up_exps.weight"],
            self.formats[0],
            &[count, 2 * self.inner, self.hidden],
            self.gains[0],
        );
        self.declare(t, ["experts.*.", "_exps"], &[count], &["down"]);
    }

    fn declare(self, t: &mut Tensors, [prefix, suffix]: Names, stack: &[usize], roles: &[&str]) {
        for &role in roles {
            let side = usize::from(role == "down");
            let shape = [[self.inner, self.hidden], [self.hidden, self.inner]][side];
            t.matrix(
                [&format!("{prefix}{role}_proj.weight"), &format!("ffn_{role}{suffix}.weight")],
                self.formats[side],
                &[stack, &shape].concat(),
                self.gains[side],
            );
        }
    }
}
