//! How far a plan looks, how sure it is there, and how often it looks again.

use std::fmt;

use chrono::{DateTime, Datelike, Days, Months, NaiveDate, NaiveTime};
use serde::{Deserialize, Serialize};

/// The weekly cycle takes two weeks to learn, and only what follows can show a forecast's error.
const LEARNING_DAYS: usize = 14;

/// How far ahead a forecast looks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Horizon {
    /// 7 days, with a 95 % interval, refreshed continuously.
    Week,
    /// 30 days, with an 80 % interval, refreshed daily.
    Month,
    /// 91 days, with a 70 % interval, refreshed weekly.
    Quarter,
    /// 182 days, with a 60 % interval, refreshed fortnightly.
    HalfYear,
    /// 365 days, with a 50 % interval, refreshed monthly.
    Year,
}

/// How often a running cluster's forecast takes in new history. Days begin at midnight UTC.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Refresh {
    /// With every sample.
    Continuously,
    /// Each day.
    Daily,
    /// Each Monday.
    Weekly,
    /// Every second Monday.
    Fortnightly,
    /// On the first of each month.
    Monthly,
}

impl Horizon {
    pub(super) const ALL: [Self; 5] =
        [Self::Week, Self::Month, Self::Quarter, Self::HalfYear, Self::Year];

    fn terms(self) -> (&'static str, usize, u8, Refresh) {
        match self {
            Self::Week => ("1 week", 7, 95, Refresh::Continuously),
            Self::Month => ("1 month", 30, 80, Refresh::Daily),
            Self::Quarter => ("3 months", 91, 70, Refresh::Weekly),
            Self::HalfYear => ("6 months", 182, 60, Refresh::Fortnightly),
            Self::Year => ("1 year", 365, 50, Refresh::Monthly),
        }
    }

    /// Its length.
    pub(crate) fn days(self) -> usize {
        self.terms().1
    }

    pub(super) fn interval_percent(self) -> u8 {
        self.terms().2
    }

    pub(super) fn refresh(self) -> Refresh {
        self.terms().3
    }

    /// No forecast reaches further ahead than its history reaches back.
    pub(super) fn days_needed(self) -> usize {
        self.days() + LEARNING_DAYS
    }
}

impl Refresh {
    /// The last refresh up to `time` and the next, in seconds since 1970.
    pub(super) fn around(self, time: i64) -> Option<[i64; 2]> {
        let today = DateTime::from_timestamp(time, 0)?.date_naive();
        let every = |days: i64| {
            let monday = NaiveDate::from_ymd_opt(1970, 1, 5)?;
            let last = today - Days::new((today - monday).num_days().rem_euclid(days) as u64);
            Some([last, last.checked_add_days(Days::new(days as u64))?])
        };
        let dates = match self {
            Self::Continuously => return None,
            Self::Daily => every(1)?,
            Self::Weekly => every(7)?,
            Self::Fortnightly => every(14)?,
            Self::Monthly => {
                let first = today.with_day(1)?;
                [first, first.checked_add_months(Months::new(1))?]
            }
        };
        Some(dates.map(|date| date.and_time(NaiveTime::MIN).and_utc().timestamp()))
    }
}

impl fmt::Display for Horizon {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.terms().0)
    }
}

impl fmt::Display for Refresh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Continuously => "continuously",
            Self::Daily => "daily",
            Self::Weekly => "weekly",
            Self::Fortnightly => "fortnightly",
            Self::Monthly => "monthly",
        })
    }
}
