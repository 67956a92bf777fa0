//! Ways to spoil an input.

use fastrand::Rng;

/// Room for nesting far past every limit, at a small cost for each input.
const INPUT_BYTES_MAX: usize = 16 * 1024;

/// Lengths that promise much, and the beginnings of collections, in bincode and CBOR; then what
/// troubles readers of text.
#[rustfmt::skip]
const TOKENS: &[&[u8]] = &[
    b"\xfb\xff\xff", b"\xfc\xff\xff\xff\x03", b"\xfd\xff\xff\xff\xff\xff\xff\xff\xff",
    b"\x1b\xff\xff\xff\xff\xff\xff\xff\xff", b"\x3b\xff\xff\xff\xff\xff\xff\xff\xff",
    b"\x5a\x03\xff\xff\xff", b"\x7a\x03\xff\xff\xff", b"\x9a\x03\xff\xff\xff", b"\xba\x03\xff\xff\xff",
    b"\x81", b"\x9f", b"\xbf", b"\x5f", b"\x7f", b"\xc2", b"\xf6", b"\xf9\x7e\x00",
    b"\0\0\0\0\0\0\0\0", b"\xff\xff\xff\xff\xff\xff\xff\xff", b"\xff\xff\xff\0",
    b"\n", b"\r", b"\t", b" ", b"\"", b"'", b"[", b"]", b"{", b"=", b",", b";", b".", b":", b"-", b"+",
    b"/", b"#", b"%", b"\\", "é".as_bytes(), "İ".as_bytes(), "🦀".as_bytes(), "\u{feff}".as_bytes(),
    "\u{a0}".as_bytes(), "٣".as_bytes(),
];

#[rustfmt::skip]
const NUMBERS: &[&str] = &[
    "0", "1", "-1", "00", "24", "60", "251", "256", "9999", "65536", "2147483648", "4294967296",
    "9223372036854775807", "-9223372036854775808", "18446744073709551615", "99999999999999999999999",
    "0.0", "0.000000001", "1e308", "1e-320", "nan", "inf", "-inf",
];

/// The first `samples` of `corpus` are the valid ones, which half of all mutants start from.
pub(super) fn mutant(corpus: &[Vec<u8>], samples: usize, random: &mut Rng) -> Vec<u8> {
    let among = if random.bool() { samples } else { corpus.len() };
    let mut bytes = corpus[random.usize(..among)].clone();
    for _ in 0..[1, 1, 1, 2, 3, 6][random.usize(..6)] {
        let start = random.usize(..=bytes.len());
        let span = start..(start + random.usize(1..=16)).min(bytes.len());
        let one = start..(start + 1).min(bytes.len());
        let token = TOKENS[random.usize(..TOKENS.len())];
        let (range, with) = match random.u8(..12) {
            0 => (one.clone(), bytes[one].iter().map(|it| it ^ (1 << random.u8(..8))).collect()),
            1 => (one, vec![random.u8(..)]),
            2 => (span, Vec::new()),
            3 => (start..bytes.len(), Vec::new()),
            4 => (start..start, token.to_vec()),
            5 => (one, token.to_vec()),
            6 => (start..(start + token.len()).min(bytes.len()), token.to_vec()),
            7 => (start..start, bytes[span].repeat(1 << random.u8(..8))),
            8 => (start..start, token.repeat(1 << random.u8(..13))),
            9 => {
                let other = &corpus[random.usize(..corpus.len())];
                let from = random.usize(..=other.len());
                (span, other[from..random.usize(from..=other.len())].to_vec())
            }
            _ => {
                let first = (start..bytes.len()).find(|&at| bytes[at].is_ascii_digit());
                let first = first.unwrap_or(start);
                let digits = bytes[first..].iter().take_while(|it| it.is_ascii_digit()).count();
                (first..first + digits, NUMBERS[random.usize(..NUMBERS.len())].into())
            }
        };
        bytes = [&bytes[..range.start], &with[..], &bytes[range.end..]].concat();
        bytes.truncate(INPUT_BYTES_MAX);
    }
    bytes
}
