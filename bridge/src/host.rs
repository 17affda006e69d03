//! What the bridge calls in OpenMAMA 6.3. The dynamic linker finds these in the program, so no header
//! or library is needed to build.

use std::ffi::{CStr, CString, c_char, c_int, c_short, c_void};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

/// `mama_status`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(c_int);

impl Status {
    pub const OK: Self = Self(0);
    pub const PLATFORM: Self = Self(2);
    pub const INVALID_ARG: Self = Self(4);
    pub const NULL_ARG: Self = Self(5);
    pub const BAD_SYMBOL: Self = Self(20);
    pub const IO_ERROR: Self = Self(21);
    pub const NO_BRIDGE_IMPL: Self = Self(26);
    pub const NOT_PERMISSIONED: Self = Self(4001);

    pub fn check(self) -> Result<(), Self> {
        if self == Self::OK { Ok(()) } else { Err(self) }
    }
}

/// A pointer of OpenMAMA's or of the program's, which the bridge only hands back.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(pub *mut c_void);

// SAFETY: the bridge never reads through the pointer. Each call that takes one says why it is valid.
unsafe impl Send for Handle {}
// SAFETY: as for `Send`.
unsafe impl Sync for Handle {}

impl Handle {
    pub const NULL: Self = Self(null_mut());

    pub fn non_null(self) -> Result<Self, Status> {
        if self.0.is_null() { Err(Status::NULL_ARG) } else { Ok(self) }
    }
}

/// `mamaMsgCallbacks`. OpenMAMA itself calls those that are unused here.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct SubscriptionCallbacks {
    on_create: Handle,
    pub on_error:
        Option<unsafe extern "C-unwind" fn(Handle, Status, Handle, *const c_char, Handle)>,
    on_message: Handle,
    on_quality: Handle,
    on_gap: Handle,
    on_recap_request: Handle,
    pub on_destroy: Option<unsafe extern "C-unwind" fn(Handle, Handle)>,
}

/// `mamaPublisherCallbacks`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct PublisherCallbacks {
    on_create: Handle,
    pub on_error: Option<unsafe extern "C-unwind" fn(Handle, Status, *const c_char, Handle)>,
    pub on_destroy: Option<unsafe extern "C-unwind" fn(Handle, Handle)>,
    on_success: Handle,
}

/// `MamaLogLevel`.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum Level {
    Error = 2,
    Warn = 3,
    Normal = 4,
}

/// `mamaTransportEvent`.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum TransportEvent {
    Connect = 0,
    ConnectFailed = 1,
    Reconnect = 2,
    Disconnect = 3,
}

/// `baseMsgType`.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum MessageKind {
    Published = 0,
    Request = 1,
    Reply = 2,
}

/// Of `mamaSubscriptionState`.
pub const ACTIVATING: c_int = 3;
/// Of `mamaSubscriptionType`.
pub const GROUP: c_int = 1;
/// Of `wildCardType`: a subscription to all of a source.
pub const WHOLE_SOURCE: c_int = 1;

// Several of these run the program's callbacks. If one throws, the process ends at the bridge's edge.
unsafe extern "C-unwind" {
    fn mama_log(level: Level, format: *const c_char, ...);
    fn mama_getProperty(name: *const c_char) -> *const c_char;
    pub fn mamaBridgeImpl_setReadOnlyProperty(
        bridge: Handle,
        name: *const c_char,
        value: *const c_char,
    ) -> Status;

    pub fn mamaTransport_getBridgeTransport(transport: Handle, result: *mut Handle) -> Status;
    pub fn mamaTransportImpl_invokeTransportCallback(
        transport: Handle,
        event: TransportEvent,
        cause: c_short,
        platform_info: Handle,
    );

    pub fn mamaQueue_enqueueEvent(
        queue: Handle,
        callback: extern "C" fn(Handle, usize),
        closure: usize,
    ) -> Status;
    fn mamaQueueImpl_getMsg(queue: Handle) -> Handle;

    fn mamaMsgImpl_setMsgBuffer(message: Handle, data: *const u8, len: u32, id: c_char) -> Status;
    fn mamaMsgImpl_getBridgeMsg(message: Handle, result: *mut Handle) -> Status;
    fn mamaMsgImpl_getPayloadId(message: Handle, id: *mut u8) -> Status;
    fn mamaMsgImpl_getPayloadBuffer(message: Handle, data: *mut Handle, len: *mut usize) -> Status;
    fn mamaMsg_getByteBuffer(message: Handle, data: *mut *const u8, len: *mut usize) -> Status;

    fn mamaInboxImpl_getInboxBridge(inbox: Handle) -> Handle;

    pub fn mamaSubscription_getState(subscription: Handle, state: *mut c_int) -> Status;
    pub fn mamaSubscription_getSubscriptionType(subscription: Handle, kind: *mut c_int) -> Status;
    pub fn mamaSubscription_getWildCardType(subscription: Handle) -> c_int;
    pub fn mamaSubscription_setPossiblyStale(subscription: Handle) -> Status;
    pub fn mamaSubscription_processMsg(subscription: Handle, message: Handle) -> Status;
    pub fn mamaSubscription_processWildCardMsg(
        subscription: Handle,
        message: Handle,
        topic: *const c_char,
        topic_closure: Handle,
    ) -> Status;
}

/// The helpers of OpenMAMA's base bridge, which is loaded after this library.
struct Base {
    set_kind: unsafe extern "C" fn(Handle, MessageKind) -> Status,
    set_inbox: unsafe extern "C" fn(Handle, *const c_char) -> Status,
    inbox_of_message: unsafe extern "C" fn(Handle, *mut *const c_char) -> Status,
    inbox_of_reply_handle: unsafe extern "C" fn(Handle, *mut *const c_char) -> Status,
    name_of_inbox: unsafe extern "C" fn(Handle) -> *const c_char,
}

fn base() -> Result<&'static Base, Status> {
    // SAFETY: the fields' types are these functions' declarations in `integration/bridge/base.h`.
    static BASE: LazyLock<Option<Base>> = LazyLock::new(|| unsafe {
        // The addresses are kept, so the library must outlast a closing and reopening of OpenMAMA.
        let keep = libc::RTLD_NOW | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
        libc::dlopen(c"libmamabaseimpl.so".as_ptr(), keep);
        Some(Base {
            set_kind: function(c"baseBridgeMamaMsgImpl_setMsgType")?,
            set_inbox: function(c"baseBridgeMamaMsgImpl_setInboxName")?,
            inbox_of_message: function(c"baseBridgeMamaMsgImpl_getInboxName")?,
            inbox_of_reply_handle: function(c"baseBridgeMamaMsgReplyHandleImpl_getInboxName")?,
            name_of_inbox: function(c"baseBridgeMamaInboxImpl_getReplySubject")?,
        })
    });
    BASE.as_ref().ok_or(Status::NO_BRIDGE_IMPL)
}

/// # Safety
/// `F` must be a pointer to a function of the named one's type.
unsafe fn function<F>(name: &CStr) -> Option<F> {
    // SAFETY: `dlsym` takes any C string, and the caller vouches for the type of what it finds.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

pub fn log(level: Level, text: impl std::fmt::Display) {
    let line = format!("tickwell: {text}").replace(char::is_control, " ");
    let line = CString::new(line).unwrap_or_default();
    // SAFETY: the format takes exactly the one C string that follows it.
    unsafe { mama_log(level, c"%s".as_ptr(), line.as_ptr()) }
}

pub fn property(name: &str) -> Option<String> {
    let name = CString::new(name).ok()?;
    // SAFETY: OpenMAMA returns null, or a C string that it keeps until the property changes.
    let value = unsafe { text(mama_getProperty(name.as_ptr())) }?;
    Some(String::from_utf8_lossy(value).into())
}

/// # Safety
/// `pointer` must be null, or a C string that lasts for `'a`.
pub unsafe fn text<'a>(pointer: *const c_char) -> Option<&'a [u8]> {
    // SAFETY: the caller vouches for a pointer that is not null.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_bytes())
}

/// Fills the message that `queue` lends to its callbacks. `reply_to` makes it a request.
///
/// # Safety
/// The calling thread must be dispatching `queue`.
pub unsafe fn load_message(
    queue: Handle,
    payload: &[u8],
    kind: MessageKind,
    reply_to: Option<&CStr>,
) -> Result<Handle, Status> {
    // The qpidmsg library would take a payload of a pointer's length for a pointer.
    if !payload.starts_with(b"Q") || payload.len() == size_of::<Handle>() {
        return Err(Status::INVALID_ARG);
    }
    let len = u32::try_from(payload.len()).or(Err(Status::INVALID_ARG))?;
    let base = base()?;
    let mut envelope = Handle::NULL;
    // SAFETY: the queue's message is its dispatcher's to use. The payload and the inbox are copied.
    unsafe {
        let message = mamaQueueImpl_getMsg(queue).non_null()?;
        mamaMsgImpl_setMsgBuffer(message, payload.as_ptr(), len, b'Q' as c_char).check()?;
        mamaMsgImpl_getBridgeMsg(message, &raw mut envelope).check()?;
        (base.set_kind)(envelope, kind).check()?;
        if let Some(inbox) = reply_to {
            (base.set_inbox)(envelope, inbox.as_ptr()).check()?;
        }
        Ok(message)
    }
}

/// Passes the bytes of `message` to `take`.
///
/// # Safety
/// `message` must be a `mamaMsg` that no other thread uses meanwhile.
pub unsafe fn with_payload(
    message: Handle,
    max_len: usize,
    take: impl FnOnce(&[u8]) -> Result<(), Status>,
) -> Result<(), Status> {
    let mut data = null();
    let mut len = 0;
    // SAFETY: on success OpenMAMA points to `len` bytes, which last until the message is next used.
    unsafe {
        match mamaMsg_getByteBuffer(message, &raw mut data, &raw mut len).check() {
            Ok(()) if data.is_null() => Err(Status::PLATFORM),
            Ok(()) => take(std::slice::from_raw_parts(data, len)),
            Err(status) => take(&large_qpidmsg(message, max_len).ok_or(status)?),
        }
    }
}

/// The qpidmsg library serialises at most 102,400 bytes, which a deep book exceeds. Its message is
/// one of Qpid Proton's, and Proton encodes any size.
///
/// # Safety
/// As for [`with_payload`].
unsafe fn large_qpidmsg(message: Handle, max_len: usize) -> Option<Vec<u8>> {
    type Encode = unsafe extern "C" fn(Handle, *mut u8, *mut usize) -> c_int;
    let mut id = 0;
    let mut proton_message = Handle::NULL;
    // SAFETY: a qpidmsg payload's buffer is a `pn_message_t`. `Encode` is the declaration of
    // `pn_message_encode`, which writes no more than the `len` bytes that follow the first.
    unsafe {
        mamaMsgImpl_getPayloadId(message, &raw mut id).check().ok().filter(|()| id == b'Q')?;
        mamaMsgImpl_getPayloadBuffer(message, &raw mut proton_message, &mut 0).check().ok()?;
        let encode: Encode = function(c"pn_message_encode")?;
        let mut len = max_len;
        let mut payload = vec![0; 1 + len];
        payload[0] = id;
        let error = encode(proton_message, payload[1..].as_mut_ptr(), &raw mut len);
        payload.truncate(1 + len);
        (error == 0).then_some(payload)
    }
}

/// # Safety
/// `inbox` must be a `mamaInbox` that lasts for `'a`.
pub unsafe fn name_of_inbox<'a>(inbox: Handle) -> Result<&'a [u8], Status> {
    // SAFETY: the base bridge made the inbox, and keeps its name in it.
    unsafe { text((base()?.name_of_inbox)(mamaInboxImpl_getInboxBridge(inbox.non_null()?))) }
        .ok_or(Status::INVALID_ARG)
}

/// Where the reply to a request goes.
///
/// # Safety
/// `request` must be a `mamaMsg` that stays as it is for `'a`.
pub unsafe fn inbox_of_message<'a>(request: Handle) -> Result<&'a [u8], Status> {
    let mut envelope = Handle::NULL;
    let mut inbox = null();
    // SAFETY: the base bridge keeps the name in the message's envelope.
    unsafe {
        mamaMsgImpl_getBridgeMsg(request, &raw mut envelope).check()?;
        (base()?.inbox_of_message)(envelope, &raw mut inbox).check()?;
        text(inbox).ok_or(Status::INVALID_ARG)
    }
}

/// # Safety
/// `handle` must be a reply handle of the base bridge that lasts for `'a`.
pub unsafe fn inbox_of_reply_handle<'a>(handle: Handle) -> Result<&'a [u8], Status> {
    let mut inbox = null();
    // SAFETY: the base bridge keeps the name in the handle.
    unsafe {
        (base()?.inbox_of_reply_handle)(handle, &raw mut inbox).check()?;
        text(inbox).ok_or(Status::INVALID_ARG)
    }
}
