//! The qpidmsg and omnm encodings.

use super::DecodeError;
use super::dictionary::Dictionary;
use super::field::Fields;

pub fn decode_qpidmsg(_: &[u8], _: &Dictionary, _: &mut Vec<u8>) -> Result<(), DecodeError> {
    Err(DecodeError::UnknownEncoding)
}

pub fn decode_omnm(_: &[u8], _: &Dictionary, _: &mut Vec<u8>) -> Result<(), DecodeError> {
    Err(DecodeError::UnknownEncoding)
}

pub fn encode_qpidmsg(_: Fields<'_>, _: &Dictionary, _: &mut Vec<u8>) {}

pub fn encode_omnm(_: Fields<'_>, _: &Dictionary, _: &mut Vec<u8>) {}
