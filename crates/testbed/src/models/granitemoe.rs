//! Granite MoE.

use forebay_format::Format::{self, Bf16, F16, F32, Q4K, Q5_0, Q5K, Q6K, Q8_0};
use serde_json::json;

use crate::layouts::{Layout, Model};
use crate::tensors::Tensors;
use crate::vocabulary::{self, Vocabulary};

/// Repeated through the layers of a GGUF: query, key, value and output; then the experts' gate, up and down.
const GGUF_FORMATS: [[Format; 7]; 3] = [
    [Q4K, Q5K, Q6K, Q8_0, Q4K, Q4K, Q6K],
    [Q5_0, F16, Q8_0, Q5K, Q5K, Q4K, Q5_0],
    [Q6K, Q4K, Q5_0, F16, Q8_0, Q8_0, F16],
];

const END: &str = "<|end_of_text|>";
const VOCABULARY: Vocabulary = Vocabulary {
    special: &[END, "<|start_of_role|>", "<|end_of_role|>"],
    plain: &[],
    spare: 0,
    bos: Some(END),
    eos: END,
    template: Some(
        "{% for turn in messages %}\
         <|start_of_role|>{{ turn.role }}<|end_of_role|>{{ turn.content }}<|end_of_text|>\n\
         {% endfor %}\
         {% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}",
    ),
};

pub(crate) fn model(layout: Layout, mut t: Tensors) -> Model {
    // The K formats need rows of 256.
    let tiny = layout.pick([96, 48, 6, 7, 3], [256, 256, 8, 5, 2]);
    let [hidden, inner, heads, mut experts, used] = t.size.pick(tiny, [1024, 512, 16, 32, 8]);
    let [mut layers, kv_heads, vocab] = t.size.pick([3, 2, vocabulary::SIZE], [24, 8, 49155]);
    t.size.adjust(&mut layers, &mut experts, used);
    let head = hidden / heads;
    let config = json!({
        "architectures": ["GraniteMoeForCausalLM"],
        "model_type": "granitemoe",
        "torch_dtype": "bfloat16",
        "vocab_size": vocab,
        "bos_token_id": VOCABULARY.id(END),
        "eos_token_id": VOCABULARY.id(END),
        "tie_word_embeddings": true,
        "max_position_embeddings": 65536,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "rms_norm_eps": 1e-3,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "attention_bias": false,
        "rope_theta": 5000.0,
        "rope_scaling": null,
        "num_local_experts": experts,
        "num_experts_per_tok": used,
        "intermediate_size": inner,
        "hidden_act": "silu",
        "embedding_multiplier": 5.0,
        "attention_multiplier": 0.14,
        "residual_multiplier": 0.4,
        "logits_scaling": 1.75,
    });
    let gguf_keys = json!({
        "vocab_size": vocab,
        "context_length": config["max_position_embeddings"],
        "block_count": layers,
        "embedding_length": hidden,
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "rope.freq_base": config["rope_theta"],
        "rope.dimension_count": head,
        "expert_count": experts,
        "expert_used_count": used,
        "feed_forward_length": inner,
        "embedding_scale": config["embedding_multiplier"],
        "attention.scale": config["attention_multiplier"],
        "residual_scale": config["residual_multiplier"],
        "logit_scale": config["logits_scaling"],
    });

    let float = layout.pick(Bf16, F32);
    t.matrix(
        ["model.embed_tokens.weight", "token_embd.weight"],
        layout.pick(Bf16, Q6K),
        &[vocab, hidden],
        3.0,
    );
    // With positive weights here, the tied head would always favour the token that it has just read.
    t.floats(["model.norm.weight", "output_norm.weight"], float, &[hidden], 0.0, 1.0);
    for (layer, formats) in (0..layers).zip(GGUF_FORMATS.into_iter().cycle()) {
        let [q, k, v, o, gate, up, down] = layout.pick([Bf16; 7], formats);
        t.under([&format!("model.layers.{layer}."), &format!("blk.{layer}.")], |t| {
            t.norm(["input_layernorm.weight", "attn_norm.weight"], float, hidden);
            t.matrix(["self_attn.q_proj.weight", "attn_q.weight"], q, &[hidden, hidden], 1.5);
            t.matrix(["self_attn.k_proj.weight", "attn_k.weight"], k, &[kv_heads * head, hidden], 1.5);
            t.matrix(["self_attn.v_proj.weight", "attn_v.weight"], v, &[kv_heads * head, hidden], 1.0);
            t.matrix(["self_attn.o_proj.weight", "attn_output.weight"], o, &[hidden, hidden], 2.0);
            t.norm(["post_attention_layernorm.weight", "ffn_norm.weight"], float, hidden);
            t.under(["block_sparse_moe.", "ffn_"], |t| {
                t.router(["router.layer.weight", "gate_inp.weight"], float, [experts, hidden], 1.0);
                if let Layout::Gguf { .. } = layout {
                    t.matrix(
                        ["input_linear.weight", "gate_exps.weight"],
                        gate,
                        &[experts, inner, hidden],
                        1.0,
                    );
                    t.matrix(["input_linear.weight", "up_exps.weight"], up, &[experts, inner, hidden], 1.0);
                } else {
                    t.matrix(
                        ["input_linear.weight", "gate_up_exps.weight"],
                        gate,
                        &[experts, 2 * inner, hidden],
                        1.0,
                    );
                }
                t.matrix(["output_linear.weight", "down_exps.weight"], down, &[experts, hidden, inner], 2.0);
            });
        });
    }
    Model {
        layout,
        config,
        architecture: "granitemoe",
        gguf_keys,
        vocabulary: &VOCABULARY,
        vocab,
        tensors: t,
    }
}
