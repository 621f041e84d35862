//! Qwen3 MoE.

use forebay_format::Format::{self, *};
use serde_json::json;

use super::mlp::Mlp;
use super::qwen4_exp::{self, END_OF_TEXT};
use crate::layouts::{Layout, Model};
use crate::tensors::Tensors;
use crate::vocabulary::{self, Vocabulary};

const VOCABULARY: Vocabulary = Vocabulary { template: Some(super::qwen_chat::JSON), ..qwen4_exp::VOCABULARY };

/// Repeated through the layers of a GGUF: attention, the experts' gate and up, and their down.
const GGUF_FORMATS: [[Format; 3]; 3] = [[Iq4Xs, Iq2Xs, Iq3Xxs], [Q3K, Iq3S, Iq2S], [Iq3S, Iq1M, Iq4Xs]];

pub(crate) fn model(layout: Layout, mut t: Tensors) -> Model {
    // The K and most IQ formats need rows of 256.
    let tiny = layout.pick([96, 48, 6, 32, 7, 3], [256, 256, 4, 64, 5, 2]);
    let [hidden, inner, heads, head, mut experts, used] = t.size.pick(tiny, [2048, 768, 32, 128, 128, 8]);
    let [mut layers, kv_heads, vocab] = t.size.pick([3, 2, vocabulary::SIZE], [48, 4, 151_936]);
    t.size.adjust(&mut layers, &mut experts, used);
    let config = json!({
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "torch_dtype": "bfloat16",
        "vocab_size": vocab,
        "bos_token_id": VOCABULARY.id(END_OF_TEXT),
        "eos_token_id": VOCABULARY.id(VOCABULARY.eos),
        "tie_word_embeddings": false,
        "max_position_embeddings": 65536,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "rms_norm_eps": 1e-3,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head,
        "attention_bias": false,
        "sliding_window": null,
        "use_sliding_window": false,
        "rope_theta": 5000.0,
        "rope_scaling": null,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "intermediate_size": 3 * hidden,
        "num_experts": experts,
        "num_experts_per_tok": used,
        "moe_intermediate_size": inner,
        "norm_topk_prob": true,
        "hidden_act": "silu",
    });
    let gguf_keys = json!({
        "context_length": config["max_position_embeddings"],
        "block_count": layers,
        "embedding_length": hidden,
        "feed_forward_length": config["intermediate_size"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "rope.freq_base": config["rope_theta"],
        "expert_count": experts,
        "expert_used_count": used,
        "expert_feed_forward_length": inner,
    });

    let float = layout.pick(Bf16, F32);
    t.table(["model.embed_tokens.weight", "token_embd.weight"], layout.pick(Bf16, Iq3S), &[vocab, hidden]);
    for (layer, formats) in (0..layers).zip(GGUF_FORMATS.into_iter().cycle()) {
        let [dense, up, down] = layout.pick([Bf16; 3], formats);
        t.under([&format!("model.layers.{layer}."), &format!("blk.{layer}.")], |t| {
            t.norm(["input_layernorm.weight", "attn_norm.weight"], float, hidden);
            t.under(["self_attn.", "attn_"], |t| {
                t.matrix(["q_proj.weight", "q.weight"], dense, &[heads * head, hidden], 2.0);
                t.matrix(["k_proj.weight", "k.weight"], dense, &[kv_heads * head, hidden], 0.5);
                t.matrix(["v_proj.weight", "v.weight"], dense, &[kv_heads * head, hidden], 1.0);
                t.matrix(["o_proj.weight", "output.weight"], dense, &[hidden, heads * head], 1.5);
                t.norm(["q_norm.weight"; 2], float, head);
                t.norm(["k_norm.weight"; 2], float, head);
            });
            t.norm(["post_attention_layernorm.weight", "ffn_norm.weight"], float, hidden);
            t.under(["mlp.", ""], |t| {
                t.router(["gate.weight", "ffn_gate_inp.weight"], float, [experts, hidden], 1.0);
                let mlp = Mlp { hidden, inner, formats: [up, down], gains: [1.0, 1.0] };
                match layout {
                    Layout::Gguf { .. } => mlp.fused_experts(t, experts),
                    Layout::Safetensors { .. } => mlp.experts(t, layout, experts),
                }
            });
        });
    }
    t.norm(["model.norm.weight", "output_norm.weight"], float, hidden);
    t.matrix(["lm_head.weight", "output.weight"], layout.pick(Bf16, Q5K), &[vocab, hidden], 1.5);
    Model { layout, config, architecture: "qwen3moe", gguf_keys, vocabulary: &VOCABULARY, vocab, tensors: t }
}
