//! Prints the rows of `wireup bench`.

use std::io::{self, Write};

use clap::ValueEnum;
use wireup_launcher::format_count;

use super::{Operation, Row};
use crate::CliResult;

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Table,
    Json,
    Csv,
}

impl Operation {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

pub fn print_rows(rows: &[Row], format: Format) -> CliResult<()> {
    let mut out = io::stdout().lock();
    match format {
        Format::Table => print_table(rows, &mut out)?,
        Format::Json => writeln!(out, "{}", serde_json::to_string_pretty(rows)?)?,
        Format::Csv => {
            let mut csv = csv::Writer::from_writer(out);
            rows.iter().try_for_each(|row| csv.serialize(row))?;
            csv.flush()?;
        }
    }
    Ok(())
}

fn print_table(rows: &[Row], out: &mut impl Write) -> io::Result<()> {
    writeln!(
        out,
        "{} on {}; microseconds",
        format_count(rows[0].ranks, "rank"),
        format_count(rows[0].nodes, "node")
    )?;
    let mut print_line = |names: [&str; 4], times: [String; 5], location: &str| {
        let ([operation, bytes, algorithm, transport], [first, median, p99, max, slowest]) =
            (names, times);
        writeln!(
            out,
            "{operation:<10}{bytes:>10}  {algorithm:<11}{transport:<10}{first:>11}{median:>11}{p99:>11}{max:>11}{slowest:>11}  {location}"
        )
    };
    print_line(
        ["operation", "bytes", "algorithm", "carried by"],
        ["first", "median", "p99", "max", "slowest"].map(String::from),
        "slowest rank",
    )?;
    for row in rows {
        let bytes = row.bytes_per_rank.map_or("-".into(), |bytes| bytes.to_string());
        let times = [row.first_us, row.median_us, row.p99_us, row.max_us, row.slowest_median_us]
            .map(|time| format!("{time:.2}"));
        print_line(
            [&row.operation.name(), &bytes, &row.algorithm, &row.carried_by],
            times,
            &format!("{} on {}", row.slowest_rank, row.slowest_host),
        )?;
    }
    Ok(())
}
