//! Reads the text files that users write, in whatever encoding and line ends their editor gives them.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

/// Fails with [`io::ErrorKind::FileTooLarge`] if the file has more than `max_bytes`.
pub fn read_text_file(path: &Path, max_bytes: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(max_bytes + 1).read_to_end(&mut bytes)? as u64 > max_bytes {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// Iterates over the lines of `text`, each with its number.
pub fn number_lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(text.lines().flat_map(|line| line.split('\r')))
}
