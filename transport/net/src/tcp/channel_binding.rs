//! Binds a handshake to the address at which the connection was made, as both ends see it.
//!
//! An address that a peer advertises may lead elsewhere: that of `docker0` leads to the initiator's
//! own host. Without the binding, a process listening there could relay the handshake to the peer
//! and become a man in the middle.

use std::net::IpAddr;

use wireup_types::Secret;

/// A hash of the boot id, which is unique to one running kernel.
#[derive(Clone, Copy, Default)]
pub(super) struct HostId([u8; 32]);

impl HostId {
    pub fn read_local() -> Self {
        let boot_id = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Self(blake3::hash(&boot_id).into())
    }
}

/// It omits the initiator's address, which NAT may change.
#[derive(Clone, Copy)]
pub(super) struct ChannelBinding {
    pub listener: IpAddr,
    /// Zero unless the connection stays within one host, whose address other hosts may also have.
    host: HostId,
}

impl ChannelBinding {
    pub fn new(initiator: IpAddr, listener: IpAddr, local_host: HostId) -> Self {
        let listener = listener.to_canonical();
        let host =
            if initiator.to_canonical() == listener { local_host } else { HostId::default() };
        Self { listener, host }
    }

    /// Derives the handshake key from `secret`. It is valid only for this binding.
    pub fn derive_key(&self, secret: &Secret) -> Secret {
        let address = match self.listener {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        let mut hasher = blake3::Hasher::new_keyed(secret.as_bytes());
        Secret::from(*hasher.update(&address.octets()).update(&self.host.0).finalize().as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn derive_key_matches_only_for_both_ends_of_one_connection() {
        let secret = Secret::generate().unwrap();
        let key = |from: &str, to: &str, host| {
            *ChannelBinding::new(from.parse().unwrap(), to.parse().unwrap(), HostId([host; 32]))
                .derive_key(&secret)
                .as_bytes()
        };
        let between_hosts = key("10.0.0.1", "10.0.0.2", 1);
        assert_eq!(between_hosts, key("::ffff:10.9.9.9", "::ffff:10.0.0.2", 2));
        assert_ne!(between_hosts, key("10.0.0.1", "10.0.0.3", 2));
        let within_host = key("172.17.0.1", "172.17.0.1", 1);
        assert_eq!(within_host, key("::ffff:172.17.0.1", "::ffff:172.17.0.1", 1));
        assert_ne!(within_host, key("172.17.0.1", "172.17.0.1", 2));
        assert_ne!(within_host, key("10.0.0.1", "172.17.0.1", 2));
    }
}
