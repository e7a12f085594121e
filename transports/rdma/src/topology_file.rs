//! A topology that the user gives, for hosts whose sysfs does not show theirs. The format is Mooncake's.

use std::collections::BTreeMap;
use std::path::Path;

use kvferry_memory::Ordinal;
use kvferry_wire::{Error, Result};

use crate::topology::{GPU_STEP, OUT_OF_REACH};

/// For each kind of memory, such as `cpu:0` or `cuda:3`, the devices that are near it and the others that may be used.
#[derive(Clone, Debug)]
pub struct TopologyFile(BTreeMap<String, (Vec<String>, Vec<String>)>);

impl TopologyFile {
    pub fn read(path: &Path) -> Result<Self> {
        let malformed = |cause| {
            Error::invalid(format!(r#"{path:?} is not of the form {{"cpu:0": [["mlx5_0"], []]}}: {cause}"#))
        };
        serde_json::from_str(&kvferry_config::read_text(path)?).map(Self).map_err(malformed)
    }

    /// Whether the device may be used. A file that names no device rules none out.
    pub(crate) fn allows(&self, device: &str) -> bool {
        let lists = || self.0.values().flat_map(|(near, others)| [near, others]);
        lists().any(|list| has(list, device)) || lists().all(Vec::is_empty)
    }

    /// Returns the NUMA node that the device is near, if the file gives it only one.
    pub(crate) fn numa_node(&self, device: &str) -> Option<u32> {
        let entries = self.0.iter().filter(|(_, (near, _))| has(near, device));
        let mut nodes = entries.filter_map(|(memory, _)| memory.strip_prefix("cpu:")?.parse().ok());
        nodes.next().filter(|_| nodes.next().is_none())
    }

    /// Returns `None` if the file does not have the GPU. A bus ID is the same in every process, so it comes first.
    pub(crate) fn gpu_distance(&self, bus_id: &str, ordinal: Option<Ordinal>, device: &str) -> Option<u8> {
        let by_bus =
            self.0.iter().find(|(memory, _)| memory.eq_ignore_ascii_case(bus_id)).map(|entry| entry.1);
        Some(match by_bus.or_else(|| self.0.get(&format!("cuda:{}", ordinal?.0)))? {
            (near, _) if has(near, device) => 0,
            (_, others) if has(others, device) => 2 * GPU_STEP,
            _ => OUT_OF_REACH,
        })
    }
}

fn has(list: &[String], device: &str) -> bool {
    list.iter().any(|name| name.trim() == device)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<TopologyFile> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(file.path(), text).unwrap();
        TopologyFile::read(file.path())
    }

    #[test]
    fn a_file_saved_on_windows_gives_nodes_and_distances() {
        let text = "\u{feff}{\r\n\"cpu:1\": [[\"a\"], [\"b\"]], \"cuda:0\": [[\"a\"], [\"b\"]],\r\n\
                    \"0000:1B:00.0\": [[\"b\"], []]}\r\n";
        let file = read(text).unwrap();
        assert_eq!(["a", "b", "c"].map(|device| file.allows(device)), [true, true, false]);
        assert_eq!(["a", "b"].map(|device| file.numa_node(device)), [Some(1), None]);
        let distances = |bus_id, gpu| ["a", "b"].map(|it| file.gpu_distance(bus_id, Some(Ordinal(gpu)), it));
        assert_eq!(distances("0000:0a:00.0", 0), [Some(0), Some(2 * GPU_STEP)]);
        assert_eq!(distances("0000:1b:00.0", 0), [Some(OUT_OF_REACH), Some(0)]);
        assert_eq!(distances("0000:0a:00.0", 1), [None, None]);
    }

    #[test]
    fn another_form_is_refused_with_an_example() {
        assert!(read(r#"{"cpu:0": ["a"]}"#).unwrap_err().to_string().contains("is not of the form"));
    }
}
