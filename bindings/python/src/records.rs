//! The names that Python gives to the fields of C's structures.

use wireup_types::DataType;

/// The type of a field.
#[derive(Clone, Copy)]
pub enum Field {
    /// One value of that type. A string is optional.
    One(DataType),
    /// An optional list of that type.
    List(DataType),
    /// A string of one character.
    Character,
}

/// The fields of a `Value::Record` of this type, in C's order.
pub fn get_fields(tag: DataType) -> Option<&'static [(&'static str, Field)]> {
    use DataType as T;
    use Field::{Character, List, One};
    const UUID: (&str, Field) = ("uuid", One(T::STRING));
    const OSNAME: (&str, Field) = ("osname", One(T::STRING));
    const HOSTNAME: (&str, Field) = ("hostname", One(T::STRING));
    const DEVICE_TYPE: (&str, Field) = ("type", One(T::DEVTYPE));

    Some(match tag {
        T::TIMEVAL => &[("sec", One(T::TIME)), ("usec", One(T::INT64))],
        T::ENVAR => {
            &[("envar", One(T::STRING)), ("value", One(T::STRING)), ("separator", Character)]
        }
        T::PROC_INFO => &[
            ("proc", One(T::PROC)),
            HOSTNAME,
            ("executable", One(T::STRING)),
            ("pid", One(T::PID)),
            ("exitcode", One(T::INT)),
            ("state", One(T::PROC_STATE)),
        ],
        T::APP => &[
            ("cmd", One(T::STRING)),
            ("argv", List(T::STRING)),
            ("env", List(T::STRING)),
            ("cwd", One(T::STRING)),
            ("maxprocs", One(T::INT)),
            ("info", List(T::INFO)),
        ],
        T::QUERY => &[("keys", List(T::STRING)), ("qualifiers", List(T::INFO))],
        T::COORD => &[("view", One(T::UINT8)), ("coord", List(T::UINT32))],
        T::GEOMETRY => &[("fabric", One(T::SIZE)), UUID, OSNAME, ("coords", List(T::COORD))],
        T::ENDPOINT => &[UUID, OSNAME, ("endpt", One(T::BYTE_OBJECT))],
        T::DEVICE => &[UUID, OSNAME, DEVICE_TYPE],
        T::DEVICE_DIST => {
            &[UUID, OSNAME, DEVICE_TYPE, ("mindist", One(T::UINT16)), ("maxdist", One(T::UINT16))]
        }
        T::RESOURCE_UNIT => &[DEVICE_TYPE, ("count", One(T::SIZE))],
        T::NODE_PID => &[HOSTNAME, ("nodeid", One(T::UINT32)), ("pid", One(T::PID))],
        _ => return None,
    })
}
