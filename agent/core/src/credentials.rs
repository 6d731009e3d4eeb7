//! Issues and validates credentials. A credential is its owner's identity, signed with the job's
//! secret, which every agent has and no rank has.

use wireup_protocol::{
    frame,
    service::{CredentialOwner, ServiceResponse, ServiceResult},
};
use wireup_types::{Proc, Secret, Status, encoding};

const SIGNING_PURPOSE: &str = "wireup credential 1";

pub(crate) struct Credentials {
    secret: Secret,
    /// The agent's own IDs. Only processes of the agent's user can connect.
    uid: u32,
    gid: u32,
}

impl Credentials {
    pub fn new(secret: Secret, uid: u32, gid: u32) -> Self {
        Self { secret, uid, gid }
    }

    pub fn set_secret(&mut self, secret: Secret) {
        self.secret = secret;
    }

    pub fn issue(&self, proc: Proc) -> ServiceResponse {
        let mut identity = Vec::new();
        encoding::append(&CredentialOwner { proc, uid: self.uid, gid: self.gid }, &mut identity);
        ServiceResponse::Credential(self.secret.sign(SIGNING_PURPOSE, identity))
    }

    pub fn validate(&self, credential: &[u8]) -> ServiceResult {
        let identity = self.secret.verify(SIGNING_PURPOSE, credential);
        let owner = identity.and_then(|identity| frame::decode(identity).ok());
        owner.map(ServiceResponse::CredentialOwner).ok_or(Status::ERR_INVALID_CRED)
    }
}
