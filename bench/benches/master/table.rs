//! Figures beside their targets, as Markdown.

#[derive(Clone, Copy)]
pub enum Target {
    None,
    AtLeast(f64),
    AtMost(f64),
}

pub struct Table {
    is_met: bool,
}

impl Table {
    pub fn new(title: &str, columns: &[impl AsRef<str>]) -> Self {
        let names: String = columns.iter().map(|name| format!(" {:>12} |", name.as_ref())).collect();
        println!("\n| {title:<56} |{names} Target |\n|---|{}---|", "--:|".repeat(columns.len()));
        Self { is_met: true }
    }

    /// A figure that is `None` was not measured.
    pub fn row<T: Into<Option<f64>>>(
        &mut self,
        name: &str,
        figures: impl IntoIterator<Item = T>,
        target: Target,
    ) {
        let figures: Vec<Option<f64>> = figures.into_iter().map(Into::into).collect();
        let cell = |figure: &Option<f64>| match figure {
            Some(figure) => {
                format!(" {figure:>12.*} |", if *figure < 10.0 { 2 } else { usize::from(*figure < 100.0) })
            }
            None => format!(" {:12} |", ""),
        };
        let mut known = figures.iter().flatten();
        let (wanted, is_met) = match target {
            Target::None => (String::new(), true),
            Target::AtLeast(least) => (format!("≥ {least}"), known.all(|figure| *figure >= least)),
            Target::AtMost(most) => (format!("≤ {most}"), known.all(|figure| *figure <= most)),
        };
        let (cells, verdict) =
            (figures.iter().map(cell).collect::<String>(), if is_met { "" } else { " MISSED" });
        println!("| {name:<56} |{cells} {wanted}{verdict} |");
        self.is_met &= is_met;
    }

    pub fn is_met(&self) -> bool {
        self.is_met
    }
}
