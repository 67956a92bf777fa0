//! The ratios and their targets as an SVG, on a logarithmic scale.

use crate::{outcome::RowResult, shared::number};

const WIDTH: f64 = 860.0;
const LEFT: f64 = 290.0;
const RIGHT: f64 = 770.0;
const TOP: f64 = 64.0;
const LINE: f64 = 24.0;

const MEETS: &str = "#2a7ab0";
const MISSES: &str = "#d9730d";
const NO_TARGET: &str = "#a5adb5";

/// Rows without a ratio are left out.
pub fn draw(outcomes: &[RowResult]) -> String {
    let rows = outcomes.iter().filter_map(|it| Some((it, it.ratio?, it.ratio_spread?)));
    let rows: Vec<_> =
        rows.filter(|(.., spread)| spread.min > 0.0 && spread.max.is_finite()).collect();
    let marks =
        rows.iter().flat_map(|(it, _, spread)| [spread.min, spread.max, it.target.unwrap_or(1.0)]);
    let (low, high) = marks.fold((0, 1), |(low, high): (i32, i32), mark| {
        (low.min(mark.log10().floor() as i32), high.max(mark.log10().ceil() as i32))
    });
    let x = |ratio: f64| {
        (LEFT + (RIGHT - LEFT) * (ratio.log10() - f64::from(low)) / f64::from(high - low)).round()
    };
    let bottom = TOP + LINE * rows.len() as f64;
    let mut parts = vec![
        r#"<rect width="100%" height="100%" fill="white"/>"#.to_owned(),
        text(12.0, 22.0, "start", "How many times better Greenroom does than the best peer"),
        text(
            12.0,
            42.0,
            "start",
            "Black: the target. Blue meets it, orange misses it, grey has none. Thin: the rounds' spread.",
        ),
    ];
    for ratio in (low..=high).map(|power| 10_f64.powi(power)) {
        let colour = if ratio == 1.0 { "#555" } else { "#ddd" };
        parts.push(line((x(ratio), TOP), (x(ratio), bottom), colour, 1));
        parts.push(text(x(ratio), bottom + 16.0, "middle", &ratio.to_string()));
    }
    for (at, &(outcome, ratio, spread)) in rows.iter().enumerate() {
        let (y, RowResult { id, peer_name, target, .. }) =
            (TOP + LINE * (at as f64 + 0.5), outcome);
        let colour =
            target.map_or(NO_TARGET, |target| if ratio >= target { MEETS } else { MISSES });
        parts.push(text(LEFT - 12.0, y + 4.0, "end", &format!("{id}, against {peer_name}")));
        parts.push(line((x(1.0), y), (x(ratio), y), colour, 14));
        parts.push(line((x(spread.min), y), (x(spread.max), y), "#444", 1));
        parts.extend(target.map(|it| line((x(it), y - 10.0), (x(it), y + 10.0), "black", 3)));
        parts.push(text(WIDTH - 24.0, y + 4.0, "end", &format!("{} ×", number(ratio))));
    }
    let head = r#"xmlns="http://www.w3.org/2000/svg" font-family="sans-serif" font-size="13""#;
    let height = bottom + 28.0;
    let body = parts.join("\n");
    format!("<svg {head} width=\"{WIDTH}\" height=\"{height}\">\n{body}\n</svg>\n")
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!(r#"<text x="{x}" y="{y}" text-anchor="{anchor}">{words}</text>"#)
}

fn line((x1, y1): (f64, f64), (x2, y2): (f64, f64), colour: &str, width: u32) -> String {
    format!(r#"<path d="M{x1} {y1}L{x2} {y2}" stroke="{colour}" stroke-width="{width}"/>"#)
}
