//! Internal to Forebay: state kept by token ids, on the device, in RAM and on disk.
