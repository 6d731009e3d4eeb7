//! The functions behind the headers' macros. None needs `PMIx_Init`.

pub mod argv;
mod info;
mod info_list;
mod legacy;
mod lifecycle;
mod load;
mod names;
mod pack;
pub mod strings;
mod value;
