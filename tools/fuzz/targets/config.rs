//! Files of settings. What is accepted must mean the same when it is printed and read again.
#![no_main]

use std::path::Path;

use kvferry_config::{Config, Environment, Layer, Value};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let layer = Layer::of_bytes(Path::new("file"), data, &Environment::from_iter([("HOME", "/")]));
    for problem in layer.problems.iter().chain(&layer.quirk) {
        assert!(!problem.to_string().contains(char::is_control));
    }
    // A port that is added may take it past the limit on length.
    let is_shown = |value: &Value| !matches!(value, Value::Secret(_)) && value.to_string().len() < 200;
    for entry in layer.entries.iter().filter(|entry| is_shown(&entry.value)) {
        let again = Layer::of_flag(entry.setting, &entry.value.to_string());
        assert_eq!(again.entry(entry.setting).map(|again| &again.value), Some(&entry.value));
    }
    assert!(!Config::of([layer]).to_table().contains(|c: char| c.is_control() && c != '\n'));
});
