//! Plots the rows of `wireup bench`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::Write,
    path::Path,
};

use plotters::prelude::*;
use wireup_launcher::ErrorContext;

use super::Row;
use crate::CliResult;

pub struct Plot(File);

impl Plot {
    /// Checks that `path` can be written, and keeps its contents until there is data to plot.
    pub fn create(path: &Path) -> CliResult<Self> {
        let file = File::options().write(true).create(true).truncate(false).open(path);
        Ok(Self(file.context(format_args!("write {}", path.display()))?))
    }

    /// Draws one line for each operation, algorithm and transport; a horizontal one for an operation
    /// without a size.
    pub fn draw(mut self, rows: &[Row]) -> CliResult<()> {
        let sizes = || rows.iter().filter_map(|row| row.bytes_per_rank);
        let (min_size, max_size) =
            (sizes().min().unwrap_or(1) as f64 / 2.0, sizes().max().unwrap_or(1) as f64 * 2.0);
        let mut lines: BTreeMap<(String, bool), Vec<(f64, f64)>> = BTreeMap::new();
        for row in rows {
            let label = format!("{}, {}, {}", row.operation.name(), row.algorithm, row.carried_by);
            let x_values =
                row.bytes_per_rank.map_or(vec![min_size, max_size], |bytes| vec![bytes as f64]);
            lines
                .entry((label, row.bytes_per_rank.is_some()))
                .or_default()
                .extend(x_values.into_iter().map(|x| (x, row.median_us)));
        }
        let medians = || rows.iter().map(|row| row.median_us.max(1e-3));
        let times = medians().fold(f64::MAX, f64::min) / 2.0..medians().fold(0.0, f64::max) * 4.0;

        let mut svg = String::new();
        {
            let area = SVGBackend::with_string(&mut svg, (980, 480)).into_drawing_area();
            area.fill(&WHITE)?;
            let (chart_area, legend_area) = area.split_horizontally(740);
            let ticks = BTreeSet::from_iter(sizes()).into_iter().map(|size| size as f64);
            let x_axis = (min_size..max_size).log_scale().with_key_points(ticks.collect());
            let title = format!("wireup bench: {} ranks on {} nodes", rows[0].ranks, rows[0].nodes);
            let mut chart = ChartBuilder::on(&chart_area)
                .caption(title, ("sans-serif", 20))
                .margin(16)
                .x_label_area_size(44)
                .y_label_area_size(70)
                .build_cartesian_2d(x_axis, times.log_scale())?;
            let format_label = |value: &f64| format!("{}", *value as f32);
            let mut mesh = chart.configure_mesh();
            mesh.x_desc("bytes per rank")
                .y_desc("median, microseconds")
                .label_style(("sans-serif", 14));
            mesh.x_label_formatter(&format_label)
                .y_label_formatter(&format_label)
                .max_light_lines(0)
                .draw()?;
            for (index, ((label, has_size), mut points)) in lines.into_iter().enumerate() {
                points.sort_by(|a, b| a.0.total_cmp(&b.0));
                let style = Palette99::pick(index).filled().stroke_width(2);
                // Only a measured size gets a marker.
                chart.draw_series(LineSeries::new(points, style).point_size(if has_size {
                    4
                } else {
                    0
                }))?;
                let y = 56 + 20 * index as i32;
                legend_area.draw(&PathElement::new([(0, y), (20, y)], style))?;
                legend_area.draw(&Text::new(label, (28, y - 6), ("sans-serif", 14)))?;
            }
            area.present()?;
        }
        self.0.write_all(svg.as_bytes())?;
        Ok(self.0.set_len(svg.len() as u64)?)
    }
}
