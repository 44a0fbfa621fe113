//! Columns of text for a terminal.

use std::io::{self, Write};

use unicode_width::UnicodeWidthStr;

use super::text::safe;
use crate::analysis::masked::Masked;

/// A table whose cells may be captured text: each is made safe to print.
pub struct Table {
    right: Vec<bool>,
    rows: Vec<Vec<Masked>>,
}

impl Table {
    /// A heading that starts with `>` aligns its column to the right.
    pub fn new(headings: impl IntoIterator<Item = impl Into<Masked>>) -> Self {
        let column = |name: Masked| {
            (name.starts_with('>'), name.edited(|name| name.trim_start_matches('>').into()))
        };
        let (right, names) = headings.into_iter().map(Into::into).map(column).unzip();
        Self { right, rows: vec![names] }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = Masked>) {
        self.rows
            .push(cells.into_iter().map(|cell| cell.edited(|text| safe(text).into())).collect());
    }

    /// The headings, and then a line for each row.
    pub fn lines(&self) -> impl Iterator<Item = Masked> {
        let width = |column: usize| {
            self.rows.iter().filter_map(|row| Some(row.get(column)?.width())).max().unwrap_or(0)
        };
        let widths: Vec<_> = (0..self.right.len()).map(width).collect();
        self.rows.iter().map(move |row| {
            let mut line = Masked::default();
            for ((cell, width), &right) in row.iter().zip(&widths).zip(&self.right) {
                let padding = width - cell.width();
                line.pad(if right { padding } else { 0 });
                line.push(cell);
                line.pad(if right { 2 } else { padding + 2 });
            }
            line.edited(|line| line.trim_end().into())
        })
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        self.lines().try_for_each(|line| writeln!(out, "{line}"))
    }
}
