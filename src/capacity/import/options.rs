//! The options of `plan --csv` that say how to read a file. Errors name them.

// What a file does not say of itself. The default serves most files.
#[derive(Clone, Default, clap::Args)]
pub(crate) struct CsvOptions {
    /// The column of times, by its heading or its number
    #[arg(long, value_name = "COLUMN", requires = "csv")]
    pub(super) time: Option<String>,
    /// A column of load; several are added up
    #[arg(long, value_name = "COLUMN", requires = "csv")]
    pub(super) load: Vec<String>,
    /// A column of memory; several are added up
    #[arg(long, value_name = "COLUMN", requires = "csv")]
    pub(super) memory: Vec<String>,
    /// How to read 01/02/2024, if no other row settles it
    #[arg(long, value_name = "ORDER", requires = "csv")]
    pub(super) dates: Option<DateOrder>,
    /// How to read 1,234, if no other row settles it
    #[arg(long, value_name = "MARK", requires = "csv")]
    pub(super) decimal: Option<DecimalMark>,
}

/// How to read `01/02/2024`. A variant's number is its index among a value's two readings.
#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum DateOrder {
    DayFirst = 0,
    MonthFirst = 1,
}

/// What comes before a number's fraction: `1,234.5` or `1.234,5`. The other mark groups thousands.
/// A variant's number is its index among a value's two readings.
#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum DecimalMark {
    Point = 0,
    Comma = 1,
}
