//! Tells every connected client of changes to resources.

use tokio::sync::broadcast::{self, error::RecvError};

#[derive(Clone, Debug)]
pub enum Change {
    /// The resource of this URI.
    Updated(String),
    List,
}

impl Change {
    /// The URI of a capture, or of one of its files.
    pub fn uri(capture: &str, file: Option<&str>) -> String {
        format!("{PREFIX}{capture}{}", file.map(|file| format!("/{file}")).unwrap_or_default())
    }
}

pub const PREFIX: &str = "mcptrace://captures/";

#[derive(Clone)]
pub struct Changes(broadcast::Sender<Change>);

impl Changes {
    pub fn new() -> Self {
        Self(broadcast::Sender::new(1024))
    }

    pub fn announce(&self, change: Change) {
        // It fails only when nobody listens.
        let _ = self.0.send(change);
    }

    pub fn listen(&self) -> Listener {
        Listener(self.0.subscribe())
    }
}

pub struct Listener(broadcast::Receiver<Change>);

impl Listener {
    /// A listener that fell behind is told to list everything again.
    pub async fn next(&mut self) -> Option<Change> {
        match self.0.recv().await {
            Ok(change) => Some(change),
            Err(RecvError::Lagged(_)) => Some(Change::List),
            Err(RecvError::Closed) => None,
        }
    }
}
