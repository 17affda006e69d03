//! Crossing between C and Rust.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::connection::Connection;
use crate::host::{self, Handle, Status};
use crate::transport::Transport;

/// Runs the body of an exported function. A panic becomes an error.
pub fn guard(body: impl FnOnce() -> Result<(), Status>) -> Status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => Status::OK,
        Ok(Err(status)) => status,
        Err(_) => Status::PLATFORM,
    }
}

/// Gives `object` to OpenMAMA to keep.
///
/// # Safety
/// `result` must be null or writable.
pub unsafe fn hand_out<T>(object: T, result: *mut Handle) -> Result<(), Status> {
    if result.is_null() {
        return Err(Status::NULL_ARG);
    }
    // SAFETY: it is not null, so the caller vouches for it.
    unsafe { result.write(Handle(Box::into_raw(Box::new(object)).cast())) };
    Ok(())
}

/// # Safety
/// `handle` must be null, or a `T` from [`hand_out`] that is not taken back during `'a`.
pub unsafe fn borrow<'a, T>(handle: Handle) -> Result<&'a T, Status> {
    // SAFETY: the caller vouches for it.
    unsafe { handle.0.cast::<T>().as_ref() }.ok_or(Status::NULL_ARG)
}

/// # Safety
/// `handle` must be null, or a `T` from [`hand_out`] that is never used again.
pub unsafe fn take_back<T>(handle: Handle) -> Result<Box<T>, Status> {
    // SAFETY: `hand_out` made it from a box.
    Ok(unsafe { Box::from_raw(handle.non_null()?.0.cast()) })
}

/// # Safety
/// `transport` must be null, or a `mamaTransport` of this bridge.
pub unsafe fn transport_of(transport: Handle) -> Result<Arc<Transport>, Status> {
    let mut connection = Handle::NULL;
    // SAFETY: such a transport holds what the bridge's `create` handed out.
    unsafe {
        host::mamaTransport_getBridgeTransport(transport.non_null()?, &raw mut connection)
            .check()?;
        Ok(borrow::<Connection>(connection)?.transport.clone())
    }
}
