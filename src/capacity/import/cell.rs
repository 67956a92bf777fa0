//! Cells and columns, the errors that point at them, and the choice between two ways to read them.

use std::fmt;

pub(super) const NO_VALUES: &str = "the file has times, but no values beside them";

pub(super) struct Cell<'a> {
    pub(super) text: &'a str,
    pub(super) line: u64,
    /// Among the rows of data.
    pub(super) row: usize,
}

pub(super) struct Column<'a> {
    pub(super) name: &'a str,
    /// From 1.
    pub(super) number: usize,
    /// Those that are no gaps.
    pub(super) cells: Vec<Cell<'a>>,
}

/// Why a file was not read. It names the line, the value and the fix, as the command's option.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct CsvError(pub(super) String);

impl Cell<'_> {
    /// `problem` follows the value.
    pub(super) fn error(&self, problem: impl fmt::Display) -> CsvError {
        CsvError(format!("line {}: {} {problem}", self.line, quoted(self.text)))
    }
}

/// A cell can be as long as the file.
pub(super) fn quoted(text: &str) -> String {
    format!("{:?}", text.chars().take(60).collect::<String>())
}

/// What to say of a cell if its column fits neither way to read it.
pub(super) struct Conflicts {
    /// It does not fit the way that an option gives.
    pub(super) with_option: &'static str,
    /// It does not fit the only way that the cell on an earlier line does.
    pub(super) with_line: fn(u64) -> String,
}

/// The index of the one way to read a column: the `given` one, or the only one that fits all its
/// cells. `None` if both do. Each cell has its two `readings`, and at least one of them is valid.
pub(super) fn settle<T>(
    cells: &[Cell<'_>],
    readings: &[[Option<T>; 2]],
    given: Option<usize>,
    conflicts: &Conflicts,
) -> Result<Option<usize>, CsvError> {
    let first_misfit = [0, 1].map(|way| readings.iter().position(|it| it[way].is_none()));
    match (given, first_misfit) {
        (Some(way), _) => match first_misfit[way] {
            Some(at) => Err(cells[at].error(conflicts.with_option)),
            None => Ok(given),
        },
        (None, [Some(one), Some(other)]) => {
            Err(cells[one.max(other)].error((conflicts.with_line)(cells[one.min(other)].line)))
        }
        (None, [Some(_), None]) => Ok(Some(1)),
        (None, [None, Some(_)]) => Ok(Some(0)),
        (None, [None, None]) => Ok(None),
    }
}
