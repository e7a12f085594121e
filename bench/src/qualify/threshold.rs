//! What counts as slow.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Threshold {
    PercentOfMedian(f64),
    PercentOfLineRate(f64),
    GbPerS(f64),
}

impl Threshold {
    /// In GB/s. TCP has no `line_rate`, so it then gets half of the median.
    pub(super) fn given(self, median: f64, line_rate: Option<f64>) -> f64 {
        match self {
            Self::PercentOfMedian(percent) => median * percent / 100.0,
            Self::PercentOfLineRate(percent) => line_rate.map_or(median / 2.0, |rate| rate * percent / 100.0),
            Self::GbPerS(rate) => rate,
        }
    }
}

impl FromStr for Threshold {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const USAGE: &str = "use a share of the median up to 100%, one of the line rate such as 80%line, or a rate in GB/s, MB/s, Gb/s or Mb/s";
        let text = text.trim();
        let (number, unit) =
            text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').ok_or(USAGE)?);
        let number = number.parse().ok().filter(|number: &f64| number.is_finite()).ok_or(USAGE)?;
        Ok(match unit.trim() {
            "%" if number <= 100.0 => Self::PercentOfMedian(number),
            "%line" if number <= 100.0 => Self::PercentOfLineRate(number),
            "GB/s" => Self::GbPerS(number),
            "MB/s" => Self::GbPerS(number / 1e3),
            "Gb/s" | "Gbps" => Self::GbPerS(number / 8.0),
            "Mb/s" | "Mbps" => Self::GbPerS(number / 8e3),
            _ => return Err(USAGE),
        })
    }
}

/// A rate in GB/s, with three digits where it has them.
pub(super) struct Rate(pub(super) f64);

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let decimals = [100.0, 10.0, 1.0, 0.01].into_iter().take_while(|least| self.0 < *least).count();
        write!(f, "{:.decimals$}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bits_bytes_and_shares_are_told_apart() {
        let limit =
            |text: &str| text.parse::<Threshold>().map(|threshold| threshold.given(10.0, Some(50.0))).ok();
        let good = ["25%", "5%line", "2.5GB/s", "20 Gb/s", "2500MB/s", " 20000Mbps "];
        assert_eq!(good.map(limit), [Some(2.5); 6]);
        assert_eq!(["", "5", "101%", "-1%", "2gb/s", "GB/s", "1.2.3%"].map(limit), [None; 7]);
    }
}
