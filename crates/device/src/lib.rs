//! Internal to Forebay: the device interface, leases and the scalar reference.
