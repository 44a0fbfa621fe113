//! Why a process fails or hangs, from its activity.
