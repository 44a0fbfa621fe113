//! What a capture has learnt about the files that its targets have mapped.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::cache::Surveyor;
use super::libraries::Survey;

const MAX_FILES: usize = 16384;

/// The inode's number, size and time. Not the device: each container's overlay shows the same file under another,
/// and a file that was probed twice would give its plaintext twice.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileId(u64, u64, i64, i64);

impl FileId {
    pub fn of(metadata: &Metadata) -> Self {
        Self(metadata.ino(), metadata.size(), metadata.mtime(), metadata.mtime_nsec())
    }
}

pub struct Files {
    surveyor: Surveyor,
    surveys: Mutex<HashMap<FileId, Arc<Survey>>>,
}

impl Files {
    pub fn new(surveyor: Surveyor) -> Self {
        Self { surveyor, surveys: Mutex::default() }
    }

    fn surveys(&self) -> MutexGuard<'_, HashMap<FileId, Arc<Survey>>> {
        self.surveys.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The survey of a file that has had one. This never waits for one to be made.
    pub fn known(&self, id: FileId) -> Option<Arc<Survey>> {
        self.surveys().get(&id).cloned()
    }

    pub fn survey(&self, file: &File) -> Arc<Survey> {
        let Ok(id) = file.metadata().map(|found| FileId::of(&found)) else { return Arc::default() };
        if let Some(known) = self.known(id) {
            return known;
        }
        let survey = Arc::new(self.surveyor.survey(file));
        let mut surveys = self.surveys();
        if surveys.len() >= MAX_FILES {
            surveys.clear();
        }
        surveys.insert(id, survey.clone());
        survey
    }
}
