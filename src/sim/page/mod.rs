//! A report as one HTML page that needs nothing else.
//!
//! The report is embedded as JSON, and the scripts put its text into the page only as text nodes.

use super::Report;

/// The dashboard draws with the same ones.
const CHARTS_SCRIPT: &str = include_str!("../../http/dashboard/assets/charts.js");
const CHARTS_STYLE: &str = include_str!("../../http/dashboard/assets/charts.css");

const SCRIPT: &str = include_str!("report.js");
const STYLE: &str = include_str!("report.css");

/// The page loads nothing, even if it were tricked into trying.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";

impl Report {
    /// A self-contained page with the checks, and a timeline of faults, leaders, workers, mailbox
    /// depth, latency and the architect's decisions.
    pub fn to_html(&self) -> String {
        let json = serde_json::to_string(self).expect("a report holds only plain data");
        // Only `<` can end a script element or change how it is read, and JSON has it only in strings.
        let json = json.replace('<', r"\u003c");
        format!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta http-equiv=\"Content-Security-Policy\" content=\"{POLICY}\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <title>Greenroom</title>\n<style>\n{CHARTS_STYLE}{STYLE}</style>\n\
             <main><noscript>This page is drawn by a script. The same report is available as \
             text and as JSON.</noscript></main>\n\
             <script id=\"report\" type=\"application/json\">{json}</script>\n\
             <script type=\"module\">\n{CHARTS_SCRIPT}{SCRIPT}</script>\n</html>\n"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim::{Scenario, history::History, plan::RunPlan};

    fn report(text: &str) -> Report {
        let file = format!("duration = '1s'\ndescription = '{text}'");
        let scenario = Scenario::parse(text, &file, &[]).unwrap();
        let history = History { failures: vec![text.into()], ..History::default() };
        Report::new(&scenario, 1, &RunPlan::new(&scenario, 1), &history)
    }

    #[test]
    fn users_text_adds_no_markup_and_reads_back_exactly() {
        let report = report(r#"</script><!--<script><img src=x onerror="alert(1)">&amp;\u003c"#);
        let page = report.to_html();
        let plain = self::report("plain").to_html();
        assert_eq!(page.matches('<').count(), plain.matches('<').count());
        let (_, rest) = page.split_once("application/json\">").unwrap();
        let (json, _) = rest.split_once("</script>").unwrap();
        assert_eq!(serde_json::from_str::<Report>(json).unwrap(), report);
    }

    #[test]
    fn the_assets_parse_no_text_as_markup_and_load_nothing() {
        let assets = [CHARTS_SCRIPT, CHARTS_STYLE, SCRIPT, STYLE].concat();
        let assets = assets.replace("http://www.w3.org/2000/svg", "");
        for word in ["HTML", "document.write", "eval(", "</", "://", "url(", "import", "fetch("] {
            assert!(!assets.contains(word), "{word}");
        }
    }
}
