//! A desktop with an MCP client and two servers, whose messages lie in every kind of page.

use super::kernel::{Kernel, Task};
use super::ram::{FRAME, LARGE_FRAME, Ram, USER_FLAGS, frame_of};
use super::{Layout, utf16};

const BUFFERS: u64 = 0x0000_02a0_0000_0000;
/// `MM_READWRITE` in the protection field of a software PTE.
const READ_WRITE: u64 = 4 << 5;

/// A copy of a message, and where it was put.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Planted {
    pub text: String,
    pub encoding: String,
    /// The pid and the virtual address.
    pub owner: Option<(u64, u64)>,
    pub physical: u64,
}

pub struct Scene {
    pub ram: Ram,
    pub layout: Layout,
    /// The processes on the list, in its order.
    pub tasks: Vec<Task>,
    pub planted: Vec<Planted>,
}

impl Scene {
    pub const CLIENT: u64 = 4240;
    /// Three of its pages are in the page file.
    pub const NODE: u64 = 5252;
    pub const PYTHON: u64 = 6004;
    pub const ENDED: u64 = 7000;

    /// `services` more processes each map `pages` frames that hold nothing in particular.
    pub fn new(mut ram: Ram, layout: &Layout, services: u64, pages: u64) -> Self {
        let mut kernel = Kernel::boot(&mut ram, layout);
        for (pid, parent, program) in [
            (92, 4, "Registry"),
            (348, 4, "smss.exe"),
            (460, 444, "csrss.exe"),
            (540, 444, "wininit.exe"),
            (676, 540, "services.exe"),
            (3120, 3088, "explorer.exe"),
            (Self::CLIENT, 3120, "DesktopAssistant.exe"),
            (Self::NODE, Self::CLIENT, "node.exe"),
            (Self::PYTHON, Self::CLIENT, "python.exe"),
            (Self::ENDED, Self::CLIENT, "cmd.exe"),
        ] {
            kernel.create(&mut ram, pid, parent, program);
        }
        for service in 0..services {
            let task = kernel.create(&mut ram, 10_000 + 4 * service, 676, "svchost.exe");
            for page in 0..pages {
                let frame = ram.reserve();
                ram.map(task.root, BUFFERS + page * FRAME, frame);
            }
        }
        let unlinked = kernel.create(&mut ram, 8000, 3120, "gone.exe");
        kernel.tasks.pop();

        let tasks = kernel.tasks.clone();
        let mut scene = Self { ram, layout: layout.clone(), tasks, planted: Vec::new() };
        scene.plant_present();
        scene.plant_absent();
        let text = message(20, "of a process that is off the list");
        let physical = scene.ram.store(unlinked.root, BUFFERS, text.as_bytes());
        scene.note(&text, "utf-8", None, physical);

        kernel.finish(&mut scene.ram);
        let (ended, heir) = (scene.task(Self::ENDED).clone(), scene.task(Self::NODE).clone());
        kernel.end(&mut scene.ram, &ended, &heir);
        scene.tasks.iter_mut().find(|task| task.pid == Self::ENDED).unwrap().command_line = None;
        scene.add_decoys();
        scene
    }

    pub fn small(layout: &Layout, seed: u64) -> Self {
        Self::new(Ram::small(seed), layout, 3, 2)
    }

    pub fn task(&self, pid: u64) -> &Task {
        self.tasks.iter().find(|task| task.pid == pid).expect("a process of the scene")
    }

    /// Adds the `PROCESSOR_START_BLOCK`, which names the kernel's root.
    pub fn add_start_block(&mut self) {
        self.ram.write(0x13000, &[0xe9, 0x4d, 0x06, 0, 1, 0, 0, 0]);
        self.ram.put(0x13000 + 160, self.tasks[0].root);
    }

    /// Adds all of another kernel, with more processes, as a virtual machine or an earlier boot leaves it.
    pub fn add_other_kernel(&mut self) {
        let mut other = Kernel::boot(&mut self.ram, &Layout::WINDOWS_7);
        for index in 0..2 * self.tasks.len() as u64 {
            other.create(&mut self.ram, 20_000 + 4 * index, 4, "other.exe");
        }
        other.finish(&mut self.ram);
    }

    fn note(&mut self, text: &str, encoding: &str, owner: Option<(u64, u64)>, physical: u64) {
        self.planted.push(Planted {
            text: text.into(),
            encoding: encoding.into(),
            owner,
            physical,
        });
    }

    /// Stores a message, ended by CRLF as a text-mode stream ends it.
    fn plant(&mut self, pid: u64, address: u64, text: &str, encoding: &str) -> u64 {
        let line = format!("{text}\r\n");
        let bytes = if encoding == "utf-16le" { utf16(&line) } else { line.into_bytes() };
        let physical = self.ram.store(self.task(pid).root, address, &bytes);
        self.note(text, encoding, Some((pid, address)), physical);
        physical
    }

    fn plant_present(&mut self) {
        let long = message(1, &"over three scattered pages ".repeat(300));
        self.plant(Self::CLIENT, BUFFERS + 0xf00, &long, "utf-8");
        self.plant(Self::NODE, BUFFERS + 0xffa, &long, "utf-8");
        self.plant(Self::CLIENT, BUFFERS + 0x8fc0, &message(2, "안녕하세요 🌍"), "utf-16le");
        self.plant(Self::PYTHON, BUFFERS + 0x10, &message(3, "plain"), "utf-8");

        let (text, address) = (message(4, "in a shared page"), BUFFERS + 0x2_0000);
        let frame = self.plant(Self::CLIENT, address, &text, "utf-8");
        self.ram.map(self.task(Self::PYTHON).root, address + FRAME, frame);
        self.note(&text, "utf-8", Some((Self::PYTHON, address + FRAME)), frame);

        let (text, address, inside) =
            (message(5, "in a large page"), BUFFERS + 0x4000_0000, 0x12_3fe0);
        let entry = self.ram.entry(self.task(Self::NODE).root, address, 21);
        self.ram.put(entry, LARGE_FRAME | USER_FLAGS | 0x80);
        self.ram.write(LARGE_FRAME + inside, text.as_bytes());
        self.note(&text, "utf-8", Some((Self::NODE, address + inside)), LARGE_FRAME + inside);

        let (text, frame) = (message(6, "in a free page"), self.ram.allocate());
        self.ram.write(frame + 0x100, text.as_bytes());
        self.note(&text, "utf-8", None, frame + 0x100);
    }

    fn plant_absent(&mut self) {
        let root = self.task(Self::NODE).root;
        // Since 2018 an absent entry has the processor's top address bit set.
        let swizzle = match self.layout.version[2] {
            ..17763 => 0,
            _ => 1 << [35, 38, 45][self.ram.random() as usize % 3],
        };
        let replace = |ram: &mut Ram, address, shift, with: &dyn Fn(u64) -> u64| {
            let entry = ram.entry(root, address, shift);
            ram.put(entry, with(frame_of(ram.get(entry))) | swizzle);
        };
        let transition = |frame| frame | 0x800 | READ_WRITE;

        let address = BUFFERS + 0x4_0fe0;
        self.plant(Self::NODE, address, &message(10, "half on the standby list"), "utf-8");
        replace(&mut self.ram, address + FRAME, 12, &transition);
        let address = BUFFERS + 0x80_0000;
        self.plant(Self::NODE, address, &message(11, "under a table in transition"), "utf-8");
        replace(&mut self.ram, address, 21, &transition);

        let (address, text) =
            (BUFFERS + 0x5_0f00, message(12, &"cut by the page file ".repeat(40)));
        self.ram.store(root, address, &text.as_bytes()[..0x100]);
        for page in 1..=3 {
            replace(&mut self.ram, address + page * FRAME, 12, &|_| {
                (0x1234 + page) << 32 | READ_WRITE
            });
        }
        // Demand-zero, then a prototype whose bit 11 means something else and whose low bits name another's page.
        replace(&mut self.ram, BUFFERS + 0x6_0000, 12, &|_| READ_WRITE);
        let foreign = self.ram.touch(self.task(Self::PYTHON).root, BUFFERS);
        replace(&mut self.ram, BUFFERS + 0x6_1000, 12, &|_| 0xffff_a000_0000_0c00 | foreign);
    }

    fn add_decoys(&mut self) {
        let system = self.tasks[0].block.1;
        let original = self.ram.frames[&(system / FRAME * FRAME)].clone();
        // Copies of the System process: one as it is now, one whose root is gone, one whose links are.
        for (frame, spoiled) in [
            (0x5000, None),
            (0x6000, Some(self.layout.directory)),
            (0x7000, Some(self.layout.links)),
        ] {
            self.ram.write(frame, &original);
            if let Some(offset) = spoiled.map(|offset| frame + system % FRAME + offset as u64) {
                self.ram.put(offset, self.ram.get(offset) ^ 0x3_0000);
            }
        }
        // A page that points at itself and is no root, and the name where no process is.
        self.ram.put(0x8000 + 0x1ed * 8, 0x8000 | 0x63);
        for offset in (0..FRAME).step_by(0x208) {
            self.ram.write(0x9000 + offset, b"System");
        }
    }
}

fn message(id: u32, text: &str) -> String {
    let params = format!(r#"{{"name":"echo","arguments":{{"message":"{text}"}}}}"#);
    format!(r#"{{"jsonrpc":"2.0","id":{id},"method":"tools/call","params":{params}}}"#)
}
