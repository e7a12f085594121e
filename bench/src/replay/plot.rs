//! Hit rate against the pool's size, as SVG.

use super::Row;

const LEFT: f64 = 60.0;
const RIGHT: f64 = 610.0;
const TOP: f64 = 40.0;
const BOTTOM: f64 = 330.0;

type Series = (&'static str, &'static str, fn(&Row) -> f64);

const SERIES: [Series; 3] = [
    ("clairvoyant", "#888888", |row| row.clairvoyant),
    ("kvferry", "#1565c0", |row| row.kvferry),
    ("LRU", "#b45309", |row| row.lru),
];

/// The rows are in order of size, and there is at least one.
pub(super) fn svg(rows: &[Row]) -> String {
    let [least, most] = [&rows[0], &rows[rows.len() - 1]].map(|row| f64::from(row.blocks).ln());
    let x =
        |row: &Row| LEFT + (RIGHT - LEFT) * (f64::from(row.blocks).ln() - least) / (most - least).max(0.1);
    let tenths = rows.iter().map(|row| (10.0 * row.clairvoyant).ceil() as u32).fold(1, u32::max);
    let y = |rate: f64| BOTTOM - (BOTTOM - TOP) * 10.0 * rate / f64::from(tenths);
    let text = |x: f64, y: f64, anchor: &str, colour: &str, text: &str| {
        format!(r#"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}" fill="{colour}">{text}</text>"#)
    };
    let mut parts = vec![
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 380" font-family="sans-serif" font-size="12">"#.into(),
        r#"<rect width="640" height="380" fill="white"/>"#.into(),
        text(10.0, 22.0, "start", "black", "Blocks served from the cache"),
        text((LEFT + RIGHT) / 2.0, 370.0, "middle", "black", "Blocks in the pool"),
    ];
    for tenth in 0..=tenths {
        let level = y(f64::from(tenth) / 10.0);
        parts.push(format!(r##"<path d="M{LEFT} {level:.0}H{RIGHT}" stroke="#dddddd"/>"##));
        parts.push(text(LEFT - 8.0, level + 4.0, "end", "black", &format!("{}%", 10 * tenth)));
    }
    parts.extend(
        rows.iter().map(|row| text(x(row), BOTTOM + 18.0, "middle", "black", &row.blocks.to_string())),
    );
    for (place, (name, colour, rate)) in [460.0, 535.0, 595.0].into_iter().zip(SERIES) {
        let points: Vec<_> = rows.iter().map(|row| (x(row), y(rate(row)))).collect();
        let line: Vec<_> = points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        parts.push(format!(
            r#"<polyline points="{}" fill="none" stroke="{colour}" stroke-width="2"/>"#,
            line.join(" ")
        ));
        parts.extend(
            points.iter().map(|(x, y)| format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="3" fill="{colour}"/>"#)),
        );
        parts.push(text(place, 22.0, "middle", colour, name));
    }
    parts.join("\n") + "\n</svg>\n"
}
