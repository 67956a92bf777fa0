//! A cached lookup.

use std::{io, time::Duration};

use greenroom::cache::{Cache, LoadError};

const FRESH_FOR: Duration = Duration::from_secs(600);

/// In cents, or `None` if there is no such seat.
pub async fn price(cache: &Cache, seat: &str) -> Result<Option<u32>, LoadError> {
    let load = || async { read_tariff(seat).await.map(|cents| cents.map(u32::to_be_bytes)) };
    let found = cache.get_or_load(&format!("price:{seat}"), Some(FRESH_FOR), load).await?;
    Ok(found.and_then(|bytes| bytes.first_chunk().copied()).map(u32::from_be_bytes))
}

/// Stands in for a slow database. The hall has the seats 1A to 30F, and the front costs more.
async fn read_tariff(seat: &str) -> io::Result<Option<u32>> {
    tokio::time::sleep(Duration::from_millis(50)).await;
    let row = seat.strip_suffix(['A', 'B', 'C', 'D', 'E', 'F']);
    let row = (1..=30u32).find(|number| row == Some(number.to_string().as_str()));
    Ok(row.map(|row| 5000 - 100 * row))
}
