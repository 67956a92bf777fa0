use super::{
    options::{DateOrder, DecimalMark},
    *,
};

const PLAIN: &str = "time,load\n2024-01-13T22:00:00Z,1500.5\n2024-01-13T23:00:00Z,20\n";

fn read_with(text: impl AsRef<[u8]>, options: CsvOptions) -> String {
    History::from_csv(text.as_ref(), &options).map_or_else(|it| it.to_string(), |it| it.to_csv())
}

fn read(text: impl AsRef<[u8]>) -> String {
    read_with(text, CsvOptions::default())
}

#[test]
fn a_table_is_found_however_it_was_saved() {
    for text in [
        PLAIN,
        "2024-01-13 22:00,1500.5\n2024-01-13 23:00,20",
        "\u{feff}\"Time\",\"rate\"\r\n2024-01-13 22:00,1500.5\r\n2024-01-13 23:00,20\r\n",
        "Time,rate\r2024-01-13 22:00,1500.5\r2024-01-13 23:00,20\r",
        "sep=;\nZeit;Last\n13.01.2024 22:00;1.500,5\n13.01.2024 23:00;20\n",
        "\"sep=,\"\nTime,rate\n2024-01-13 22:00,\"1500,5\"\n2024-01-13 23:00,20\n",
        "Time\trate\n1705183200\t1500,5\n1705186800\t20\n",
        "Shop,,\nExported,2024-02-01,\n,,\nTime,rate,\n2024-01-13 23:00,20,\n\n2024-01-13 22:00,1500.5,\nTotal,1520.5,\n",
        "# by the hour\nrate , Time\n1500.5 , 2024-01-13 22:00\nrate , Time\n20 , 2024-01-13 23:00\n",
        ",Date,Time,host,rate\n0,1/13/2024,10:00 PM,a,1500.5\n1,1/13/2024,11:00 PM,a,20\n",
        "Series;Time;Value\nrate;1705183200000;1500.5\nrate;1705186800000;20\n",
        "Time,rate\n2024-01-13 22:00,1000\n2024-01-13 22:30,2001\n2024-01-13 23:00,20\n2024-01-13 23:00,20\n2024-01-13 23:30,null\n",
    ] {
        assert_eq!(read(text), PLAIN, "{text:?}");
    }
    let for_excel = "\u{feff}Time\trate\r\n2024-01-13 22:00\t1500.5\r\n2024-01-13 23:00\t20\r\n";
    assert_eq!(
        read(for_excel.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()),
        PLAIN
    );
}

#[test]
fn a_time_is_read_in_any_usual_form() {
    for time in [
        "2024-01-13T22:00:00.123Z",
        "2024-01-13T23:00:00+01:00",
        "2024-01-14 03:30:00 +0530",
        "2024-01-13 17:00:00-05",
        "2024-01-13 22:00:00 UTC",
        "2024-01-14 0:00 GMT+2",
        "2024-01-14 3:30 +5:30",
        "Saturday, 13 JANUARY 2024 22:00",
        "2024/1/13 22:00",
        "13/01/24 22:00",
        "1/13/2024, 10:00:00 pm",
        "13-Jan-24 22:00",
        "January 13, 2024 10:00PM",
        "Sat, 13 Jan 2024 22:00:00 GMT",
        "1705183200.5",
        "1705183200000000000",
        "45304.9166",
    ] {
        assert_eq!(read(format!("t;x\n{time};1")), "time,load\n2024-01-13T22:00:00Z,1\n", "{time}");
    }
}

#[test]
fn a_number_is_read_with_its_marks_and_its_unit() {
    for (text, measure, value) in [
        ("1,234,567.5", "load", "1234567.5"),
        ("1\u{a0}234,5", "load", "1234.5"),
        ("1'234", "load", "1234"),
        ("0,125", "load", "0.125"),
        ("1.5E+03", "load", "1500"),
        ("1.5K req/s", "load", "1500"),
        ("2.5 Mil", "load", "2500000"),
        ("1.5 KiB", "memory", "1536"),
        ("2 GB", "memory", "2000000000"),
    ] {
        let expected = format!("time,{measure}\n2024-01-13T00:00:00Z,{value}\n");
        assert_eq!(read(format!("t;x\n2024-01-13;{text}")), expected);
    }
    assert!(read("t,used (KiB)\n2024-01-13,2").ends_with("memory\n2024-01-13T00:00:00Z,2048\n"));
}

#[test]
fn what_cannot_be_read_or_can_be_read_two_ways_names_its_line_its_value_and_a_fix() {
    for (rows, message) in [
        (
            "01/02/2024;1\n02/02/2024;1",
            "line 3: \"01/02/2024\" can be read in two ways; give --dates",
        ),
        (
            "13/01/2024;1\n01/14/2024;1",
            "line 4: \"01/14/2024\" has day and month in another order than line 3",
        ),
        (
            "2024-01-01;7\n2024-01-02;1,234",
            "line 4: \"1,234\" can be read in two ways; give --decimal",
        ),
        ("2024-01-01;1,5\n2024-01-02;1.5", "line 4: \"1.5\" has another decimal mark than line 3"),
        ("2024-02-30;1\n2024-03-01;1", "line 3: \"2024-02-30\" is no time; write times as"),
        ("soon;1\n2024-03-01;1", "line 3: \"soon\" is no time"),
        ("2024-01-01;1\n;2\n2024-01-03;1", "line 4: \"\" is no time"),
        ("2024-01-01 10:00 CET;1\n2024-01-01;1", "line 3: \"2024-01-01 10:00 CET\" is no time"),
        ("1,70407E+12;1", "line 3: \"1,70407E+12\" has lost digits; format the column"),
        (
            "2024-01-01;1\n2042-01-02;1\n2024-01-03;1",
            "line 4: \"2042-01-02\" is over 300 days from",
        ),
        ("2024-01-01;1\n2024-01-02;#DIV/0!", "line 4: \"#DIV/0!\" is no number; correct it"),
        ("2024-01-01;1\n2024-01-02;1O\n2024-01-03;1", "line 4: \"1O\" is no number"),
        ("2024-01-01;-1", "line 3: \"-1\" is not from 0 to 1e18"),
        ("2024-01-01;900 ms\n2024-01-02;1.1 s", "line 4: \"1.1 s\" is not in \"ms\"; export plain"),
        ("2024-01-01;1;5", "line 3: \"5\" has no heading"),
        (&"2024-01-01;1\n2024-01-01;2\n".repeat(2), "line 4: \"2\" is for the same time as line 3"),
        ("2024-01-01;1\n2024-01-08;1", "the rows are 7.0 days apart; export at least one"),
        ("2024-01-01;", "the file has times, but no values"),
        ("7;1", "line 3: \"7;1\" has no time"),
        ("", "the file has no rows of data"),
    ] {
        for line_end in ["\n", "\r\n", "\r"] {
            let error = read(format!("t;x\n\n{rows}").replace('\n', line_end));
            assert!(error.starts_with(message), "{rows:?}: {error}");
        }
    }
}

#[test]
fn options_and_other_rows_settle_what_a_value_leaves_open() {
    let text = "t;x\n01/02/2024;1,234";
    let options = |dates, decimal| CsvOptions {
        dates: Some(dates),
        decimal: Some(decimal),
        ..CsvOptions::default()
    };
    let european = options(DateOrder::DayFirst, DecimalMark::Comma);
    assert!(read_with(text, european).ends_with("2024-02-01T00:00:00Z,1.234\n"));
    let american = options(DateOrder::MonthFirst, DecimalMark::Point);
    assert!(read_with(text, american.clone()).ends_with("2024-01-02T00:00:00Z,1234\n"));
    let settled = "t;x\n12/02/2024;1,234\n13/02/2024;1,5";
    assert!(read(settled).contains("2024-02-12T00:00:00Z,1.234\n"));
    assert!(read_with(settled, american).starts_with("line 3: \"13/02/2024\" is no date in"));
}

#[test]
fn several_series_are_chosen_by_heading_or_number_and_added_up() {
    let wide = "Time,a,b,rss\n2024-01-13,1,2,1705183200\n2024-01-14,,4,1705183201\n";
    let long = "Series,Time,Value\na,2024-01-13,1\nb,2024-01-13,2\nb,2024-01-14,4\n\
                rss,2024-01-13,1705183200\nrss,2024-01-14,1705183201\n";
    let sums = CsvOptions { load: vec!["A".into(), "b".into()], ..CsvOptions::default() };
    let with_memory = |column: &str| CsvOptions { memory: vec![column.into()], ..sums.clone() };
    for (text, number) in [(wide, "4"), (long, "3")] {
        let error = read(text);
        assert!(error.contains(&format!("\"rss\" ({number}); choose with --load")), "{error}");
        assert_eq!(
            read_with(text, with_memory(number)),
            "time,load,memory\n2024-01-13T00:00:00Z,3,1705183200\n2024-01-14T00:00:00Z,4,1705183201\n"
        );
    }
    assert!(read_with(wide, with_memory("c")).starts_with("there is no column"));
    assert!(
        read_with(wide, CsvOptions { time: Some("when".into()), ..sums })
            .starts_with("there is no column \"when\"")
    );
}

#[test]
fn an_export_reads_back_with_its_gaps_and_any_pools_name() {
    let text = "time,load,\"pool:A,\"\"b\"\"\"\n2024-01-13T00:00:00Z,1.125,\n2024-01-13T06:00:00Z,2,3\n\
                2024-01-13T12:00:00Z,3,4\n2024-01-13T18:00:00Z,,\n2024-01-14T00:00:00Z,0,5\n";
    assert_eq!(read(text), text);
}

#[test]
fn what_is_left_out_or_merged_is_noted() {
    let days = (0..900).map(|day| format!("{},1,2\n", 1_600_000_000 + day * DAY));
    let text =
        format!("time,load,errors\n1600000000,3,2\n{}Total,900,\n", days.collect::<String>());
    let history = History::from_csv(text.as_bytes(), &CsvOptions::default()).unwrap();
    assert_eq!(history.len(), 800);
    assert_eq!(
        history.notes,
        [
            "from line 903 on, rows have no time and are left out",
            "the column \"errors\" is left out",
            "values for one time, as on lines 2 and 3, are averaged",
            "only the last 800 days are used"
        ]
    );
}

#[test]
fn no_damage_to_a_file_makes_the_reader_panic() {
    let whole = "sep=;\r\nDate;Time;Größe (MiB)\r\n13.01.2024;22:00:00+01:00;1.500,5\r\n14.01.2024;23:00;\"2 KiB\"\r\n";
    let mut outcomes = [0, 0];
    for seed in 0..3000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut bytes = whole.as_bytes().to_vec();
        for _ in 0..rng.usize(1..5) {
            let at = rng.usize(..bytes.len());
            let from = rng.usize(..bytes.len());
            match rng.u8(..3) {
                0 => bytes[at] = bytes[from],
                1 => bytes[at] = rng.u8(..),
                _ => _ = bytes.remove(at),
            }
        }
        outcomes[usize::from(read(&bytes).starts_with("time,"))] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 100), "{outcomes:?}");
}

#[test]
fn text_that_is_not_utf8_is_refused_with_its_line() {
    let error = read(b"t;x\r\n2024-01-13;1\r\nGr\xf6\xdfe");
    assert!(error.starts_with("line 3: the text is not UTF-8"), "{error}");
}
