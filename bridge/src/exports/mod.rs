//! The functions that OpenMAMA looks for in a bridge, as its `bridge.h` declares them. Queues, timers,
//! inboxes and messages are those of its base bridge.
//!
//! # Safety
//! Each is called by OpenMAMA alone, with arguments that are null or valid as that header describes.
//! An object of the bridge's is one that the matching `create` made, and that is not yet destroyed.

#![allow(non_snake_case)]

mod edge;
mod publisher;
mod subscription;

use std::ffi::{c_char, c_int};

use self::edge::{borrow, guard, hand_out, take_back};
use crate::connection::Connection;
use crate::host::{self, Handle, Level, Status};
use crate::settings::Settings;

#[unsafe(no_mangle)]
unsafe extern "C" fn tickwellBridge_init(bridge: Handle) -> Status {
    guard(|| {
        // OpenMAMA refuses a bridge whose major and minor version are not its own.
        for (name, value) in [(c"extends_base_bridge", c"true"), (c"compile_version", c"6.3.0")] {
            // SAFETY: the bridge is OpenMAMA's, and it copies both strings.
            unsafe {
                host::mamaBridgeImpl_setReadOnlyProperty(bridge, name.as_ptr(), value.as_ptr())
            };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn tickwellBridge_getName() -> *const c_char {
    c"tickwell".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn tickwellBridge_getVersion() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// The broker sends qpidmsg, so OpenMAMA must load that payload.
#[unsafe(no_mangle)]
unsafe extern "C" fn tickwellBridge_getDefaultPayloadId(
    names: Option<&mut *const Handle>,
    ids: Option<&mut *const c_char>,
) -> Status {
    static NAMES: [Handle; 2] = [Handle(c"qpidmsg".as_ptr().cast_mut().cast()), Handle::NULL];
    guard(|| {
        *names.ok_or(Status::NULL_ARG)? = NAMES.as_ptr();
        *ids.ok_or(Status::NULL_ARG)? = c"Q".as_ptr();
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tickwellBridgeMamaTransport_create(
    result: *mut Handle,
    name: *const c_char,
    parent: Handle,
) -> Status {
    guard(|| {
        // SAFETY: the name is null or a C string.
        let name = String::from_utf8_lossy(unsafe { host::text(name) }.ok_or(Status::NULL_ARG)?);
        let parent = parent.non_null()?;
        // SAFETY: OpenMAMA destroys the bridge's transport before it frees its own.
        let start = |settings| unsafe { Connection::start(settings, parent) };
        let connection =
            Settings::read(&name, host::property).and_then(start).map_err(|error| {
                host::log(Level::Error, format_args!("transport {name}: {error:#}"));
                Status::INVALID_ARG
            })?;
        // SAFETY: the result is null or writable.
        unsafe { hand_out(connection, result) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tickwellBridgeMamaTransport_destroy(transport: Handle) -> Status {
    // SAFETY: `create` handed out a connection, and OpenMAMA does not use it again.
    guard(|| unsafe { take_back::<Connection>(transport) }.map(drop))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tickwellBridgeMamaTransport_isValid(transport: Handle) -> c_int {
    // SAFETY: `create` handed out a connection.
    unsafe { borrow::<Connection>(transport) }.is_ok().into()
}
