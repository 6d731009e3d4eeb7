//! Owning wrappers for the device list, device contexts, protection domains and memory regions of
//! libibverbs. Each keeps alive the resource that it was created from.
#![allow(unsafe_code)]

use std::{
    ffi::CStr, io, marker::PhantomData, mem, net::Ipv6Addr, os::fd::BorrowedFd, ptr::NonNull,
    rc::Rc,
};

use super::library::{
    IBV_GID_TYPE_IB, IBV_GID_TYPE_ROCE_V1, IBV_GID_TYPE_ROCE_V2, IBV_GID_TYPE_SYSFS_ROCE_V2,
    IBV_LINK_LAYER_ETHERNET, ibv_access_flags, ibv_ack_async_event, ibv_alloc_pd, ibv_async_event,
    ibv_close_device, ibv_context, ibv_dealloc_pd, ibv_dereg_mr, ibv_device, ibv_device_attr,
    ibv_event_type, ibv_free_device_list, ibv_get_async_event, ibv_get_device_list,
    ibv_get_device_name, ibv_gid, ibv_gid_entry, ibv_mr, ibv_open_device, ibv_pd, ibv_port_attr,
    ibv_query_device, ibv_query_gid, ibv_query_gid_table, ibv_query_gid_type, ibv_query_pkey,
    ibv_query_port, ibv_reg_mr, ibv_transport_type,
};

use super::{check_code, operation_error, pinning_error};
use wireup_shm::Region;
use wireup_types::RemoteMemory;

/// Converts the result of a call that returns null and sets `errno` on failure.
fn check_pointer<T>(pointer: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(io::Error::last_os_error)
}

pub(super) struct DeviceList(NonNull<[*mut ibv_device]>);

impl DeviceList {
    /// Fails with `EOPNOTSUPP` if libibverbs is not installed.
    pub fn new() -> io::Result<Self> {
        let mut count = 0;
        // SAFETY: the call writes only `count`.
        let devices = check_pointer(unsafe { ibv_get_device_list(&mut count) })?;
        Ok(Self(NonNull::slice_from_raw_parts(devices, count as usize)))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = ListedDevice<'_>> {
        // SAFETY: the array has this length, and does not change until the list is freed.
        let devices = unsafe { self.0.as_ref() };
        devices.iter().map(|&raw| ListedDevice { raw, list: PhantomData })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: no `ListedDevice` is left, and an open context has its own reference to its device.
        unsafe { ibv_free_device_list(self.0.as_ptr().cast()) };
    }
}

/// An entry of a [`DeviceList`].
pub(super) struct ListedDevice<'a> {
    raw: *mut ibv_device,
    list: PhantomData<&'a DeviceList>,
}

impl ListedDevice<'_> {
    pub fn name(&self) -> String {
        // SAFETY: the list keeps the device alive, and the name is a terminated string inside it.
        unsafe { CStr::from_ptr(ibv_get_device_name(self.raw)) }.to_string_lossy().into_owned()
    }

    /// True for InfiniBand and RoCE, and false for iWARP and other transports.
    pub fn has_infiniband_transport(&self) -> bool {
        // SAFETY: the list keeps the device alive.
        unsafe { (*self.raw).transport_type == ibv_transport_type::IBV_TRANSPORT_IB }
    }

    pub fn open(&self) -> io::Result<Context> {
        // SAFETY: the list keeps the device alive.
        check_pointer(unsafe { ibv_open_device(self.raw) }).map(Context)
    }
}

/// A non-zero entry of a port's GID table.
pub(super) struct GidEntry {
    pub port_number: u32,
    pub index: u32,
    pub address: Ipv6Addr,
    /// An `ibv_gid_type`.
    pub gid_type: u32,
}

/// An open device.
pub(super) struct Context(NonNull<ibv_context>);

impl Context {
    pub fn as_ptr(&self) -> *mut ibv_context {
        self.0.as_ptr()
    }

    pub fn async_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context holds this descriptor open for as long as it lives.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).async_fd) }
    }

    /// Reads and acknowledges one asynchronous event.
    pub fn read_async_event(&self) -> io::Result<ibv_event_type> {
        let mut event = mem::MaybeUninit::<ibv_async_event>::uninit();
        // SAFETY: the context is open, and the call fills `event` if it succeeds.
        unsafe {
            if ibv_get_async_event(self.as_ptr(), event.as_mut_ptr()) != 0 {
                return Err(io::Error::last_os_error());
            }
            ibv_ack_async_event(event.as_mut_ptr());
            Ok(event.assume_init().event_type)
        }
    }

    /// Queries every port. The element at index `i` describes port `i + 1`.
    pub fn query_ports(&self) -> io::Result<Vec<ibv_port_attr>> {
        // SAFETY: zero is valid for each field.
        let mut attributes: ibv_device_attr = unsafe { mem::zeroed() };
        // SAFETY: the context is open, and the call writes only `attributes`.
        let code = unsafe { ibv_query_device(self.as_ptr(), &mut attributes) };
        check_code(code, "query the device")?;
        (1..=attributes.phys_port_cnt).map(|number| self.query_port(number)).collect()
    }

    pub fn query_port(&self, port_number: u8) -> io::Result<ibv_port_attr> {
        // SAFETY: zero is valid for each field. An old library leaves the newer fields untouched.
        let mut attributes: ibv_port_attr = unsafe { mem::zeroed() };
        // SAFETY: the context is open, and the call writes only `attributes`.
        let code = unsafe { ibv_query_port(self.as_ptr(), port_number, &mut attributes) };
        check_code(code, "query the port").map(|()| attributes)
    }

    /// Returns `None` if the entry cannot be read.
    pub fn query_partition_key(&self, port_number: u8, index: u16) -> Option<u16> {
        let mut key = 0;
        // SAFETY: the context is open, and the call writes only `key`.
        let code = unsafe { ibv_query_pkey(self.as_ptr(), port_number, index.into(), &mut key) };
        (code == 0).then(|| u16::from_be(key))
    }

    pub fn query_gid(&self, port_number: u8, index: i32) -> io::Result<Ipv6Addr> {
        let mut gid = ibv_gid { raw: [0; 16] };
        // SAFETY: the context is open, and the call writes only `gid`.
        let code = unsafe { ibv_query_gid(self.as_ptr(), port_number, index, &mut gid) };
        check_code(code, "read the GID table").map(|()| gid_to_address(gid))
    }

    /// Reads the GID tables of all `ports`, which [`query_ports`](Self::query_ports) returned.
    pub fn query_gid_table(&self, ports: &[ibv_port_attr]) -> io::Result<Vec<GidEntry>> {
        let capacity: i32 = ports.iter().map(|port| port.gid_tbl_len).sum();
        // SAFETY: zero is valid for each field.
        let empty: ibv_gid_entry = unsafe { mem::zeroed() };
        let mut entries = vec![empty; capacity.max(1) as usize];
        // SAFETY: the context is open, and the call writes at most `entries.len()` entries.
        let result =
            unsafe { ibv_query_gid_table(self.as_ptr(), entries.as_mut_ptr(), entries.len(), 0) };
        match usize::try_from(result) {
            Ok(count) => entries.truncate(count),
            Err(_) if -result as i32 == libc::EOPNOTSUPP => return self.scan_gid_table(ports),
            Err(_) => {
                let error = io::Error::from_raw_os_error(-result as i32);
                return Err(operation_error("read the GID table", &error));
            }
        }
        let entries = entries.into_iter().map(|entry| GidEntry {
            port_number: entry.port_num,
            index: entry.gid_index,
            address: gid_to_address(entry.gid),
            gid_type: entry.gid_type,
        });
        Ok(entries.filter(|entry| !entry.address.is_unspecified()).collect())
    }

    /// Reads the tables entry by entry, for a libibverbs that lacks `ibv_query_gid_table`.
    fn scan_gid_table(&self, ports: &[ibv_port_attr]) -> io::Result<Vec<GidEntry>> {
        let mut entries = Vec::new();
        for (port_number, port) in (1..=u8::MAX).zip(ports) {
            for index in 0..port.gid_tbl_len {
                let address = self.query_gid(port_number, index)?;
                if address.is_unspecified() {
                    continue;
                }
                let (index, mut sysfs_type) = (index as u32, 0);
                // SAFETY: the context is open, and the call writes only `sysfs_type`.
                let code = unsafe {
                    ibv_query_gid_type(self.as_ptr(), port_number, index, &mut sysfs_type)
                };
                check_code(code, "read the type of a GID")?;
                // sysfs has one value for both InfiniBand and RoCE v1.
                let gid_type = match (sysfs_type, port.link_layer) {
                    (IBV_GID_TYPE_SYSFS_ROCE_V2, _) => IBV_GID_TYPE_ROCE_V2,
                    (_, IBV_LINK_LAYER_ETHERNET) => IBV_GID_TYPE_ROCE_V1,
                    _ => IBV_GID_TYPE_IB,
                };
                entries.push(GidEntry {
                    port_number: port_number.into(),
                    index,
                    address,
                    gid_type,
                });
            }
        }
        Ok(entries)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every resource of the context holds a reference to it, so none is left.
        unsafe { ibv_close_device(self.as_ptr()) };
    }
}

fn gid_to_address(gid: ibv_gid) -> Ipv6Addr {
    // SAFETY: both fields of the union are 16 bytes of integers.
    unsafe { gid.raw }.into()
}

pub(super) struct ProtectionDomain {
    raw: NonNull<ibv_pd>,
    _context: Rc<Context>,
}

impl ProtectionDomain {
    pub fn new(context: &Rc<Context>) -> io::Result<Self> {
        // SAFETY: the context is open, and the domain keeps it so.
        let raw = check_pointer(unsafe { ibv_alloc_pd(context.as_ptr()) })
            .map_err(|error| operation_error("allocate a protection domain", &error))?;
        Ok(Self { raw, _context: context.clone() })
    }

    pub fn as_ptr(&self) -> *mut ibv_pd {
        self.raw.as_ptr()
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        // SAFETY: every queue pair and registration holds a reference to it, so none is left.
        unsafe { ibv_dealloc_pd(self.as_ptr()) };
    }
}

/// A registered memory region. Dropping it invalidates its keys before the memory can be unmapped.
pub(crate) struct Registration {
    raw: NonNull<ibv_mr>,
    region: Region,
    domain: Rc<ProtectionDomain>,
}

impl Registration {
    pub(super) fn new(
        domain: &Rc<ProtectionDomain>,
        region: Region,
        access: ibv_access_flags,
    ) -> io::Result<Self> {
        let (address, len) = (region.as_ptr().cast(), region.len());
        // SAFETY: the registration keeps the domain alive and the region mapped.
        let raw =
            check_pointer(unsafe { ibv_reg_mr(domain.as_ptr(), address, len, access.0 as i32) })
                .map_err(|error| pinning_error(&format!("register {len} bytes"), &error))?;
        Ok(Self { raw, region, domain: domain.clone() })
    }

    pub(super) fn is_in_domain(&self, domain: &Rc<ProtectionDomain>) -> bool {
        Rc::ptr_eq(&self.domain, domain)
    }

    pub(super) fn region(&self) -> &Region {
        &self.region
    }

    /// The address and key with which a peer writes to the region.
    pub fn remote(&self) -> RemoteMemory {
        // SAFETY: the memory region is alive.
        let key = unsafe { self.raw.as_ref() }.rkey;
        RemoteMemory { address: self.region.as_ptr() as u64, key }
    }

    pub(super) fn local_key(&self) -> u32 {
        // SAFETY: the memory region is alive.
        unsafe { self.raw.as_ref() }.lkey
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the memory region is alive, and is not used again.
        unsafe { ibv_dereg_mr(self.raw.as_ptr()) };
    }
}
