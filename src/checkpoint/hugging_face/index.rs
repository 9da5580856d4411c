//! `model.safetensors.index.json`, which says in which file each tensor is.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use std::collections::BTreeMap;

pub(super) const MAX_BYTES: u64 = 100_000_000;
const METADATA: &str = "metadata";
const TOTAL_SIZE: &str = "total_size";

#[derive(Deserialize)]
#[serde(expecting = "an object with a \"weight_map\"")]
pub(super) struct Index {
    /// The path of each tensor's file, inside the folder.
    pub weight_map: BTreeMap<String, String>,
    /// All else but the total size, which is counted anew.
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

impl Index {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut index: Self = serde_json::from_str(text)
            .map_err(|cause| format!("it is no index of safetensors files: {cause}"))?;
        if index.weight_map.is_empty() {
            return Err("its \"weight_map\" names no tensor".into());
        }
        for (name, file) in &mut index.weight_map {
            if file.starts_with('/') || file.split('/').any(|part| part == "..") {
                return Err(format!(
                    "it puts {name:?} in {file:?}: expected a file inside its folder"
                ));
            }
            let parts: Vec<_> = file.split('/').filter(|part| !["", "."].contains(part)).collect();
            *file = parts.join("/");
        }
        if let Some(Value::Object(metadata)) = index.rest.get_mut(METADATA) {
            metadata.remove(TOTAL_SIZE);
        }
        Ok(index)
    }

    /// `total_size` counts the bytes of the tensors, without headers.
    pub fn encode(self, total_size: u64) -> Vec<u8> {
        let mut index = Value::Object(self.rest);
        // `from_pretrained` needs this object.
        if !index[METADATA].is_object() {
            index[METADATA] = json!({});
        }
        index[METADATA][TOTAL_SIZE] = total_size.into();
        index["weight_map"] = json!(self.weight_map);
        format!("{index:#}\n").into()
    }
}
