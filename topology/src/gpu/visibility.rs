//! Reads the visibility lists of CUDA, ROCm and Level Zero, and narrows them to one GPU.

use super::{GpuCard, Vendor};
use crate::{CpuSet, Device, DeviceTypes, Machine};

const CUDA_LIST: &str = "CUDA_VISIBLE_DEVICES";
const ROCR_LIST: &str = "ROCR_VISIBLE_DEVICES";
const LEVEL_ZERO_LIST: &str = "ZE_AFFINITY_MASK";
/// These index the GPUs that [`ROCR_LIST`] leaves visible. The first that is set applies.
const HIP_LISTS: [&str; 3] = ["HIP_VISIBLE_DEVICES", CUDA_LIST, "GPU_DEVICE_ORDINAL"];

/// A GPU that a rank may use, with its adapter.
#[derive(Clone, Debug)]
pub struct VisibleGpu {
    /// The GPU's entry in a visibility list: an index or a UUID.
    pub id: String,
    /// The nearest RDMA adapter that has an active port.
    pub adapter: Option<String>,
    /// The variables that restrict a rank to the GPU and the adapter.
    pub variables: Vec<(&'static str, String)>,
    /// `None` if the entry is not a whole card, such as a MIG instance.
    device: Option<Device>,
}

impl PartialEq for VisibleGpu {
    fn eq(&self, other: &Self) -> bool {
        self.variables == other.variables
    }
}

impl VisibleGpu {
    /// Returns the PCI address of the GPU's card, if it is known.
    pub fn pci_address(&self) -> Option<&str> {
        self.device.as_ref()?.pci.as_deref()
    }

    /// Returns the distance from the nearest of `cpus`, or the maximum if it is unknown.
    pub(crate) fn get_distance(&self, cpus: &CpuSet) -> u16 {
        let range = self.device.as_ref().and_then(|device| device.distance(cpus));
        range.map_or(u16::MAX, |range| *range.start())
    }

    /// Returns those of `cpus` that are nearest to the GPU.
    pub(crate) fn find_nearest_cpus(&self, cpus: &CpuSet) -> CpuSet {
        let ancestors = self.device.iter().flat_map(|device| &device.cpu_distances);
        (ancestors.map(|(local_cpus, _)| local_cpus.intersection(cpus)))
            .find(|nearest| !nearest.is_empty())
            .unwrap_or_else(|| cpus.clone())
    }
}

/// An entry of a visibility list, and its card if it is known.
type Entry<'a> = (String, Option<&'a GpuCard>);

impl Machine {
    /// Returns the GPUs that a rank may use. `get_variable` reads the rank's environment.
    pub fn list_visible_gpus(
        &self,
        get_variable: &dyn Fn(&str) -> Option<String>,
    ) -> Vec<VisibleGpu> {
        let Some(vendor) = self.gpu_cards.iter().map(|card| card.vendor).min() else {
            return Vec::new();
        };
        let mut cards: Vec<_> =
            self.gpu_cards.iter().filter(|card| card.vendor == vendor).collect();
        if cards.iter().any(|card| card.library_index.is_some()) {
            cards.retain(|card| card.library_index.is_some());
        }
        cards.sort_by_key(|card| (card.library_index, &card.device.pci));
        let all: Vec<Entry<'_>> = cards
            .iter()
            .enumerate()
            .map(|(index, &card)| (index.to_string(), Some(card)))
            .collect();

        // The defaults make the runtime number its devices like `all`.
        let (list_name, numbering): (_, &[_]) = match vendor {
            Vendor::Nvidia => (CUDA_LIST, &[("CUDA_DEVICE_ORDER", "PCI_BUS_ID")]),
            Vendor::Amd => (ROCR_LIST, &[]),
            Vendor::Intel => (
                LEVEL_ZERO_LIST,
                &[
                    ("ZE_ENABLE_PCI_ID_DEVICE_ORDER", "1"),
                    ("ZE_FLAT_DEVICE_HIERARCHY", "COMPOSITE"),
                ],
            ),
        };
        let is_unset = |name: &str| get_variable(name).is_none();
        let list = get_variable(list_name);
        let mut shared_variables = Vec::new();
        let mut entries = match &list {
            Some(list) => parse_list(list, &all, vendor),
            None => {
                shared_variables.extend(numbering.iter().filter(|(name, _)| is_unset(name)));
                all
            }
        };
        if vendor == Vendor::Amd {
            // Slurm sets all the lists to the same indices, which then apply only once.
            let inner_list = HIP_LISTS.into_iter().find_map(get_variable);
            if let Some(inner_list) = inner_list.filter(|inner| Some(inner) != list.as_ref()) {
                let get_entry =
                    |index: &str| entries.get(index.trim().parse::<usize>().ok()?).cloned();
                entries = inner_list.split(',').map_while(get_entry).collect();
            }
            let set_lists = HIP_LISTS.into_iter().filter(|name| !is_unset(name));
            shared_variables.extend(set_lists.map(|name| (name, "0")));
        }

        let mut adapters = self.create_adapter_selector();
        let describe_gpu = |(id, card): Entry<'_>| {
            let device = card.map(|card| card.device.clone());
            let adapter = device.as_ref().and_then(|device| adapters.select_nearest(device));
            let adapter = (adapter.map(|(adapter, _)| adapter))
                .filter(|adapter| adapter.has_type(DeviceTypes::OPENFABRICS) && !adapter.is_down);
            let mut variables = vec![(list_name, id.clone())];
            variables.extend(shared_variables.iter().map(|&(name, value)| (name, value.into())));
            let adapter_variables = adapter.into_iter().flat_map(list_adapter_variables);
            variables.extend(adapter_variables.filter(|(name, _)| is_unset(name)));
            VisibleGpu {
                id,
                adapter: adapter.map(|adapter| adapter.name.clone()),
                variables,
                device,
            }
        };
        entries.into_iter().map(describe_gpu).collect()
    }
}

/// Returns the entries of `list` up to the first invalid one, as the runtimes do.
fn parse_list<'a>(list: &str, all: &[Entry<'a>], vendor: Vendor) -> Vec<Entry<'a>> {
    let find_card = |id: &str| {
        // In Level Zero's list, `1.0` is the first tile of card 1.
        let index = id.split('.').next()?.parse::<usize>().ok();
        match index {
            Some(index) if index < all.len() => Some(all[index].1),
            // In Level Zero's flat hierarchy the indices count tiles.
            Some(_) => (vendor == Vendor::Intel).then_some(None),
            None if id.starts_with("GPU-") || id.starts_with("MIG-") => {
                let has_uuid =
                    |card: &&GpuCard| card.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(id));
                Some(all.iter().filter_map(|&(_, card)| card).find(has_uuid))
            }
            None => None,
        }
    };
    list.split(',').map(str::trim).map_while(|id| Some((id.to_owned(), find_card(id)?))).collect()
}

/// Returns the variables that select `adapter` in UCX, NCCL and libfabric.
fn list_adapter_variables(adapter: &Device) -> [(&'static str, String); 3] {
    let name_and_port = format!("{}:{}", adapter.name, adapter.active_port.unwrap_or(1));
    [
        ("UCX_NET_DEVICES", name_and_port.clone()),
        // Without the equals sign, `mlx5_1` would match `mlx5_10` too.
        ("NCCL_IB_HCA", format!("={name_and_port}")),
        ("FI_VERBS_DEVICE_NAME", adapter.name.clone()),
    ]
}
