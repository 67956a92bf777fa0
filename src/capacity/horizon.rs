//! How far a plan looks, how sure it is there, and how often it looks again.

use std::fmt;

use jiff::{Timestamp, tz::Offset};
use serde::{Deserialize, Serialize};

use super::history::DAY;

/// 5 January 1970, in seconds.
const FIRST_MONDAY: i64 = 4 * DAY;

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

pub(super) struct HorizonSpec {
    name: &'static str,
    days: usize,
    pub(super) interval_percent: u8,
    pub(super) refresh: Refresh,
}

impl Horizon {
    pub(super) const ALL: [Self; 5] =
        [Self::Week, Self::Month, Self::Quarter, Self::HalfYear, Self::Year];

    pub(super) fn spec(self) -> HorizonSpec {
        let (name, days, interval_percent, refresh) = match self {
            Self::Week => ("1 week", 7, 95, Refresh::Continuously),
            Self::Month => ("1 month", 30, 80, Refresh::Daily),
            Self::Quarter => ("3 months", 91, 70, Refresh::Weekly),
            Self::HalfYear => ("6 months", 182, 60, Refresh::Fortnightly),
            Self::Year => ("1 year", 365, 50, Refresh::Monthly),
        };
        HorizonSpec { name, days, interval_percent, refresh }
    }

    pub(super) fn days(self) -> usize {
        self.spec().days
    }

    /// No forecast reaches further ahead than its history reaches back.
    pub(super) fn days_needed(self) -> usize {
        self.days() + LEARNING_DAYS
    }
}

impl Refresh {
    /// The last refresh up to `time` and the next, in seconds since 1970.
    pub(super) fn around(self, time: i64) -> Option<[i64; 2]> {
        let days = match self {
            Self::Continuously => return None,
            Self::Daily => 1,
            Self::Weekly => 7,
            Self::Fortnightly => 14,
            Self::Monthly => {
                let today = Offset::UTC.to_datetime(Timestamp::from_second(time).ok()?);
                let first = (time.div_euclid(DAY) - i64::from(today.day() - 1)) * DAY;
                return Some([first, first + i64::from(today.days_in_month()) * DAY]);
            }
        };
        let last = time - (time - FIRST_MONDAY).rem_euclid(days * DAY);
        Some([last, last + days * DAY])
    }
}

impl fmt::Display for Horizon {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.spec().name)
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
