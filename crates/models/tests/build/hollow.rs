//! Tiny checkpoints of zeros, as safetensors and as GGUF.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use forebay_checkpoint::Checkpoint;
use forebay_models::{Error, Overrides};
use forebay_program::Program;
use serde_json::{Map, Value, json};

/// Settings and the shapes of tensors. It is written as GGUF if the settings have GGUF's keys.
#[derive(Clone)]
pub struct Model {
    pub config: Value,
    pub tensors: Vec<(String, Vec<usize>)>,
}

impl Model {
    pub fn add(&mut self, prefix: &str, tensors: &[(&str, &[usize])]) {
        self.tensors.extend(tensors.iter().map(|(name, shape)| (format!("{prefix}{name}"), shape.to_vec())));
    }

    pub fn set(mut self, key: &str, value: Value) -> Self {
        self.config[key] = value;
        self
    }

    pub fn unset(mut self, key: &str) -> Self {
        self.config.as_object_mut().unwrap().remove(key);
        self
    }

    pub fn without(mut self, prefix: &str) -> Self {
        self.tensors.retain(|(name, _)| !name.starts_with(prefix));
        self
    }

    pub fn with(self, name: &str, shape: &[usize]) -> Self {
        let mut model = self.without(name);
        model.add("", &[(name, shape)]);
        model
    }

    pub fn build(&self) -> Result<Program, Error> {
        self.build_with(Overrides::default())
    }

    pub fn build_with(&self, overrides: Overrides) -> Result<Program, Error> {
        let folder = tempfile::tempdir().unwrap();
        if self.config.get("general.architecture").is_some() {
            self.write_gguf(&folder.path().join("model.gguf"));
        } else {
            let typed = self.tensors.iter().map(|(name, shape)| {
                (name.clone(), if name.contains("tid2eid") { "I32" } else { "F32" }, shape.clone())
            });
            write_safetensors(folder.path(), &self.config, typed);
        }
        forebay_models::build_with(&Checkpoint::open(folder.path()).unwrap(), overrides)
    }

    #[track_caller]
    pub fn refused(&self, parts: &[&str]) {
        let error = self.build().map(drop).expect_err(parts[0]).to_string();
        assert!(parts.iter().all(|part| error.contains(part)), "`{error}` lacks one of {parts:?}");
    }

    pub fn write_gguf(&self, path: &Path) {
        let keys = self.config.as_object().unwrap();
        let architecture = keys["general.architecture"].as_str().unwrap();
        let mut file = [&b"GGUF\x03\0\0\0"[..], &long(self.tensors.len()), &long(keys.len())].concat();
        for (key, value) in keys {
            let prefix = if key.starts_with("general.") { String::new() } else { format!("{architecture}.") };
            let (kind, bytes) = gguf_value(value);
            file.extend([counted(&(prefix + key)), kind.to_le_bytes().to_vec(), bytes].concat());
        }
        let mut end = 0;
        for (name, shape) in &self.tensors {
            file.extend(counted(name));
            file.extend((shape.len() as u32).to_le_bytes());
            file.extend(shape.iter().rev().flat_map(|&size| long(size)));
            file.extend(if name.contains("tid2eid") { 26_u32 } else { 0 }.to_le_bytes());
            file.extend(long(end));
            end += (4 * shape.iter().product::<usize>()).next_multiple_of(32);
        }
        file.resize(file.len().next_multiple_of(32) + end, 0);
        std::fs::write(path, file).unwrap();
    }
}

/// A tensor's name, type and shape.
pub type Entry = (String, &'static str, Vec<usize>);

/// The file is sparse, so it may be as large as a real model.
pub fn write_safetensors(folder: &Path, config: &Value, tensors: impl Iterator<Item = Entry>) {
    let (mut header, mut end) = (Map::new(), 0);
    for (name, dtype, shape) in tensors {
        let bytes = match dtype {
            "I64" => 8,
            "F32" | "I32" => 4,
            "BF16" => 2,
            _ => 1,
        };
        let start = end;
        end += bytes * shape.iter().product::<usize>();
        header.insert(name, json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]}));
    }
    let header = counted(&Value::Object(header).to_string());
    let mut file = File::create(folder.join("model.safetensors")).unwrap();
    file.write_all(&header).unwrap();
    file.set_len((header.len() + end) as u64).unwrap();
    std::fs::write(folder.join("config.json"), config.to_string()).unwrap();
}

fn long(n: usize) -> [u8; 8] {
    (n as u64).to_le_bytes()
}

fn counted(text: &str) -> Vec<u8> {
    [&long(text.len()), text.as_bytes()].concat()
}

fn gguf_value(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::String(text) => (8, counted(text)),
        Value::Array(items) => {
            let head = [&gguf_value(&items[0]).0.to_le_bytes()[..], &long(items.len())].concat();
            (9, head.into_iter().chain(items.iter().flat_map(|item| gguf_value(item).1)).collect())
        }
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        _ if value.is_f64() => (6, (value.as_f64().unwrap() as f32).to_le_bytes().to_vec()),
        _ => (10, value.as_u64().unwrap().to_le_bytes().to_vec()),
    }
}

pub fn granite() -> Model {
    let config = json!({
        "model_type": "granitemoe", "vocab_size": 11, "max_position_embeddings": 4096, "hidden_size": 16,
        "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 6,
        "num_local_experts": 4, "num_experts_per_tok": 2, "rope_theta": 10000, "rms_norm_eps": 1e-5,
        "attention_multiplier": 0.25, "embedding_multiplier": 12, "residual_multiplier": 0.22,
        "logits_scaling": 6, "tie_word_embeddings": true,
    });
    let mut model = Model { config, tensors: Vec::new() };
    model.add("model.", &[("embed_tokens.weight", &[11, 16]), ("norm.weight", &[16])]);
    let layer: &[(&str, &[usize])] = &[
        ("input_layernorm.weight", &[16]),
        ("self_attn.q_proj.weight", &[16, 16]),
        ("self_attn.k_proj.weight", &[8, 16]),
        ("self_attn.v_proj.weight", &[8, 16]),
        ("self_attn.o_proj.weight", &[16, 16]),
        ("post_attention_layernorm.weight", &[16]),
        ("block_sparse_moe.router.layer.weight", &[4, 16]),
        ("block_sparse_moe.input_linear.weight", &[4, 12, 16]),
        ("block_sparse_moe.output_linear.weight", &[4, 16, 6]),
    ];
    (0..2).for_each(|index| model.add(&format!("model.layers.{index}."), layer));
    model
}

pub fn granite_gguf() -> Model {
    let config = json!({
        "general.architecture": "granitemoe", "context_length": 4096, "embedding_length": 16,
        "block_count": 2,
        "attention.head_count": 2, "attention.head_count_kv": 1, "feed_forward_length": 6, "expert_count": 4,
        "expert_used_count": 2, "rope.freq_base": 1e4, "rope.dimension_count": 8,
        "attention.layer_norm_rms_epsilon": 1e-5, "attention.scale": 0.25, "embedding_scale": 12.0,
        "residual_scale": 0.22, "logit_scale": 6.0,
    });
    let mut model = Model { config, tensors: Vec::new() };
    model.add("", &[("token_embd.weight", &[11, 16]), ("output_norm.weight", &[16])]);
    let layer: &[(&str, &[usize])] = &[
        ("attn_norm.weight", &[16]),
        ("attn_q.weight", &[16, 16]),
        ("attn_k.weight", &[8, 16]),
        ("attn_v.weight", &[8, 16]),
        ("attn_output.weight", &[16, 16]),
        ("ffn_norm.weight", &[16]),
        ("ffn_gate_inp.weight", &[4, 16]),
        ("ffn_gate_exps.weight", &[4, 6, 16]),
        ("ffn_up_exps.weight", &[4, 6, 16]),
        ("ffn_down_exps.weight", &[4, 16, 6]),
    ];
    (0..2).for_each(|index| model.add(&format!("blk.{index}."), layer));
    model
}

/// Three layers, one of each ratio, with these numbers of experts.
pub fn v4(experts: [usize; 3]) -> Model {
    let config = json!({
        "model_type": "deepseek_v4", "vocab_size": 11, "max_position_embeddings": 1048576, "hidden_size": 8,
        "num_hidden_layers": 3, "num_attention_heads": 2, "head_dim": 16, "qk_rope_head_dim": 8,
        "q_lora_rank": 5, "o_groups": 2, "o_lora_rank": 3, "sliding_window": 7, "index_n_heads": 3,
        "index_head_dim": 10, "index_topk": 9, "compress_ratios": [0, 4, 128, 0], "hc_mult": 2,
        "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "num_hash_layers": 1, "n_routed_experts": 4,
        "num_experts_per_tok": 2, "moe_intermediate_size": 6, "routed_scaling_factor": 1.5,
        "swiglu_limit": 10, "rope_theta": 10000, "compress_rope_theta": 160000,
        "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
    });
    let mut model = Model { config, tensors: Vec::new() };
    model.add("", &[("embed.weight", &[11, 8]), ("head.weight", &[11, 8]), ("norm.weight", &[8])]);
    model.add("hc_head_", &[("fn", &[2, 16]), ("base", &[2]), ("scale", &[1])]);
    let mlp: &[(&str, &[usize])] = &[("w1.weight", &[6, 8]), ("w2.weight", &[8, 6]), ("w3.weight", &[6, 8])];
    for (layer, count) in experts.into_iter().enumerate() {
        let mut add = |name: &str, tensors: &[_]| model.add(&format!("layers.{layer}.{name}"), tensors);
        for block in ["attn", "ffn"] {
            add(&format!("hc_{block}_"), &[("fn", &[8, 16][..]), ("base", &[8]), ("scale", &[3])]);
            add(block, &[("_norm.weight", &[8])]);
        }
        add("attn.", &[("wq_a.weight", &[5, 8]), ("q_norm.weight", &[5]), ("wq_b.weight", &[32, 5])]);
        add("attn.", &[("wkv.weight", &[16, 8]), ("kv_norm.weight", &[16]), ("attn_sink", &[2])]);
        add("attn.", &[("wo_a.weight", &[6, 16]), ("wo_b.weight", &[8, 6])]);
        add("ffn.shared_experts.", mlp);
        (0..count).for_each(|id| add(&format!("ffn.experts.{id}."), mlp));
        let choice: (&str, &[usize]) = if layer == 0 { ("tid2eid", &[11, 2]) } else { ("bias", &[count]) };
        model.add(&format!("layers.{layer}.ffn.gate."), &[("weight", &[count, 8]), choice]);
    }
    for (owner, ratio, rows, width) in
        [("1.attn", 4, 32, 16), ("1.attn.indexer", 4, 20, 10), ("2.attn", 128, 16, 16)]
    {
        let prefix = format!("layers.{owner}.compressor.");
        model.add(&prefix, &[("wkv.weight", &[rows, 8]), ("wgate.weight", &[rows, 8])]);
        model.add(&prefix, &[("ape", &[ratio, rows]), ("norm.weight", &[width])]);
    }
    model.add("layers.1.attn.indexer.", &[("wq_b.weight", &[30, 5]), ("weights_proj.weight", &[3, 8])]);
    model
}
