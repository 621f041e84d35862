//! Internal to Forebay: the headers of GGUF and safetensors checkpoints.
