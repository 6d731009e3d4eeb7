//! Runs the logic of `PMIx_Data_unpack` on arbitrary bytes, and packs the resulting items again.
#![cfg_attr(fuzzing, no_main)]
#![allow(unsafe_code, reason = "it passes C's untyped arrays")]

use std::ffi::c_void;

use wireup_abi::{
    heap,
    types::{CBuffer, kind},
};
use wireup_types::{DataType, Encoded, Info, Proc, Rank, Status, Value};

/// The capacity of the output array, in items.
const CAPACITY: usize = 4;

wireup_fuzz::target!(check, seeds);

/// A newly constructed item of every type, and some with contents.
fn seeds() -> Vec<Vec<u8>> {
    let constructed = (0..=u8::MAX).filter_map(|tag| {
        let kind = kind(DataType(tag.into())).ok()?;
        let item = kind.create_array(1).unwrap();
        // SAFETY: that is an array of one such item, and is not used again.
        unsafe { Some((kind.read(item).unwrap(), kind.free_array(item, 1)).0) }
    });
    let procs = Value::from(vec![Proc::new("job", Rank(3))]);
    let words = Value::Array(DataType::STRING, vec!["a".into(), "bc".into()]);
    let infos = Value::from(vec![Info::new("procs", procs), Info::new("blob", vec![1u8, 2])]);
    let filled = [
        Value::Record(DataType::QUERY, vec![words, infos.clone()]),
        Value::Record(DataType::ENVAR, vec!["A".into(), "b".into(), Value::Byte(b':')]),
        Value::Record(DataType::PROC_CPUSET, vec!["0-3,8".into()]),
        infos,
    ];
    let pack_value = |value: Value| {
        [value.data_type(), DataType::VALUE].map(|tag| {
            let mut packed = Vec::new();
            Value::Code(tag, 1).encode(&mut packed);
            value.encode(&mut packed);
            packed
        })
    };
    constructed.chain(filled).flat_map(pack_value).collect()
}

fn check(input: &[u8]) {
    let mut buffer = CBuffer::from(heap::Bytes::copy(input).unwrap());
    while let Some(mut packed) = repack(&mut buffer) {
        let bytes = packed.unread().unwrap().to_vec();
        let repacked = repack(&mut packed).expect("packed items can be unpacked");
        assert_eq!(repacked.unread().unwrap(), bytes);
        assert_eq!(packed.unread().unwrap(), []);
    }
}

/// Unpacks the next items as the type in their header, and packs them into a new buffer.
fn repack(buffer: &mut CBuffer) -> Option<CBuffer> {
    let unread = buffer.unread().unwrap().len();
    let tag = match Encoded(buffer.unread().unwrap()).decode() {
        Ok(Value::Code(tag, _)) => tag,
        _ => DataType::INFO,
    };
    let size = kind(tag).map_or(0, |kind| kind.size());
    let mut storage = vec![u64::MAX; (CAPACITY * size).div_ceil(size_of::<u64>())];
    let (items, mut count) = (storage.as_mut_ptr().cast::<c_void>(), CAPACITY as i32);
    let mut packed = CBuffer::default();

    // SAFETY: `items` has capacity for `count` items, and `unpack` sets `count` to the number
    // written.
    let status = unsafe {
        let result = buffer.unpack(items, &mut count, tag);
        if let Ok(kind) = kind(tag) {
            packed.pack(items, count, tag).expect("unpacked items can be packed");
            (0..count as usize).for_each(|index| kind.destruct(items.byte_add(index * size)));
        }
        Status::from(result)
    };
    assert_ne!(status, Status::ERROR);
    assert_eq!(buffer.unread().unwrap().len() < unread, status == Status::SUCCESS);
    (status == Status::SUCCESS).then_some(packed)
}
