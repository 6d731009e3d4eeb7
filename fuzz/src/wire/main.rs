//! Input from a socket or link: messages, client requests, link frames and the link handshake.
#![cfg_attr(fuzzing, no_main)]

mod job;
mod links;
mod messages;
mod samples;

use wireup_fuzz::tagged;

wireup_fuzz::target!(check, seeds);

fn seeds() -> Vec<Vec<u8>> {
    [
        tagged(0, messages::seeds()),
        tagged(1, job::seeds()),
        tagged(2, links::frame_seeds()),
        tagged(3, [[0, 1], [1, 1], [2, 1], [2, 0]]),
        tagged(4, [b"wireup\x03\x00".repeat(16)]),
    ]
    .concat()
}

fn check(input: &[u8]) {
    match input {
        [0, rest @ ..] => messages::check(rest),
        [1, rest @ ..] => job::check(rest),
        [2, rest @ ..] => links::check_frames(rest),
        [3, step, mask @ ..] => links::check_handshake(step % 3, mask),
        [4, rest @ ..] => links::check_unauthenticated(rest),
        _ => {}
    }
}

/// Makes the open connections close with a reset. In `TIME_WAIT` each would hold a port for a
/// minute, which would exhaust the ports.
fn free_ports_on_close() {
    let linger = libc::linger { l_onoff: 1, l_linger: 0 };
    let (option, len) = ((&raw const linger).cast(), size_of_val(&linger) as u32);
    for descriptor in 3..64 {
        // SAFETY: `option` has `len` bytes. A descriptor that is not a socket only returns an
        // error.
        #[expect(unsafe_code)]
        unsafe {
            libc::setsockopt(descriptor, libc::SOL_SOCKET, libc::SO_LINGER, option, len)
        };
    }
}
