//! Reading the kernel's structures and the current process's memory.

use core::mem::MaybeUninit;

use aya_ebpf::helpers::generated::{
    bpf_get_current_task, bpf_probe_read_kernel, bpf_probe_read_user,
};
use mcptrace_common::{Layout, Settings};

/// Memory could not be read, or a table entry could not be made. Entry points count it.
pub struct Failed;

pub type Result<T = ()> = core::result::Result<T, Failed>;

#[unsafe(no_mangle)]
pub static LAYOUT: Layout = Layout::UNSET;

#[unsafe(no_mangle)]
pub static SETTINGS: Settings =
    Settings { wake_level: 0, tracer_pid: 0, pid_namespace: 0, all: 0, children: 0 };

/// Reads a value that the loader replaces, which the compiler must not fold.
#[inline(always)]
pub fn loaded<T: Copy>(value: &T) -> T {
    // SAFETY: a reference is valid for reads.
    unsafe { core::ptr::read_volatile(value) }
}

/// The offset of a member in the running kernel.
macro_rules! offset {
    ($member:ident) => {
        $crate::kernel::loaded(&$crate::kernel::LAYOUT.$member)
    };
}
pub(crate) use offset;

macro_rules! setting {
    ($name:ident) => {
        $crate::kernel::loaded(&$crate::kernel::SETTINGS.$name)
    };
}
pub(crate) use setting;

/// Reads kernel memory. `T` is made of integers.
#[inline(always)]
pub fn read<T: Copy>(base: u64, offset: u32) -> Result<T> {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: the helper checks the address, and fills all of `value` when it succeeds.
    unsafe {
        match bpf_probe_read_kernel(
            value.as_mut_ptr().cast(),
            size_of::<T>() as u32,
            (base + u64::from(offset)) as _,
        ) {
            0 => Ok(value.assume_init()),
            _ => Err(Failed),
        }
    }
}

/// Reads the current process's memory. `T` is made of integers.
#[inline(always)]
pub fn read_user<T: Copy>(address: u64) -> Result<T> {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: as in `read`.
    unsafe {
        match bpf_probe_read_user(value.as_mut_ptr().cast(), size_of::<T>() as u32, address as _) {
            0 => Ok(value.assume_init()),
            _ => Err(Failed),
        }
    }
}

#[inline(always)]
pub fn current_task() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_get_current_task() }
}

/// The `struct file` behind a descriptor of the current thread, or 0.
#[inline(always)]
pub fn file_of(fd: i32) -> Result<u64> {
    let files = read(current_task(), offset!(task_files))?;
    let table = read(files, offset!(files_table))?;
    if fd as u32 >= read::<u32>(table, offset!(table_size))? {
        return Ok(0);
    }
    read(read::<u64>(table, offset!(table_files))? + 8 * u64::from(fd as u32), 0)
}

/// Adds to a number in a map, and returns what it was.
#[inline(always)]
pub fn fetch_add(number: &mut u64, amount: u64) -> u64 {
    use core::intrinsics::{AtomicOrdering, atomic_xadd};
    // SAFETY: a reference is valid and aligned.
    unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::SeqCst }>(number, amount) }
}
