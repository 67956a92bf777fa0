//! Statistics that pass over gaps, which are NaN, and give NaN if nothing is left.

pub(super) fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let known = values.into_iter().filter(|value| !value.is_nan());
    let (sum, count) = known.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / count
}

pub(super) fn max(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(f64::NAN, f64::max)
}

pub(super) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    quantile(values, 0.5)
}

pub(super) fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut sorted: Vec<_> = values.into_iter().filter(|value| !value.is_nan()).collect();
    sorted.sort_unstable_by(f64::total_cmp);
    let Some(last) = sorted.len().checked_sub(1) else { return f64::NAN };
    let at = share.clamp(0.0, 1.0) * last as f64;
    let below = sorted[at.floor() as usize];
    let above = sorted[at.ceil() as usize];
    below + (above - below) * at.fract()
}

/// The standard deviation of normal errors with this mean size. One outlier moves it far less than
/// it would move their root mean square.
pub(super) fn spread(errors: impl IntoIterator<Item = f64>) -> f64 {
    mean(errors.into_iter().map(f64::abs)) * std::f64::consts::FRAC_PI_2.sqrt()
}

/// How many standard deviations on each side hold `share` of the cases, if the deviation itself was
/// estimated with so many degrees of `freedom`. It is Student's t, by Tukey's approximation of the
/// normal quantile and Fisher's expansion.
pub(super) fn deviations(share: f64, freedom: f64) -> f64 {
    let below = 0.5 + share / 2.0;
    let z = 4.91 * (below.powf(0.14) - (1.0 - below).powf(0.14));
    let first = (z.powi(3) + z) / 4.0;
    let second = (5.0 * z.powi(5) + 16.0 * z.powi(3) + 3.0 * z) / 96.0;
    z + first / freedom + second / freedom.powi(2)
}

/// `otherwise` in place of a gap.
pub(super) fn or(value: f64, otherwise: f64) -> f64 {
    if value.is_nan() { otherwise } else { value }
}
