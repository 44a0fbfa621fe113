//! One boot of the kernel: its page tables, its process blocks and their list.

use super::ram::{FRAME, KERNEL_FLAGS, NO_EXECUTE, Ram};
use super::{Layout, utf16};

const POOL: u64 = 0xffff_c481_2000_0000;
/// `PsActiveProcessHead`, among the kernel's own data.
pub const LIST_HEAD: u64 = 0xffff_f803_5a61_e0c0;
/// `PsLoadedModuleList`, which is left empty.
pub const MODULE_LIST: u64 = LIST_HEAD + 0x100;
const USER_SHARED_DATA: u64 = 0xffff_f780_0000_0000;
/// 2026-01-01T00:00:00Z as a `FILETIME`. The nth process starts n seconds later.
const BOOT: u64 = (1_767_225_600 + 11_644_473_600) * SECOND;
const SECOND: u64 = 10_000_000;

/// A process as it was built.
#[derive(Clone, Debug)]
pub struct Task {
    pub pid: u64,
    pub parent: u64,
    /// As the kernel keeps it: at most 14 characters.
    pub name: String,
    pub command_line: Option<String>,
    /// The physical address of its PML4.
    pub root: u64,
    /// The virtual and the physical address of its `_EPROCESS`.
    pub block: (u64, u64),
}

pub struct Kernel {
    pub root: u64,
    pub tasks: Vec<Task>,
    layout: Layout,
    self_slot: u64,
}

impl Kernel {
    pub fn boot(ram: &mut Ram, layout: &Layout) -> Self {
        let root = ram.allocate();
        // Version 1607 began to choose this slot at random.
        let self_slot = if layout.version[2] < 14393 { 0x1ed } else { 0x100 + ram.random() % 0x80 };
        ram.put(root + self_slot * 8, root | KERNEL_FLAGS | NO_EXECUTE);
        ram.store(root, USER_SHARED_DATA + 0x14, &(BOOT + 3600 * SECOND).to_le_bytes());
        let [major, minor, build] = layout.version;
        let build = if major < 10 { 0 } else { build };
        let fields = [build, 1, 1, major, minor].map(u32::to_le_bytes);
        ram.store(root, USER_SHARED_DATA + 0x260, fields.as_flattened());
        ram.store(root, MODULE_LIST, [MODULE_LIST; 2].map(u64::to_le_bytes).as_flattened());
        ram.touch(root, POOL);
        let mut kernel = Self { root, tasks: Vec::new(), layout: layout.clone(), self_slot };
        kernel.create(ram, 4, 0, "System");
        kernel
    }

    /// Adds a process. Only one whose name ends in `.exe` has a PEB.
    pub fn create(&mut self, ram: &mut Ram, pid: u64, parent: u64, program: &str) -> Task {
        let root = if pid == 4 { self.root } else { self.new_root(ram) };
        let address = POOL + self.tasks.len() as u64 * FRAME + 0x40 + ram.random() % 0x40 * 0x10;
        let block = (address, ram.touch(self.root, address));
        let command_line =
            program.ends_with(".exe").then(|| format!("\"{program}\" --número {pid}"));
        let name = program.chars().take(14).collect();
        let task = Task { pid, parent, name, command_line, root, block };
        self.fill_with_decoys(ram, &task);

        let layout = &self.layout;
        let peb = task.command_line.as_ref().map_or(0, |line| make_peb(ram, root, program, line));
        let context_id = if layout.user_directory.is_some() { 2 } else { 0 };
        for (offset, value) in [
            (0, 3),
            (layout.directory, root | context_id),
            (layout.pid, pid),
            (layout.parent, parent),
            (layout.peb, peb),
            (layout.created, BOOT + self.tasks.len() as u64 * SECOND),
            (layout.exited, 0),
            (layout.vad_root, POOL + 0x8_0000_0000 + pid * 0x50),
        ] {
            ram.put(block.1 + offset as u64, value);
        }
        ram.write(block.1 + layout.name as u64, format!("{:\0<15}\x02", task.name).as_bytes());
        self.tasks.push(task.clone());
        task
    }

    fn new_root(&self, ram: &mut Ram) -> u64 {
        let root = ram.allocate();
        for slot in 0x100..0x200 {
            ram.put(root + slot * 8, ram.get(self.root + slot * 8));
        }
        ram.put(root + self.self_slot * 8, root | KERNEL_FLAGS | NO_EXECUTE);
        root
    }

    /// Gives every other field a value that resembles one of those that the reader seeks.
    fn fill_with_decoys(&self, ram: &mut Ram, task: &Task) {
        let is_system = task.pid == 4;
        let unless_system = |value| if is_system { 0 } else { value };
        for offset in (8..self.layout.exited.max(self.layout.vad_root) as u64).step_by(8) {
            let value = match offset / 8 % 13 {
                // A count of 4 and then an empty list, which closes on itself.
                0 => 4,
                1 => task.block.0 + offset,
                2 => task.block.0 + offset - 8,
                3 => unless_system(4),
                4 => unless_system(task.parent | 2),
                5 => unless_system(ram.random() % 64 * 4),
                6 => unless_system(HEAP),
                7 => BOOT + 86_400 * SECOND,
                8 => task.root,
                9 => self.root,
                10 => task.pid,
                11 => ram.random(),
                _ => 0,
            };
            ram.put(task.block.1 + offset, value);
        }
    }

    /// Links the list, and gives each process its user-mode root where the build has them.
    pub fn finish(&self, ram: &mut Ram) {
        let links = self.tasks.iter().map(|task| task.block.0 + self.layout.links as u64);
        let ring: Vec<_> = [LIST_HEAD].into_iter().chain(links).collect();
        for (index, &entry) in ring.iter().enumerate() {
            let neighbours = [1, ring.len() - 1].map(|step| ring[(index + step) % ring.len()]);
            ram.store(self.root, entry, neighbours.map(u64::to_le_bytes).as_flattened());
        }
        let Some(offset) = self.layout.user_directory else { return };
        for task in &self.tasks {
            let shadow = if task.command_line.is_some() { make_shadow(ram, task.root) } else { 0 };
            ram.put(task.block.1 + offset as u64, shadow | 1);
        }
    }

    /// Ends a process that stays on the list, and whose root's frame now belongs to `heir`.
    pub fn end(&self, ram: &mut Ram, task: &Task, heir: &Task) {
        ram.write(task.block.1 + 4, &1_u32.to_le_bytes());
        ram.put(task.block.1 + self.layout.exited as u64, BOOT + 1800 * SECOND);
        ram.put(task.block.1 + self.layout.directory as u64, heir.root);
    }
}

/// Where each process keeps its strings.
const HEAP: u64 = 0x0000_01f4_0a00_0000;

fn make_peb(ram: &mut Ram, root: u64, program: &str, command_line: &str) -> u64 {
    let (peb, parameters) = (0x0000_00c3_0000_0000 + ram.random() % 512 * FRAME, HEAP + 0x700);
    ram.store(root, peb + 4 * 8, &parameters.to_le_bytes());
    let path = format!(r"C:\Program Files\{program}");
    // RTL_USER_PROCESS_PARAMETERS: 16 bytes, 10 pointers, then these two.
    for (index, text) in [(0, &*path), (1, command_line)] {
        let (bytes, buffer) = (utf16(text), HEAP + 0xe00 + index * 0x1f0);
        let lengths = bytes.len() as u64 | (bytes.len() as u64 + 2) << 16;
        let string = [lengths, buffer].map(u64::to_le_bytes);
        ram.store(root, parameters + 16 + 10 * 8 + index * 16, string.as_flattened());
        ram.store(root, buffer, &bytes);
    }
    peb
}

/// The root for user mode. The one for kernel mode may then not execute user pages.
fn make_shadow(ram: &mut Ram, root: u64) -> u64 {
    let shadow = ram.allocate();
    for slot in (0..0x100 * 8).step_by(8) {
        let entry = ram.get(root + slot);
        if entry != 0 {
            ram.put(shadow + slot, entry);
            ram.put(root + slot, entry | NO_EXECUTE);
        }
    }
    shadow
}
