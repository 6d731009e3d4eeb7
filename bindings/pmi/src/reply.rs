//! Formats replies.

use wireup_types::Status;

use crate::{
    error::CommandResult,
    request::{LENGTH_BYTES, Request, Syntax},
};

/// The maximum size of a value, including its NUL terminator. Clients have buffers of this size.
pub const MAX_VALUE_BYTES: usize = 1024;

/// The reply that a request is owed.
#[derive(Debug)]
pub enum Reply {
    /// With the name of the reply.
    Pmi1(&'static str),
    /// With the fields that precede the return code.
    Pmi2(String),
}

impl Reply {
    /// Returns `None` if `request` is a PMI-1 command that has no reply.
    pub fn for_request(request: &Request<'_>) -> Option<Self> {
        if request.syntax == Syntax::Fields {
            // A longer name or thread ID is not from a client, and must not overflow the length.
            let truncate = |text: &str| text[..text.floor_char_boundary(64)].to_owned();
            let mut header = format_field("cmd", &(truncate(request.command()) + "-response"));
            header.extend(request.get("thrid").map(|id| format_field("thrid", &truncate(id))));
            return Some(Self::Pmi2(header));
        }
        Some(Self::Pmi1(match request.command() {
            "init" => "response_to_init",
            "finalize" => "finalize_ack",
            "get_maxes" => "maxes",
            "get_appnum" => "appnum",
            "get_universe_size" => "universe_size",
            "get_my_kvsname" => "my_kvsname",
            "put" => "put_result",
            "get" => "get_result",
            "barrier_in" => "barrier_out",
            "publish_name" => "publish_result",
            "lookup_name" => "lookup_result",
            "unpublish_name" => "unpublish_result",
            "spawn" => "spawn_result",
            _ => return None,
        }))
    }

    pub fn is_pmi_2(&self) -> bool {
        matches!(self, Self::Pmi2(_))
    }

    /// Appends a successful reply with `pairs` to `output`.
    pub fn write_pairs(&self, output: &mut Vec<u8>, pairs: &[(&str, &str)]) {
        let result = match self {
            // A PMIx client can store a newline, which the rank would parse as two replies.
            Self::Pmi1(_) if pairs.iter().any(|(_, value)| value.contains('\n')) => {
                Err(Status::ERR_TYPE_MISMATCH)
            }
            _ => self.write(output, "0", pairs),
        };
        if let Err(status) = result {
            self.write_error(output, status);
        }
    }

    pub fn write_error(&self, output: &mut Vec<u8>, status: Status) {
        let key = if self.is_pmi_2() { "errmsg" } else { "msg" };
        self.write(output, "-1", &[(key, &status.to_string())]).expect("an error reply is short");
    }

    /// Appends the reply of a command that returns no data.
    pub fn write_status(&self, output: &mut Vec<u8>, result: CommandResult<()>) {
        match result {
            Ok(()) => self.write_pairs(output, &[]),
            Err(status) => self.write_error(output, status),
        }
    }

    /// Appends the reply of a command that reads a value. A missing key is no error in PMI-2.
    pub fn write_value(&self, output: &mut Vec<u8>, result: CommandResult<&str>) {
        match (result, self.is_pmi_2()) {
            (Ok(value), false) => self.write_pairs(output, &[("value", value)]),
            (Ok(value), true) => self.write_pairs(output, &[("found", "TRUE"), ("value", value)]),
            (Err(Status::ERR_NOT_FOUND), true) => self.write_pairs(output, &[("found", "FALSE")]),
            (Err(status), _) => self.write_error(output, status),
        }
    }

    /// Appends nothing if the length of a PMI-2 reply has too many digits.
    fn write(
        &self,
        output: &mut Vec<u8>,
        return_code: &str,
        pairs: &[(&str, &str)],
    ) -> CommandResult<()> {
        let mut append = |parts: &[&str]| {
            parts.iter().for_each(|part| output.extend_from_slice(part.as_bytes()));
        };
        match self {
            Self::Pmi1(name) => {
                append(&["cmd=", name, " rc=", return_code]);
                pairs.iter().for_each(|(key, value)| append(&[" ", key, "=", value]));
                append(&["\n"]);
            }
            Self::Pmi2(header) => {
                let mut body = format!("{header}rc={return_code};");
                body.extend(pairs.iter().map(|(key, value)| format_field(key, value)));
                let length = format!("{:<LENGTH_BYTES$}", body.len());
                (length.len() == LENGTH_BYTES).ok_or(Status::ERR_OUT_OF_RESOURCE)?;
                append(&[&length, &body]);
            }
        }
        Ok(())
    }
}

fn format_field(key: &str, value: &str) -> String {
    format!("{key}={};", value.replace(';', ";;"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn format_value_reply(syntax: Syntax, request: &str, value: &str) -> String {
        let (reply, mut output) =
            (Reply::for_request(&Request::parse(syntax, request)), Vec::new());
        reply.unwrap().write_value(&mut output, Ok(value));
        String::from_utf8(output).unwrap()
    }

    #[test]
    fn write_value_rejects_a_value_that_breaks_the_framing() {
        assert_eq!(
            format_value_reply(Syntax::Words, "cmd=get", "a\nb"),
            "cmd=get_result rc=-1 msg=PMIX_ERR_TYPE_MISMATCH\n"
        );
        assert_eq!(
            format_value_reply(Syntax::Fields, "cmd=kvs-get;", &"v".repeat(1_000_000)),
            "59    cmd=kvs-get-response;rc=-1;errmsg=PMIX_ERR_OUT_OF_RESOURCE;"
        );
    }

    #[test]
    fn write_value_echoes_the_thread_id_and_escapes_semicolons() {
        assert_eq!(
            format_value_reply(Syntax::Fields, "cmd=kvs-get;thrid=0x1;", "a;b"),
            "58    cmd=kvs-get-response;thrid=0x1;rc=0;found=TRUE;value=a;;b;"
        );
    }
}
